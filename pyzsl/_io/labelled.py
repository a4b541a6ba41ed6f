"""Samples with labels and no attributes, as open-set recognition takes them."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io import convert
from pyzsl._io.arrays import map_npy, read_npz
from pyzsl._io.binary import Part, dataset_parts, parts_in
from pyzsl._io.columns import with_columns
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import OPTIONAL_KEYS, as_pictures, columns_in, split_rows
from pyzsl._io.load import load_dataset
from pyzsl._io.reading import FileError, file_context
from pyzsl._io.samples import PLAIN_SUFFIXES, Samples, find_file, holds_features, read_samples

_TEST_SHARE = 0.2


class Labelled(NamedTuple):
    features: NDArray[Any]  # or images
    labels: NDArray[Any]  # integers or names
    train: Indices
    test: Indices
    provenance: str | None = None  # as in a `Dataset`
    columns: list[str] | None = None  # the features' names
    pictures: NDArray[np.uint8] | None = None

    def rows(self, rows: Indices) -> NDArray[Any]:
        """Their samples, with the names by which a model matches the columns."""
        return with_columns(self.features[rows], self.columns)

    def split(self) -> "Labelled":
        """A fifth of the samples is for testing, and always the same fifth."""
        count = len(self.labels)
        order = np.random.RandomState(0).permutation(count)  # NumPy never changes its stream
        test, train = np.split(order, [round(_TEST_SHARE * count)])
        return self._replace(train=np.sort(train), test=np.sort(test))


def _joined(path: Path, images: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len(shapes := {part.shape[1:] for part in images}) > 1:
        raise FileError(path, f"holds images of several shapes: {sorted(shapes)}")
    return np.concatenate(images)


def _of_parts(path: Path, parts: list[Part]) -> Labelled:
    images, labels = zip(*(part.labelled() for part in parts), strict=True)
    both = _joined(path, images), convert.as_labels("labels", np.concatenate(labels), None)
    is_test = np.repeat([part.is_test for part in parts], list(map(len, labels)))
    found = Labelled(*both, np.flatnonzero(~is_test), np.flatnonzero(is_test))
    return found.split() if is_test.all() or not is_test.any() else found


def _find_file(path: Path) -> Path:
    if path.is_dir() and not holds_features(path):
        raise FileError(path, "the folder itself holds no .mat, .npz, IDX or CIFAR .bin file")
    return find_file(path)


def read_labelled(
    path: Path,
    splits: str | os.PathLike[str] | None = None,
    *,
    by_name: bool = True,
    classes: Collection[str] = (),
    columns: list[str] | None = None,
) -> Labelled:
    """With `by_name`, numbers become the dataset's class names, if it has any.

    `classes` and `columns` are a trained model's, as in `read_samples`.
    """
    with file_context(path):
        parts = dataset_parts(path)
        file = path if parts else _find_file(path)
        if splits is not None and (parts or file.suffix.lower() != ".mat"):
            raise ValueError("only the .mat layout takes a splits file")
        if parts:
            return _of_parts(path, parts)
        if file.suffix.lower() in PLAIN_SUFFIXES:
            found = read_samples(path, labelled=True, classes=classes, columns=columns)
            rows = split_rows(found.train, found.test, len(found.names))
            samples = convert.as_samples("features", found.features)
            return Labelled(samples, found.labelled, *rows, columns=found.columns)
    if file.suffix.lower() != ".npz":
        data = load_dataset(file, splits=splits)
        return Labelled(
            data.features,
            convert.named(data.labels, data.class_names if by_name else None),
            data.train,
            data.test,
        )
    stored = read_npz(
        file, ["features", "labels"], [*OPTIONAL_KEYS, "attributes"], allow_others=False
    )
    with file_context(file):
        samples = convert.as_samples("features", stored["features"])
        labels = convert.as_labels("labels", stored["labels"], len(samples), least=-1)
        rows = split_rows(stored.get("train"), stored.get("test"), len(samples))
        labels = convert.named(labels, stored.get("class_names") if by_name else None)
        provenance, pictures = stored.get("provenance"), stored.get("pictures")
        return Labelled(
            samples,
            labels,
            *rows,
            provenance=None if provenance is None else str(provenance),
            columns=columns_in(provenance, samples),
            pictures=None if pictures is None else as_pictures(pictures, len(samples)),
        )


def read_images(path: Path, shape: tuple[int, ...]) -> Samples:
    """As `read_samples`, for a model whose images have this shape."""
    names: Sequence[str] | None = None
    if parts := parts_in(path):
        each = {part.path.name: part.images() for part in parts}
        images = _joined(path, list(each.values()))
        if len(each) > 1:
            names = [f"{name}:{row}" for name, own in each.items() for row in range(len(own))]
    elif (file := _find_file(path)).suffix.lower() == ".npy":
        images = map_npy(file)
        images = images[None] if images.shape in (shape, shape[1:]) else np.atleast_1d(images)
    elif file.suffix.lower() == ".npz":
        stored = read_npz(file, ["features"], ["sample_names"], allow_others=True)
        images = np.atleast_1d(stored["features"])
        if "sample_names" in stored:
            with file_context(file):
                names = convert.as_text(
                    "sample_names", stored["sample_names"], len(images), "samples"
                )
    else:
        raise FileError(file, "images must be a .npy, .npz, IDX or CIFAR file, or a folder of them")
    return Samples(images, names or range(len(images)))
