"""`pyzsl compare` and `pyzsl split`."""

import json
import sys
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
    baselines: Annotated[
        bool, typer.Option(help="Also score ESZSL and kernel-ridge prototypes.")
    ] = True,
    resume: Annotated[bool, typer.Option("--resume", help="As it does by itself.")] = False,
    as_json: common.JsonOption = False,
    device: common.DeviceOption = None,
) -> None:
    """Train methods over seeds and settings, and write their scores as CSV, Markdown and LaTeX.

    The same command goes on where it stopped, and more seeds or rows add to what is there.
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
