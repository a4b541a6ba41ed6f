"""`pyzsl evaluate` and `predict`."""

import json
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pyzsl.cli import _explain, _openset
from pyzsl.cli._options import (
    BackboneOption,
    DeviceOption,
    IncludeTrainingOption,
    InputArgument,
    JsonOption,
    LabelsOption,
    ModelArgument,
    RejectionOption,
    Rule,
    RuleOption,
    SplitsOption,
    TestArgument,
    TrainOption,
    refuse,
)

if TYPE_CHECKING:
    from torch import Tensor

    from pyzsl import Explainer, OpenSetRecognizer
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


_AgreementOption = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE", help="Search faster, and keep this share of the exact labels, as 0.99."
    ),
]


class _Precision(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


def _configured(
    model: "Estimator | OpenSetRecognizer | Explainer",
    folder: Path,
    gate: _Gate | None,
    rule: Rule | None,
    rate: float | None,
) -> "Estimator | OpenSetRecognizer":
    """An explainer stands for its zero-shot classifier."""
    import pyzsl
    from pyzsl._io.reading import file_context

    if isinstance(model, pyzsl.OpenSetRecognizer):
        refuse("an open-set model", gate=gate)
        return _openset.deciding(model, rule, rate)
    refuse("a zero-shot model", rule=rule, false_rejection=rate)
    found = model.classifier_ if isinstance(model, pyzsl.Explainer) else model
    if found is None:
        raise ValueError(f"{folder}: this explainer has no zero-shot model; use `pyzsl explain`")
    with file_context(folder):
        return found if gate is None else found.set_gate(gate.value)


def evaluate(
    model: ModelArgument,
    data: TestArgument,
    splits: SplitsOption = None,
    labels: LabelsOption = None,
    train: TrainOption = None,
    include_training: IncludeTrainingOption = False,
    as_json: JsonOption = False,
    baselines: Annotated[
        bool, typer.Option(help="Also score ESZSL and kernel-ridge prototypes, or the other rules.")
    ] = True,
    out: _openset.FiguresOption = None,
    agreement: _AgreementOption = None,
    gate: _GateOption = None,
    rule: RuleOption = None,
    false_rejection: RejectionOption = None,
    captions: _explain.CaptionsOption = None,
    meteor: Annotated[bool, typer.Option("--meteor", help="Explainer: add METEOR.")] = False,
    backbone: BackboneOption = None,
    device: DeviceOption = None,
) -> None:
    """Score a model on test samples, in percent. Without any, show its held-out scores."""
    import pyzsl
    from pyzsl._io.reading import file_context
    from pyzsl.cli._inputs import Sources, read_parts
    from pyzsl.report._tables import evaluation_table, show
    from pyzsl.zeroshot import _evaluate
    from pyzsl.zeroshot._estimator import as_mode

    mode = as_mode(agreement=agreement)
    loaded, sources = (
        pyzsl.load(model, device=device),
        Sources(splits, labels, train, backbone, device),
    )
    if isinstance(loaded, pyzsl.Explainer):
        refuse(
            "an explainer",
            out=out,
            agreement=agreement,
            gate=gate,
            rule=rule,
            false_rejection=false_rejection,
            labels=labels,
            train=train,
            backbone=backbone,
        )
        _explain.evaluate(loaded, model, data, splits, captions, meteor, include_training, as_json)
        return
    refuse("a model that is no explainer", captions=captions, meteor=meteor)
    loaded = _configured(loaded, model, gate, rule, false_rejection)
    if isinstance(loaded, pyzsl.OpenSetRecognizer):
        refuse("an open-set model", labels=labels, train=train, agreement=agreement)
        _openset.evaluate(loaded, data, sources, baselines, include_training, as_json, out)
        return
    refuse("a zero-shot model", out=out)
    parts = read_parts(loaded, model, data, sources, include_training)
    if parts[1] is None:
        refuse("held-out scores, and there are no test samples", gate=gate, agreement=agreement)
    with file_context(data):
        result, _ = _evaluate.evaluate(
            loaded, *parts, baselines=baselines, progress=True, mode=mode
        )
    if as_json:
        print(json.dumps(result, indent=2))
        return
    show(evaluation_table(result, loaded._method))
    if search := result.get("search"):
        print(
            f"{search['agreement']:.2%} of the labels are exact on {search['samples']} samples "
            f"that tuning did not see. Chose {search['choice']}"
        )


def predict(
    model: ModelArgument,
    samples: InputArgument,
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
    agreement: _AgreementOption = None,
    gate: _GateOption = None,
    rule: RuleOption = None,
    false_rejection: RejectionOption = None,
    backbone: BackboneOption = None,
    device: DeviceOption = None,
) -> None:
    """Label samples, and write a row for each."""
    from pyzsl import OpenSetRecognizer, load
    from pyzsl._io.reading import file_context
    from pyzsl._runtime.progress import track
    from pyzsl.cli._inputs import read_input
    from pyzsl.cli._trained_on import kept_files
    from pyzsl.report._predictions import check_table_name, predictions_file
    from pyzsl.zeroshot._estimator import as_mode
    from pyzsl.zeroshot._predictor import EXACT

    loaded = _configured(load(model, device=device), model, gate, rule, false_rejection)
    check_table_name(out, samples, *kept_files(loaded, model))
    if isinstance(loaded, OpenSetRecognizer):
        inexact = precision is not _Precision.FLOAT32
        refuse(
            "an open-set model",
            top=top > 1,
            precision=inexact,
            shortlist=shortlist,
            agreement=agreement,
        )
        _openset.predict(loaded, samples, out, backbone, device)
        return
    mode = as_mode(precision.value, shortlist, agreement)
    predictor = loaded._predictor
    with file_context(model):
        predictor.check(mode)
    if top > len(predictor.classes):
        raise ValueError(f"--top is {top}, but {model} has {len(predictor.classes)} classes")
    found = read_input(loaded, samples, loaded._width, backbone, device)
    names = found.names

    def block(start: int, count: int) -> "Tensor":
        with file_context(samples):
            return loaded._samples(found.rows(slice(start, start + count)), first_row=start)

    first = block(0, _CHECKED_ROWS)
    if mode != EXACT and top > predictor.listed:
        message = f"--top above {predictor.listed} tries every class, in float32"
        warnings.warn(message, stacklevel=1)
    elif mode.agreement is not None:
        with file_context(samples):
            loaded._meet(mode, len(names), found.rows)
        print(f"Chose {predictor.choice(mode.agreement)}")
    elif mode != EXACT and len(first := first[~first.isnan().any(1)]):
        print(
            f"On the first {len(first)} samples, {predictor.agreement(first, mode):.1%} of the "
            "labels are those of the exact search"
        )
    failures = 0
    with predictions_file(out, predictor.classes, top) as write:
        for start in track(range(0, len(names), predictor.pace), "Predicting"):
            labels, probabilities = predictor.top(block(start, predictor.pace), top, mode)
            write(names[start : start + predictor.pace], labels, probabilities)
            failures += int((labels[:, 0] < 0).sum())
    if failures:
        warnings.warn(f"{samples}: {failures} samples hold NaN, and have no label", stacklevel=1)
    print(f"Wrote {len(names)} predictions to {out}")
