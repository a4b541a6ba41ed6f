"""`pyzsl explain` and `report`, and what `train`, `evaluate` and `predict` do with an explainer."""

import json
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import pyzsl
from pyzsl._runtime.warn import warn
from pyzsl.cli import _options as common
from pyzsl.cli import _zeroshot

if TYPE_CHECKING:
    from pyzsl.cli._inputs import State
    from pyzsl.zeroshot import ZeroShotModel

_Variant = Literal[
    "grounded", "explanation", "explanation-label", "explanation-dis", "description", "definition"
]
_CaptionsOption = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="Explainer: COCO JSON, a table, or a folder with a split too."
    ),
]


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
    method: str,
    data: common.DataArgument,
    table: common.Table,
    out: common.ModelOutOption,
    preset: common.PresetOption = "fast",
    changes: common.SetOption = None,
    splits: common.SplitsOption = None,
    attributes: common.AttributesOption = None,
    labels: common.LabelsOption = None,
    seed: common.SeedOption = 0,
    epochs: common.EpochsOption = None,
    captions: _CaptionsOption = None,
    variant: Annotated[
        _Variant | None,
        typer.Option(case_sensitive=False, help="Explainer: its kind. By default, grounded."),
    ] = None,
    classifier: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="Explainer: a zero-shot model, in place of a new one."),
    ] = None,
    resume: common.ResumeOption = False,
    device: common.DeviceOption = None,
) -> "pyzsl.Explainer":
    from pyzsl._io.captions import with_caption_split
    from pyzsl._io.leaks import warn_of_leaks
    from pyzsl._io.load import noting_files
    from pyzsl._io.reading import file_context
    from pyzsl.zeroshot import ZeroShotModel

    common.refuse_torchrun(f"--method {method}")
    variant = variant or "grounded"
    model = pyzsl.Explainer(variant=variant, preset=preset, seed=seed, epochs=epochs, device=device)
    model.settings, model.progress = common.settings_of(changes), True
    common.check_settings(model)
    dataset = pyzsl.load_dataset(
        data, splits=splits, attributes=attributes, labels=labels, **table._asdict()
    )
    captions = _find_captions(data, captions)
    everything = pyzsl.load_captions(captions, dataset)
    dataset = noting_files(with_caption_split(captions, dataset), captions=captions)
    warn_of_leaks(data, dataset)
    if len({dataset.labels[row] for row in dataset.train if everything[row]}) == len(dataset.seen):
        model.settings = {"embed_classes": True, **(model.settings or {})}
    given = pyzsl.load(classifier, device=device) if classifier else None
    if classifier and not isinstance(given, ZeroShotModel):
        raise ValueError(f"--classifier must be a zero-shot model, and {classifier} is not")
    with file_context(data):
        model.fit(
            dataset.train_features,
            dataset.train_labels,
            [everything[row] for row in dataset.train],
            attributes=dataset,
            classifier=given,
            checkpoint=out,
            resume=resume,
        )
    return model


def _summarise(model: "pyzsl.Explainer") -> None:
    if (accuracy := model.state_.provenance.details["classifier_accuracy"])["percent"] is not None:
        print("The classifier's accuracy is {percent:.1f}%, on {measured_on}".format_map(accuracy))


def _recognised(state: "State", data: "pyzsl.Dataset") -> "State":
    """Gives a model without fingerprints those of its training set, which may be `data`'s."""
    from pyzsl._io.leaks import known_by
    from pyzsl.cli._inputs import load_training_set, may_be_training_set

    if state.has_fingerprints or state.provenance.trained_on.sha256 is None:
        return state
    if not (own := data if may_be_training_set(state, data) else load_training_set(state)):
        return state
    pictures = None if own.pictures is None else own.pictures[own.train]
    x = state.features(own.rows(own.train)).numpy()
    return state.with_fingerprints(known_by(x, own.train_labels, pictures))


def evaluate(
    model: "pyzsl.Explainer",
    data: common.TestArgument,
    table: common.Table,
    splits: common.SplitsOption = None,
    include_training: common.IncludeTrainingOption = False,
    as_json: common.JsonOption = False,
    baselines: common.BaselinesOption = True,
    captions: _CaptionsOption = None,
    meteor: Annotated[bool, typer.Option("--meteor", help="Explainer: add METEOR.")] = False,
) -> None:
    from pyzsl._io.captions import with_caption_split
    from pyzsl._io.reading import file_context
    from pyzsl.metrics.meteor import check_meteor
    from pyzsl.report.tables import sentences_table, show

    if meteor:
        check_meteor()
    dataset, noted = (
        pyzsl.load_dataset(data, splits=splits, **table._asdict()),
        model.state_.provenance.trained_on,
    )
    if captions is None and noted.files.get("path") == data.resolve():
        captions = noted.files.get("captions")
    captions = _find_captions(data, captions)
    everything = pyzsl.load_captions(captions, dataset)
    dataset = with_caption_split(captions, dataset)
    state = _recognised(model.state_, dataset)
    if (classifier := model.classifier_) is not None:
        own = _recognised(classifier.state_, dataset)
        state = replace(state, fitted=state.fitted.with_classifier(own))
    rows = dataset.test if len(dataset.test) or not include_training else dataset.train
    classes, labels = state.fitted.classes, dataset.labels[rows]
    with file_context(data):
        if not any(sentences := [everything[row] for row in rows]):
            raise ValueError("the dataset has no test sample with a caption")
        result = model.with_state(state).evaluate(
            dataset.rows(rows),
            classes.labels(classes.rows_in(dataset, rows)) if classes.is_named else labels,
            sentences,
            meteor=meteor,
            baselines=baselines,
            include_training=include_training,
            progress=True,
            pictures=None if dataset.pictures is None else dataset.pictures[rows],
        )
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        count = sum(map(bool, sentences)) - int(result.get("left_out") or 0)
        columns = {model.variant: result, **result.get("baselines", {})}
        show(sentences_table(columns, f"On {count} test samples"))


