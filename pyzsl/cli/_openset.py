"""`pyzsl open-set`, and what `train`, `evaluate` and `predict` do with an open-set model."""

import json
from math import comb, prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyzsl.cli._options import (
    DataArgument,
    DeviceOption,
    EpochsOption,
    JsonOption,
    RejectionOption,
    Rule,
    SeedOption,
    SplitsOption,
)

if TYPE_CHECKING:
    from pyzsl import OpenSetRecognizer
    from pyzsl._io.labelled import Labelled
    from pyzsl.cli._inputs import Sources

FiguresOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Open set: the folder to write figures in.")
]
_KNOWN_SHARE = 0.6
# Numbers that are predicted between two updates of the progress bar.
_BLOCK = 1 << 21


def deciding(
    model: "OpenSetRecognizer", rule: Rule | None, rate: float | None
) -> "OpenSetRecognizer":
    model.rule = model.rule if rule is None else rule.value
    model.false_rejection = model.false_rejection if rate is None else rate
    model._decision()
    return model


def recognizer(rule: Rule | None, rate: float | None, **arguments: Any) -> "OpenSetRecognizer":
    from pyzsl import OpenSetRecognizer

    return deciding(OpenSetRecognizer(progress=True, **arguments), rule, rate)


def train(
    model: "OpenSetRecognizer",
    data: Path,
    splits: Path | None,
    known: str | None,
    out: Path,
    resume: bool,
) -> None:
    import numpy as np

    from pyzsl._io.labelled import read_labelled
    from pyzsl._io.leaks import Fingerprints
    from pyzsl._io.reading import file_context

    source = read_labelled(data, splits)
    labels, rows = source.labels, source.train
    with file_context(data):
        if known is not None:
            wanted, names = [name.strip() for name in known.split(",")], labels[rows].astype(str)
            if absent := set(wanted) - set(names.tolist()):
                raise ValueError(f"--known names {min(absent)!r}, which has no training sample")
            rows = rows[np.isin(names, wanted)]
        model.fit(source.rows(rows), labels[rows], checkpoint=out, resume=resume)
    if source.pictures is not None:
        model._know({"pictures": Fingerprints.of(source.pictures[rows], labels[rows])})
    if source.backbone:
        model._note(backbone=source.backbone)
    print(
        "Accuracy on {samples} held-out samples: {accuracy:.1f}%".format_map(
            model._record["held_out"]
        )
    )


def _by_rule(model: "OpenSetRecognizer", result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {model.rule: result, **result.get("baselines", {})}


def _draw(
    model: "OpenSetRecognizer", data: "Labelled", runs: list[dict[str, Any]], out: Path
) -> None:
    import numpy as np

    from pyzsl.report._openset import draw_counterfactuals, plot_openness

    if tables := [_by_rule(model, run) for run in runs if run["openness"]]:
        curves = {r: np.mean([t[r]["openness"] for t in tables], axis=0) for r in tables[0]}
        plot_openness(curves, out / "openness.png")
    if data.samples.ndim == 4:
        test = data.samples[data.test], data.labels[data.test]
        draw_counterfactuals(model, *test, out / "counterfactuals.png")


def evaluate(
    model: "OpenSetRecognizer",
    path: Path,
    sources: "Sources",
    baselines: bool,
    include_training: bool,
    as_json: bool,
    out: Path | None,
) -> None:
    import numpy as np

    from pyzsl._io.labelled import Labelled, read_labelled
    from pyzsl._io.reading import file_context
    from pyzsl.cli._inputs import has_photos, read_test_photos
    from pyzsl.report._tables import scores_table, show

    if has_photos(path):
        photos = read_test_photos(model, path, sources.backbone, sources.device)
        sides = np.arange(0), np.arange(len(photos.names))
        data = Labelled(photos.features, photos.labelled, *sides, pictures=photos.pictures)
    else:
        by_name, classes = model.classes_.dtype.kind != "i", model.classes_.astype(str).tolist()
        data = read_labelled(
            path, sources.splits, by_name=by_name, classes=classes, columns=model._columns
        )
    if include_training and not len(data.test):
        data = data._replace(test=data.train)
    with file_context(path):
        if not len(data.test):
            raise ValueError("the dataset has no test samples")
        result = model._evaluate(*model._test_of(data), baselines, include_training, progress=True)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        count = len(data.test) - (result.get("left_out") or 0)
        show(scores_table(_by_rule(model, result), f"Percent, on {count} test samples"))
    if out is not None:
        _draw(model, data, [result], out)


def predict(
    model: "OpenSetRecognizer", path: Path, out: Path, backbone: str | None, device: str | None
) -> None:
    from pyzsl._io.labelled import read_images
    from pyzsl._io.reading import file_context
    from pyzsl._runtime.progress import track
    from pyzsl.cli._inputs import read_input
    from pyzsl.report._predictions import as_text, table_file

    shape, threshold = model._trained.network.shape, model.threshold_
    is_vector, step = len(shape) == 1, max(1, _BLOCK // prod(shape))
    found = (
        read_input(model, path, shape[0], backbone, device)
        if is_vector
        else read_images(path, shape)
    )
    samples, names, *_ = found
    classes = [as_text(label) for label in model.classes_.tolist()]
    with file_context(path):
        model._samples(found.rows(slice(step)))  # before any progress is shown
    with table_file(out, "unknown_score", "nearest") as table, file_context(path):
        for start in track(range(0, len(samples), step), "Predicting"):
            block = found.rows(slice(start, start + step))
            answers = (t.tolist() for t in model._answers(block, start))
            for name, best, score, chance in zip(
                names[start : start + step], *answers, strict=True
            ):
                cells = (
                    [-1, False, ""] if score > threshold else [classes[best], True, f"{chance:.6g}"]
                )
                table.writerow([as_text(name), *cells, f"{score:.6g}", classes[best]])
    print(f"Wrote {len(samples)} predictions to {out}")


def open_set(
    data: DataArgument,
    known: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Known classes. By default, 60%.")
    ] = None,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Random class splits.")] = 5,
    splits: SplitsOption = None,
    seed: SeedOption = 0,
    epochs: EpochsOption = None,
    false_rejection: RejectionOption = None,
    as_json: JsonOption = False,
    out: FiguresOption = None,
    device: DeviceOption = None,
) -> None:
    """Run the open-set protocol: train on random sets of known classes, and test on all."""
    import numpy as np

    from pyzsl._io.labelled import read_labelled
    from pyzsl._io.reading import file_context
    from pyzsl.metrics.openset import NAMES
    from pyzsl.report._tables import mean_of, scores_table, show

    model = recognizer(None, false_rejection, seed=seed, epochs=epochs, device=device)
    source = read_labelled(data, splits)
    samples, labels, rows, test, *_ = source = source if len(source.test) else source.split()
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
        table = scores_table(cells, f"Percent: {over} of {count} known classes")
        if most := max(run.get("left_out", 0) for run in runs):
            table.caption = f"Left out: up to {most} samples that a split's model was trained on"
        show(table)
    if out is not None:
        _draw(model, source, runs, out)
