"""Carries a margin from where it was fitted to the model's own classes, now and when they grow.

The constants were chosen on made-up problems of 2 to 20 classes, other than those of the tests.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl._core.random import seeded
from pyzsl.metrics.gzsl import Array
from pyzsl.ops import GateOutput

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
    """A model before any class was added to it, and how generated seen samples then fared."""

    margin: Tensor
    classes: Tensor  # their number
    points: Tensor
    log_odds: Tensor

    def margin_after(
        self, out: GateOutput, seen: Tensor, shift: Callable[[float, float], float]
    ) -> float:
        """`out` is the present answer for the first points, and `seen` the present sides."""
        classes, seen_classes = int(self.classes), int(seen.sum())
        before, after = self.log_odds[: len(out.log_odds)].numpy(), out.log_odds.numpy()
        earlier, now = classes - seen_classes, float(len(seen) - seen_classes)
        # Were the new classes like the earlier unseen ones, each would lead that side as often. If
        # the earlier ones lead more often, the new ones compete less, and count for less.
        if leading := float((out.unseen_classes[:, 0] < classes).double().mean()):
            now = min(now, earlier / leading)
        margin = float(self.margin)
        wanted = margin + shift(earlier, now)
        if margin < ceiling(before, 0):
            # With so much room the margin was fitted loosely, and that shift may not be enough.
            wanted = min(wanted, ceiling(after, 0))
        # Classes that leave most log-odds as they were leave the margin too.
        wanted = max(wanted, margin - max(0, float(np.nanmean(before - after))))
        # Where seen classes are few, one new class can take the samples of a large share of them.
        # So the margin keeps to the ceiling, or at least loses no more samples than it did.
        as_before = np.nanquantile(after, (before <= margin).mean(), method="higher") - _CLEARANCE
        return min(wanted, max(ceiling(after, seen_classes), float(as_before)))
