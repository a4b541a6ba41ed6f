"""Turns files of photos into samples, in batches, and keeps what is finished."""

import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pyzsl._io.arrays import read_npz
from pyzsl._io.convert import Floats
from pyzsl._io.photos import open_photo, picture_of
from pyzsl._io.reading import FileError, files_in
from pyzsl._runtime.files import replacing
from pyzsl._runtime.progress import track
from pyzsl._runtime.warn import warn

_BATCH = 16


class Extracted(NamedTuple):
    paths: list[Path]  # of the photos that could be read
    features: Floats
    pictures: NDArray[np.uint8]


# Part of the cache's key. It changes when `open_photo` comes to give other pixels.
_READING = 2


class _Cache:
    """Finished batches, each in a file of its own. Without a folder, nothing is kept."""

    _KEYS = ("stamps", "features", "pictures")

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.known = folder, dict[str, tuple[Floats, NDArray[np.uint8]]]()
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            for file in files_in(folder, ".npz"):
                with suppress(FileError):  # a damaged batch is computed again
                    stored = read_npz(file, self._KEYS, [], allow_others=False)
                    self._note(*(stored[key] for key in self._KEYS))

    def _note(self, stamps: NDArray[Any], features: Floats, pictures: NDArray[np.uint8]) -> None:
        self.known.update(zip(stamps.tolist(), zip(features, pictures, strict=True), strict=True))

    def add(self, *batch: NDArray[Any]) -> None:
        self._note(*batch)
        if self._folder is not None:
            name = sha256(batch[0].tobytes()).hexdigest()[:32]
            with replacing(self._folder / f"{name}.npz") as file:
                np.savez(file, stamps=batch[0], features=batch[1], pictures=batch[2])


def _stamp(path: Path) -> str:
    """Changes when the file does."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return ascii((os.path.realpath(path), status.st_size, status.st_mtime_ns))


class PhotoReader:
    @property
    def record(self) -> dict[str, Any]:
        """What a dataset notes, so that later photos are read in the same way."""
        raise NotImplementedError

    def inputs(self, image: Image.Image) -> Any:
        raise NotImplementedError

    def _embed(self, photos: Sequence[Any]) -> Floats:
        """[N, D], from what `inputs` gave."""
        raise NotImplementedError

    def extract(self, paths: Sequence[Path], cache: Path | None = None) -> Extracted:
        """Names and skips a broken file. What the folder `cache` holds is not computed again."""
        key = sha256(repr([self.record, _READING]).encode()).hexdigest()[:16]
        done, stamps = _Cache(cache and cache / key), {path: _stamp(path) for path in paths}
        wanted = [path for path in paths if stamps[path] not in done.known]
        title = f"Reading {len(wanted)} photos" + f" of {len(paths)}" * (len(wanted) < len(paths))
        for start in track(range(0, len(wanted), _BATCH), title, show=bool(wanted)):
            batch = []
            for path in wanted[start : start + _BATCH]:
                try:
                    image = open_photo(path)
                except FileError as error:
                    warn(f"{error}; skipped")
                else:
                    batch.append((stamps[path], self.inputs(image), picture_of(image)))
            if batch:
                names, inputs, pictures = zip(*batch, strict=True)
                done.add(np.array(names), self._embed(inputs), np.stack(pictures))
        read = [path for path in paths if stamps[path] in done.known]
        if not read:
            raise ValueError("no photo could be read")
        results = zip(*(done.known[stamps[path]] for path in read), strict=True)
        return Extracted(read, *map(np.stack, results))


class Pixels(PhotoReader):
    """The whole photo as a square RGB image from 0 to 1, for a model that learns its features."""

    def __init__(self, side: int) -> None:
        self.shape = 3, side, side

    @property
    def record(self) -> dict[str, Any]:
        return {"name": "--pixels", "side": self.shape[1], "signature": [*self.shape]}

    def inputs(self, image: Image.Image) -> NDArray[np.uint8]:
        return np.asarray(image.resize(self.shape[1:], Image.Resampling.BICUBIC))

    def _embed(self, photos: Sequence[NDArray[np.uint8]]) -> Floats:
        pixels = np.stack(photos).transpose(0, 3, 1, 2).reshape(len(photos), -1)
        return (pixels / 255).astype(np.float32)
