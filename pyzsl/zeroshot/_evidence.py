"""How far held-out samples lay from their own classes, which sets the threshold for rejection."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._core import threshold, warn_if_few

# What lies outside the feature space counts once it is so many deviations beyond the distance.
# Chosen on the training classes of the bird photos, and on other photos than those of the figures.
_ALLOWANCE = 0.5
# Of a logarithm. Noiseless samples would make any rounding look unknown.
_LEAST_DEVIATION = 0.02
# New samples of a side that take the place of its earlier ones. They measure a rate of 5%.
_ENOUGH = 19


def _moments(values: Tensor) -> Tensor:
    """The mean, and the deviation. A few samples may agree by chance."""
    deviation, mean = torch.std_mean(values, correction=0)
    return torch.stack([mean, deviation.clamp(min=max(_LEAST_DEVIATION, 0.5 / len(values)))])


class Evidence(NamedTuple):
    """Of samples that the model has not met, and whose classes it lists: [N, 2] for each side.

    The columns are the logarithms of the distance in the sample's own class, and of what lies
    outside the feature space. No other class enters, so the threshold holds as classes change.
    """

    seen: Tensor
    unseen: Tensor
    by_prototypes: Tensor  # whether they, or the generator, redrew them. `set_gate` leaves that.

    @classmethod
    def of(cls, values: Tensor, is_seen: Tensor, by_prototypes: bool) -> "Evidence":
        finite = values.isfinite().all(1)
        return cls(values[finite & is_seen], values[finite & ~is_seen], torch.tensor(by_prototypes))

    def over(self, earlier: "Evidence | None") -> "Evidence":
        """A side that has too few samples here keeps its earlier ones."""
        if earlier is None:
            return self
        seen, unseen = (
            own if len(own) >= min(_ENOUGH, len(other)) else other
            for own, other in zip(self[:2], earlier[:2], strict=True)
        )
        return self._replace(seen=seen, unseen=unseen)

    def score(self, distances: Tensor, novelty: Tensor, outside: Tensor) -> Tensor:
        """[N], in deviations. The first two are [N, M], and an infinite distance does not count."""
        seen, unseen = self.seen, self.unseen if len(self.unseen) else self.seen
        typical = _moments(seen[:, 0]).lerp(_moments(unseen[:, 0]), novelty[..., None])
        nearest = ((distances - typical[..., 0]) / typical[..., 1]).amin(1)
        if not unseen[:, 1].any():  # the space leaves nothing out
            return nearest
        mean, deviation = _moments(unseen[:, 1])
        return nearest.maximum((outside - mean) / deviation - _ALLOWANCE)

    def threshold(self, false_rejection: float) -> float:
        """At which neither side loses more than this share of its samples."""
        found = -inf
        for novelty, side in enumerate(self[:2]):
            if len(side):
                distances, outside = side[:, :1], side[:, 1]
                scores = self.score(distances, torch.full_like(distances, novelty), outside)
                found = max(found, threshold(scores, false_rejection))
        warn_if_few(min(len(side) for side in self[:2] if len(side)), false_rejection)
        return found


def checked(evidence: Evidence | None, seen: Tensor) -> Evidence:
    if evidence is None or not len(evidence.seen) or not (len(evidence.unseen) or seen.all()):
        raise ValueError(
            "false_rejection needs held-out samples of seen and unseen classes, and this model has "
            "none: it was saved by release 0.1, or trained without folds. Train it again, or give "
            "it new samples with calibrate, or with `pyzsl update --calibrate`"
        )
    return evidence
