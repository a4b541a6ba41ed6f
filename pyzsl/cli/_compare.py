"""`pyzsl compare` and `pyzsl split`."""

import json
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import pyzsl
from pyzsl.cli import _options as common
from pyzsl.cli import _zeroshot


def _varied(pairs: list[str] | None) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for pair in pairs or []:
        name, equals, values = pair.partition("=")
        if not equals or not all(map(str.strip, values.split(","))):
            raise ValueError(f"--vary takes NAME=VALUE,VALUE,..., not {pair!r}")
        for value in values.split(","):
            for key, own in common.settings_of([f"{name}={value}"]).items():
                axes.setdefault(key, []).append(own)
    return axes


@common.reads_tables
def compare(
    data: common.DataArgument,
    table: common.Table,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the tables and the runs.")],
    method: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            metavar="NAME",
            help=f"May be repeated: {', '.join(_zeroshot.KIND.methods)}. By default, the first.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Runs of each row.")] = 3,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1000, metavar="N", help="The first of those seeds.")
    ] = 0,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B,...",
            help="A row for each value of a setting. Repeat it for all combinations of several.",
        ),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE,...", help="One more row, with these changes; may be repeated."
        ),
    ] = None,
    preset: common.PresetOption = "fast",
    changes: common.SetOption = None,
    splits: common.SplitsOption = None,
    attributes: common.AttributesOption = None,
    labels: common.LabelsOption = None,
    epochs: common.EpochsOption = None,
    transductive: _zeroshot.TransductiveOption = False,
    unlabeled: _zeroshot.UnlabeledOption = None,
    protocol: Annotated[
        Literal["validated", "published"],
        typer.Option(case_sensitive=False, help="published scores each run's best test epoch."),
    ] = "validated",
    baselines: _zeroshot.BaselinesOption = True,
    resume: Annotated[bool, typer.Option("--resume", help="As it does by itself.")] = False,
    as_json: common.JsonOption = False,
    device: common.DeviceOption = None,
) -> None:
    """Train methods over seeds and settings, and write their scores as CSV, Markdown and LaTeX.

    The same command goes on where it stopped, and runs that FOLDER has are not made again.
    """
    from pyzsl._io.leaks import warn_of_leaks

    common.refuse_torchrun("compare")
    given = {"settings": common.settings_of(changes), "vary": _varied(vary)}
    more = [common.settings_of(own.split(","), "--row") for own in row or []]
    dataset = pyzsl.load_dataset(
        data, splits=splits, attributes=attributes, labels=labels, **table._asdict()
    )
    warn_of_leaks(data, dataset)
    try:
        with common.as_mistakes():
            found = pyzsl.compare(
                dataset,
                [name.lower() for name in method or ["gcm-cf"]],
                seeds=range(seed, seed + seeds),
                rows=more,
                out=out,
                preset=preset,
                epochs=epochs,
                transductive=transductive,
                unlabeled=unlabeled and _zeroshot.read_unlabeled(data, dataset, unlabeled, table),
                protocol=protocol,
                baselines=baselines,
                device=device,
                progress=True,
                **given,
            )
    except KeyboardInterrupt:
        print("pyzsl: interrupted; the same command goes on", file=sys.stderr)
        raise
    if as_json:
        frames = {"summary": found.summary.reset_index(), "differences": found.differences}
        tables = {name: json.loads(own.to_json(orient="records")) for name, own in frames.items()}
        print(json.dumps(tables | {"runs": found.records}, indent=2))
    else:
        print(f"{found}\n\nWrote the tables to {out}")


@common.reads_tables
def split(
    data: common.DataArgument,
    table: common.Table,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A .csv, or a .mat like the field's att_splits.mat."),
    ],
    folds: Annotated[
        int, typer.Option(min=2, metavar="N", help="One class in so many is unseen.")
    ] = 4,
    fold: Annotated[
        int, typer.Option(min=0, metavar="N", help="Which part of the classes that is, from 0.")
    ] = 0,
    seen_share: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="Of the seen samples, to test on.")
    ] = 0.15,
    seed: common.SeedOption = 0,
    training_only: Annotated[
        bool, typer.Option("--training-only", help="Leave the test samples out, for validation.")
    ] = False,
    splits: common.SplitsOption = None,
    attributes: common.AttributesOption = None,
    labels: common.LabelsOption = None,
) -> None:
    """Draw a split by class, as pyzsl.ClassKFold does, and write it for --splits."""
    import numpy as np

    from pyzsl._io.reading import file_context
    from pyzsl._io.splits import write_split

    if out.suffix.lower() not in (".csv", ".mat"):
        raise ValueError(f"{out}: a split's name must end in .csv or .mat")
    if out.exists():  # it may be data, or the only record of a result's split
        raise FileExistsError(f"{out}: exists already; delete it, or choose another name")
    if fold >= folds:
        raise ValueError(f"--fold counts from 0, so it must be below {folds}; got {fold}")
    dataset = pyzsl.load_dataset(
        data, splits=splits, attributes=attributes, labels=labels, **table._asdict()
    )
    rows = np.sort(dataset.train) if training_only else np.arange(len(dataset.labels))
    with file_context(data):
        drawn = pyzsl.ClassKFold(folds, seen_share, seed).split(rows, dataset.labels[rows])
        train, test = (rows[own] for own in next(islice(drawn, fold, None)))
        write_split(out, dataset, train, test)
    seen = len(np.unique(dataset.labels[train]))
    unseen = len(np.unique(dataset.labels[rows])) - seen
    print(
        f"Wrote {len(train)} training and {len(test)} test samples, of {seen} seen and {unseen} "
        f"unseen classes, to {out}"
    )
