"""Scores of a classifier that may call a sample unknown."""

from typing import NamedTuple

import numpy as np

from pyzsl.metrics.gzsl import Array, _area

NAMES = ("macro_f1", "auroc", "oscr", "fpr_at_95_tpr", "accuracy", "false_rejection")
# The curve's most points, and the random orders of the unknown classes that each averages.
_POINTS, _ORDERS = 10, 10


class Outcome(NamedTuple):
    truth: Array  # a known class from 0, or -1
    best: Array  # the likeliest known class
    scores: Array  # larger for more unknown


def macro_f1(truth: Array, predicted: Array) -> float:
    """Over the classes that occur in either, of which -1 is one."""
    classes, codes = np.unique(np.stack([truth, predicted]), return_inverse=True)
    hits = np.bincount(codes.reshape(2, -1)[0], truth == predicted, len(classes))
    return float(np.mean(2 * hits / np.bincount(codes.ravel())))


def scores(outcome: Outcome, threshold: float) -> dict[str, float | None]:
    """In percent; None for one that needs known or unknown samples and has none."""
    truth, best, score = outcome
    known, rejected = truth >= 0, score > threshold
    found = {}
    if known.any():
        found["accuracy"] = (best == truth)[known].mean()
        found["false_rejection"] = rejected[known].mean()
    if known.any() and not known.all():
        found["macro_f1"] = macro_f1(truth, np.where(rejected, -1, best))
        unknown = ~known / (~known).sum()
        found["auroc"] = _area(-score, known / known.sum(), unknown)
        found["oscr"] = _area(-score, (best == truth) / known.sum(), unknown)
        accepts = np.quantile(score[known], 0.95, method="inverted_cdf")
        found["fpr_at_95_tpr"] = (score[~known] <= accepts).mean()
    return {name: round(100 * float(found[name]), 9) if name in found else None for name in NAMES}


def openness_curve(
    outcome: Outcome, threshold: float, labels: Array, known: int
) -> list[list[float]]:
    """[openness, macro-F1] in percent, as unknown classes are added. `labels` tell those apart.

    With N known classes and M in the test, openness is 1 - sqrt(2N / (N + M)). Like macro-F1,
    the curve needs both known and unknown samples, and is empty otherwise.
    """
    if (outcome.truth < 0).all():
        return []
    truth, predicted = outcome.truth, np.where(outcome.scores > threshold, -1, outcome.best)
    unknown, rng = np.unique(labels[truth < 0]), np.random.default_rng(0)
    orders, curve = [rng.permutation(unknown) for _ in range(_ORDERS)], []
    for count in np.unique(np.linspace(1, len(unknown), min(len(unknown), _POINTS)).astype(int)):
        subsets = ((truth >= 0) | np.isin(labels, order[:count]) for order in orders)
        f1 = np.mean([macro_f1(truth[rows], predicted[rows]) for rows in subsets])
        curve.append([100 * float(1 - np.sqrt(2 * known / (2 * known + count))), 100 * float(f1)])
    return curve
