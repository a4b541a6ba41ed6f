"""Samples with labels and no attributes, as open-set recognition takes them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl.data import _convert as convert
from pyzsl.data._binary import Part, dataset_parts, parts_in
from pyzsl.data._convert import Indices
from pyzsl.data._dataset import split_rows
from pyzsl.data._load import find_file, load_dataset
from pyzsl.data._numpy import map_npy, read_npz
from pyzsl.data._reading import FileError, blaming, files_in
from pyzsl.data._samples import read_samples

_TEST_SHARE = 0.2
_OTHER_KEYS = ["train", "test", "class_names", "sample_names", "attributes"]


class Labelled(NamedTuple):
    samples: NDArray[Any]
    labels: NDArray[Any]  # integers or names
    train: Indices
    test: Indices

    @classmethod
    def split(cls, samples: NDArray[Any], labels: NDArray[Any]) -> "Labelled":
        """A fifth of the samples is for testing, and always the same fifth."""
        order = np.random.RandomState(0).permutation(len(labels))  # NumPy never changes its stream
        test, train = np.split(order, [round(_TEST_SHARE * len(labels))])
        return cls(samples, labels, np.sort(train), np.sort(test))


def _joined(path: Path, images: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len(shapes := {part.shape[1:] for part in images}) > 1:
        raise FileError(path, f"holds images of several shapes: {sorted(shapes)}")
    return np.concatenate(images)


def _of_parts(path: Path, parts: list[Part]) -> Labelled:
    images, labels = zip(*(part.labelled() for part in parts), strict=True)
    both = _joined(path, images), convert.as_labels("labels", np.concatenate(labels), None)
    is_test = np.repeat([part.is_test for part in parts], list(map(len, labels)))
    if is_test.all() or not is_test.any():
        return Labelled.split(*both)
    return Labelled(*both, np.flatnonzero(~is_test), np.flatnonzero(is_test))


def _named(labels: NDArray[Any], names: Any) -> NDArray[Any]:
    if names is None or labels.dtype.kind != "i":
        return labels
    names = convert.as_text("class_names", names, np.size(names), "classes")
    convert.check_distinct("class_names", names)
    return np.array(names)[convert.as_indices("labels", labels, len(names), "class_names")]


def _find_file(path: Path) -> Path:
    if path.is_dir() and not (files_in(path, ".mat") or files_in(path, ".npz")):
        raise FileError(path, "the folder itself holds no .mat, .npz, IDX or CIFAR .bin file")
    return find_file(path)


def read_labelled(
    path: Path, splits: str | os.PathLike[str] | None = None, *, by_name: bool = True
) -> Labelled:
    """With `by_name`, numbers become the dataset's class names, if it has any."""
    with blaming(path):
        parts = dataset_parts(path)
        file = path if parts else _find_file(path)
        if splits is not None and (parts or file.suffix.lower() != ".mat"):
            raise ValueError("only the .mat layout takes a splits file")
        if parts:
            return _of_parts(path, parts)
    if file.suffix.lower() != ".npz":
        data = load_dataset(file, splits=splits)
        return Labelled(
            data.features,
            _named(data.labels, data.class_names if by_name else None),
            data.train,
            data.test,
        )
    stored = read_npz(file, ["features", "labels"], _OTHER_KEYS, allow_others=False)
    with blaming(file):
        samples = convert.as_samples("features", stored["features"])
        labels = convert.as_labels("labels", stored["labels"], len(samples), least=-1)
        rows = split_rows(stored.get("train"), stored.get("test"), len(samples))
        return Labelled(
            samples, _named(labels, stored.get("class_names") if by_name else None), *rows
        )


def read_unlabelled(
    path: Path, shape: tuple[int, ...]
) -> tuple[NDArray[Any], Sequence[str] | range]:
    """As `read_samples`, for a model whose samples have this shape."""
    if len(shape) == 1:
        return read_samples(path, width=shape[0])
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
            with blaming(file):
                names = convert.as_text(
                    "sample_names", stored["sample_names"], len(images), "samples"
                )
    else:
        raise FileError(file, "images must be a .npy, .npz, IDX or CIFAR file, or a folder of them")
    return images, names or range(len(images))
