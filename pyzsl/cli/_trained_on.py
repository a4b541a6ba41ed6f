"""A model's note of its training set, by which the commands find it again."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyzsl._core.estimator import Saved, as_tensor, digest
from pyzsl._io.captions import with_caption_split
from pyzsl._io.columns import with_columns
from pyzsl._io.convert import Floats
from pyzsl._io.dataset import made_with
from pyzsl._io.leaks import known_by
from pyzsl._io.reading import FileError
from pyzsl.data import Dataset, load_dataset


def _note(model: Saved[Any]) -> dict[str, Any]:
    note: dict[str, Any] = model._record.get("trained_on", {"files": {}, "sha256": None})
    return note


def files(model: Saved[Any], folder: Path) -> dict[str, Path]:
    """`load_dataset`'s arguments, and perhaps `captions`. A splits file may be a bare name."""
    home, noted = folder if folder.is_dir() else folder.parent, _note(model)["files"]
    return {n: home / p if (home / p).exists() else Path(p) for n, p in noted.items()}


def kept_files(model: Saved[Any], folder: Path) -> list[Path]:
    """Those that no output may replace."""
    return [folder / "config.json", *files(model, folder).values()]


def move(model: Saved[Any], folder: Path, paths: dict[str, Path | None] | dict[str, Path]) -> None:
    """Notes `paths` as seen from `folder`, where the model is to be saved."""
    places = {
        name: os.path.relpath(path.resolve(), folder.resolve()) if path.exists() else str(path)
        for name, path in paths.items()
        if path
    }
    model._note(trained_on=_note(model) | {"files": places})


def remember(model: Saved[Any], folder: Path, data: Dataset, paths: dict[str, Path | None]) -> None:
    """Also notes how the features were made."""
    known = made_with(data.provenance)
    model._note(**{n: known[n] for n in ("backbone", "image_shape") if n in known})
    model._note(trained_on={"sha256": digest(as_tensor(_train_features(model, data)))})
    move(model, folder, paths)


def fits(model: Saved[Any], features: Floats, *, if_unknown: bool = True) -> bool:
    """Whether these are the training features."""
    noted = _note(model)["sha256"]
    return if_unknown if noted is None else bool(noted == digest(as_tensor(features)))


def _train_features(model: Saved[Any], data: Dataset) -> Floats:
    features: Floats = model._in_order("features", with_columns(data.train_features, data._columns))
    return features


def is_training_set(model: Saved[Any], data: Dataset) -> bool:
    """Or might be, for a model that has no note."""
    return fits(model, _train_features(model, data))


def resplit(model: Saved[Any], folder: Path, data: Dataset) -> Dataset:
    """With the split that came with the model's captions, if that makes it the training set."""
    if captions := files(model, folder).get("captions"):
        with suppress(ValueError):
            if is_training_set(model, other := with_caption_split(captions, data)):
                return other
    return data


def recognise(model: Saved[Any], folder: Path, data: Dataset) -> None:
    """Gives a model without fingerprints those of its training set, which may be `data`'s."""
    if model._knows_samples or _note(model)["sha256"] is None:
        return
    if own := data if is_training_set(model, data) else load(model, folder):
        pictures = None if own.pictures is None else own.pictures[own.train]
        model._know(known_by(_train_features(model, own), own.train_labels, pictures))


def load(model: Saved[Any], folder: Path, given: Path | None = None) -> Dataset | None:
    """Warns and gives None if it cannot be found, unless its place is `given`."""
    paths = {"path": given} if given else files(model, folder)
    paths.pop("captions", None)
    try:
        if not paths:
            raise ValueError("the model does not say where it lies")
        data = resplit(model, folder, load_dataset(**paths))
        if not is_training_set(model, data):
            raise FileError(paths["path"], "is not the set that the model was trained on")
    except (OSError, ValueError) as error:
        if given:
            raise
        users = "baselines" if model._knows_samples else "baselines and leak checks"
        warnings.warn(f"{users} need the training set ({error}); --train names it", stacklevel=2)
        return None
    return data
