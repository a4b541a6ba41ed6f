"""A file of features, with whatever names, labels and split it has."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io import convert
from pyzsl._io import table as _table
from pyzsl._io.arrays import keys_of, map_npy, read_npz
from pyzsl._io.columns import with_columns
from pyzsl._io.convert import Floats
from pyzsl._io.dataset import columns_in
from pyzsl._io.feature_table import LABEL_COLUMNS, read_feature_table
from pyzsl._io.mat import read_mat
from pyzsl._io.names import loose
from pyzsl._io.numbers import NA_SPELLINGS, as_number, is_number
from pyzsl._io.reading import FileError, file_context, file_named, files_in, read_list, some
from pyzsl._io.xian import find_features, samples_of

PLAIN_SUFFIXES = (".npy", *_table.SUFFIXES)


class Samples(NamedTuple):
    features: NDArray[Any]  # [N, D], in which NaN is allowed
    names: Sequence[str] | range
    labels: NDArray[Any] | None = None  # names or numbers, not yet checked
    train: NDArray[Any] | None = None
    test: NDArray[Any] | None = None
    pictures: NDArray[np.uint8] | None = None
    columns: list[str] | None = None  # the features' names

    def rows(self, rows: slice | NDArray[Any]) -> NDArray[Any]:
        """Their features, with the names by which a model matches the columns."""
        return with_columns(self.features[rows], self.columns)

    @property
    def labelled(self) -> NDArray[Any]:
        if self.labels is None:
            raise ValueError("has no labels; give it a column 'label', or a file of them")
        labels = convert.as_labels("labels", self.labels, len(self.features))
        if labels.dtype.kind == "U" and "" in labels:
            raise ValueError(
                f"has no label for sample {self.names[int((labels == '').argmax())]}; an empty "
                "cell, NA, None and the like mark a missing one, so rename a class that is spelt so"
            )
        return labels


def holds_features(folder: Path) -> bool:
    return bool(files_in(folder, ".mat", ".npz") or file_named(folder, "features", *PLAIN_SUFFIXES))


def find_file(path: str | os.PathLike[str]) -> Path:
    """`path` itself or, for a dataset's folder, the file in it that holds the features."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if not path.is_dir():
        return path
    if files_in(path, ".mat"):
        return find_features(path)
    archives = files_in(path, ".npz")
    if len(archives) > 1:
        names = ", ".join(archive.name for archive in archives)
        raise FileError(path, f"the folder holds several .npz files ({names}); pass the one to use")
    file = archives[0] if archives else file_named(path, "features", *PLAIN_SUFFIXES)
    if file is None:
        raise FileError(
            path,
            "the folder holds no .mat or .npz file, features.npy or features.csv; `pyzsl extract` "
            "makes a dataset of photos",
        )
    return file


def is_dataset(path: Path) -> bool:
    """Whether `path` has attributes of its own, and not just features."""
    file = find_file(path)
    if file.suffix.lower() == ".npz":
        return "attributes" in keys_of(file)
    if file.suffix.lower() == ".mat":
        return bool(file_named(file.parent, "att_splits", ".mat"))
    return path.is_dir() and bool(file_named(path, "attributes", *_table.SUFFIXES))


def _as_samples(array: NDArray[Any]) -> Floats:
    return convert.as_matrix("features", array[None] if array.ndim == 1 else array, allow_nan=True)


def _from_npz(path: Path, labelled: bool) -> Samples:
    wanted = ["sample_names", "provenance", *["labels", "class_names", "train", "test"] * labelled]
    stored = read_npz(path, ["features"], wanted, allow_others=True)
    features, names, labels = _as_samples(stored["features"]), None, stored.get("labels")
    if "sample_names" in stored:
        names = convert.as_text("sample_names", stored["sample_names"], len(features), "samples")
    if labels is not None:
        labels = convert.named(convert.as_labels("labels", labels, None), stored.get("class_names"))
    split = stored.get("train"), stored.get("test")
    columns = columns_in(stored.get("provenance"), features)
    return Samples(features, names or range(len(features)), labels, *split, columns=columns)


def _as_written(labels: list[str], classes: Collection[str]) -> NDArray[Any]:
    """NumPy and pandas write whole numbers as floats. A missing label is empty."""
    gaps = NA_SPELLINGS.union(["NaT"]).difference(classes)
    labels = ["" if label in gaps else label for label in labels]
    if all(is_number(label) and "." in label and "," not in label for label in labels):
        numbers = [as_number(label, ".") or 0.0 for label in labels]
        if all(number.is_integer() for number in numbers):
            return np.array([str(int(number)) for number in numbers])
    return np.array(labels)


def _from_table(
    path: Path, labelled: bool, classes: Collection[str], wanted: Sequence[str]
) -> Samples:
    features, columns, others = read_feature_table(path, wanted)
    train = test = None
    if labelled and "split" in others:
        sides = np.char.lower(others["split"])
        if odd := set(sides.tolist()) - {"train", "test", "val"}:
            raise ValueError(f"split must be train, test or val, not {some(sorted(odd))}")
        train, test = np.flatnonzero(sides != "test"), np.flatnonzero(sides == "test")
    labels = _as_written(others["label"], classes) if "label" in others else None
    names = others.get("sample") or range(len(features))
    return Samples(features, names, labels, train, test, columns=columns)


def _read_labels(path: Path, count: int, classes: Collection[str]) -> NDArray[Any]:
    with file_context(path):
        if path.suffix.lower() == ".npy":
            return convert.as_labels("labels", np.array(map_npy(path)), count)
        if path.suffix.lower() not in (".txt", ".csv", ".tsv"):
            raise ValueError("labels must be a .npy file, or text with one on each line")
        lines = [line.strip('"') for line in read_list(path)]
        has_header = lines and loose(lines[0]) in LABEL_COLUMNS
        labels = _as_written(lines[1:] if has_header else lines, classes)
        return convert.as_labels("labels", labels, count)


def read_samples(
    path: str | os.PathLike[str],
    *,
    width: int | None = None,
    labelled: bool = False,
    labels: str | os.PathLike[str] | None = None,
    classes: Collection[str] = (),
    columns: Sequence[str] | None = None,
) -> Samples:
    """With `labelled`, also the labels and split. `labels` is a file that replaces the former.

    A `.npy` file stays on disk in its own dtype, and of its values only the first row is checked.

    `width` is the D that the caller expects. It only settles which way round a `.mat` file's
    matrix lies when nothing in the file does. In text, a label such as NA is missing, unless it is
    among the known `classes`. Given a model's `columns`, a table's other ones are not read.
    """
    folder, path = Path(path), find_file(path)
    with file_context(path):
        match path.suffix.lower():
            case ".npy":
                mapped = np.atleast_2d(map_npy(path))
                _as_samples(mapped[:1] if mapped.ndim == 2 else mapped)
                found = Samples(mapped, range(len(mapped)))
            case ".npz":
                found = _from_npz(path, labelled)
            case ".mat":
                stored = read_mat(path, ["features"], ["labels", "image_files"])
                features, names = samples_of(stored, allow_nan=True, width=width)
                found = Samples(features, names or range(len(features)), stored.get("labels"))
            case suffix if suffix in _table.SUFFIXES:
                found = _from_table(path, labelled, classes, columns or ())
            case _:
                raise ValueError(
                    "samples must be a .npy, .npz or .mat file, a table or a dataset's folder"
                )
    if labelled and labels is None and found.labels is None and folder.is_dir():
        labels = file_named(folder, "labels", *PLAIN_SUFFIXES)
    if labels is None:
        return found
    return found._replace(labels=_read_labels(Path(labels), len(found.features), classes))
