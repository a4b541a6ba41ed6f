"""`pyzsl evaluate` and `predict`."""

import json
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pyzsl.cli import _openset
from pyzsl.cli._options import (
    DataArgument,
    DeviceOption,
    JsonOption,
    ModelArgument,
    RejectionOption,
    Rule,
    RuleOption,
    SplitsOption,
    refuse,
)

if TYPE_CHECKING:
    from torch import Tensor

    from pyzsl import OpenSetRecognizer
    from pyzsl.zeroshot._estimator import Estimator

# Samples on which an approximate mode is held to the exact one.
_CHECKED_ROWS = 256


class _Gate(StrEnum):
    DISTANCE = "distance"
    JOINT = "joint"
    CLASSIFIER = "classifier"
    DISCRIMINANT = "discriminant"


_GateOption = Annotated[
    _Gate | None,
    typer.Option(case_sensitive=False, help="In place of the model's own, and with no margin."),
]


class _Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


def _open(
    folder: Path, device: str | None, gate: _Gate | None, rule: Rule | None, rate: float | None
) -> "Estimator | OpenSetRecognizer":
    import pyzsl
    from pyzsl.data._reading import blaming

    model: Estimator | OpenSetRecognizer = pyzsl.load(folder, device=device)
    if isinstance(model, pyzsl.OpenSetRecognizer):
        refuse("an open-set model", gate=gate)
        return _openset.deciding(model, rule, rate)
    refuse("a zero-shot model", rule=rule, false_rejection=rate)
    with blaming(folder):
        return model if gate is None else model.set_gate(gate.value)


def evaluate(
    model: ModelArgument,
    data: DataArgument,
    splits: SplitsOption = None,
    as_json: JsonOption = False,
    baselines: Annotated[
        bool, typer.Option(help="Also score ESZSL and kernel-ridge prototypes, or the other rules.")
    ] = True,
    out: _openset.FiguresOption = None,
    gate: _GateOption = None,
    rule: RuleOption = None,
    false_rejection: RejectionOption = None,
    device: DeviceOption = None,
) -> None:
    """Score a model on a dataset's test samples, in percent."""
    import pyzsl
    from pyzsl.data._reading import blaming
    from pyzsl.report._tables import evaluation_table, show

    loaded = _open(model, device, gate, rule, false_rejection)
    if isinstance(loaded, pyzsl.OpenSetRecognizer):
        _openset.evaluate(loaded, data, splits, baselines, as_json, out)
        return
    refuse("a zero-shot model", out=out)
    dataset = pyzsl.load_dataset(data, splits=splits)
    with blaming(data):
        result = pyzsl.evaluate(loaded, dataset, baselines=baselines, progress=True)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        show(evaluation_table(result, loaded._method))


def predict(
    model: ModelArgument,
    samples: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="Features: .npy, .npz, .mat or a dataset's folder."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The table to write.")],
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Labels for each sample.")] = 1,
    precision: Annotated[
        _Precision, typer.Option(case_sensitive=False, help="Of the generator's product.")
    ] = _Precision.FLOAT32,
    shortlist: Annotated[
        int | None,
        typer.Option(
            min=2, max=2**20, metavar="N", help="Try only each sample's N likeliest classes."
        ),
    ] = None,
    gate: _GateOption = None,
    rule: RuleOption = None,
    false_rejection: RejectionOption = None,
    device: DeviceOption = None,
) -> None:
    """Label samples, and write a row for each."""
    from pyzsl import OpenSetRecognizer
    from pyzsl._progress import track
    from pyzsl.data._reading import blaming
    from pyzsl.data._samples import read_samples
    from pyzsl.report._predictions import predictions_file
    from pyzsl.zeroshot._estimator import as_mode
    from pyzsl.zeroshot._predictor import EXACT

    if out.name.lower().endswith((".npy", ".npz", ".mat", ".safetensors", ".gz", ".bin", "ubyte")):
        raise ValueError(f"{out}: --out is a CSV table, and would replace data or a model here")
    if out.is_dir():
        raise IsADirectoryError(f"{out}: is a folder, and --out is a CSV table")
    loaded = _open(model, device, gate, rule, false_rejection)
    if isinstance(loaded, OpenSetRecognizer):
        inexact = precision is not _Precision.FLOAT32
        refuse("an open-set model", top=top > 1, precision=inexact, shortlist=shortlist)
        _openset.predict(loaded, samples, out)
        return
    mode = as_mode(precision.value, shortlist)
    predictor = loaded._predictor
    with blaming(model):
        predictor.check(mode)
    if top > len(predictor.classes):
        raise ValueError(f"--top is {top}, but {model} has {len(predictor.classes)} classes")
    features, names = read_samples(samples, width=predictor.model.architecture.feature_size)

    def block(start: int, count: int) -> "Tensor":
        with blaming(samples):
            return loaded._samples(features[start : start + count], first_row=start)

    first = block(0, _CHECKED_ROWS)
    if mode != EXACT and top > predictor.listed:
        message = f"--top above {predictor.listed} tries every class, in float32"
        warnings.warn(message, stacklevel=1)
    elif mode != EXACT:
        print(
            f"On the first {len(first)} samples, {predictor.agreement(first, mode):.1%} of the "
            "labels are those of the exact search"
        )
    failures = 0
    with predictions_file(out, predictor.classes, top) as write:
        for start in track(range(0, len(features), predictor.pace), "Predicting"):
            labels, probabilities = predictor.top(block(start, predictor.pace), top, mode)
            write(names[start : start + predictor.pace], labels, probabilities)
            failures += int((labels[:, 0] < 0).sum())
    if failures:
        warnings.warn(f"{samples}: {failures} samples hold NaN, and have no label", stacklevel=1)
    print(f"Wrote {len(features)} predictions to {out}")
