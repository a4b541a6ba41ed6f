"""A margin that was fitted on samples, and so follows the sizes of the sides."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from torch import Tensor

from pyzsl.metrics._gzsl import best_margin
from pyzsl.metrics._sides import crowding, fit_separation, fit_sharpness
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._outputs import outcome_of
from pyzsl.ops import GateOutput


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
        logits, classes = out.seen_logits.numpy(force=True), out.seen_classes.numpy(force=True)
        return cls(
            best_margin(outcome),
            fit_sharpness(logits, classes, outcome.labels, usual=1.0),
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
