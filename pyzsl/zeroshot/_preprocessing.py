"""Chooses how features and attributes are prepared, by how well plain prototypes then do."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from pyzsl._learning.space import SCALINGS, FeatureSpace, MinMaxSpace, Scatter, class_means
from pyzsl._progress import track
from pyzsl.metrics._gzsl import Outcome, ausuc
from pyzsl.nn._outputs import outcome_of
from pyzsl.nn._prototypes import nearest
from pyzsl.ops._gate import decide
from pyzsl.zeroshot import _embedding
from pyzsl.zeroshot._embedding import ClassEmbedding, UnitAttributes, fit_embedding
from pyzsl.zeroshot._holdout import Fold, Task


def clearly_beats(rival: float, default: float) -> bool:
    """A default gives way only to a gain in held-out AUSUC that is unlikely to be noise.

    That is one point, or a tenth of the way to a perfect score if that is less.
    """
    return rival > default + max(min(0.01, (1 - default) / 10), 1e-4)


@dataclass(frozen=True)
class Settings:
    feature_scaling: str = "root"
    shrinkage: float = 0.4
    width: int = 128
    attribute_scaling: str = "soft"
    sharpness: float = 0.5
    ridge: float = 0.06


# In the order of the search: the kernel, which is cheap to vary, comes first.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "sharpness": (0.01, 0.1, 0.5, 1.5),
    "ridge": (0.002, 0.015, 0.06, 0.25, 1.0),
    "attribute_scaling": _embedding.SCALINGS,
    "feature_scaling": SCALINGS,
    "shrinkage": (0.05, 0.4, 1.0),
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

    def __call__(self, settings: Settings | None) -> Prepared:
        """None is the papers' preprocessing."""
        task = self.task
        if settings is None:
            scaler, unit = MinMaxSpace.of(task.x), UnitAttributes()
            return Prepared(
                task, scaler, unit, scaler(task.x), unit.prototypes(unit.scaled(task.attributes))
            )
        space, points = self._project(settings.feature_scaling, settings.shrinkage, settings.width)
        embedding = fit_embedding(
            task.attributes[task.seen],
            class_means(points, task.seen_labels),
            settings.attribute_scaling,
            settings.sharpness,
            settings.ridge,
        )
        prototypes = embedding.prototypes(embedding.scaled(task.attributes))
        return Prepared(task, space, embedding, points, prototypes)


def search(prepare: Preparer, fold: Fold, *, progress: bool) -> Settings:
    """Varies one setting at a time, in two passes. `prepare` holds the fold's task."""

    @cache
    def merit(settings: Settings) -> float:
        return ausuc(prepare(settings).nearest_prototype(fold.x, fold.labels))

    best = Settings()
    for name in track(2 * list(_OPTIONS), "Choosing preprocessing", show=progress):
        rival = max((replace(best, **{name: value}) for value in _OPTIONS[name]), key=merit)
        if clearly_beats(merit(rival), merit(best)):
            best = rival
    return best