@wraps(_zeroshot.predict)
def predict(model: Any, folder: Path, **options: Any) -> None:
    if (classifier := model.classifier_) is None:
        raise ValueError(f"{folder}: this explainer has no zero-shot model; use `pyzsl explain`")
    _zeroshot.predict(classifier, folder, **options)


def _open_pair(
    folder: Path, explainer: Path | None, device: str | None, backbone: str | None
) -> "tuple[ZeroShotModel | None, pyzsl.Explainer | None]":
    """The zero-shot model and the explainer, of which one may be missing."""
    from pyzsl.zeroshot import ZeroShotModel

    model = pyzsl.load(folder, device=device, backbone=backbone)
    other = pyzsl.load(explainer, device=device) if explainer else None
    if isinstance(model, pyzsl.Explainer):
        common.refuse("a model that is an explainer", explainer=explainer)
        return model.classifier_, model
    if not isinstance(model, ZeroShotModel):
        kind = model.state_.provenance.method
        raise ValueError(f"{folder}: an {kind} model has no attributes or sentences to explain by")
    if not isinstance(other, pyzsl.Explainer | None):
        raise ValueError(f"{explainer}: is not an explainer")
    return model, other


@common.reads_tables
def explain(
    model: common.ModelArgument,
    samples: common.InputArgument,
    table: common.Table,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write a table, in place of printing.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    explainer: common.ExplainerOption = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Attributes in a contrast.")] = 5,
    decoding: Annotated[
        Literal["search", "greedy", "beam", "sample"] | None,
        typer.Option(case_sensitive=False, help="How sentences are found. By default, as trained."),
    ] = None,
    margin: common.MarginOption = None,
    false_rejection: common.RejectionOption = None,
    backbone: common.BackboneOption = None,
    device: common.DeviceOption = None,
) -> None:
    """Label samples, and say why: the gate's decision, the runner-up, a contrast and a sentence."""
    from pyzsl._io.reading import file_context
    from pyzsl._runtime.progress import track
    from pyzsl.cli._inputs import own_files, read_input
    from pyzsl.explain import Reasoner
    from pyzsl.report import predictions

    with file_context(explainer or model):
        (own, other), limit = _open_pair(model, explainer, device, backbone), None
    if own is None:
        what = "an explainer without a zero-shot model"
        common.refuse(what, margin=margin, false_rejection=false_rejection)
    else:
        limit = _zeroshot.set_decision(own, model, None, margin, false_rejection)
    with file_context(explainer or model):
        reasoner = Reasoner(own, other, top, decoding, limit)
    if out is not None:
        common.refuse("--out", json=as_json)
        predictions.check_table_name(out, samples, *own_files(reasoner.source, model))
    found = read_input(reasoner.source, samples, table)
    names, reasons = found.names, []
    with file_context(samples):
        for start in track(range(0, len(names), reasoner.pace), "Explaining"):
            block = found.rows(slice(start, start + reasoner.pace))
            reasons += reasoner.reasons(reasoner.source.features(block, first_row=start))
    if failures := reasons.count(None):
        warn(f"{samples}: {failures} samples hold NaN, and have no label")
    if out is not None:
        predictions.write_reasons(out, names, reasons)
        print(f"Wrote {len(reasons)} explanations to {out}")
    elif as_json:
        print(predictions.reasons_as_json(names, reasons))
    else:
        print(*map(predictions.as_paragraph, names, reasons), sep="\n\n")


@common.reads_tables
def report(
    model: common.ModelArgument,
    data: common.TestArgument,
    table: common.Table,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    splits: common.SplitsOption = None,
    labels: common.LabelsOption = None,
    train: common.TrainOption = None,
    include_training: common.IncludeTrainingOption = False,
    explainer: common.ExplainerOption = None,
    baselines: _zeroshot.BaselinesOption = True,
    margin: common.MarginOption = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each chart here, as a file.")
    ] = None,
    kind: Annotated[
        Literal["svg", "pdf", "png"] | None,
        typer.Option("--format", case_sensitive=False, help="Of those files. By default, svg."),
    ] = None,
    backbone: common.BackboneOption = None,
    device: common.DeviceOption = None,
) -> None:
    """Write one self-contained page on how a zero-shot model does, and why."""
    from pyzsl._io.reading import file_context
    from pyzsl.cli._splits import read_splits
    from pyzsl.report.figures import save_figure
    from pyzsl.report.page import write_report

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"{out}: --out is a page, whose name must end in .html")
    if figures is None:
        common.refuse("a report without --figures", format=kind)
    else:
        figures.mkdir(parents=True, exist_ok=True)
    loaded, other = _open_pair(model, explainer, device, backbone)
    if loaded is None:
        raise ValueError(f"{model}: a report needs a zero-shot model, and this explainer has none")
    _zeroshot.set_decision(loaded, model, None, margin, None)
    state, own, test = read_splits(
        loaded.state_, data, table, splits, labels, train, include_training
    )
    if test is None:
        common.refuse("held-out scores, and there are no test samples", margin=margin)
    with file_context(data):
        charts = write_report(
            out,
            loaded.with_state(state),
            other,
            own,
            test,
            title=f"{model} on {data}",
            baselines=baselines,
        )
    print(f"Wrote {out}")
    if figures is not None:
        for name, chart in charts.items():
            save_figure(chart, figures / f"{name}.{kind or 'svg'}")
        print(f"Wrote {len(charts)} figures to {figures}")


KIND = common.Kind("an explainer", ("explainer",), train, evaluate, predict, _summarise)
