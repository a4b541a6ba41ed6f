"""What `train`, `evaluate` and `predict` do with `GCMCF` and `TFVAEGAN`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import pyzsl
from pyzsl._runtime.warn import warn
from pyzsl.cli import _options as common

if TYPE_CHECKING:
    import torch

    from pyzsl.zeroshot import ZeroShotModel

_METHODS = (
    "gcm-cf",
    "tf-vaegan",
    "f-vaegan-d2",
    "f-clswgan",
    "f-clswgan-decoder",
    "feedback-only",
    "transform-only",
    "critic-feedback",
    "two-stage-feedback",
)
# Samples on which an approximate mode is held to the exact one.
_CHECKED_ROWS = 256

_GateOption = Annotated[
    Literal["distance", "prototypes", "joint", "classifier", "discriminant"] | None,
    typer.Option(case_sensitive=False, help="In place of the model's own, and with no margin."),
]
BaselinesOption = Annotated[
    bool, typer.Option(help="Also score ESZSL and kernel-ridge prototypes.")
]
TransductiveOption = Annotated[
    bool, typer.Option("--transductive", help="Also learn from unlabelled unseen samples.")
]
UnlabeledOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Those samples, if not the dataset's unseen test ones."),
]
_AgreementOption = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE", help="Search faster, and keep this share of the exact labels, as 0.99."
    ),
]


@contextmanager
def _torchrun(device: str | None) -> Iterator[tuple["torch.device", int | None]]:
    """Joins the job that `torchrun` started, if there is one. Yields the device and the rank."""
    import torch
    import torch.distributed as dist

    from pyzsl._runtime.device import resolve

    place = resolve(device)
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield place, None
        return
    if place.type == "cuda":
        place = resolve(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(place)
    dist.init_process_group("nccl" if place.type == "cuda" else "gloo")
    try:
        yield place, dist.get_rank()
    finally:
        dist.destroy_process_group()


def read_unlabeled(
    data: Path, dataset: "pyzsl.Dataset", file: Path | None, table: common.Table
) -> Any:
    from pyzsl._io.columns import in_order
    from pyzsl._io.convert import as_matrix
    from pyzsl._io.feature_table import Known
    from pyzsl._io.reading import file_context
    from pyzsl._io.samples import load_samples
    from pyzsl.zeroshot import unseen_test_features

    width = dataset.features.shape[1]
    if file is None:
        with file_context(data):
            return unseen_test_features(dataset)
    with file_context(file):
        given = (
            load_samples(file, Known((width,), dataset.columns), table).tell(file).rows(slice(None))
        )
        samples = as_matrix("features", in_order("the table", given, dataset.columns))
        if samples.shape[1] != width:
            raise ValueError(f"has {samples.shape[1]} features in a sample, and {data} has {width}")
    return samples


def _show_training_scores(model: "ZeroShotModel") -> None:
    from pyzsl.report.tables import HELD_OUT, choice_sentence, method_title, scores_table, show
    from pyzsl.zeroshot import best_epoch

    state = model.state_
    title = method_title(state.provenance.method)
    if held_out := state.provenance.details["held_out"]:
        show(scores_table({title: held_out}, HELD_OUT))
    if choice := model.choice_:
        print(choice_sentence(choice))
    if "test_harmonic" in state.history:
        print("Published protocol: chosen on test data. The saved model is the last epoch's.")
        if state.fitted.inference.gate == "classifier":
            print("The discriminant gate stood in for the per-sample classifier.")
        show(scores_table({title: best_epoch(state.history)}, "Best test epoch, no margin"))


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
    transductive: TransductiveOption = False,
    unlabeled: UnlabeledOption = None,
    protocol: Annotated[
        Literal["validated", "published"],
        typer.Option(case_sensitive=False, help="published also prints the best test epoch."),
    ] = "validated",
    resume: common.ResumeOption = False,
    device: common.DeviceOption = None,
) -> "ZeroShotModel | None":
    from pyzsl._io.leaks import unmet_test_rows, warn_of_leaks
    from pyzsl._io.reading import file_context
    from pyzsl.zeroshot import model_of

    model = model_of(
        method, preset=preset, settings=common.settings_of(changes), seed=seed, epochs=epochs
    )
    common.check_settings(model)
    with _torchrun(device) as (place, rank):
        model.progress, model.device, model.distributed = True, place, rank is not None
        dataset = pyzsl.load_dataset(
            data, splits=splits, attributes=attributes, labels=labels, **table._asdict()
        )
        warn_of_leaks(data, dataset)
        extra = (
            read_unlabeled(data, dataset, unlabeled, table) if transductive or unlabeled else None
        )
        monitor = None
        if protocol == "published":
            rows = unmet_test_rows(dataset)
            if len(set(dataset.seen[dataset.labels[rows]])) < 2:
                raise ValueError(f"{data}: --protocol published needs seen and unseen test samples")
            monitor = dataset.features[rows], dataset.labels[rows]
        with file_context(data):
            model.fit(
                dataset.train_features,
                dataset.train_labels,
                dataset,
                unlabeled=extra,
                monitor=monitor,
                checkpoint=out,
                resume=resume,
            )
    return None if rank else model


def set_decision(
    model: "ZeroShotModel", folder: Path, gate: str | None, margin: float | None, rate: float | None
) -> float | None:
    """For this command only. Gives the threshold for rejection, if there is to be any."""
    from pyzsl._io.reading import file_context

    with file_context(folder):
        if gate is not None:
            model.set_gate(gate)
        if margin is not None:
            model.set_margin(margin)
        return None if rate is None else model.unknown_threshold(rate)


def evaluate(
    model: "ZeroShotModel",
    folder: common.ModelArgument,
    data: common.TestArgument,
    table: common.Table,
    splits: common.SplitsOption = None,
    labels: common.LabelsOption = None,
    train: common.TrainOption = None,
    include_training: common.IncludeTrainingOption = False,
    as_json: common.JsonOption = False,
    baselines: common.BaselinesOption = True,
    agreement: _AgreementOption = None,
    gate: _GateOption = None,
    margin: common.MarginOption = None,
    false_rejection: common.RejectionOption = None,
    tables: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the tables behind the scores here, as CSV."),
    ] = None,
) -> None:
    from pyzsl import zeroshot
    from pyzsl._io.reading import file_context
    from pyzsl.cli._splits import read_splits
    from pyzsl.report.predictions import write_frames
    from pyzsl.report.tables import evaluation_table, rejection_sentence, show

    mode = zeroshot.as_mode(agreement=agreement)
    set_decision(model, folder, gate, margin, false_rejection)
    state, absent = model.state_, "removed" if false_rejection is None else "any"
    if tables is not None:
        tables.mkdir(parents=True, exist_ok=True)
    state, own, test = read_splits(
        state, data, table, splits, labels, train, include_training, absent
    )
    if test is None:
        what = "held-out scores, and there are no test samples"
        common.refuse(what, gate=gate, agreement=agreement, margin=margin)
        common.refuse(what, false_rejection=false_rejection, tables=tables)
    with file_context(data):
        result, _ = zeroshot.evaluate(
            model.with_state(state),
            own,
            test,
            baselines=baselines,
            progress=True,
            mode=mode,
            false_rejection=false_rejection,
            tables=tables is not None,
        )
    if tables is not None:
        write_frames(tables, result.pop("tables"))
    if as_json:
        print(json.dumps(result, indent=2))
        return
    show(evaluation_table(result, state.provenance.method))
    if rejected := result.get("rejected"):
        print(rejection_sentence(rejected))
    if tables is not None:
        print(
            f"Calibration error: {result['calibration_error']:.1f}%. Wrote the tables to {tables}"
        )
    if search := result.get("search"):
        print(
            f"{search['agreement']:.2%} of the labels are exact on {search['samples']} samples "
            f"that tuning did not see. Chose {search['choice']}"
        )


def predict(
    model: "ZeroShotModel",
    folder: common.ModelArgument,
    samples: common.InputArgument,
    table: common.Table,
    out: common.TableOutOption,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Labels for each sample.")] = 1,
    precision: Annotated[
        Literal["float32", "bfloat16", "int8"],
        typer.Option(case_sensitive=False, help="Of the generator's product."),
    ] = "float32",
    shortlist: Annotated[
        int | None,
        typer.Option(
            min=2, max=2**20, metavar="N", help="Try only each sample's N likeliest classes."
        ),
    ] = None,
    agreement: _AgreementOption = None,
    gate: _GateOption = None,
    margin: common.MarginOption = None,
    false_rejection: common.RejectionOption = None,
) -> None:
    from pyzsl._io.reading import file_context
    from pyzsl._runtime.progress import track
    from pyzsl.cli._inputs import own_files, read_input
    from pyzsl.report.predictions import check_table_name, predictions_file
    from pyzsl.zeroshot import EXACT, as_mode, drawn_rows, unknown_scores

    limit = set_decision(model, folder, gate, margin, false_rejection)
    state, mode = model.state_, as_mode(precision, shortlist, agreement)
    check_table_name(out, samples, *own_files(state, folder))
    with file_context(folder):
        (predictor := state.fitted).check(mode)
    if top > len(predictor.classes):
        raise ValueError(f"--top is {top}, but {folder} has {len(predictor.classes)} classes")
    found = read_input(state, samples, table)
    names = found.names

    def block(start: int, count: int) -> "torch.Tensor":
        with file_context(samples):
            return state.features(found.rows(slice(start, start + count)), first_row=start)

    first = block(0, _CHECKED_ROWS)
    if mode != EXACT and top > predictor.listed:
        warn(f"--top above {predictor.listed} tries every class, in float32")
    elif mode.agreement is not None:
        with file_context(samples):
            predictor.meet(mode, len(names), lambda rows: drawn_rows(state, found.rows, rows))
        print(f"Chose {predictor.choice(mode.agreement)}")
    elif mode != EXACT and len(first := first[~first.isnan().any(1)]):
        print(
            f"On the first {len(first)} samples, {predictor.agreement(first, mode):.1%} of the "
            "labels are those of the exact search"
        )
    failures = rejections = 0
    with predictions_file(out, predictor.classes, top, limit) as write:
        for start in track(range(0, len(names), predictor.pace), "Predicting"):
            gated, labels, probabilities = predictor.ranked(
                x := block(start, predictor.pace), top, mode
            )
            scores = None if limit is None else unknown_scores(predictor, x, gated)
            write(names[start : start + predictor.pace], labels, probabilities, scores)
            failures += int((labels[:, 0] < 0).sum())
            if scores is not None and limit is not None:
                rejections += int((scores > limit).sum())
    if failures:
        warn(f"{samples}: {failures} samples hold NaN, and have no label")
    rejected = "" if limit is None else f"; {rejections} are of none of the classes"
    print(f"Wrote {len(names)} predictions to {out}{rejected}")


KIND = common.Kind("a zero-shot model", _METHODS, train, evaluate, predict, _show_training_scores)
