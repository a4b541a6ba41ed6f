"""Turns the gate's distances into a decision and into probabilities, as held-out samples teach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch import Tensor

from pyzsl._core import seeded
from pyzsl.metrics.gzsl import Array, Outcome, ausuc, best_margin, class_weights, scores
from pyzsl.metrics.sides import CLEAR_SEPARATION, crowding, fit_separation, fit_sharpness
from pyzsl.nn import concatenate, outcome_of
from pyzsl.ops import GateOutput, decide
from pyzsl.zeroshot._config import Pins
from pyzsl.zeroshot._task import Fold, Task

# Distances have unit variance in each dimension, so a scale of 0.5 would be right if the generator
# were exact.
USUAL_SCALE = 0.3
# The gate's own. A large one leaves the decision to each side's nearest class, as k = 1 would.
# That is the safe choice, and only samples of many unseen classes can show a better one.
SAFE_GATE_SCALE, _GATE_SCALES, _ENOUGH_CLASSES = 1.0, (0.1, 0.03, 0.3, 1.0), 32


@dataclass(frozen=True)
class Calibration:
    """P(seen side) is sigmoid(slope * log_odds + intercept). Each side has a softmax scale."""

    scale: float = 0.1  # of the gate
    margin: float = 0.0
    slope: float = 1.0
    intercept: float = 0.0
    seen_scale: float = 0.1
    unseen_scale: float = 0.1
    separation: float = CLEAR_SEPARATION  # d', among the unseen classes
    prior_samples: float = 2.0  # a class's attributes tell as much of it as so many samples

    @classmethod
    def usual(cls, by_distance: bool) -> "Calibration":
        """Before any evidence. A classifier's logits need no other temperature."""
        scales = {"seen_scale": USUAL_SCALE, "unseen_scale": USUAL_SCALE}
        slope = USUAL_SCALE / SAFE_GATE_SCALE
        return cls(SAFE_GATE_SCALE, slope=slope, **scales) if by_distance else cls()

    def ungated(self) -> "Calibration":
        """Without the margin and the curve for P(side), which belong to one gate."""
        return replace(self, margin=0.0, slope=1.0, intercept=0.0)

    @property
    def sharpness(self) -> float:
        """Turns the gate's logits into log-likelihoods."""
        return self.seen_scale / self.scale

    def with_margin(self, margin: float) -> "Calibration":
        """The curve for P(side) moves along."""
        intercept = self.intercept - self.slope * (margin - self.margin)
        return replace(self, margin=margin, intercept=intercept)

    def shift(self, before: float, after: float) -> float:
        """Of the best margin, when the number of unseen classes changes."""
        return -crowding(before, after, self.separation) / self.sharpness

    def shrunk(self, held_out_classes: int) -> "Calibration":
        """Toward no margin, and one softmax over both sides, by how few classes were held out."""
        weight = trust(held_out_classes)
        margin, slope = weight * self.margin, weight * self.slope + (1 - weight) * self.sharpness
        at_margin = weight * (self.slope * self.margin + self.intercept)
        return replace(self, margin=margin, slope=slope, intercept=at_margin - slope * margin)

    def probabilities(
        self, log_odds: Tensor, seen: Tensor, unseen: Tensor
    ) -> tuple[Tensor, Tensor]:
        """P(side) P(class | side), for the gate's logits of some classes on each side."""
        odds = (self.slope * log_odds + self.intercept).where(log_odds.isfinite(), log_odds)[
            :, None
        ]

        def within(logits: Tensor, scale: float) -> Tensor:
            return (logits * (scale / self.scale)).softmax(1).masked_fill(logits == -inf, 0)

        return (
            odds.sigmoid() * within(seen, self.seen_scale),
            (-odds).sigmoid() * within(unseen, self.unseen_scale),
        )


def _rescaled(out: GateOutput, factor: float) -> GateOutput:
    logits = torch.stack([out.seen_logits, out.unseen_logits]) * factor
    return decide(logits, torch.stack([out.seen_classes, out.unseen_classes]), torch.empty(0), 0)


def _platt(log_odds: Array, is_seen: Array, weights: Array) -> tuple[float, float]:
    """Logistic regression with Platt's softened targets, which keep it finite on separable data."""
    seen, unseen = is_seen.sum(), (~is_seen).sum()
    targets = np.where(is_seen, (seen + 1) / (seen + 2), 1 / (unseen + 2))
    centre, spread = log_odds.mean(), log_odds.std() or 1.0
    inputs = np.stack([(log_odds - centre) / spread, np.ones_like(log_odds)], axis=1)

    def loss(parameters: Array) -> tuple[float, Array]:
        odds = inputs @ parameters
        value = -weights @ (targets * log_expit(odds) + (1 - targets) * log_expit(-odds))
        return value, (weights * (expit(odds) - targets)) @ inputs

    slope, intercept = minimize(loss, np.zeros(2), jac=True, bounds=[(0, None), (None, None)]).x
    return float(slope / spread), float(intercept - slope * centre / spread)


