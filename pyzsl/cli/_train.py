"""`pyzsl train`, and `pyzsl history` for what it recorded."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pyzsl.cli import _explain, _openset
from pyzsl.cli._options import (
    DataArgument,
    DeviceOption,
    EpochsOption,
    LabelsOption,
    ModelArgument,
    RejectionOption,
    RuleOption,
    SeedOption,
    SplitsOption,
    refuse,
)

if TYPE_CHECKING:
    from pyzsl import Dataset
    from pyzsl._core.estimator import Saved
    from pyzsl.zeroshot._estimator import Estimator
    from pyzsl.zeroshot._fit import Watch


class _Method(StrEnum):
    GCM_CF = "gcm-cf"
    TF_VAEGAN = "tf-vaegan"
    F_VAEGAN_D2 = "f-vaegan-d2"
    F_CLSWGAN = "f-clswgan"
    F_CLSWGAN_DECODER = "f-clswgan-decoder"
    FEEDBACK_ONLY = "feedback-only"
    TRANSFORM_ONLY = "transform-only"
    CRITIC_FEEDBACK = "critic-feedback"
    TWO_STAGE_FEEDBACK = "two-stage-feedback"
    OPEN_SET = "open-set"
    EXPLAINER = "explainer"


class _Preset(StrEnum):
    FAST = "fast"
    CUB = "cub"
    AWA2 = "awa2"
    SUN = "sun"
    FLO = "flo"
    APY = "apy"


class _Protocol(StrEnum):
    VALIDATED = "validated"
    PUBLISHED = "published"


def _settings(pairs: list[str]) -> dict[str, Any]:
    """A value is JSON, or else a word."""
    settings = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.lower().partition("="))
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {pair!r}")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        settings[name.replace("-", "_")] = value
    return settings


def _check(settings: Callable[[], object]) -> None:
    try:
        settings()
    except TypeError as error:
        raise ValueError(error) from None


def _unlabeled(data: Path, dataset: "Dataset", file: Path | None) -> Any:
    from pyzsl._io.columns import in_order
    from pyzsl._io.convert import as_matrix
    from pyzsl._io.reading import file_context
    from pyzsl._io.samples import read_samples

    width = dataset.features.shape[1]
    if file is None:
        rows = dataset.test[~dataset.seen[dataset.test_labels]]
        if not len(rows):
            raise ValueError(f"{data}: has no test sample of an unseen class; give --unlabeled")
        return dataset.features[rows]
    with file_context(file):
        given = read_samples(file, width=width, columns=dataset._columns).rows(slice(None))
        samples = as_matrix("features", in_order("the table", given, dataset._columns))
        if samples.shape[1] != width:
            raise ValueError(f"has {samples.shape[1]} features in a sample, and {data} has {width}")
    return samples


def _test_scores(data: Path, dataset: "Dataset") -> "Watch":
    import torch

    from pyzsl._io.leaks import overlap_of
    from pyzsl.zeroshot._protocol import best_scores

    rows = dataset.test[~overlap_of(dataset).met]
    x, labels = dataset.features[rows], dataset.labels[rows]
    if len(set(dataset.seen[labels])) < 2:
        raise ValueError(f"{data}: --protocol published needs seen and unseen test samples")
    return partial(best_scores, torch.tensor(x), torch.tensor(labels))


def _report(model: "Estimator") -> None:
    from pyzsl.report._tables import HELD_OUT, method_title, scores_table, show
    from pyzsl.zeroshot._protocol import best_of

    title = method_title(model._method)
    if held_out := model._record["held_out"]:
        show(scores_table({title: held_out}, HELD_OUT))
    if "test_harmonic" in (losses := model._current.history):
        print("Published protocol: chosen on test data. The saved model is the last epoch's.")
        if model._predictor.how.gate == "classifier":
            print("The discriminant gate stood in for the per-sample classifier.")
        show(scores_table({title: best_of(losses)}, "Best test epoch, no margin"))


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("pyzsl: interrupted; the same command with --resume goes on", file=sys.stderr)
        raise


def _save(model: "Saved[Any]", out: Path) -> None:
    from pyzsl._core import checkpoint

    model.save(out)
    (out / checkpoint.FILE).unlink(missing_ok=True)
    print(f"Saved the model in {out}")


def train(
    data: DataArgument,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The folder to save the model in.")],
    method: Annotated[
        _Method, typer.Option(case_sensitive=False, help="The model to train.")
    ] = _Method.GCM_CF,
    preset: Annotated[
        _Preset,
        typer.Option(case_sensitive=False, help="Ours, or a dataset's published settings."),
    ] = _Preset.FAST,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Changes a setting; may be repeated."),
    ] = None,
    splits: SplitsOption = None,
    attributes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An attribute table, if DATA is features alone."),
    ] = None,
    labels: LabelsOption = None,
    seed: SeedOption = 0,
    epochs: EpochsOption = None,
    transductive: Annotated[
        bool, typer.Option("--transductive", help="Also learn from unlabelled unseen samples.")
    ] = False,
    unlabeled: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Those samples, if not the dataset's unseen test ones."),
    ] = None,
    protocol: Annotated[
        _Protocol,
        typer.Option(case_sensitive=False, help="published also prints the best test epoch."),
    ] = _Protocol.VALIDATED,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint in MODEL.")
    ] = False,
    known: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="Open set: train on these classes alone."),
    ] = None,
    rule: RuleOption = None,
    false_rejection: RejectionOption = None,
    captions: _explain.CaptionsOption = None,
    variant: Annotated[
        _explain.Variant | None, typer.Option(case_sensitive=False, help="Explainer: its kind.")
    ] = None,
    classifier: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="Explainer: a zero-shot model, in place of a new one."),
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Train a model on a dataset's training samples.

    Under `torchrun -m pyzsl train`, the processes share each batch and the first saves the model.
    """
    from pyzsl import Explainer, load_dataset
    from pyzsl._core import checkpoint
    from pyzsl._core.storage import MODEL_FILE
    from pyzsl._io.leaks import warn_of_leaks
    from pyzsl._io.reading import file_context
    from pyzsl.cli._torchrun import joined
    from pyzsl.cli._trained_on import remember
    from pyzsl.zeroshot._methods import estimator

    if resume and (out / MODEL_FILE).exists() and not (out / checkpoint.FILE).exists():
        raise ValueError(f"{out}: holds a finished model and nothing to resume")
    title, files = (
        f"--method {method}",
        {"splits": splits, "attributes": attributes, "labels": labels},
    )
    if method is not _Method.OPEN_SET:
        refuse(title, known=known, rule=rule, false_rejection=false_rejection)
    if method is not _Method.EXPLAINER:
        refuse(title, captions=captions, variant=variant, classifier=classifier)
    if method in (_Method.OPEN_SET, _Method.EXPLAINER):
        published = protocol is not _Protocol.VALIDATED
        refuse(title, transductive=transductive, unlabeled=unlabeled, protocol=published)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ValueError(f"{title} trains in one process; run it without torchrun")
    arguments: dict[str, Any] = {"seed": seed, "epochs": epochs, "device": device}
    if method is _Method.OPEN_SET:
        fast = preset is _Preset.FAST
        refuse(title, preset=not fast, set=changes or None, attributes=attributes, labels=labels)
        recognizer = _openset.recognizer(rule, false_rejection, **arguments)
        with _resumable():
            _openset.train(recognizer, data, splits, known, out, resume)
        _save(recognizer, out)
        return
    arguments |= {"preset": preset.value, "settings": _settings(changes or []), "progress": True}
    if method is _Method.EXPLAINER:
        explainer = Explainer(variant=(variant or _explain.Variant.EXPLANATION).value, **arguments)
        _check(explainer._recipe)
        with _resumable():
            _explain.train(explainer, data, files, captions, classifier, out, resume)
        _save(explainer, out)
        return
    with joined(device) as job:
        model = estimator(
            method.value, **arguments | {"device": job.device}, distributed=job.distributed
        )
        _check(model._recipes)
        dataset = load_dataset(data, **files)
        warn_of_leaks(data, dataset)
        extra = _unlabeled(data, dataset, unlabeled) if transductive or unlabeled else None
        watch = _test_scores(data, dataset) if protocol is _Protocol.PUBLISHED else None
        training = dataset.train_features, dataset.train_labels, dataset
        with _resumable(), file_context(data):
            model._fit(*training, None, None, extra, out, resume, watch)
    if job.leads:
        remember(model, out, dataset, {"path": data} | files)
        _save(model, out)
        _report(model)


def history(
    model: ModelArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Plot it, in place of printing it.")
    ] = None,
) -> None:
    """Print the losses of each training epoch as CSV, or plot them."""
    import pyzsl
    from pyzsl.report._history import plot_history, write_history

    losses = pyzsl.load(model, device="cpu").history_
    if not losses:
        raise ValueError(f"{model}: was saved without a history")
    if out is None:
        write_history(losses, sys.stdout)
    else:
        plot_history(losses, out)
        print(f"Wrote {out}")
