"""Turns files of photos into samples, in batches, and keeps what is finished."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pyzsl._io.arrays import read_npz
from pyzsl._io.convert import Floats
from pyzsl._io.photos import PICTURE, Photo, open_photo, picture_of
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
    """Of the content, so that a copy or another name changes nothing. Empty if there is none."""
    with suppress(OSError):
        if path.is_file():  # a pipe would never end
            with path.open("rb") as file:
                return file_digest(file, "sha256").hexdigest()
    return ""


class PhotoReader:
    size: int  # of a sample

    @property
    def record(self) -> dict[str, Any]:
        """What a dataset notes, so that later photos are read in the same way."""
        raise NotImplementedError

    def inputs(self, image: Image.Image) -> Any:
        raise NotImplementedError

    def _embed(self, photos: Sequence[Any]) -> Floats:
        """[N, D], from what `inputs` gave."""
        raise NotImplementedError

    def _batches(
        self, photos: Sequence[Photo], failed: Callable[[FileError], None], first: int, title: str
    ) -> Iterator[tuple[list[int], Floats, NDArray[np.uint8]]]:
        """The places of those that could be read, their features and their pictures."""
        for start in track(range(0, len(photos), _BATCH), title, show=bool(title and photos)):
            batch = []
            for place, photo in enumerate(photos[start : start + _BATCH], start):
                try:
                    image = open_photo(photo, f"photo {first + place}")
                except FileError as error:
                    failed(error)
                else:
                    batch.append((place, self.inputs(image), picture_of(image)))
            if batch:
                places, inputs, pictures = zip(*batch, strict=True)
                yield [*places], self._embed(inputs), np.stack(pictures)

    def read(
        self, photos: Sequence[Photo], *, strict: bool, first: int = 0
    ) -> tuple[Floats, NDArray[np.uint8]]:
        """Features and pictures. A broken photo is an error if `strict`, and else gives NaN.

        `first` places them in a longer list, for messages.
        """

        def failed(error: FileError) -> None:
            if strict:
                raise error
            warn(f"{error}; it gets no label")

        features = np.full((len(photos), self.size), np.nan, np.float32)
        pictures = np.zeros((len(photos), PICTURE, PICTURE, 3), np.uint8)
        for places, own, shown in self._batches(photos, failed, first, ""):
            features[places], pictures[places] = own, shown
        return features, pictures

    def extract(
        self, paths: Sequence[Path], cache: Path | None = None, *, progress: bool = True
    ) -> Extracted:
        """Names and skips a broken file. What the folder `cache` holds is not computed again."""
        # The signature stands for the weights, wherever they lie.
        same = {key: own for key, own in self.record.items() if key not in ("name", "revision")}
        done = _Cache(cache and cache / sha256(repr([same, _READING]).encode()).hexdigest()[:16])
        stamps = {path: _stamp(path) if cache else ascii(path) for path in paths}
        wanted = [path for path in paths if stamps[path] not in done.known]
        title = f"Reading {len(wanted)} photos" + f" of {len(paths)}" * (len(wanted) < len(paths))
        batches = self._batches(wanted, lambda e: warn(f"{e}; skipped"), 0, title * progress)
        for places, features, pictures in batches:
            done.add(np.array([stamps[wanted[place]] for place in places]), features, pictures)
        read = [path for path in paths if stamps[path] in done.known]
        if not read:
            raise ValueError("no photo could be read")
        results = zip(*(done.known[stamps[path]] for path in read), strict=True)
        return Extracted(read, *map(np.stack, results))


class Pixels(PhotoReader):
    """The whole photo as a square RGB image from 0 to 1, for a model that learns its features."""

    def __init__(self, side: int) -> None:
        self.shape, self.size = (3, side, side), 3 * side * side

    @property
    def record(self) -> dict[str, Any]:
        return {"name": "--pixels", "side": self.shape[1], "signature": [*self.shape]}

    def inputs(self, image: Image.Image) -> NDArray[np.uint8]:
        return np.asarray(image.resize(self.shape[1:], Image.Resampling.BICUBIC))

    def _embed(self, photos: Sequence[NDArray[np.uint8]]) -> Floats:
        pixels = np.stack(photos).transpose(0, 3, 1, 2).reshape(len(photos), -1)
        return (pixels / 255).astype(np.float32)
