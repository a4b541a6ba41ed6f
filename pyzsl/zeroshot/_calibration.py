"""Turns the gate's distances into a decision and into probabilities."""

from dataclasses import dataclass, replace
from math import inf

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from torch import Tensor

from pyzsl.metrics.gzsl import Array, Outcome, ausuc, best_margin, class_weights
from pyzsl.metrics.sides import CLEAR_SEPARATION, crowding, fit_separation, fit_sharpness
from pyzsl.nn import outcome_of
from pyzsl.ops import GateOutput, decide
from pyzsl.zeroshot._margin import trust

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
    balance: bool,
    rescale: bool,
) -> tuple[Calibration, Outcome]:
    """Also gives the outcome at the fitted scale. `out` was gated at `start.scale`.

    A sample chose among `unseen` unseen classes. With `balance`, both sides are taken as equally
    likely. `rescale` needs log-odds that follow from the lists.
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
        outcomes = {
            scale: outcome_of(_rescaled(out, scale / start.scale), labels, seen)
            for scale in (_GATE_SCALES if enough else [SAFE_GATE_SCALE])
        }
    scale, outcome = max(outcomes.items(), key=lambda item: ausuc(item[1]))
    margin, is_seen = best_margin(outcome), outcome.is_seen
    everyone = np.ones_like(is_seen)
    weights = class_weights(is_seen, everyone) if balance else everyone / len(is_seen)
    slope, intercept = _platt(outcome.log_odds, is_seen, weights)
    fitted = replace(fitted, separation=fit_separation(outcome.hit[~is_seen], unseen))
    return replace(fitted, scale=scale, margin=margin, slope=slope, intercept=intercept), outcome
