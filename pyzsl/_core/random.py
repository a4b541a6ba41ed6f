"""Random numbers that depend on their purpose alone, so that any step can be repeated or skipped.

They are all drawn on the CPU, whatever the device.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from hashlib import blake2b
from threading import RLock
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyzsl._checks import integer

# All threads share torch's generator, so they take turns. A forked child has no other thread.
_lock = RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=RLock()))


def as_seed(seed: int) -> int:
    return integer("seed", seed, 0, 2**63 - 1)


class _InFloat32(TorchFunctionMode):
    """Draws in float64 are other numbers. torch's default dtype is for all threads, so it stays."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.rand, torch.randn) and not (kwargs or {}).get("dtype"):
            kwargs = (kwargs or {}) | {"dtype": torch.float32}
        return func(*args, **kwargs or {})


@contextmanager
def seeded(*purpose: object) -> Iterator[None]:
    """Sets the caller's random state aside meanwhile."""
    seed = int.from_bytes(blake2b(repr(purpose).encode(), digest_size=7).digest())
    dtype = nullcontext() if torch.get_default_dtype() == torch.float32 else _InFloat32()
    with _lock, torch.random.fork_rng(devices=[]), dtype:
        torch.default_generator.manual_seed(seed)
        yield


class BatchSampler:
    """The rows of each step's batch. `shuffle` draws the `length` batches of one epoch."""

    def __init__(self, seed: object, length: int, shuffle: Callable[[], Sequence[Tensor]]) -> None:
        self._seed, self._length, self._shuffle = seed, length, shuffle
        self._latest: tuple[int, Sequence[Tensor]] = -1, ()

    def __getitem__(self, step: int) -> Tensor:
        epoch, place = divmod(step, self._length)
        if epoch != self._latest[0]:
            with seeded(self._seed, "order", epoch):
                self._latest = epoch, self._shuffle()
        return self._latest[1][place]
