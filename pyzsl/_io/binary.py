"""MNIST's IDX files, plain or gzipped, and CIFAR's binary batches."""

import gzip
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.reading import MAX_COMPRESSION, FileError, check_size, parsing

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_IMAGES = re.compile(r"(.*)images[-._]idx3[-._]ubyte(\.gz)?", re.IGNORECASE)
_CIFAR = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)
_CIFAR_SHAPE = 3, 32, 32


class Part(NamedTuple):
    """One file of images."""

    path: Path

    @property
    def is_test(self) -> bool:
        return any(word in self.path.name.lower() for word in ("t10k", "test"))

    @property
    def dataset(self) -> str:
        """The same for the training and test files of one dataset."""
        name = self.path.name.lower()
        if self._is_cifar:
            return re.sub(
                r"^(train|test)\.bin", "100", re.sub(r"data_batch_\d+|test_batch", "", name)
            )
        return re.sub("train|test|t10k", "", _IDX_IMAGES.sub(r"\1", name))

    @property
    def _is_cifar(self) -> bool:
        return self.path.suffix.lower() == ".bin"

    def images(self) -> NDArray[Any]:
        if self._is_cifar:
            return _read_cifar(self.path)[0]
        images = _read_idx(self.path)
        if images.ndim != 3:
            raise FileError(self.path, f"holds shape {images.shape}, and not images")
        return images[:, None]

    def labelled(self) -> tuple[NDArray[Any], NDArray[Any]]:
        if self._is_cifar:
            return _read_cifar(self.path)
        stem = re.escape(_IDX_IMAGES.sub(r"\1", self.path.name))
        pattern = re.compile(rf"{stem}labels[-._]idx1[-._]ubyte(\.gz)?", re.IGNORECASE)
        found = [file for file in _files(self.path.parent) if pattern.fullmatch(file.name)]
        if not found:
            raise FileError(self.path, "has no labels-idx1-ubyte file beside it")
        images, labels = self.images(), _read_idx(found[0])
        if labels.shape != (len(images),):
            cause = f"holds shape {labels.shape}, but {self.path.name} has {len(images)} images"
            raise FileError(found[0], cause)
        return images, labels


def _files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.iterdir() if f.is_file() and not f.name.startswith("."))


def parts_in(path: Path) -> list[Part]:
    """The files of images that `path` is or holds. A gzipped twin is left out."""
    if not path.is_dir():
        is_part = _IDX_IMAGES.fullmatch(path.name) or path.suffix.lower() == ".bin"
        return [Part(path)] if is_part and path.exists() else []
    found: dict[str, Part] = {}
    for file in _files(path):
        if match := _IDX_IMAGES.fullmatch(file.name) or _CIFAR.fullmatch(file.name):
            found.setdefault(match[1].lower(), Part(file))
    return list(found.values())


def dataset_parts(path: Path) -> list[Part]:
    """Those of one dataset: the folder's only one, or that to which the file belongs."""
    parts = parts_in(path)
    if parts and not path.is_dir():
        return [part for part in parts_in(path.parent) if part.dataset == parts[0].dataset] or parts
    if len(names := {part.dataset: part.path.name for part in parts}) > 1:
        examples = ", ".join(names.values())
        raise FileError(path, f"holds several datasets ({examples}); pass a file of the one to use")
    return parts


def _read_idx(path: Path) -> NDArray[Any]:
    zipped = path.suffix.lower() == ".gz"
    with parsing(path, "an IDX file") as file:
        stream = gzip.GzipFile(fileobj=file) if zipped else file
        zeros, kind, dimensions = np.frombuffer(stream.read(4), ">u2,u1,u1")[0].tolist()
        if zeros or kind not in _IDX_TYPES:
            raise FileError(path, "does not start as an IDX file does")
        shape = tuple(np.frombuffer(stream.read(4 * dimensions), ">u4", dimensions).tolist())
        dtype, room = np.dtype(_IDX_TYPES[kind]), path.stat().st_size * (MAX_COMPRESSION**zipped)
        check_size(path, "the array", shape, room // dtype.itemsize)
        return np.frombuffer(stream.read(), dtype).reshape(shape)


def _read_cifar(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    """A record is a label and an image. CIFAR-100 puts a coarse label before the fine one."""
    pixels, size = math.prod(_CIFAR_SHAPE), path.stat().st_size
    with parsing(path, "a CIFAR batch") as file:
        fits = [labels for labels in (1, 2) if size % (pixels + labels) == 0]
        if not fits:
            raise FileError(path, "truncated or not a CIFAR batch: it ends within a record")
        check_size(path, "the batch", (size,), size)
        records = np.fromfile(file, np.uint8).reshape(-1, pixels + fits[0])
    return records[:, -pixels:].reshape(-1, *_CIFAR_SHAPE), records[:, -pixels - 1]
