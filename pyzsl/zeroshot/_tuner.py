"""Tunes a model's gate to a stated agreement, on the samples that the model is asked to label.

No others would do: a model keeps none of its training set, that has no unseen class, and samples
that the model generates are easier than real ones.
"""

import os
from collections.abc import Callable
from copy import copy
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl._core import plain_torch
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import CounterfactualGate, Tuning
from pyzsl.zeroshot._model import BATCH, GenerativeModel

# Tuning takes the samples in which so many labels may differ, and no fewer than these.
_DIFFERING, _LEAST_SAMPLES = 25, 500
# It costs as much as the exact search of twice its samples, or of so many (sample, class) pairs.
_COST, _LEAST_PAIRS = 2, 1 << 22
# The largest batch on which the searches are timed.
_TIMED = 32

# Gives a call's samples that have these row numbers.
Read = Callable[[Array], Tensor]


class Tuned(NamedTuple):
    gate: CounterfactualGate
    tuning: Tuning


class Tuner:
    """Collects samples until tuning is worth its time. It holds none once it has tuned."""

    def __init__(self, model: GenerativeModel, exact: CounterfactualGate, agreement: float) -> None:
        self._model, self._exact, self._agreement = model, exact, agreement
        self.wanted = max(round(_DIFFERING / (1 - agreement)), _LEAST_SAMPLES)
        # The samples whose exact search takes about as long as tuning.
        self.due = max(_COST * self.wanted, _LEAST_PAIRS // len(exact.seen) if model.fused else 0)
        self.tuned: Tuned | None = None
        # By content, since a sample that comes again is no new evidence.
        self._points: dict[int, Tensor] = {}
        self._random = np.random.default_rng(0)
        # By process, since a forked child lacks the thread that may hold its parent's lock.
        self._locks: dict[int, Lock] = {}

    def meet(self, count: int, read: Read) -> None:
        """Draws from a call's samples, so that there are enough after about `due` of them."""
        lock, is_large = self._locks.setdefault(os.getpid(), Lock()), count >= self.due
        # A small call is sooner answered exactly than by waiting for another thread's tuning.
        if self.tuned is not None or (lock.locked() and not is_large):
            return
        with lock:
            if self.tuned is None:
                size = count if is_large else self._random.binomial(count, self.wanted / self.due)
                self._points |= self._draw(count, read, size)[0]
                if len(self._points) >= self.wanted:
                    self._tune([*self._points.values()][-self.wanted :], min(count, _TIMED))

    def tune_now(self, x: Tensor, most: int) -> Array:
        """On at most so many of these samples. Returns the rows that it has left unread."""
        points, unread = self._draw(len(x), lambda rows: x[rows], min(most, len(x)))
        self._tune([*points.values()], _TIMED)
        return unread

    def _draw(self, count: int, read: Read, most: int) -> tuple[dict[int, Tensor], Array]:
        """Up to `wanted` distinct points, from all over a file that may be sorted by class."""
        order, found, start = self._random.permutation(count), dict[int, Tensor](), 0
        while start < most and len(found) < self.wanted:
            end = min(start + BATCH, start + self.wanted - len(found), most)
            x, start = read(np.sort(order[start:end])), end
            with plain_torch(self._model.device):
                points, z = self._model.encode(x)
                usable = (points.isfinite().all(1) & z.isfinite().all(1)).cpu()
            keys = (hash(row.tobytes()) for row in x[usable].numpy())
            found.update(zip(keys, points.cpu()[usable], strict=True))
        return found, order[start:]

    def _tune(self, drawn: list[Tensor], batch_size: int) -> None:
        if drawn:
            model, gate = self._model, copy(self._exact)
            with plain_torch(model.device):
                x = torch.stack(drawn).to(model.device)
                tuning = gate.tune(x, model.latent(x), self._agreement, batch_size=batch_size)
            self.tuned, self._points = Tuned(gate, tuning), {}
