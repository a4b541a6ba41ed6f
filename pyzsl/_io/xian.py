"""The layout of Xian et al.: a features file beside a splits file, both numbered from 1."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyzsl._io import convert
from pyzsl._io.attribute_table import numbered_list
from pyzsl._io.convert import Floats, Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.mat import read_mat, variables
from pyzsl._io.reading import FileError, file_context, files_in

Arrays = dict[str, NDArray[Any]]


def find_features(folder: Path) -> Path:
    """The one `.mat` file in `folder` that holds `features`."""
    files = files_in(folder, ".mat")
    holders = [path for path in files if "features" in map(str.lower, variables(path))]
    if not holders:
        names = ", ".join(path.name for path in files)
        raise FileError(folder, f"no .mat file holds 'features' (looked in {names})")
    if len(holders) > 1:
        names = ", ".join(path.name for path in holders)
        raise FileError(folder, f"several files hold 'features' ({names}); pass the file to use")
    return holders[0]


def read_xian(path: Path, splits: str | os.PathLike[str] | None) -> Dataset:
    splits = _find_splits(path.parent, splits)
    stored = read_mat(path, ["features", "labels"], ["image_files"])
    with file_context(path):
        features, sample_names = samples_of(stored)
        # The range is checked against the attributes, in the other file.
        labels = convert.as_indices("labels", stored["labels"], 2**31, "possible classes", first=1)
    attributes, class_names, train, test = read_split(splits, labels, path.name)
    with file_context(splits):
        # The list may be of another splits file's attributes, so it counts only if it fits.
        names = numbered_list([splits.parent], "attribute_names") or []
        return Dataset(
            features=features,
            labels=labels,
            attributes=attributes,
            train=train,
            test=test,
            class_names=class_names,
            sample_names=sample_names,
            attribute_names=names if len(names) == attributes.shape[1] else None,
        )


def read_split(
    path: Path, labels: Indices, source: str
) -> tuple[Floats, tuple[str, ...] | None, Indices, Indices]:
    """The attributes, the classes' names, and the training and test rows."""
    split = read_mat(
        path,
        ["att", "test_unseen_loc"],
        ["trainval_loc", "test_seen_loc", "train_loc", "val_loc", "allclasses_names"],
    )
    with file_context(path):
        return *_classes(split, int(labels.max()) + 1, source), *_rows(split, labels)


def samples_of(
    stored: Arrays, *, allow_nan: bool = False, width: int | None = None
) -> tuple[Floats, tuple[str, ...] | None]:
    """A features file's `[N, D]` samples and their names. `width` is D, where that is known."""
    features = stored["features"]
    counter = next((name for name in ("labels", "image_files") if name in stored), None)
    if counter is None:
        by_row = features.shape[-1] == width != features.shape[0]
    else:
        count = len(convert.as_vector(counter, stored[counter]))
        if count not in features.shape:
            raise ValueError(
                f"features must have a column for each of the {count} {counter}, "
                f"got shape {features.shape}"
            )
        by_row = features.shape[-1] != count
    features = convert.as_matrix("features", features, transpose=not by_row, allow_nan=allow_nan)
    if "image_files" not in stored:
        return features, None
    return features, convert.as_text("image_files", stored["image_files"], len(features), "samples")


def _find_splits(folder: Path, splits: str | os.PathLike[str] | None) -> Path:
    name = "att_splits.mat" if splits is None else os.fspath(splits)
    beside = files_in(folder, ".mat")
    choices = [folder / name]
    if splits is not None:
        # A bare name is looked for beside the features first; `./name` is not.
        choices.insert(1 if Path(name).name == name else 0, Path(name))
    choices += [path for path in beside if name.lower() in (path.name.lower(), path.stem.lower())]
    for path in choices:
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"{name}: no such splits file; {folder} holds {', '.join(path.name for path in beside)}"
    )


def _classes(split: Arrays, labelled: int, source: str) -> tuple[Floats, tuple[str, ...] | None]:
    """`[C, A]` attributes and their names. The labels in `source` run up to `labelled`."""
    att, names = split["att"], split.get("allclasses_names")
    count = labelled if names is None else names.size
    rows, columns = att.shape[0], att.shape[-1]
    by_row = columns != count and (rows == count or columns < count < rows)
    attributes = convert.as_matrix("att", att, transpose=not by_row)
    if len(attributes) < labelled:
        raise ValueError(
            f"att of shape {att.shape} describes {len(attributes)} classes, "
            f"but the labels in {source} run up to {labelled}"
        )
    if names is None:
        return attributes, None
    class_names = convert.as_text("allclasses_names", names, len(attributes), "classes in att")
    convert.check_distinct("allclasses_names", class_names)
    return attributes, class_names


def _rows(split: Arrays, labels: Indices) -> tuple[Indices, Indices]:
    def rows(name: str) -> Indices:
        return convert.as_rows(name, split.get(name, []), len(labels), first=1)

    test_seen, test_unseen = rows("test_seen_loc"), rows("test_unseen_loc")
    test = np.concatenate([test_seen, test_unseen])
    convert.as_rows("test_seen_loc with test_unseen_loc", test + 1, len(labels), first=1)
    if "trainval_loc" in split:
        train = rows("trainval_loc")
        convert.check_no_leak("trainval_loc", train, test, first=1)
    elif "train_loc" in split:
        # In many files in circulation these two include the seen test samples.
        train = np.setdiff1d(np.union1d(rows("train_loc"), rows("val_loc")), test)
    else:
        raise ValueError("has neither 'trainval_loc' nor 'train_loc'")
    leaked = np.intersect1d(labels[train], labels[test_unseen])
    if leaked.size:
        raise ValueError(
            f"the classes of test_unseen_loc must have no training samples, got {leaked.size} "
            f"with some (the first is class {leaked[0] + 1})"
        )
    return train, test
