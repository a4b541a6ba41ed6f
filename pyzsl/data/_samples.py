"""Samples to label, which need no labels, attributes or splits."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyzsl.data._convert import Floats, as_matrix, as_text
from pyzsl.data._load import find_file
from pyzsl.data._mat import read_mat
from pyzsl.data._numpy import map_npy, read_npz
from pyzsl.data._reading import blaming
from pyzsl.data._xian import samples_of


def read_samples(
    path: str | os.PathLike[str], *, width: int | None = None
) -> tuple[NDArray[Any], Sequence[str] | range]:
    """`[N, D]` features, in which NaN is allowed, and a name or number for each row.

    A `.npy` file stays on disk in its own dtype, and of its values only the first row is checked.

    `width` is the D that the caller expects. It only settles which way round a `.mat` file's
    matrix lies when nothing in the file does.
    """
    path = find_file(path)
    names: Sequence[str] | None = None
    with blaming(path):
        match path.suffix.lower():
            case ".npy":
                features = np.atleast_2d(map_npy(path))
                _as_samples(features[:1] if features.ndim == 2 else features)
            case ".npz":
                stored = read_npz(path, ["features"], ["sample_names"], allow_others=True)
                features = _as_samples(stored["features"])
                if "sample_names" in stored:
                    names = as_text(
                        "sample_names", stored["sample_names"], len(features), "samples"
                    )
            case ".mat":
                stored = read_mat(path, ["features"], ["labels", "image_files"])
                features, names = samples_of(stored, allow_nan=True, width=width)
            case _:
                raise ValueError("samples must be a .npy, .npz or .mat file, or a dataset's folder")
    return features, names or range(len(features))


def _as_samples(array: NDArray[Any]) -> Floats:
    return as_matrix("features", array[None] if array.ndim == 1 else array, allow_nan=True)
