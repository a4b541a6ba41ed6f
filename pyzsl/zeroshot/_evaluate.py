"""Scores a model on test samples or, where there are none, gives its held-out scores."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl._core.estimator import digest, plain_torch
from pyzsl._io.columns import with_columns
from pyzsl._io.leaks import Known, Overlap, known_by, rows_to_score
from pyzsl._io.names import match
from pyzsl._io.reading import some
from pyzsl._io.samples import Samples
from pyzsl._runtime.progress import track
from pyzsl.data import Dataset
from pyzsl.metrics.gzsl import Array, scores
from pyzsl.nn import concatenate, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._baselines import Baselines
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._holdout import Task
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor


def rows_by_name(classes: Classes, names: Array) -> Tensor:
    """Classes without names go by their numbers."""
    given, inverse = np.unique(names.astype(str), return_inverse=True)
    rows = match(given.tolist(), [*map(str, classes.names or range(len(classes)))])
    if (rows < 0).any():
        raise ValueError(
            f"the dataset has the class {some(given[rows < 0].tolist())}, and the model does not"
        )
    return torch.from_numpy(rows[inverse])


def model_rows(classes: Classes, data: Dataset, rows: Array) -> Tensor:
    """The model's class for these samples: by name if both have names, or else by row."""
    if data.class_names is not None and classes.names is not None:
        return rows_by_name(classes, np.array(data.class_names)[data.labels[rows]])
    if classes.encoding is not None and not np.array_equal(
        data.attributes, classes.attributes[: len(data.attributes)].numpy()
    ):
        raise ValueError("the dataset has no class names, and the model's classes go by name")
    if data.labels.max() >= len(classes):
        raise ValueError(
            f"the dataset has {len(data.attributes)} classes but the model has {len(classes)}"
        )
    return torch.from_numpy(data.labels[rows])


class Part(NamedTuple):
    """Labelled samples, in a model's terms."""

    x: Tensor
    labels: Tensor
    names: Sequence[str | int]
    pictures: Array | None
    remarks: Mapping[str, int | None] = {}  # for the result, on samples that training has met

    @classmethod
    def of(cls, model: Estimator, source: Dataset | Samples, rows: Array) -> "Part | None":
        if not len(rows):
            return None
        classes = model._predictor.classes
        names: Sequence[str | int] | None
        if isinstance(source, Dataset):
            x = model._samples(with_columns(source.features[rows], source._columns))
            labels, names = model_rows(classes, source, rows), source.sample_names
        else:
            x = model._samples(source.rows(rows))
            labels, names = rows_by_name(classes, source.labelled[rows]), source.names
        pictures = None if source.pictures is None else source.pictures[rows]
        return cls(x, labels, [names[row] if names else row for row in rows.tolist()], pictures)

    def known(self) -> Known:
        return known_by(self.x.numpy(), self.labels.numpy(), self.pictures)

    def among(self, other: "Part") -> Array:
        return Overlap.of(other.known(), self.x.numpy(), self.pictures).met

    def only(self, kept: Array) -> "Part":
        if kept.all():
            return self
        rows = np.flatnonzero(kept).tolist()
        pictures = None if self.pictures is None else self.pictures[rows]
        return Part(self.x[rows], self.labels[rows], [self.names[row] for row in rows], pictures)


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    out: GateOutput | None  # of the test samples


def scores_of(predictor: Predictor, out: GateOutput, x: Tensor, labels: Tensor) -> dict[str, Any]:
    outcome = outcome_of(out, labels, predictor.classes.seen)
    found = scores(outcome, predictor.calibration.margin)
    if predictor.how.classifier == "joint":  # unseen classes alone have another classifier
        alone = outcome._replace(hit=(predictor.best_unseen(x) == labels).numpy())
        found["zsl_top1"] = scores(alone, 0)["zsl_top1"]
    return found


