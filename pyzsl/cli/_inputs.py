"""What a command reads for a trained model: features or photos, and the set it was trained on."""

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyzsl._device import resolve
from pyzsl._learning.estimator import Saved, as_tensor, digest
from pyzsl.data import Dataset, load_dataset
from pyzsl.data._backbone import Backbone
from pyzsl.data._dataset import made_with, split_rows
from pyzsl.data._extract import path_name, read_photos, sides_of
from pyzsl.data._leaks import copies
from pyzsl.data._photos import is_photo, photos_by_class, photos_in
from pyzsl.data._reading import FileError, blaming, some
from pyzsl.data._samples import Samples, holds_features, is_dataset, read_samples
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._evaluate import Part


class Sources(NamedTuple):
    """The options that say where more is found."""

    splits: Path | None
    labels: Path | None
    train: Path | None
    backbone: str | None
    device: str | None


def has_photos(path: Path) -> bool:
    if not path.exists() or (path.is_dir() and holds_features(path)):
        return False
    return any(photos_in(path)) if path.is_dir() else is_photo(path)


def remember(model: Saved[Any], folder: Path, data: Dataset, files: dict[str, Path | None]) -> None:
    """Notes how the features were made, and where they lie, seen from the model's folder."""
    known = made_with(data.provenance)
    places = {
        name: os.path.relpath(path.resolve(), folder.resolve()) if path.exists() else str(path)
        for name, path in files.items()
        if path
    }
    model._record |= {name: known[name] for name in ("backbone", "image_shape") if name in known}
    model._record["trained_on"] = {
        "files": places,
        "sha256": digest(as_tensor(data.train_features)),
    }


def _backbone(model: Saved[Any], path: Path, name: str | None, device: str | None) -> Backbone:
    if (saved := model._record.get("backbone")) is None:
        raise FileError(
            path, "holds photos, but the model was not trained on a dataset from `pyzsl extract`"
        )
    return Backbone.like(saved, name, resolve(device))


def read_input(
    model: Saved[Any], path: Path, width: int, backbone: str | None, device: str | None
) -> Samples:
    """Photos are searched recursively, and go by their paths."""
    if not has_photos(path):
        return read_samples(path, width=width)
    network = _backbone(model, path, backbone, device)
    with blaming(path):
        paths, features, pictures = network.extract(list(photos_in(path)))
    return Samples(features, [*map(path_name, paths)], pictures=pictures)


def read_test_photos(
    model: Saved[Any], path: Path, backbone: str | None, device: str | None
) -> Samples:
    folders = photos_by_class(sides_of(path)[1] or path)
    network = _backbone(model, path, backbone, device)
    with blaming(path):
        return read_photos(network, folders)


def _training_set(model: Estimator, folder: Path, given: Path | None) -> Part | None:
    noted = model._record.get("trained_on", {"files": {}})
    home = folder if folder.is_dir() else folder.parent
    files = {n: home / p if (home / p).exists() else Path(p) for n, p in noted["files"].items()}
    try:
        if given is None and not files:
            raise ValueError("the model does not say where it lies")
        path = given or files["path"]
        data = load_dataset(given) if given else load_dataset(**files)
        with blaming(path):
            part = Part.of(model, data, data.train)
            if part and noted.get("sha256") not in (None, digest(part.x)):
                raise ValueError("is not the set that the model was trained on")
    except (OSError, ValueError) as error:
        if given:
            raise
        message = (
            f"no baselines and no leak check without the training set ({error}); --train names it"
        )
        warnings.warn(message, stacklevel=2)
        return None
    return part


def _check_backbone(model: Saved[Any], data: Dataset) -> None:
    ours, theirs = model._record.get("backbone"), made_with(data.provenance).get("backbone")
    if ours and theirs and not Backbone.alike(ours, theirs):
        raise ValueError(
            f"was extracted with {theirs['name']}, and the model's with {ours['name']}"
        )


def _warn_of_copies(path: Path, train: Any, test: Any, names: Any) -> None:
    if (met := copies(train, test)).any():
        warnings.warn(
            f"{path}: {met.sum()} of {len(met)} test samples are also in the training set, which "
            f"flatters the scores: {some(np.asarray(names)[met].tolist())}",
            stacklevel=2,
        )


def warn_of_copies(path: Path, data: Dataset) -> None:
    if len(data.test):
        compared = data.features if data.pictures is None else data.pictures
        names = np.asarray(data.sample_names or range(len(compared)))[data.test]
        _warn_of_copies(path, compared[data.train], compared[data.test], names)


def read_parts(
    model: Estimator,
    folder: Path,
    path: Path,
    sources: Sources,
) -> tuple[Part | None, Part | None]:
    """The training and test samples. Photos, and features with no split, are all for testing."""
    splits, labels, train, backbone, device = sources
    source: Dataset | Samples
    if has_photos(path):
        source = read_test_photos(model, path, backbone, device)
    elif splits or (labels is None and is_dataset(path)):
        source = load_dataset(path, splits=splits, labels=labels)
    else:
        source = read_samples(path, width=model._width, labelled=True, labels=labels)
    with blaming(path):
        if isinstance(source, Dataset):
            _check_backbone(model, source)
        count = len(source.features)
        rows = np.arange(0), np.arange(count)
        if source.test is not None if source.train is None else len(source.train):
            rows = split_rows(source.train, source.test, count)
        own, test = (Part.of(model, source, side) for side in rows)
    if own is None or train is not None:
        own = _training_set(model, folder, train)
    elif test is None and model._record.get("trained_on", {}).get("sha256") not in (
        None,
        digest(own.x),
    ):
        # A dataset with no split, and not the model's own: all of it is new to the model.
        own, test = _training_set(model, folder, None), own
    if own is not None and test is not None:
        ours, theirs = own.x.numpy(), test.x.numpy()
        if own.pictures is not None and test.pictures is not None:
            ours, theirs = own.pictures, test.pictures
        if len(ours) == len(theirs) and copies(ours, theirs).all():
            return own, None
        _warn_of_copies(path, ours, theirs, test.names)
    seen = model._predictor.classes.seen
    if test is not None and seen[test.labels].all():
        message = f"{path}: every test class has training samples, so there is no zero-shot score"
        warnings.warn(message, stacklevel=2)
    return own, test
