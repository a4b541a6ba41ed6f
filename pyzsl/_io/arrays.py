"""Arrays from NumPy's `.npy` and `.npz` files. Nothing is unpickled."""

import zipfile
from collections.abc import Collection
from math import inf
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from pyzsl._io.dataset import FORMAT_VERSION
from pyzsl._io.reading import MAX_COMPRESSION, MAX_NUMBERS, FileError, check_size, parsing, select


def map_npy(path: Path) -> NDArray[Any]:
    """The array stays on disk, so it may be of any size."""
    with parsing(path, "a NumPy .npy file") as file:
        _check_header(path, "the array", file, path.stat().st_size, limit=inf)
        mapped: NDArray[Any] = npy.open_memmap(path, mode="r")
        return mapped


def keys_of(path: Path) -> list[str]:
    """In lower case."""
    with parsing(path, "a NumPy .npz file") as file, zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy").lower() for name in archive.namelist()]


def read_npz(
    path: Path, required: Collection[str], optional: Collection[str], *, allow_others: bool
) -> dict[str, NDArray[Any]]:
    """The named arrays of a file whose `format_version`, if it has one, is known."""
    with parsing(path, "a NumPy .npz file") as file, zipfile.ZipFile(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

        def read(name: str) -> NDArray[Any]:
            member = members[name]
            ratio = 1 if member.compress_type == zipfile.ZIP_STORED else MAX_COMPRESSION
            with archive.open(member) as stream:
                size = min(member.file_size, ratio * path.stat().st_size)
                _check_header(path, name, stream, size, MAX_NUMBERS)
                stream.seek(0)
                return npy.read_array(stream, allow_pickle=False)

        # First, since a newer format may have other keys.
        for name in select(path, members, [], ["format_version"]).values():
            _check_version(path, read(name))
            del members[name]
        found = select(path, members, required, optional)
        others = [name for name in members if name not in found.values()]
        if others and not allow_others:
            known = ", ".join([*required, *optional])
            raise FileError(path, f"unknown key {others[0]!r}; a dataset's keys are {known}")
        return {name: read(stored) for name, stored in found.items()}


def _check_header(path: Path, name: str, stream: IO[bytes], size: int, limit: float) -> None:
    major, _ = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise FileError(
            path,
            f"{name} holds pickled Python objects, which are never loaded; "
            "save it as numbers or strings, with .astype(float) or .astype(str)",
        )
    check_size(path, name, shape, (size - stream.tell()) // max(dtype.itemsize, 1), limit)


def _check_version(path: Path, version: NDArray[Any]) -> None:
    if version.size != 1 or version.dtype.kind not in "iuf" or not version.item() >= 1:
        raise FileError(path, f"format_version must be one positive number, got {version}")
    if version.item() > FORMAT_VERSION:
        raise FileError(
            path,
            f"format_version {version.item()} is newer than the {FORMAT_VERSION} "
            "that this pyzsl reads; upgrade pyzsl",
        )