def fit_calibration(
    start: Calibration,
    out: GateOutput,
    labels: Tensor,
    seen: Tensor,
    *,
    unseen: float,
    rescale: bool,
    balance: bool = False,
    gate_scale: float | None = None,
) -> tuple[Calibration, Outcome]:
    """Also gives the outcome at the fitted scale. `out` was gated at `start.scale`.

    A sample chose among `unseen` unseen classes. With `balance`, both sides are taken as equally
    likely. `rescale` needs log-odds that follow from the lists, and takes `gate_scale` if given.
    """
    seen_scale, unseen_scale = (
        fit_sharpness((logits / start.scale).numpy(), classes.numpy(), labels.numpy(), usual)
        for logits, classes, usual in [
            (out.seen_logits, out.seen_classes, start.seen_scale),
            (out.unseen_logits, out.unseen_classes, start.unseen_scale),
        ]
    )
    fitted = replace(start, seen_scale=seen_scale, unseen_scale=unseen_scale)
    outcomes = {start.scale: outcome_of(out, labels, seen)}
    if seen.all():
        return fitted, outcomes[start.scale]

    if rescale:
        enough = outcomes[start.scale].unseen_classes >= _ENOUGH_CLASSES
        scales = [gate_scale] if gate_scale else _GATE_SCALES if enough else [SAFE_GATE_SCALE]
        outcomes = {
            scale: outcome_of(_rescaled(out, scale / start.scale), labels, seen) for scale in scales
        }
    scale, outcome = max(outcomes.items(), key=lambda item: ausuc(item[1]))
    margin, is_seen = best_margin(outcome), outcome.is_seen
    everyone = np.ones_like(is_seen)
    weights = class_weights(is_seen, everyone) if balance else everyone / len(is_seen)
    slope, intercept = _platt(outcome.log_odds, is_seen, weights)
    fitted = replace(fitted, separation=fit_separation(outcome.hit[~is_seen], unseen))
    return replace(fitted, scale=scale, margin=margin, slope=slope, intercept=intercept), outcome


# What follows carries a margin from the folds to the model's own classes, now and when they grow.
# Its constants were chosen on made-up problems of 2 to 20 classes, other than those of the tests.

# Held-out classes that earn a fitted margin half of its value.
_HALF_TRUST = 4
# With far fewer seen classes than this, the ceiling is strict; with far more, it is out of the way.
_HALF_STRICT = 40
# For a strict ceiling and for none: the share of seen samples below it, and how much of it counts.
_SHARES, _FACTORS = (0.02, 0.5), (0.6, 1.0)
# A tie is unseen, so the ceiling stays below the sample that sets it.
_CLEARANCE = 1e-3


def _evidence(classes: int, half: int) -> float:
    return classes**2 / (classes**2 + half**2)


def trust(held_out_classes: int) -> float:
    """From 0 to 1. Classes vary far more than their samples, so it is they that are counted."""
    return _evidence(held_out_classes, _HALF_TRUST)


def ceiling_rows(x: Tensor, most: int = 1024) -> Tensor:
    """Enough of the training samples to find the `ceiling`."""
    with seeded("ceiling"):
        return x[torch.randperm(len(x))[:most]]


def ceiling(log_odds: Array, seen_classes: int) -> float:
    """The highest margin that spares the seen classes, whose own samples have these log-odds.

    With few classes, the held-out ones lay elsewhere than the real unseen ones do, and say little
    about them. These log-odds are against the real ones, but new samples will do worse.
    """
    evidence = _evidence(seen_classes, _HALF_STRICT)
    share, factor = np.interp(evidence**2, (0, 1), _SHARES), np.interp(evidence, (0, 1), _FACTORS)
    level = np.nanquantile(log_odds, share, method="lower")
    return float(min(level - _CLEARANCE, factor * level))