def check_unseen(classes: Classes, train: Part | None, test: Part | None) -> None:
    if train is None or test is None:
        return
    hidden = test.labels[~torch.isin(test.labels, train.labels)].unique()
    if leaked := hidden[classes.seen[hidden]].tolist():
        raise ValueError(
            f"the model was trained on {len(leaked)} of this split's unseen classes "
            f"({some(classes.names[row] if classes.names else row for row in leaked)}); "
            "evaluate it on the split that it was trained with"
        )


def recognise(model: Estimator, train: Part | None, test: Part | None, classes: int) -> None:
    """Gives a model without fingerprints those of a part, if its record has that part's digest.

    `classes` is the number that it may have had before `add_classes`.
    """
    record, own = model._record, model._predictor.classes
    unlabeled = test.x[~own.seen[test.labels]] if test and record.get("transductive") else None
    for part in filter(None, (train, test)):
        whole = (
            digest(part.x, part.labels, own.attributes[:n], unlabeled) for n in {classes, len(own)}
        )
        if (
            record.get("trained_on", {}).get("sha256") == digest(part.x)
            or record["training_data_sha256"] in whole
        ):
            model._know(part.known())


def without_leaks(
    model: Estimator, train: Part | None, test: Part, include_training: bool
) -> tuple[Part | None, Part]:
    """The test samples that the model has not met, and the others that baselines may learn from."""
    check_unseen(model._predictor.classes, train, test)
    overlap = model._overlap(test.x, test.pictures)
    kept, remarks = rows_to_score(overlap, include_training, test.names)
    test = test.only(kept)._replace(remarks=remarks)
    if train is not None and not include_training and test.among(train).any():
        spared = ~train.among(test)
        train = train.only(spared) if spared.any() else None
    return train, test


def _gated(predictor: Predictor, x: Tensor, mode: Mode, title: str, progress: bool) -> GateOutput:
    parts = track(x.split(predictor.pace), title, show=progress)
    return concatenate([predictor.gate(rows, mode) for rows in parts])


def _searched(
    predictor: Predictor, x: Tensor, mode: Mode, progress: bool
) -> tuple[GateOutput, dict[str, Any]]:
    """The gate's answer and, for an agreement, the result's entry on it.

    At most half of the samples tune a copy of the model. The others measure its agreement.
    """
    if mode.agreement is None:
        return _gated(predictor, x, mode, "Evaluating", progress), {}
    predictor, others = predictor.tuned(mode, x, len(x) // 2)
    out, measured = _gated(predictor, x, mode, "Evaluating", progress), 1.0
    others, tuning = others[out.label[others] >= 0], predictor.tunings.get(mode.agreement)
    if tuning is not None and len(others):
        exact = _gated(predictor, x[others], EXACT, "Searching exactly", progress)
        measured = float((exact.label == out.label[others]).double().mean())
    return out, {
        "search": {
            "asked": mode.agreement,
            "agreement": measured,
            "samples": len(others),
            "choice": predictor.choice(mode.agreement),
            "tuning": tuning and asdict(tuning),
        }
    }


def evaluate(
    model: Estimator,
    train: Part | None,
    test: Part | None,
    *,
    baselines: bool,
    progress: bool,
    mode: Mode = EXACT,
) -> Evaluation:
    """Baselines need `train`."""
    predictor, classes = model._predictor, model._predictor.classes
    task = None if train is None else Task(train.x, train.labels, classes.attributes)
    if test is None:
        if not model._record.get("held_out"):
            raise ValueError("the dataset has no test samples, and training held no classes out")
        result, out = model._record["held_out"] | {"held_out": True}, None
    else:
        out, search = _searched(predictor, test.x, mode, progress)
        result = scores_of(predictor, out, test.x, test.labels) | dict(test.remarks) | search
    if baselines and task is not None:
        with plain_torch(predictor.model.device):
            tuned = Baselines(task, model.seed, progress=progress)
            result["baselines"] = (
                tuned.held_out if test is None else tuned.scores(test.x, test.labels)
            )
    if test is not None and (~classes.seen).sum() == 1:  # a choice among one is always right
        for own in (result, *result.get("baselines", {}).values()):
            own["zsl_top1"] = None
    return Evaluation(result, out)
