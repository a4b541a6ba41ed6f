"""A margin that was fitted on samples, and so follows the sizes of the sides."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl.metrics._gzsl import best_margin
from pyzsl.metrics._sides import crowding, fit_separation, fit_sharpness
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._outputs import outcome_of
from pyzsl.ops import GateOutput

# A winner's lead in nats, until errors show it to be less. Few samples then move the margin little.
_CLEAR_LEAD = 20


def _sharpness(out: GateOutput, margin: float, labels: Tensor) -> float:
    """Of the softmax over both lists, so that every sample has a rival, even with k = 1."""
    logits = torch.cat([out.seen_logits - margin, out.unseen_logits], 1)
    classes = torch.cat([out.seen_classes, out.unseen_classes], 1)
    # The logits' unit is the user's, so the prior takes its own from the winners' leads.
    leads = -logits.topk(2).values.diff()
    leads = leads[leads.isfinite() & (leads > 0)]
    usual = _CLEAR_LEAD / float(leads.median()) if len(leads) else 1.0
    lists = logits.numpy(force=True), classes.numpy(force=True)
    return fit_sharpness(*lists, labels.numpy(force=True), usual)


class FittedMargin(NamedTuple):
    """It keeps none of the samples."""

    margin: float
    sharpness: float
    # The classes that each side had, and its d'.
    seen: float
    unseen: float
    seen_separation: float
    unseen_separation: float

    @classmethod
    def of(cls, out: GateOutput, labels: Tensor, catalogue: Catalogue) -> "FittedMargin":
        outcome, (seen, unseen) = outcome_of(out, labels, catalogue.seen), catalogue.sides
        margin = best_margin(outcome)
        return cls(
            margin,
            _sharpness(out, margin, labels),
            seen,
            unseen,
            fit_separation(outcome.hit[outcome.is_seen], seen),
            fit_separation(outcome.hit[~outcome.is_seen], unseen),
        )

    def checked(self) -> "FittedMargin":
        if not (abs(self.margin) < inf and all(0 < number < inf for number in self[1:])):
            raise ValueError(f"a fitted margin must be finite, and the rest positive; got {self}")
        return self

    def at(self, sides: Sequence[int]) -> float:
        """For so many seen and unseen classes."""
        seen = crowding(self.seen, sides[0], self.seen_separation)
        unseen = crowding(self.unseen, sides[1], self.unseen_separation)
        return self.margin + (seen - unseen) / self.sharpness
