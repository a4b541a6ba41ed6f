"""A pretrained network that turns photos into features."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pyzsl._io.arrays import read_npz
from pyzsl._io.checkpoint import Checkpoint, running
from pyzsl._io.convert import Floats
from pyzsl._io.image_families import Inputs, family_of, uniform_family
from pyzsl._io.photos import open_photo, picture_of
from pyzsl._io.pretrained import Pooling, located, pooling_of
from pyzsl._io.reading import FileError, files_in
from pyzsl._runtime.files import replacing
from pyzsl._runtime.progress import track
from pyzsl._runtime.warn import warn

_BATCH = 16
# The last two tell SigLIP 2 where a photo's patches lie.
_INPUTS = ("pixel_values", "pixel_attention_mask", "spatial_shapes")
# Numbers in a backbone's signature, and how far another device's rounding may move them.
_SIGNATURE, _TOLERANCE = 16, 0.02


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


class Backbone:
    def __init__(self, name: str, device: torch.device, pooling: Pooling = "declared") -> None:
        self._name, self._device, self._pooling = located(name), device, pooling
        self._checkpoint = checkpoint = Checkpoint(name)
        self._family = (
            family_of(checkpoint) if pooling == "declared" else uniform_family(checkpoint)
        )
        self._prepare = checkpoint.image_processor()
        self._network = checkpoint.network(self._family.architecture, device)
        # A test card's features tell whether the weights or their preprocessing have changed.
        colours = np.random.RandomState(0).randint(256, size=(6, 8, 3)).astype(np.uint8)
        card = [self._inputs(Image.fromarray(colours).resize((400, 300)))]
        checkpoint.check_weights(lambda: self._features(card), pooling)
        features = self._embed(card)[0]
        mixing = np.random.RandomState(0).randn(_SIGNATURE, len(features))
        self._signature = (mixing @ features).round(4).tolist()

    @classmethod
    def like(cls, saved: Mapping[str, Any], name: str | None, device: torch.device) -> "Backbone":
        """The one that `record` described, perhaps from another place."""
        backbone = cls(name or saved["name"], device, pooling_of(saved))
        if not cls.alike(backbone.record, saved):
            raise ValueError(
                f"{backbone._name}: gives other features than {saved['name']} did for training; "
                "--backbone can name a copy of that one"
            )
        return backbone

    @staticmethod
    def alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        gap = np.subtract(one["signature"], other["signature"])
        return bool(np.linalg.norm(gap) <= _TOLERANCE * np.linalg.norm(other["signature"]))

    @property
    def record(self) -> dict[str, Any]:
        return {"name": self._name, "signature": self._signature, "pooling": self._pooling}

    def _inputs(self, image: Image.Image) -> Inputs:
        with running(self._name, "photos"):
            prepared = self._prepare(image, return_tensors="pt")
        return {key: prepared[key] for key in _INPUTS if key in prepared}

    def _features(self, photos: Sequence[Inputs]) -> torch.Tensor:
        # Some preprocessing keeps a photo's shape, and padding would change its features.
        if len({photo["pixel_values"].shape for photo in photos}) > 1:
            return torch.cat([self._features([photo]) for photo in photos])
        batch = {key: torch.cat([p[key] for p in photos]).to(self._device) for key in photos[0]}
        with running(self._name, "photos"):
            features = self._family.features(self._network, batch)
        if features is None:
            raise ValueError(f"{self._name}: has no layer that pools its patches into features")
        return features.flatten(1)

    def _embed(self, photos: Sequence[Inputs]) -> Floats:
        features: Floats = self._checkpoint.finite(self._features(photos)).float().cpu().numpy()
        return features.copy()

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
                    batch.append((stamps[path], self._inputs(image), picture_of(image)))
            if batch:
                names, inputs, pictures = zip(*batch, strict=True)
                done.add(np.array(names), self._embed(inputs), np.stack(pictures))
        read = [path for path in paths if stamps[path] in done.known]
        if not read:
            raise ValueError("no photo could be read")
        results = zip(*(done.known[stamps[path]] for path in read), strict=True)
        return Extracted(read, *map(np.stack, results))
