"""MATLAB's v7.3 files, which are HDF5 with every array transposed."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.reading import MAX_COMPRESSION, FileError, check_size


def _open(file: BinaryIO) -> Any:
    import h5py

    return h5py.File(file, "r")


def _kind(stored: Any) -> str:
    if not hasattr(stored, "shape"):
        return "sparse" if "MATLAB_sparse" in stored.attrs else "struct"
    if "MATLAB_object_decode" in stored.attrs:
        return "MATLAB object"
    return str(np.array(stored.attrs.get("MATLAB_class", "double")).astype(str))


def variables(file: BinaryIO) -> dict[str, tuple[tuple[int, ...], str]]:
    """Links to other files are not followed, and so are not listed."""
    with _open(file) as root:
        own = [name for name in root if not hasattr(root.get(name, getlink=True), "path")]
        return {
            name: (getattr(root[name], "shape", ())[::-1], _kind(root[name]))
            for name in own
            if not name.startswith("#")
        }


def load(path: Path, file: BinaryIO, names: list[str]) -> dict[str, NDArray[Any]]:
    """The arrays as `scipy.io.loadmat` gives them."""

    def array_of(name: str, stored: Any, in_cell: bool = False) -> NDArray[Any]:
        kind = _kind(stored)
        if in_cell and kind != "char":
            return np.zeros(1)
        if stored.external or stored.is_virtual:
            raise FileError(path, f"{name} lies in another file")
        if stored.attrs.get("MATLAB_empty"):
            return np.zeros((0, 0), str if kind == "char" else float)
        check_size(path, name, stored.shape, MAX_COMPRESSION * stored.id.get_storage_size())
        values = np.atleast_2d(stored[()]).T
        if kind == "char":
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in values])
        if kind == "cell":
            for place, reference in np.ndenumerate(values):
                values[place] = array_of(name, root[reference], in_cell=True)
        return values

    with _open(file) as root:
        return {name: array_of(name, root[name]) for name in names}
