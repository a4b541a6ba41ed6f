"""Test samples that training has met."""

import warnings
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyzsl.data._dataset import Dataset
from pyzsl.data._reading import some


def fingerprints(samples: NDArray[Any]) -> list[bytes]:
    return [blake2b(row.tobytes(), digest_size=16).digest() for row in samples]


def copies(train: NDArray[Any], test: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each test sample equals a training one. Photos are compared by their pictures."""
    met = set(fingerprints(train))
    return np.array([key in met for key in fingerprints(test)], bool)


def warn_of_copies(path: Path, train: NDArray[Any], test: NDArray[Any], names: Any) -> None:
    if (met := copies(train, test)).any():
        warnings.warn(
            f"{path}: {met.sum()} of {len(met)} test samples are also in the training set, which "
            f"flatters the scores: {some(np.asarray(names)[met].tolist())}",
            stacklevel=2,
        )


def warn_of_leaks(path: Path, data: Dataset, trained_on: Dataset | None = None) -> None:
    """By default, `data`'s own training samples count."""
    met = trained_on or data
    ours: NDArray[Any] = met.features
    theirs: NDArray[Any] = data.features
    if met.pictures is not None and data.pictures is not None:
        ours, theirs = met.pictures, data.pictures
    if len(data.test):
        names = np.asarray(data.sample_names or range(len(theirs)))[data.test]
        warn_of_copies(path, ours[met.train], theirs[data.test], names)
