"""Arrays from MATLAB's `.mat` files."""

import faulthandler
import os
import pickle
import resource
import signal
import struct
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, ParamSpec, TypeVar

import numpy as np
import scipy.io
from numpy.typing import NDArray

from pyzsl._io import mat73
from pyzsl._io.reading import MAX_COMPRESSION, FileError, check_size, parsing, select

_KIND = "a MATLAB .mat file"
_HEADER_BYTES = 128
_HDF5 = 2

P = ParamSpec("P")
T = TypeVar("T")


def _version(path: Path, file: BinaryIO) -> int:
    is_plain_hdf5 = file.read(8) == b"\x89HDF\r\n\x1a\n"
    return _HDF5 if is_plain_hdf5 else scipy.io.matlab.matfile_version(path)[0]


def _apart(read: Callable[Concatenate[Path, P], T]) -> Callable[Concatenate[Path, P], T]:
    """SciPy's and HDF5's parsers can crash on a damaged file, so they run in a forked child."""

    def in_child(path: Path, /, *arguments: P.args, **options: P.kwargs) -> T:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                with os.fdopen(writer, "wb") as pipe:
                    pickle.dump(
                        _outcome(lambda: read(path, *arguments, **options)), pipe, protocol=5
                    )
            finally:
                os._exit(0)
        os.close(writer)
        try:
            with os.fdopen(reader, "rb") as pipe:
                result: T | Exception = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise FileError(path, f"damaged or not {_KIND}: it crashed the parser") from None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        if isinstance(result, Exception):
            raise result
        return result

    return in_child


def _outcome(call: Callable[[], T]) -> T | Exception:
    try:
        return call()
    except Exception as error:
        return error


def _variables(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each variable's shape and MATLAB class, from the headers alone."""
    with parsing(path, _KIND) as file:
        major = _version(path, file)
        if major == _HDF5:
            return mat73.variables(file)
        if major == 1:
            _check_whole(path, file)
        try:
            return {name: (shape, kind) for name, shape, kind in scipy.io.whosmat(path)}
        except TypeError as error:
            # An object's header has no shape, and SciPy lists no variable of such a file.
            raise FileError(
                path,
                "is damaged, or holds a MATLAB object such as a string array or a table; "
                "re-save it with numeric arrays and cellstr only",
            ) from error


variables = _apart(_variables)


@_apart
def read_mat(
    path: Path, required: Collection[str], optional: Collection[str]
) -> dict[str, NDArray[Any]]:
    """The named variables. Text, in cells or padded rows, becomes an array of strings."""
    declared = _variables(path)
    found = select(path, declared, required, optional)
    for name in found.values():
        shape, kind = declared[name]
        if kind in ("sparse", "struct", "MATLAB object"):
            raise FileError(path, f"{name} must be a full array, got a {kind} one")
        check_size(path, name, shape, MAX_COMPRESSION * path.stat().st_size)
    with parsing(path, _KIND) as file:
        if _version(path, file) == _HDF5:
            loaded = mat73.load(path, file, list(found.values()))
        else:
            loaded = scipy.io.loadmat(path, variable_names=list(found.values()))
        return {
            name: _plain(path, stored, loaded[stored], declared[stored][1])
            for name, stored in found.items()
        }


def _plain(path: Path, name: str, array: NDArray[Any], kind: str) -> NDArray[Any]:
    if kind == "logical":
        return array.astype(bool)
    if kind == "char":
        return np.char.rstrip(array, " ")
    if kind == "cell":
        cells = [np.ravel(cell) for cell in array.flat]
        if any(cell.size > 1 or cell.dtype.kind != "U" for cell in cells):
            raise FileError(path, f"{name} is a cell array, so each cell must hold one string")
        return np.array(["".join(cell) for cell in cells], str).reshape(array.shape)
    return array


def _check_whole(path: Path, file: BinaryIO) -> None:
    # SciPy takes a cut inside a variable that it skips for the end of the file, and the later
    # variables would then seem absent.
    file.seek(_HEADER_BYTES - 2)
    tag = struct.Struct("<II" if file.read(2) == b"IM" else ">II")
    size = path.stat().st_size
    while file.tell() < size:
        _, length = tag.unpack(file.read(tag.size))
        if length == 0 or file.seek(length, 1) > size:
            raise FileError(path, "truncated or damaged: a variable runs past the end of the file")
