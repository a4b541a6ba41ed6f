"""How a model that was trained on photos reads new ones."""

import os
from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any, NamedTuple

import torch

from pyzsl._core.inputs import plain_torch
from pyzsl._io.backbone import Backbone
from pyzsl._io.photo_reader import PhotoReader, Pixels
from pyzsl._io.photos import Photo

NO_BACKBONE = (
    "the model was not trained on a dataset from `pyzsl extract` or pyzsl.extract, given whole as "
    "in fit(dataset), so it has no backbone to read them with"
)
# By process, since a forked child lacks the thread that may hold its parent's lock.
_LOCKS: dict[int, Lock] = {}


class Photos(NamedTuple):
    """Those of one call."""

    items: Sequence[Photo]
    is_single: bool  # given on its own, so that its being broken is an error


class LazyReader:
    """Loads the backbone at its first use. A model's later states share it."""

    def __init__(self) -> None:
        self._reader: PhotoReader | None = None

    def __call__(self, record: Mapping[str, Any], device: torch.device) -> PhotoReader:
        if self._reader is None:
            # `transformers` changes torch's global settings while it loads a network.
            with _LOCKS.setdefault(os.getpid(), Lock()):
                self._reader = self._reader or _load(record, device)
        return self._reader


def _load(record: Mapping[str, Any], device: torch.device) -> PhotoReader:
    if "side" in record:
        return Pixels(record["side"])
    with plain_torch(device), torch.random.fork_rng([]):
        return Backbone.like(record, device)
