"""Chooses how features and attributes are prepared, by how well plain prototypes then do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import accumulate
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl._core import (
    ClassEmbedding,
    FeatureSpace,
    MinMaxSpace,
    Scatter,
    UnitAttributes,
    class_encoders,
    class_means,
    sample_encoders,
)
from pyzsl._runtime.progress import track
from pyzsl.metrics.gzsl import Outcome, ausuc, class_weights
from pyzsl.nn import nearest, outcome_of
from pyzsl.ops import decide
from pyzsl.zeroshot._task import Fold, Task, sample_folds

# Held-out classes on which a gain of one point is clear.
_CLEAR_CLASSES = 32
# The accuracy among seen classes that a choice may cost.
_MOST_LOSS = 0.05
# Held-out samples of seen classes on which such a loss would show.
_CLEAR_SAMPLES = 100


def _seen_accuracy(outcome: Outcome) -> float:
    return float(class_weights(outcome.labels, outcome.is_seen) @ outcome.hit)


def deciding_folds(folds: Sequence[Fold]) -> Sequence[Fold]:
    """The first ones, until they hide enough classes to base a choice on."""
    held = accumulate(int((~fold.task.seen[fold.labels.unique()]).sum()) for fold in folds)
    return folds[: 1 + sum(count < _CLEAR_CLASSES / 2 for count in held)]


def clearly_beats(rival: Outcome, default: Outcome) -> bool:
    """A default gives way only to a gain in held-out AUSUC that is unlikely to be noise.

    That is one point, or a tenth of the way to a perfect score if that is less. It is more where
    few classes were held out, and their luck must not then be bought with the seen classes.
    """
    noise = sqrt(max(1, _CLEAR_CLASSES / default.unseen_classes))
    if noise > 1 and _seen_accuracy(rival) < _seen_accuracy(default) - _MOST_LOSS:
        return False
    merit = ausuc(default)
    return ausuc(rival) > merit + noise * max(min(0.01, (1 - merit) / 10), 1e-4)


@dataclass(frozen=True)
class Preprocessing:
    feature_scaling: str = "root"
    shrinkage: float = 0.4
    width: int = 128
    attribute_scaling: str = "soft"
    sharpness: float = 0.5
    ridge: float = 0.06
    residuals: bool = True


# In the order of the search: the kernel, which is cheap to vary, comes first.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "sharpness": (0.01, 0.1, 0.5, 1.5),
    "ridge": (0.002, 0.015, 0.06, 0.25, 1.0),
    "attribute_scaling": class_encoders.SCALINGS,
    "feature_scaling": sample_encoders.SCALINGS,
    "shrinkage": (0.05, 0.4, 0.8, 1.0),
    "width": (32, 64, 128, 256),
}


class Prepared(NamedTuple):
    """A task's samples and classes, as points of one space."""

    task: Task
    space: FeatureSpace | MinMaxSpace
    embedding: ClassEmbedding | UnitAttributes
    points: Tensor
    prototypes: Tensor  # or, in the papers' space, unit attributes

    def nearest_prototype(self, x: Tensor, labels: Tensor) -> Outcome:
        seen = self.task.seen
        out = decide(*nearest(self.space(x), self.prototypes, seen), margin=0)
        return outcome_of(out, labels, seen)


class Preparer:
    """Prepares one task under any settings, and keeps the costly parts."""

    def __init__(self, task: Task) -> None:
        self.task = task
        scatter = cache(lambda scaling: Scatter(task.x, task.seen_labels, scaling))

        @cache
        def project(scaling: str, shrinkage: float, width: int) -> tuple[FeatureSpace, Tensor]:
            return scatter(scaling).space(shrinkage, width)

        self._project = project

    def __call__(self, settings: Preprocessing | None) -> Prepared:
        """None is the papers' preprocessing."""
        task = self.task
        if settings is None:
            scaler, unit = MinMaxSpace.of(task.x), UnitAttributes()
            return Prepared(
                task, scaler, unit, scaler(task.x), unit.prototypes(unit.scaled(task.attributes))
            )
        space, points = self._project(settings.feature_scaling, settings.shrinkage, settings.width)
        means = class_means(points, task.seen_labels)
        embedding = class_encoders.fit_embedding(
            task.attributes[task.seen],
            means,
            settings.attribute_scaling,
            settings.sharpness,
            settings.ridge,
        )
        if settings.residuals:
            class_encoders.fit_residuals(embedding, means, torch.bincount(task.seen_labels))
        prototypes = embedding.prototypes(embedding.scaled(task.attributes))
        return Prepared(task, space, embedding, points, prototypes)


# Gives each task one preparer, so that its costly parts are shared.
Preparers = Callable[[Task], Preparer]


def _initial(features: int, outcome: Callable[[Preprocessing], Outcome] | None) -> Preprocessing:
    """The usual settings, unless they lose what tells the seen classes apart.

    Unit length suits a network's many features. Of a few measurements, it discards too much. A
    regression on many classes is often nearer the truth than their own few samples are.
    """
    usual = Preprocessing("root" if features >= sample_encoders.LEAST_SPHERICAL else "standard")
    if outcome is None:
        return usual
    rivals = usual, Preprocessing("standard"), Preprocessing("plain")
    usual = replace(usual, residuals=outcome(usual).unseen_classes < _CLEAR_CLASSES)
    accuracy = {settings: _seen_accuracy(outcome(settings)) for settings in (usual, *rivals)}
    best = max(accuracy, key=accuracy.__getitem__)
    return best if accuracy[best] > accuracy[usual] + _MOST_LOSS else usual


def search(
    task: Task,
    folds: Sequence[Fold],
    prepare: Preparers,
    fixed: Mapping[str, Any] = {},
    *,
    progress: bool,
) -> Preprocessing:
    """Varies one setting at a time, in two passes. Without folds, only the scaling is chosen.

    `fixed` are settings that stay as they are.
    """
    if len(fixed) == len(fields(Preprocessing)):
        return Preprocessing(**fixed)
    used = deciding_folds(folds) or sample_folds(task)

    @cache
    def outcome(settings: Preprocessing) -> Outcome:
        return Outcome.pooled(
            [prepare(f.task)(settings).nearest_prototype(f.x, f.labels) for f in used]
        )

    if "feature_scaling" in fixed:
        best = Preprocessing(residuals=int(task.seen.sum()) < 2 * _CLEAR_CLASSES)
    else:
        best = _initial(
            task.x.shape[1], (lambda own: outcome(replace(own, **fixed))) if used else None
        )
    best = replace(best, **fixed)
    if not folds:
        return best
    options = {name: values for name, values in _OPTIONS.items() if name not in fixed}
    if "residuals" not in fixed and outcome(best).is_seen.sum() >= _CLEAR_SAMPLES:
        options = options | {"residuals": (False, True)}
    for name in track(2 * list(options), "Choosing preprocessing", show=progress):
        rivals = (replace(best, **{name: value}) for value in options[name])
        better = [rival for rival in rivals if clearly_beats(outcome(rival), outcome(best))]
        best = max(better, key=lambda rival: ausuc(outcome(rival)), default=best)
    return best
