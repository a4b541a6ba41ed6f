"""`pyzsl open-set`, and what `train`, `evaluate` and `predict` do with an open-set model."""

import json
from math import comb, prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import pyzsl
from pyzsl.cli import _options as common

if TYPE_CHECKING:
    from pyzsl._io.samples import Samples

_KNOWN_SHARE = 0.6
# Numbers that are predicted between two updates of the progress bar.
_BLOCK = 1 << 21

_RuleOption = Annotated[
    Literal["combined", "counterfactual", "softmax", "max-logit", "nearest-neighbour", "cgdl"]
    | None,
    typer.Option(case_sensitive=False, help="Open set: what makes a sample unknown."),
]
_FiguresOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Open set: the folder to write figures in.")
]


def _set_decision(model: "pyzsl.OpenSetRecognizer", rule: str | None, rate: float | None) -> None:
    model.rule = model.rule if rule is None else rule
    model.false_rejection = model.false_rejection if rate is None else rate
    model.decision()


def _labelled(path: Path, table: common.Table, splits: Path | None) -> "Samples":
    from pyzsl._io.samples import load_samples

    return load_samples(path, options=table, labelled=True, splits=splits, images=True).tell(path)


def train(
    method: str,
    data: common.DataArgument,
    table: common.Table,
    out: common.ModelOutOption,
    splits: common.SplitsOption = None,
    seed: common.SeedOption = 0,
    epochs: common.EpochsOption = None,
    known: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Open set: train on these classes alone.")
    ] = None,
    rule: _RuleOption = None,
    false_rejection: common.RejectionOption = None,
    resume: common.ResumeOption = False,
    device: common.DeviceOption = None,
) -> "pyzsl.OpenSetRecognizer":
    import numpy as np

    from pyzsl._io.reading import file_context

    common.refuse_torchrun(f"--method {method}")
    model = pyzsl.OpenSetRecognizer(seed=seed, epochs=epochs, progress=True, device=device)
    _set_decision(model, rule, false_rejection)
    source = _labelled(data, table, splits)
    with file_context(data):
        labels, rows = source.labelled, source.sides[0]
        if known is not None:
            wanted, names = [name.strip() for name in known.split(",")], labels[rows].astype(str)
            if absent := set(wanted) - set(names.tolist()):
                raise ValueError(f"--known names {min(absent)!r}, which has no training sample")
            rows = rows[np.isin(names, wanted)]
        model.fit(source.rows(rows), labels[rows], dataset=source, checkpoint=out, resume=resume)
    return model


def _summarise(model: "pyzsl.OpenSetRecognizer") -> None:
    held_out = model.state_.provenance.details["held_out"]
    print("Accuracy on {samples} held-out samples: {accuracy:.1f}%".format_map(held_out))


