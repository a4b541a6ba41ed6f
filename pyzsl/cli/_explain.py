"""`pyzsl explain`, and what `train` and `evaluate` do with an explainer."""

import json
import warnings
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyzsl.cli._options import (
    BackboneOption,
    DeviceOption,
    ExplainerOption,
    InputArgument,
    ModelArgument,
    refuse,
)

if TYPE_CHECKING:
    from pyzsl import Explainer
    from pyzsl._core.estimator import Saved
    from pyzsl.zeroshot._estimator import Estimator

CaptionsOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="Explainer: COCO JSON, a table, or a folder with a split too."
    ),
]


class Variant(StrEnum):
    EXPLANATION = "explanation"
    EXPLANATION_LABEL = "explanation-label"
    EXPLANATION_DIS = "explanation-dis"
    DESCRIPTION = "description"
    DEFINITION = "definition"


class _Decoding(StrEnum):
    GREEDY = "greedy"
    BEAM = "beam"
    SAMPLE = "sample"


def _find_captions(data: Path, given: Path | None) -> Path:
    """By default, the file or folder named `captions` beside the features."""
    from pyzsl._io.captions import SUFFIXES
    from pyzsl._io.reading import file_named

    folder = data if data.is_dir() else data.parent
    found = given or file_named(folder, "captions", *SUFFIXES)
    if found is None and not (folder / "captions").is_dir():
        raise ValueError(f"{data}: an explainer needs captions; --captions names them")
    return found or folder / "captions"


def train(
    model: "Explainer",
    path: Path,
    files: dict[str, Path | None],
    captions: Path | None,
    classifier: Path | None,
    out: Path,
    resume: bool,
) -> None:
    import pyzsl
    from pyzsl._io.captions import with_caption_split
    from pyzsl._io.leaks import warn_of_leaks
    from pyzsl._io.reading import file_context
    from pyzsl.cli import _trained_on
    from pyzsl.zeroshot._estimator import Estimator

    data, captions = pyzsl.load_dataset(path, **files), _find_captions(path, captions)
    data, everything = with_caption_split(captions, data), pyzsl.load_captions(captions, data)
    warn_of_leaks(path, data)
    if len({data.labels[row] for row in data.train if everything[row]}) == len(data.attributes):
        model.settings = {"embed_classes": True, **(model.settings or {})}
    given = pyzsl.load(classifier, device=model.device) if classifier else None
    if classifier and not isinstance(given, Estimator):
        raise ValueError(f"--classifier must be a zero-shot model, and {classifier} is not")
    training = data.train_features, data.train_labels, [everything[row] for row in data.train]
    with file_context(path):
        model.fit(*training, attributes=data, classifier=given, checkpoint=out, resume=resume)
    zero_shot = model.classifier_
    assert zero_shot is not None
    both: list[Saved[Any]] = [model, zero_shot]
    for own in both[:1] if classifier else both:
        _trained_on.remember(own, out, data, {"path": path, "captions": captions} | files)
    if classifier:
        _trained_on.move(zero_shot, out, _trained_on.files(zero_shot, classifier))
    if (accuracy := model._record["classifier_accuracy"])["percent"] is not None:
        print("The classifier's accuracy is {percent:.1f}%, on {measured_on}".format_map(accuracy))


def evaluate(
    model: "Explainer",
    folder: Path,
    path: Path,
    splits: Path | None,
    captions: Path | None,
    meteor: bool,
    include_training: bool,
    as_json: bool,
) -> None:
    import pyzsl
    from pyzsl._io.captions import with_caption_split
    from pyzsl._io.columns import with_columns
    from pyzsl._io.reading import file_context
    from pyzsl.cli import _trained_on
    from pyzsl.metrics.meteor import check_meteor
    from pyzsl.report._tables import scores_table, show
    from pyzsl.zeroshot._evaluate import model_rows

    if meteor:
        check_meteor()
    data, noted = pyzsl.load_dataset(path, splits=splits), _trained_on.files(model, folder)
    if captions is None and "captions" in noted and noted["path"].resolve() == path.resolve():
        captions = noted["captions"]
    captions = _find_captions(path, captions)
    data, everything = with_caption_split(captions, data), pyzsl.load_captions(captions, data)
    _trained_on.recognise(model, folder, data)
    if (classifier := model.classifier_) is not None:
        _trained_on.recognise(classifier, folder, data)
    rows = data.test if len(data.test) or not include_training else data.train
    classes, labels = model._trained.classes, data.labels[rows]
    with file_context(path):
        if not any(sentences := [everything[row] for row in rows]):
            raise ValueError("the dataset has no test sample with a caption")
        if classes.is_named:
            labels = classes.labels(model_rows(classes, data, rows))
        features = with_columns(data.features[rows], data._columns)
        pictures = None if data.pictures is None else data.pictures[rows]
        options = meteor, "greedy", include_training
        result = model._evaluate(features, labels, sentences, pictures, *options, progress=True)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        count = sum(map(bool, sentences)) - int(result.get("left_out") or 0)
        show(scores_table({model.variant: result}, f"On {count} test samples"))


def open_pair(
    folder: Path, explainer: Path | None, device: str | None
) -> "tuple[Estimator | None, Explainer | None]":
    """The zero-shot model and the explainer, of which one may be missing."""
    import pyzsl

    model = pyzsl.load(folder, device=device)
    other = pyzsl.load(explainer, device=device) if explainer else None
    if isinstance(model, pyzsl.OpenSetRecognizer):
        raise ValueError(
            f"{folder}: an open-set model has no attributes or sentences to explain by"
        )
    if isinstance(model, pyzsl.Explainer):
        refuse("a model that is an explainer", explainer=explainer)
        return model.classifier_, model
    if explainer and not isinstance(other, pyzsl.Explainer):
        raise ValueError(f"{explainer}: is not an explainer")
    return model, other


def explain(
    model: ModelArgument,
    samples: InputArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write a table, in place of printing.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    explainer: ExplainerOption = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Attributes in a contrast.")] = 5,
    decoding: Annotated[
        _Decoding, typer.Option(case_sensitive=False, help="How sentences are found.")
    ] = _Decoding.GREEDY,
    backbone: BackboneOption = None,
    device: DeviceOption = None,
) -> None:
    """Label samples, and say why: the gate's decision, the runner-up, a contrast and a sentence."""
    from pyzsl._io.reading import file_context
    from pyzsl._runtime.progress import track
    from pyzsl.cli._inputs import read_input
    from pyzsl.cli._trained_on import kept_files
    from pyzsl.explain._reasons import Reasoner
    from pyzsl.report import _explanations as written
    from pyzsl.report._predictions import check_table_name

    with file_context(explainer or model):
        reasoner = Reasoner(*open_pair(model, explainer, device), top, decoding.value)
    if out is not None:
        refuse("--out", json=as_json)
        check_table_name(out, samples, *kept_files(reasoner.source, model))
    found = read_input(source := reasoner.source, samples, source._width, backbone, device)
    names, reasons = found.names, []
    with file_context(samples):
        for start in track(range(0, len(names), reasoner.pace), "Explaining"):
            block = found.rows(slice(start, start + reasoner.pace))
            reasons += reasoner.reasons(source._samples(block, allow_nan=True, first_row=start))
    if failures := reasons.count(None):
        warnings.warn(f"{samples}: {failures} samples hold NaN, and have no label", stacklevel=1)
    if out is not None:
        written.write_table(out, names, reasons)
        print(f"Wrote {len(reasons)} explanations to {out}")
    elif as_json:
        print(written.as_json(names, reasons))
    else:
        print(*map(written.as_paragraph, names, reasons), sep="\n\n")
