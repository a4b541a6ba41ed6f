"""Opening a dataset in any format."""

import os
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
    given, path = Path(path), find_file(path)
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
