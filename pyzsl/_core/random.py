"""Random numbers that depend on their purpose alone, so that any step can be repeated or skipped.

They are all drawn on the CPU, whatever the device.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from threading import RLock

import torch
from torch import Tensor

# All threads share torch's generator, so they take turns. A forked child has no other thread.
_turn = RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_turn=RLock()))


@contextmanager
def seeded(*purpose: object) -> Iterator[None]:
    """Sets the caller's random state aside meanwhile."""
    seed = int.from_bytes(blake2b(repr(purpose).encode(), digest_size=7).digest())
    with _turn, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Shuffled:
    """The rows of each step's batch. `deal` draws the `length` batches of one epoch."""

    def __init__(self, seed: object, length: int, deal: Callable[[], Sequence[Tensor]]) -> None:
        self._seed, self._length, self._deal = seed, length, deal
        self._latest: tuple[int, Sequence[Tensor]] = -1, ()

    def __getitem__(self, step: int) -> Tensor:
        epoch, place = divmod(step, self._length)
        if epoch != self._latest[0]:
            with seeded(self._seed, "order", epoch):
                self._latest = epoch, self._deal()
        return self._latest[1][place]
