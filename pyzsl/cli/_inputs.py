"""What a command reads for a trained model: features or photos, and the set it was trained on."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyzsl._core.estimator import Saved
from pyzsl._io.backbone import Backbone
from pyzsl._io.convert import as_rows
from pyzsl._io.dataset import made_with, split_rows
from pyzsl._io.extract import path_name, read_photos, sides_of
from pyzsl._io.photos import is_photo, photos_by_class, photos_in
from pyzsl._io.reading import FileError, file_context
from pyzsl._io.samples import Samples, holds_features, is_dataset, read_samples
from pyzsl._runtime.device import resolve
from pyzsl.cli import _trained_on
from pyzsl.cli._options import refuse
from pyzsl.data import Dataset, load_dataset
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._evaluate import Part, check_unseen, recognise, without_leaks


class Sources(NamedTuple):
    """The options that say where more is found."""

    splits: Path | None
    labels: Path | None
    train: Path | None
    backbone: str | None
    device: str | None


def has_photos(path: Path) -> bool:
    if not path.is_dir():
        return path.exists() and is_photo(path)
    if not holds_features(path):
        return any(photos_in(path))
    # A subfolder that cannot be listed is no reason to refuse the features.
    with suppress(OSError):
        if any(photos_in(path)):
            message = (
                f"{path}: its photos are passed over, because it also holds a .mat, .npz or "
                "features file; to read the photos, move that file out"
            )
            warnings.warn(message, stacklevel=2)
    return False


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
        return _features(model, path, width)
    network = _backbone(model, path, backbone, device)
    with file_context(path):
        paths, features, pictures = network.extract(list(photos_in(path)))
    return Samples(features, [*map(path_name, paths)], pictures=pictures)


def read_test_photos(
    model: Saved[Any], path: Path, backbone: str | None, device: str | None
) -> Samples:
    folders = photos_by_class(sides_of(path)[1] or path)
    network = _backbone(model, path, backbone, device)
    with file_context(path):
        return read_photos(network, folders)


def _check_origin(model: Saved[Any], data: Dataset) -> None:
    ours, theirs = model._record.get("backbone"), made_with(data.provenance).get("backbone")
    if ours and theirs and not Backbone.alike(ours, theirs):
        raise ValueError(
            f"was extracted with {theirs['name']}, which gave other features than {ours['name']} "
            "did for the model"
        )


def _features(model: Saved[Any], path: Path, width: int, **options: Any) -> Samples:
    with file_context(path):
        found = read_samples(path, width=width, columns=model._columns, **options)
        model._in_order("the table", found.rows(slice(1)))  # before any progress is shown
    return found


def _labelled(model: Estimator, path: Path, labels: Path | None) -> Samples:
    classes = [*map(str, model._predictor.classes.names or ())]
    return _features(model, path, model._width, labelled=True, labels=labels, classes=classes)


def _sides(model: Estimator, source: Dataset | Samples) -> tuple[Part | None, Part | None]:
    """Samples with no training side are all for testing."""
    count, train, test = len(source.features), source.train, source.test
    rows = np.arange(0), np.arange(count)
    if (
        test is not None and len(as_rows("test", test, count)) < count
        if train is None
        else len(train)
    ):
        rows = split_rows(train, test, count)
    return Part.of(model, source, rows[0]), Part.of(model, source, rows[1])


def _as_trained_on(model: Estimator, folder: Path, given: Path | None) -> Part | None:
    if given is None or is_dataset(given):
        data = _trained_on.load(model, folder, given)
        return None if data is None else Part.of(model, data, data.train)
    labels = _trained_on.files(model, folder).get("labels")
    with file_context(given):
        train, test = _sides(model, _labelled(model, given, labels))
        if (part := train or test) and not _trained_on.fits(model, part.x.numpy()):
            raise ValueError("is not the set that the model was trained on")
    return part


def _is_training_set(model: Estimator, part: Part, *, if_unknown: bool) -> bool:
    """In any order, if the model has fingerprints."""
    known, x = model._current.known, part.x.numpy()
    if not model._knows_samples:
        return _trained_on.fits(model, x, if_unknown=if_unknown)
    if (
        part.pictures is not None
        and "pictures" in known
        and known["pictures"].are_of(part.pictures)
    ):
        return True
    return known["features"].are_of(x)


def _training_and_test(
    model: Estimator, folder: Path, given: Path | None, own: Part | None, test: Part | None
) -> tuple[Part | None, Part | None]:
    """From the two sides of the file that the command got. `given` is --train."""
    if test is None and own is not None and not _is_training_set(model, own, if_unknown=True):
        own, test = None, own
    if test is not None and _is_training_set(model, test, if_unknown=False):
        own, test = test, None
    elif own is None or given is not None or (test and not _trained_on.fits(model, own.x.numpy())):
        own = _as_trained_on(model, folder, given)
    if not model._knows_samples and own is not None and given is not None:
        model._know(own.known())
    elif not model._knows_samples:
        recognise(model, own, test, len(model._predictor.classes))
    if test is not None and _is_training_set(model, test, if_unknown=False):
        return own or test, None
    return own, test


def read_parts(
    model: Estimator, folder: Path, path: Path, sources: Sources, include_training: bool
) -> tuple[Part | None, Part | None]:
    """The samples that the model was trained on, if they can be found, and those to score."""
    splits, labels, train, backbone, device = sources
    source: Dataset | Samples
    if has_photos(path):
        refuse("photos", splits=splits, labels=labels)
        source = read_test_photos(model, path, backbone, device)
    elif splits or (labels is None and is_dataset(path)):
        source = _trained_on.resplit(
            model, folder, load_dataset(path, splits=splits, labels=labels)
        )
    else:
        source = _labelled(model, path, labels)
    with file_context(path):
        if isinstance(source, Dataset):
            _check_origin(model, source)
        own, test = _sides(model, source)
        check_unseen(model._predictor.classes, own, test)
    own, test = _training_and_test(model, folder, train, own, test)
    if (test := test or (own if include_training else None)) is None:
        return own, None
    with file_context(path):
        own, test = without_leaks(model, own, test, include_training)
    if model._predictor.classes.seen[test.labels].all():
        message = f"{path}: every test class has training samples, so there is no zero-shot score"
        warnings.warn(message, stacklevel=2)
    return own, test
