"""A dataset from a folder of photos for each class, and an attribute table."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl._checks import choice, integer
from pyzsl._io.attribute_table import attribute_source
from pyzsl._io.backbone import Backbone
from pyzsl._io.dataset import Dataset
from pyzsl._io.load import EncodedClasses
from pyzsl._io.photo_reader import PhotoReader, Pixels
from pyzsl._io.photos import folders_in, photos_by_class
from pyzsl._io.pretrained import BACKBONE, TEXT_MODEL
from pyzsl._io.reading import file_context, some
from pyzsl._io.samples import File, Samples
from pyzsl._runtime.device import Device, resolve
from pyzsl._runtime.warn import warn


def path_name(path: Path) -> str:
    """Valid Unicode, whatever bytes the file system holds."""
    return os.fsencode(path).decode(errors="backslashreplace")


def sides_of(images: Path) -> tuple[Path, Path | None]:
    """The training photos, and the test photos if the folders in `images` are a split."""
    inner = {path.name.lower(): path for path in folders_in(images)} if images.is_dir() else {}
    others = [inner[name] for name in ("test", "val", "valid", "validation") if name in inner]
    if "train" not in inner or len(inner) > 1 + len(others):
        return images, None
    for unused in others[1:]:
        warn(f"{unused}: is not used, since {others[0].name} is the test set")
    return inner["train"], next(iter(others), None)


def read_photos(
    reader: PhotoReader,
    folders: dict[str, list[Path]],
    cache: Path | None = None,
    *,
    progress: bool,
) -> Samples:
    label_of = {path: name for name, paths in folders.items() for path in paths}
    paths, features, pictures = reader.extract(list(label_of), cache, progress=progress)
    labels = np.array([label_of[path] for path in paths])
    return Samples(features, [*map(path_name, paths)], labels, pictures=pictures)


def read_test_photos(reader: PhotoReader, folder: Path, *, progress: bool) -> Samples:
    """From a folder for each class, or from the test side of a split."""
    folders = photos_by_class(sides_of(folder)[1] or folder)
    with file_context(folder):
        return read_photos(reader, folders, progress=progress)


def extract(
    images: File,
    attributes: Any,
    *,
    test: File | None = None,
    backbone: str | os.PathLike[str] | None = None,
    text_model: str | os.PathLike[str] | None = None,
    pixels: int | None = None,
    cache: File | None = None,
    decimal: str | None = None,
    device: Device = None,
    progress: bool = False,
) -> Dataset:
    """Makes a dataset from photos, as `pyzsl extract` does. It needs the extra `images`.

    Every mistake in names is found before the backbone is loaded.

    Args:
        images: a folder with a folder of photos for each class, or with `train` and `test`.
        attributes: the path of a table with a row for each class, or a DataFrame indexed by class.
        test: the test photos, laid out likewise.
        backbone: a folder, or a name on the Hugging Face hub, perhaps with "@revision".
            By default, DINOv2.
        text_model: likewise, for descriptions of classes.
        pixels: keeps the photos themselves, as squares with this side, and runs no backbone.
        cache: a folder that keeps each photo's features, so that a later call skips it.
        decimal: "." or ",", the table's decimal mark, if its numbers do not show it.
        device: where the backbone runs. By default, a GPU if there is one.
        progress: whether to draw progress bars on standard error.
    """
    side = None if pixels is None else integer("pixels", pixels, 8, 1024)
    if side and backbone:
        raise ValueError("pixels runs no backbone; to tune one, train with the setting backbone")
    choice("decimal", decimal or ".", (".", ","))
    place, file = resolve(device), attribute_source(attributes, decimal)
    (images, inner), test = sides_of(Path(images)), None if test is None else Path(test)
    sides = {folder: photos_by_class(folder) for folder in (images, test or inner) if folder}
    if test is not None and test.resolve() == images.resolve():
        raise ValueError(f"{test}: holds the training photos, which cannot be the test set too")
    names = [*dict.fromkeys(name for found in sides.values() for name in found)]
    table = EncodedClasses(
        file,
        names,
        f"the folders in {' and '.join(map(str, sides))}",
        str(text_model or TEXT_MODEL),
    )
    reader = Pixels(side) if side else Backbone(str(backbone or BACKBONE), place)
    parts, kept = [], None if side or cache is None else Path(cache)
    for folder, found in sides.items():
        with file_context(folder):
            parts.append(read_photos(reader, found, kept, progress=progress))
    if bare := sorted(sides[images].keys() - set(parts[0].labelled.tolist())):
        warn(f"{images}: no photo in {some(bare)}, which stays unseen")
    both = Samples(
        np.concatenate([part.features for part in parts]),
        [str(name) for part in parts for name in part.names],
        np.concatenate([part.labelled for part in parts]),
        train=np.arange(len(parts[0].names)),
        test=np.arange(len(parts[0].names), sum(len(part.names) for part in parts)),
        pictures=np.concatenate([part.pictures for part in parts if part.pictures is not None]),
    )
    shape = {"image_shape": reader.shape} if isinstance(reader, Pixels) else {}
    return table.dataset(both, backbone=reader.record, **shape)
