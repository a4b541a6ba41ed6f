"""Keeps the tie rule among classes that have the same attributes.

A matrix product rounds a row by its place in the batch, and a user's generator may do the same, so
two such classes can get logits that differ in the last bit. They are recognised by a fingerprint,
and put right in the finished lists. That works whatever computed the logits.
"""

from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.ops._merge import best_of

Integers = NDArray[np.int64]
# Numbers that are hashed together, while they are in the cache.
_BLOCK = 1 << 15
# No fingerprint is this, with or without a side in its lowest bit.
_NO_CLASS = -1
# Marks for a twin that is the lowest on its side, and for one with twins on the other side.
_FIRST, _ON_BOTH_SIDES = -2, -3


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.PCG64(0).random_raw(count) | np.uint64(1)


def _mixed(numbers: NDArray[np.float32]) -> NDArray[np.uint64]:
    bits = (numbers + np.float32(0)).view(np.uint32)  # -0 becomes 0
    # A product loses the high bits, and round numbers differ in nothing else.
    bits ^= bits >> np.uint32(16)
    bits *= np.uint32(0x9E3779B1)
    bits ^= bits >> np.uint32(15)
    return bits.astype(np.uint64)


def fingerprints(
    attributes: Tensor, ignored: tuple[int, ...] = (), prior: Tensor | None = None
) -> Integers:
    """A hash of each float32 row, less its `ignored` columns. It is even and not negative.

    A `prior` counts as one more column, and one of zero changes nothing.

    With its 62 bits, a million different rows hold a false pair once in ten million catalogues.
    """
    if attributes.is_meta:
        return 2 * np.arange(len(attributes))
    rows, found = attributes.numpy(force=True), np.empty(attributes.shape[0], np.uint64)
    step = max(1, _BLOCK // max(1, rows.shape[1]))
    multipliers = _multipliers(rows.shape[1] + 1).copy()
    multipliers[list(ignored)] = 0
    for start in range(0, len(rows), step):
        found[start : start + step] = _mixed(rows[start : start + step]) @ multipliers[:-1]
    if prior is not None:
        found += _mixed(prior.numpy(force=True)) * multipliers[-1:]
    return 2 * (found >> np.uint64(2)).view(np.int64)


class _Run(NamedTuple):
    prints: Integers  # rising
    classes: Integers

    @classmethod
    def of(cls, prints: Integers, classes: Integers) -> "_Run":
        order = prints.argsort()
        return cls(prints[order], classes[order])


class Register(NamedTuple):
    """Every class by its fingerprint, in sorted runs that are each under half the one before."""

    runs: tuple[_Run, ...] = ()
    twins: Integers = np.empty(0, np.int64)  # rising: the classes that share their attributes

    def extended(self, prints: Integers, start: int) -> "Register":
        """With these classes, numbered from `start`. The cost follows their number."""
        if len(prints) == 0:
            return self
        new, runs = _Run.of(prints, np.arange(start, start + len(prints))), list(self.runs)
        repeats = np.flatnonzero(new.prints[1:] == new.prints[:-1])
        found = [new.classes[repeats], new.classes[repeats + 1]] if len(repeats) else []
        for run in runs:
            places = run.prints[:-1].searchsorted(new.prints)
            if np.count_nonzero(same := run.prints[places] == new.prints):
                found += [run.classes[places[same]], new.classes[same]]
        while runs and len(runs[-1].prints) <= 2 * len(new.prints):
            new = _Run.of(*map(np.concatenate, zip(runs.pop(), new, strict=True)))
        twins = np.unique(np.concatenate([self.twins, *found])) if found else self.twins
        return Register((*runs, new), twins)


def levelled(ranking: Ranking, prints: Tensor) -> Tensor:
    """The logits, with one value for each of a sample's `prints` [2, B, k], on both sides."""
    listed = ranking.classes >= 0
    prints, logits = (torch.cat([side[0], side[1]], 1) for side in (prints, ranking.logits))
    groups = torch.searchsorted(prints.sort().values, prints)
    best = torch.full_like(logits, -inf).scatter_reduce(1, groups, logits, "amax")
    return torch.stack(best.gather(1, groups).chunk(2, 1)).where(listed, ranking.logits)


class Twins(NamedTuple):
    """The present classes that share their attributes, by their key and then by their index."""

    keys: Tensor  # the fingerprint, plus 1 for a seen class
    classes: Tensor
    rising: Integers  # the same classes, on the host
    previous: Integers  # for each of those, the next lower one on its side, or one of the marks

    @classmethod
    def of(
        cls, register: Register, prints: Tensor, seen: Tensor, present: Tensor
    ) -> "Twins | None":
        if len(register.twins) == 0:
            return None
        rising = torch.as_tensor(register.twins, device=seen.device)
        if len(rising := rising[present[rising]]) < 2:
            return None
        keys, order = (prints[rising] + seen[rising]).sort(stable=True)
        classes = rising[order]
        previous = classes.roll(1).where(keys.diff(prepend=keys[:1] - 1) == 0, _FIRST)
        previous = previous.masked_fill(torch.isin(keys ^ 1, keys), _ON_BOTH_SIDES)
        on_host = rising.numpy(force=True), previous[order.argsort()].numpy(force=True)
        return cls(keys, classes, *on_host)

    def _find(self, classes: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        """Their places in `rising`, and whether they are there."""
        places = self.rising[:-1].searchsorted(classes)
        return places, self.rising[places] == classes

    def any_in(self, classes: Tensor) -> bool:
        return bool(self._find(classes.numpy(force=True))[1].any())

    def in_order(self, ranking: Ranking) -> bool:
        """Whether each listed twin follows the one before it, at the same logit, as is usual."""
        classes = ranking.classes.numpy().ravel()
        places, found = self._find(classes)
        listed = found.nonzero()[0]
        if len(listed) == 0:
            return True
        previous, logits = self.previous[places[listed]], ranking.logits.numpy().ravel()
        follows = (classes[listed - 1] == previous) & (logits[listed - 1] == logits[listed])
        follows &= listed % ranking.classes.shape[2] > 0
        return bool((follows | (previous == _FIRST)).all())

    def settled(self, ranking: Ranking, prints: Tensor) -> Ranking:
        """Gives twins one logit, and their places in a list to the lowest of them on that side."""
        classes, device = ranking.classes, prints.device
        listed = prints[classes]
        keys = listed + torch.arange(1, -1, -1, device=device)[:, None, None]
        keys, order = keys.masked_fill(classes < 0, _NO_CLASS).sort()
        earlier = torch.arange(keys.shape[2], device=device) - torch.searchsorted(keys, keys)
        places = (torch.searchsorted(self.keys, keys) + earlier).clamp(max=len(self.keys) - 1)
        lowest = self.classes[places].where(self.keys[places] == keys, classes.gather(2, order))
        logits = levelled(ranking, listed).gather(2, order)
        return best_of(Ranking(logits, lowest, ranking.normalizer), keys.shape[2])
