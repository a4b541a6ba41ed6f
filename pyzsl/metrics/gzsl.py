"""Scores of a two-sided classifier, which names a class on each side and then picks a side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Outcome(NamedTuple):
    """How a classifier did on each labelled sample, before any margin is applied."""

    labels: Array
    is_seen: Array  # whether the true class is a seen one
    hit: Array  # whether the true class came first on its own side
    log_odds: Array  # NaN is wrong at every margin

    @classmethod
    def of(
        cls, labels: Array, seen: Array, best_seen: Array, best_unseen: Array, log_odds: Array
    ) -> "Outcome":
        is_seen = seen[labels]
        hit = np.where(is_seen, best_seen, best_unseen) == labels
        return cls(labels, is_seen, hit & ~np.isnan(log_odds), log_odds.astype(np.float64))

    @classmethod
    def pooled(cls, parts: Sequence["Outcome"]) -> "Outcome":
        """Of several tasks as one, in which each task's classes have numbers of their own."""
        apart = (part._replace(labels=part.labels * len(parts) + n) for n, part in enumerate(parts))
        return cls(*map(np.concatenate, zip(*apart, strict=True)))

    @property
    def unseen_classes(self) -> int:
        """The number that have samples."""
        return len(np.unique(self.labels[~self.is_seen]))

    @property
    def two_sided(self) -> bool:
        return bool(self.is_seen.any() and not self.is_seen.all())


def class_weights(labels: Array, among: Array) -> Array:
    """Sample weights that give each class in `among` an equal share of 1, and the rest nothing."""
    _, classes, counts = np.unique(labels[among], return_inverse=True, return_counts=True)
    weights = np.zeros(len(labels))
    weights[among] = 1 / (counts[classes] * len(counts))
    return weights


def harmonic_mean(seen: Any, unseen: Any) -> Any:
    return 2 * seen * unseen / np.maximum(seen + unseen, np.finfo(float).tiny)


def _sweep(log_odds: Array, on_seen: Array, on_unseen: Array) -> tuple[Array, Array, Array]:
    """The distinct log-odds, rising, and two sums for a margin below them all and at each one.

    The sums are of `on_seen` over the samples called seen and of `on_unseen` over the others.
    """
    valid = ~np.isnan(log_odds)
    levels, level = np.unique(log_odds[valid], return_inverse=True)
    seen, unseen = (
        np.cumsum(np.bincount(level + 1, weights[valid], len(levels) + 1))
        for weights in (on_seen, on_unseen)
    )
    return levels, seen[-1] - seen, unseen


def _credit(outcome: Outcome, hit: Array | bool) -> tuple[Array, Array]:
    seen, unseen = (class_weights(outcome.labels, s) for s in (outcome.is_seen, ~outcome.is_seen))
    return seen * hit, unseen * hit


def best_margin(outcome: Outcome) -> float:
    """The margin with the best harmonic mean, midway between the log-odds on either side."""
    if not outcome.two_sided:
        raise ValueError("a margin needs samples of both seen and unseen classes")
    levels, seen, unseen = _sweep(outcome.log_odds, *_credit(outcome, outcome.hit))
    if len(levels) < 2:
        return 0.0
    # Samples that are wrong either way leave ties, which the gate's own accuracy breaks.
    _, kept, caught = _sweep(outcome.log_odds, *_credit(outcome, True))
    best = np.lexsort([(kept + caught)[1:-1], harmonic_mean(seen, unseen)[1:-1].round(12)])[-1]
    low, high = levels[best : best + 2]
    if np.isfinite(low) and np.isfinite(high):
        return float((low + high) / 2)
    return float(np.clip(0, low + 1, high - 1))


def curve(outcome: Outcome) -> tuple[Array, Array, Array]:
    """Margins that rise from below all log-odds to above them, and seen and unseen accuracy.

    Each lies midway between two samples, so that no rounding changes its point.
    """
    levels, seen, unseen = _sweep(outcome.log_odds, *_credit(outcome, outcome.hit))
    ends = np.concatenate([levels[:1] - 2, levels, levels[-1:] + 2])
    return (ends[1:] + ends[:-1]) / 2, seen[: len(ends) - 1], unseen[: len(ends) - 1]


def area_under_roc(higher: Array, lower: Array) -> float:
    """The chance that one of `higher` exceeds one of `lower`, and half that of a tie."""
    is_higher = np.arange(len(higher) + len(lower)) < len(higher)
    values = np.concatenate([higher, lower])
    return float(_area(values, is_higher / len(higher), ~is_higher / len(lower)))


def ausuc(outcome: Outcome) -> float:
    """The area under the curve of seen against unseen accuracy, over all margins."""
    return float(_area(outcome.log_odds, *_credit(outcome, outcome.hit)))


def scores(outcome: Outcome, margin: float) -> dict[str, float | None]:
    """The six scores in percent; None for one that needs a side with no samples."""
    _, is_seen, hit, log_odds = outcome
    on_seen, on_unseen = _credit(outcome, hit)
    called_seen = log_odds > margin
    seen, unseen = on_seen[called_seen].sum(), on_unseen[~called_seen].sum()
    found = {}
    if is_seen.any():
        found["seen"] = seen
    if not is_seen.all():
        found |= {"zsl_top1": on_unseen.sum(), "unseen": unseen}
    if outcome.two_sided:
        found["harmonic"] = harmonic_mean(seen, unseen)
        found["ausuc"] = ausuc(outcome)
        found["gate_auroc"] = area_under_roc(log_odds[is_seen], log_odds[~is_seen])
    names = ("zsl_top1", "unseen", "seen", "harmonic", "ausuc", "gate_auroc")
    return {name: round(100 * float(found[name]), 9) if name in found else None for name in names}


def _area(log_odds: Array, on_seen: Array, on_unseen: Array) -> Any:
    _, seen, unseen = _sweep(log_odds, on_seen, on_unseen)
    return np.diff(unseen) @ (seen[1:] + seen[:-1]) / 2
