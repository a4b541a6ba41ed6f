"""Test samples that training has met."""

from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray


def fingerprints(samples: NDArray[Any]) -> list[bytes]:
    return [blake2b(row.tobytes(), digest_size=16).digest() for row in samples]


def copies(train: NDArray[Any], test: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each test sample equals a training one. Photos are compared by their pictures."""
    met = set(fingerprints(train))
    return np.array([key in met for key in fingerprints(test)], bool)
