"""Opening a dataset in any format."""

import os
from copy import copy
from pathlib import Path
from typing import Any

from pyzsl._io import table as _table
from pyzsl._io.arrays import read_npz
from pyzsl._io.dataset import OPTIONAL_KEYS, Dataset
from pyzsl._io.described import Described
from pyzsl._io.reading import FileError, file_context, file_named
from pyzsl._io.samples import PLAIN_SUFFIXES, find_file, read_samples
from pyzsl._io.xian import read_xian


def load_dataset(
    path: str | os.PathLike[str],
    *,
    splits: str | os.PathLike[str] | None = None,
    attributes: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Read a dataset: an `.npz` file, the `.mat` layout of Xian et al., or features and a table.

    Args:
        path: an `.npz` whose keys are `Dataset`'s fields, the `.mat` file that holds `features`,
            or a folder with one such file. With `attributes`, any file of features.
        splits: for the `.mat` layout, the file of attributes and splits: a name in the same
            folder, or a path. By default `att_splits.mat`.
        attributes: a CSV, TSV or XLSX table with a row for each class. Labels are its names.
        labels: with `attributes`, a file of labels, if the features have none.

    Raises:
        OSError: a file is missing or cannot be opened.
        ValueError: a file's content is wrong. The message names the file and the cause.
    """
    given = {"path": path, "splits": splits, "attributes": attributes, "labels": labels}
    return noting_files(_read(Path(path), splits, attributes, labels), **given)


def noting_files(data: Dataset, **given: Any) -> Dataset:
    """A path that leads nowhere stays as it is: a splits file may go by a bare name."""
    paths = {name: Path(path) for name, path in given.items() if path is not None}
    files = {name: path.resolve() if path.exists() else path for name, path in paths.items()}
    vars(data := copy(data))["files"] = {**(data.files or {}), **files}
    return data


def _read(given: Path, splits: Any, attributes: Any, labels: Any) -> Dataset:
    path = find_file(given)
    suffix = path.suffix.lower()
    if attributes is None and suffix in PLAIN_SUFFIXES and given.is_dir():
        attributes = file_named(given, "attributes", *_table.SUFFIXES)
    if attributes is not None:
        if splits is not None:
            raise FileError(path, "takes an attribute table or a splits file, not both")
        table = Described(Path(attributes))
        with file_context(path):
            samples = read_samples(given, labelled=True, labels=labels, classes=table.names)
            return table.dataset(samples)
    if suffix in PLAIN_SUFFIXES or labels is not None:
        raise FileError(path, "needs a table of the classes' attributes (--attributes)")
    if suffix == ".mat":
        return read_xian(path, splits)
    if suffix != ".npz":
        raise FileError(path, "a dataset must be a .mat or .npz file, or a folder with one")
    if splits is not None:
        raise FileError(path, "an .npz holds its own train and test rows, so takes no splits file")
    required = ["features", "labels", "attributes"]
    arrays: dict[str, Any] = read_npz(path, required, OPTIONAL_KEYS, allow_others=False)
    with file_context(path):
        return Dataset(**arrays)
