"""A margin that was fitted on samples, and so follows the sizes of the sides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl.metrics.gzsl import Array, best_margin
from pyzsl.metrics.sides import crowding, fit_separation, fit_sharpness
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._outputs import on_host, outcome_of
from pyzsl.ops import GateOutput

# A winner's lead in nats, until errors show it to be less. Few samples then move the margin little.
_CLEAR_LEAD = 20
# Squared distances between classes on a line fall with this power of their number.
_MOST_POWER = 2.0


def _sharpness(out: GateOutput, margin: float, labels: Tensor) -> float:
    """Of the softmax over both lists, so that every sample has a rival, even with k = 1."""
    logits = torch.cat([out.seen_logits - margin, out.unseen_logits], 1)
    classes = torch.cat([out.seen_classes, out.unseen_classes], 1)
    # The logits' unit is the user's, so the prior takes its own from the winners' leads.
    leads = -logits.topk(2).values.diff()
    leads = leads[leads.isfinite() & (leads > 0)]
    usual = _CLEAR_LEAD / float(leads.median()) if len(leads) else 1.0
    return fit_sharpness(logits.numpy(), classes.numpy(), labels.numpy(), usual)


class _Side(NamedTuple):
    """How a side's list looks to its own samples, which tells what more classes would do to it."""

    classes: float
    separation: float  # d'
    own_share: float  # of the list's softmax, that the sample's own class has
    # By how much the rest of the list lies farther off, weighted by its share. That falls with a
    # power of the number of classes.
    gap: float
    power: float

    @classmethod
    def of(cls, logits: Tensor, classes: Tensor, labels: Tensor, count: int, hit: Array) -> "_Side":
        """`logits` and `classes` are the part of the list that the log-odds count."""
        own, rivals = classes == labels[:, None], classes.shape[1] - 1
        logits, own = logits[own.any(1)].double(), own[own.any(1)]
        side = cls(count, fit_separation(hit, count), 1.0, 0.0, 0.0)
        if rivals < 2 or len(own) == 0 or not logits.isfinite().all():
            return side
        shares = logits.softmax(1)
        gaps = logits[own].mean() - logits[~own].view(-1, rivals).mean(0)
        gaps = gaps.clamp(min=1e-3 * float(logits.abs().mean()) + 1e-300)
        # The expected rank of each rival, as if the side were large.
        ranks = -(-torch.arange(1, rivals + 1).digamma().exp() / count).log1p()
        power = float(np.polyfit(ranks.log().numpy(), gaps.log().numpy(), 1)[0])
        return side._replace(
            own_share=float(shares[own].mean()),
            gap=float(shares[~own].view(-1, rivals).mean(0) @ gaps),
            power=min(max(power, 0), _MOST_POWER),
        )

    def gain(self, classes: int, sharpness: float) -> float:
        """What the log-odds should discount when the side has so many classes.

        If one class outweighs its list, that is a matter of priors. If the list is averaged, as at
        a small scale, its other classes draw nearer for every sample.
        """
        nearer: float = 1 - (max(classes, 1) / self.classes) ** -self.power
        by_prior = crowding(self.classes, classes, self.separation) / sharpness
        return self.own_share * by_prior + self.gap * nearer


class FittedMargin(NamedTuple):
    """It keeps none of the samples."""

    margin: float
    sharpness: float
    seen: _Side
    unseen: _Side

    @classmethod
    def of(cls, out: GateOutput, labels: Tensor, catalogue: Catalogue) -> "FittedMargin":
        out, labels, sides = on_host(out), labels.cpu(), catalogue.sides
        outcome, k = outcome_of(out, labels, catalogue.seen), min(sides)
        margin, hit, is_seen = best_margin(outcome), outcome.hit, outcome.is_seen
        seen = out.seen_logits[:, :k], out.seen_classes[:, :k], labels, sides[0], hit[is_seen]
        unseen = (
            out.unseen_logits[:, :k],
            out.unseen_classes[:, :k],
            labels,
            sides[1],
            hit[~is_seen],
        )
        return cls(margin, _sharpness(out, margin, labels), _Side.of(*seen), _Side.of(*unseen))

    def numbers(self) -> list[float]:
        return [self.margin, self.sharpness, *self.seen, *self.unseen]

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "FittedMargin | None":
        if not numbers:
            return None
        size = len(_Side._fields)
        if len(numbers) != 2 + 2 * size:
            raise ValueError(f"a fitted margin has {2 + 2 * size} numbers, not {len(numbers)}")
        fitted = cls(numbers[0], numbers[1], _Side(*numbers[2:-size]), _Side(*numbers[-size:]))
        divisors = fitted.sharpness, fitted.seen.classes, fitted.unseen.classes
        if not np.isfinite(numbers).all() or min(divisors) <= 0:
            raise ValueError(f"a fitted margin must be finite, with positive sizes; got {fitted}")
        return fitted

    def at(self, sides: Sequence[int]) -> float:
        """For so many seen and unseen classes."""
        seen, unseen = (
            self.seen.gain(sides[0], self.sharpness),
            self.unseen.gain(sides[1], self.sharpness),
        )
        return self.margin + seen - unseen
