"""How the best margin of a gate moves when its sides change size."""

from collections.abc import Callable
from math import erfc, exp, log, sqrt

import numpy as np

from pyzsl.metrics.gzsl import Array

# The prior's standard deviation, and the search's reach, in the logarithm of the sharpness.
_SPREAD, _REACH = 1.5, 30.0
# At this d', no number of classes causes an error.
CLEAR_SEPARATION = 12.0
_GRID = np.linspace(-8, 20, 561)
_LOG_CDF = np.log1p([-erfc(value / sqrt(2)) / 2 for value in _GRID])


def _root(rising: Callable[[float], float], low: float, high: float) -> float:
    """By bisection, since the gate is not to load SciPy."""
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (low, middle) if rising(middle) > 0 else (middle, high)
    return (low + high) / 2


def fit_sharpness(logits: Array, classes: Array, labels: Array, usual: float) -> float:
    """The likeliest t for softmax(t * logits), under a log-normal prior about `usual`.

    `logits` and `classes` are [N, k] lists, padded with -1. A sample counts if its label is listed.
    Without the prior, samples that are all right would drive t to infinity.
    """
    is_label = classes == labels[:, None]
    rows = is_label.any(1)
    listed, values = classes[rows] >= 0, logits[rows].astype(np.float64)
    gaps = np.where(listed, values - values.max(1, keepdims=True), 0)
    own = gaps[is_label[rows]].sum()

    def gradient(log_factor: float) -> float:  # of the negative log-posterior
        sharpness = usual * exp(log_factor)
        weights = np.exp(sharpness * gaps) * listed
        expected = ((weights * gaps).sum(1) / weights.sum(1)).sum()
        return float(sharpness * (expected - own) + log_factor / _SPREAD**2)

    return usual * exp(_root(gradient, -_REACH, _REACH))


def _accuracy(separation: float, classes: float) -> float:
    """The chance that N(separation, 1) is the largest among `classes` - 1 draws of N(0, 1)."""
    density = np.exp(-np.square(_GRID - separation) / 2)
    return float(density @ np.exp((max(classes, 1) - 1) * _LOG_CDF) / density.sum())


def fit_separation(hit: Array, classes: float) -> float:
    """The d' at which a choice among so many classes is right as often as `hit` says."""
    if hit.all():
        return CLEAR_SEPARATION
    return _root(lambda guess: _accuracy(guess, classes) - hit.mean(), 0, CLEAR_SEPARATION)


def crowding(before: float, after: float, separation: float) -> float:
    """The log-likelihood that a side should give up when it grows from `before` classes.

    The harmonic mean weighs the sides alike, so by Bayes' rule a class's prior is one over the size
    of its side. But a larger side is right less often, and the harmonic mean prizes a side's hits
    by the inverse square of its accuracy. That gives some of it back.
    """
    by_prior = log(max(after, 1) / max(before, 1))
    regained = 2 * log(_accuracy(separation, before) / _accuracy(separation, after))
    return float(np.clip(by_prior - regained, min(by_prior, 0), max(by_prior, 0)))
