"""A dataset from a folder of photos for each class, and an attribute table."""

import os
from pathlib import Path

import numpy as np
import torch

from pyzsl._io.attribute_table import AttributeFile
from pyzsl._io.backbone import Backbone
from pyzsl._io.dataset import Dataset
from pyzsl._io.load import EncodedClasses
from pyzsl._io.photo_reader import PhotoReader, Pixels
from pyzsl._io.photos import folders_in, photos_by_class
from pyzsl._io.reading import file_context, some
from pyzsl._io.samples import Samples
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
    reader: PhotoReader, folders: dict[str, list[Path]], cache: Path | None = None
) -> Samples:
    label_of = {path: name for name, paths in folders.items() for path in paths}
    paths, features, pictures = reader.extract(list(label_of), cache)
    labels = np.array([label_of[path] for path in paths])
    return Samples(features, [*map(path_name, paths)], labels, pictures=pictures)


def extract(
    images: Path,
    test: Path | None,
    file: AttributeFile,
    backbone: str,
    text_model: str,
    device: torch.device,
    cache: Path,
    side: int | None = None,
) -> Dataset:
    """Every mistake in names is found before the backbone is loaded.

    With `side`, the samples are the photos themselves, at that size.
    """
    images, inner = sides_of(images)
    sides = {folder: photos_by_class(folder) for folder in (images, test or inner) if folder}
    if test is not None and test.resolve() == images.resolve():
        raise ValueError(f"{test}: holds the training photos, which cannot be the test set too")
    names = [*dict.fromkeys(name for found in sides.values() for name in found)]
    table = EncodedClasses(
        file, names, f"the folders in {' and '.join(map(str, sides))}", text_model
    )
    reader, parts = Pixels(side) if side else Backbone(backbone, device), []
    for folder, found in sides.items():
        with file_context(folder):
            parts.append(read_photos(reader, found, None if side else cache))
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