def _by_rule(model: "pyzsl.OpenSetRecognizer", result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {model.rule: result, **result.get("baselines", {})}


def _draw(
    model: "pyzsl.OpenSetRecognizer",
    data: "Samples",
    test: Any,
    runs: list[dict[str, Any]],
    out: Path,
) -> None:
    import numpy as np

    from pyzsl.report.figures import draw_open_set, plot_openness

    if tables := [_by_rule(model, run) for run in runs if run["openness"]]:
        curves = {r: np.mean([t[r]["openness"] for t in tables], axis=0) for r in tables[0]}
        plot_openness(curves, out / "openness.png")
    if data.features.ndim == 4:
        draw_open_set(model, data.features[test], data.labelled[test], out / "counterfactuals.png")


def evaluate(
    model: "pyzsl.OpenSetRecognizer",
    data: common.TestArgument,
    table: common.Table,
    splits: common.SplitsOption = None,
    include_training: common.IncludeTrainingOption = False,
    as_json: common.JsonOption = False,
    baselines: common.BaselinesOption = True,
    out: _FiguresOption = None,
    rule: _RuleOption = None,
    false_rejection: common.RejectionOption = None,
) -> None:
    import numpy as np

    from pyzsl._io.reading import file_context
    from pyzsl.cli._inputs import has_photos, read_samples, read_test_photos
    from pyzsl.report.tables import scores_table, show

    _set_decision(model, rule, false_rejection)
    if has_photos(data):
        source = read_test_photos(model.state_, data)
        train, test = np.arange(0), np.arange(len(source.names))
    else:
        options = {"labelled": True, "images": True, "by_name": model.classes_.dtype.kind != "i"}
        train, test = (
            source := read_samples(model.state_, data, table, splits=splits, **options)
        ).sides
    # As for a zero-shot model, samples with no split are all for testing.
    is_split = source.train is not None or source.test is not None
    test = train if not len(test) and (include_training or not is_split) else test
    with file_context(data):
        if not len(test):
            raise ValueError("the dataset has no test samples")
        result = model.evaluate_on(
            source,
            test,
            baselines=baselines,
            include_training=include_training,
            progress=True,
        )
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        count = len(test) - (result.get("left_out") or 0)
        show(scores_table(_by_rule(model, result), f"Percent, on {count} test samples"))
    if out is not None:
        _draw(model, source, test, [result], out)


def predict(
    model: "pyzsl.OpenSetRecognizer",
    folder: common.ModelArgument,
    samples: common.InputArgument,
    table: common.Table,
    out: common.TableOutOption,
    rule: _RuleOption = None,
    false_rejection: common.RejectionOption = None,
) -> None:
    from pyzsl._io.reading import file_context
    from pyzsl._runtime.progress import track
    from pyzsl.cli._inputs import own_files, read_input
    from pyzsl.openset import nearest_classes
    from pyzsl.report.predictions import (
        REJECTED,
        REJECTION_COLUMNS,
        as_text,
        check_table_name,
        table_file,
    )

    _set_decision(model, rule, false_rejection)
    state, threshold, shape = model.state_, model.threshold_, model.state_.fitted.input_shape
    check_table_name(out, samples, *own_files(state, folder))
    found = read_input(state, samples, table)
    names, step = found.names, max(1, _BLOCK // prod(shape))
    classes = [as_text(label) for label in model.classes_.tolist()]
    with file_context(samples):
        nearest_classes(state, model.rule, found.rows(slice(1)))  # before any progress is shown
    with table_file(out, *REJECTION_COLUMNS) as rows, file_context(samples):
        for start in track(range(0, len(names), step), "Predicting"):
            block = slice(start, start + step)
            answers = nearest_classes(state, model.rule, found.rows(block), start)
            for name, best, score, p in zip(
                names[block], *(t.tolist() for t in answers), strict=True
            ):
                cells = REJECTED if score > threshold else [classes[best], True, f"{p:.6g}"]
                rows.writerow([as_text(name), *cells, f"{score:.6g}", classes[best]])
    print(f"Wrote {len(names)} predictions to {out}")


@common.reads_tables
def open_set(
    data: common.DataArgument,
    table: common.Table,
    known: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Known classes. By default, 60%.")
    ] = None,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Random class splits.")] = 5,
    splits: common.SplitsOption = None,
    seed: common.SeedOption = 0,
    epochs: common.EpochsOption = None,
    false_rejection: common.RejectionOption = None,
    as_json: common.JsonOption = False,
    out: _FiguresOption = None,
    device: common.DeviceOption = None,
) -> None:
    """Run the open-set protocol: train on random sets of known classes, and test on all."""
    import numpy as np

    from pyzsl._io.reading import file_context
    from pyzsl.metrics.openset import NAMES
    from pyzsl.report.tables import mean_of, scores_table, show

    model = pyzsl.OpenSetRecognizer(seed=seed, epochs=epochs, progress=True, device=device)
    _set_decision(model, None, false_rejection)
    source = _labelled(data, table, splits)
    with file_context(data):
        source = source if len(source.sides[1]) else source.split()
        samples, labels, (rows, test) = source.features, source.labelled, source.sides
    classes, rng = np.intersect1d(labels[rows], labels[test]), np.random.default_rng(seed)
    runs: list[dict[str, Any]] = []
    count = known or max(2, round(_KNOWN_SHARE * len(classes)))
    if count > len(classes) or count >= len(np.unique(labels[test])):
        raise ValueError(
            f"{data}: {count} known classes are too many; {len(classes)} have both training "
            "and test samples, and a tested class must stay unknown"
        )
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    while len(runs) < min(trials, comb(len(classes), count)):
        chosen = np.sort(rng.permutation(classes)[:count])
        if any(run["known"] == chosen.tolist() for run in runs):
            continue
        own = rows[np.isin(labels[rows], chosen)]
        with file_context(data):
            result = model.fit(samples[own], labels[own]).evaluate(samples[test], labels[test])
        runs.append(result | {"known": chosen.tolist()})
    tables = [_by_rule(model, run) for run in runs]
    if as_json:
        means = {r: {n: mean_of([t[r][n] for t in tables]) for n in NAMES} for r in tables[0]}
        print(json.dumps(means.pop(model.rule) | {"baselines": means, "trials": runs}, indent=2))
    else:
        cells = {r: {n: [t[r][n] for t in tables] for n in NAMES} for r in tables[0]}
        over = f"mean and spread over {len(runs)} splits" if len(runs) > 1 else "one split"
        scores = scores_table(cells, f"Percent: {over} of {count} known classes")
        if most := max(run.get("left_out", 0) for run in runs):
            scores.caption = f"Left out: up to {most} samples that a split's model was trained on"
        show(scores)
    if out is not None:
        _draw(model, source, test, runs, out)


KIND = common.Kind("an open-set model", ("open-set",), train, evaluate, predict, _summarise)