class Anchor(NamedTuple):
    """A model before its classes changed, and how generated samples of seen classes then fared."""

    margin: Tensor
    classes: Tensor  # how many of them are left. They are the first rows.
    points: Tensor
    log_odds: Tensor
    # None in a model that has only ever gained unseen classes, and was saved without them.
    sides: Tensor | None = None  # the numbers of its seen and its unseen classes
    rows: Tensor | None = None  # each point's class

    def completed(self, seen: Tensor) -> "Anchor":
        """`seen` are the present sides."""
        if self.sides is not None:
            return self
        sides = torch.stack([seen.sum(), self.classes - seen.sum()])
        return self._replace(sides=sides, rows=torch.full((len(self.log_odds),), -1))

    def only(self, kept: Tensor) -> "Anchor":
        """For the classes of a mask."""
        assert self.rows is not None
        stays = (self.rows < 0) | kept[self.rows]
        return self._replace(
            classes=kept[: int(self.classes)].sum(),
            points=self.points[stays],
            log_odds=self.log_odds[stays],
            rows=(kept.cumsum(0) - 1)[self.rows].where(self.rows >= 0, -1)[stays],
        )

    def margin_after(
        self, out: GateOutput, seen: Tensor, shift: Callable[[float, float], float]
    ) -> float:
        """`out` is the present answer for the first points, and `seen` the present sides."""
        sides, classes = self.completed(seen).sides, int(self.classes)
        assert sides is not None
        (seen_then, earlier), seen_classes = sides.tolist(), int(seen.sum())
        before, after = self.log_odds[: len(out.log_odds)].numpy(), out.log_odds.numpy()
        now, margin = float(len(seen) - seen_classes), float(self.margin)
        if not now:
            return margin
        # Were the new classes like the earlier unseen ones, each would lead that side as often. If
        # the earlier ones lead more often, the new ones compete less, and count for less.
        if leading := int((out.unseen_classes[:, 0] < classes).sum()):
            now = min(now, int((~seen[:classes]).sum()) * len(after) / leading)
        wanted = margin + shift(earlier, now * seen_then / seen_classes)
        if not len(after):
            return wanted
        if margin < ceiling(before, 0):
            # With so much room the margin was fitted loosely, and that shift may not be enough.
            wanted = min(wanted, ceiling(after, 0))
        # Classes that leave most log-odds as they were leave the margin too.
        rise = float(np.nanmean(after - before))
        wanted = min(max(wanted, margin + min(0, rise)), margin + max(0, rise))
        # Where seen classes are few, one new class can take the samples of a large share of them.
        # So the margin keeps to the ceiling, or at least loses no more samples than it did.
        as_before = np.nanquantile(after, (before <= margin).mean(), method="higher") - _CLEARANCE
        return min(wanted, max(ceiling(after, seen_classes), float(as_before)))


class Validation(NamedTuple):
    """A calibration that was fitted on folds, and what it becomes for the whole training set."""

    best: Calibration  # for the folds themselves
    outcome: Outcome
    seen: float  # the mean number of classes on each side of a fold
    unseen: float
    given_margin: float | None

    @classmethod
    def of(
        cls,
        folds: Sequence[Fold],
        outs: Sequence[GateOutput],
        start: Calibration,
        *,
        rescale: bool,
        pins: Pins = Pins(),
    ) -> "Validation":
        """Pools the folds as one task, in which each fold's classes have numbers of their own."""
        shifted, labels, offset = [], [], 0
        for fold, out in zip(folds, outs, strict=True):
            seen_classes, unseen_classes = (
                classes.where(classes < 0, classes + offset)
                for classes in (out.seen_classes, out.unseen_classes)
            )
            shifted.append(replace(out, seen_classes=seen_classes, unseen_classes=unseen_classes))
            labels.append(fold.labels + offset)
            offset += len(fold.task.attributes)
        pooled = concatenate(shifted), torch.cat(labels), torch.cat([f.task.seen for f in folds])
        seen = fmean(int(fold.task.seen.sum()) for fold in folds)
        unseen = offset / len(folds) - seen
        fitted = fit_calibration(
            start, *pooled, unseen=unseen, balance=True, rescale=rescale, gate_scale=pins.gate_scale
        )
        return cls(*fitted, seen, unseen, pins.margin)

    @property
    def margin(self) -> float:
        """At which the folds are scored."""
        if self.given_margin is not None:
            return self.given_margin
        return self.best.shrunk(self.outcome.unseen_classes).margin

    @property
    def scores(self) -> dict[str, float | None]:
        # A choice among one class is always right.
        return scores(self.outcome, self.margin) | ({"zsl_top1": None} if self.unseen <= 1 else {})

    def calibration_for(self, task: Task) -> Calibration:
        """A fold hides a quarter of its classes, even if the task has fewer unseen ones."""
        in_proportion = self.seen * int((~task.seen).sum()) / int(task.seen.sum())
        margin = self.best.margin + self.best.shift(self.unseen, in_proportion)
        return self.best.with_margin(margin).shrunk(self.outcome.unseen_classes)
