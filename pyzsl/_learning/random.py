"""Random numbers that depend on their purpose alone, so that any step can be repeated or skipped.

They are all drawn on the CPU, whatever the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import torch


@contextmanager
def seeded(*purpose: object) -> Iterator[None]:
    """Sets the caller's random state aside meanwhile."""
    seed = int.from_bytes(blake2b(repr(purpose).encode(), digest_size=7).digest())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
