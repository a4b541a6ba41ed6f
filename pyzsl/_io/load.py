"""Opening a dataset in any format."""

import json
from collections.abc import Collection, Sequence
from copy import copy
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl._checks import choice
from pyzsl._io import tables
from pyzsl._io.arrays import read_npz
from pyzsl._io.attribute_table import AttributeFile, AttributeFrame
from pyzsl._io.attributes import Encoding
from pyzsl._io.convert import as_text
from pyzsl._io.dataset import OPTIONAL_KEYS, Dataset
from pyzsl._io.feature_table import Known
from pyzsl._io.names import loose, match
from pyzsl._io.pretrained import TEXT_MODEL
from pyzsl._io.reading import FileError, file_context, file_named, some
from pyzsl._io.samples import PLAIN_SUFFIXES, File, Samples, find_file, load_samples
from pyzsl._io.splits import beside, with_split
from pyzsl._io.tables import TableOptions
from pyzsl._io.xian import read_xian
from pyzsl._runtime.warn import warn


class EncodedClasses:
    """The classes of an attribute file, which hold `labels`. `source` says whose those are."""

    def __init__(
        self,
        file: AttributeFile | AttributeFrame,
        labels: Collection[str],
        source: str,
        text_model: str = TEXT_MODEL,
    ) -> None:
        with file_context(file.path):
            table = file.table(labels)
            if odd := [
                n for n, row in zip(labels, match(labels, table.classes), strict=True) if row < 0
            ]:
                raise ValueError(f"has no row for {some(odd)}, among {source}")
            self.left_out = table.left_out
            self.encoding, attributes = Encoding.fit(table, text_model)
        # Sorted, so that the order of the rows changes nothing.
        rows = sorted((loose(name), name, row) for row, name in enumerate(table.classes))
        self.names, self._attributes = [r[1] for r in rows], attributes[[r[2] for r in rows]]
        parts = self.encoding.parts(table)
        self._parts = parts and [parts[r[2]] for r in rows]
        if alike := [n for a, b in pairwise(rows) if a[0] == b[0] for n in (a[1], b[1])]:
            warn(f"{file.path}: the distinct classes {some(alike)} differ only in case or spacing")

    def dataset(self, samples: Samples, **made_with: Any) -> Dataset:
        """A class with samples is spelt as they spell it."""
        labels = samples.labelled.astype(str, copy=False)
        given = np.unique(labels)
        rows, names = match(given.tolist(), self.names), list(self.names)
        for name, row in zip(given.tolist(), rows, strict=True):
            names[row] = name
        made_with |= {"columns": samples.columns} if samples.columns else {}
        return Dataset(
            features=samples.features,
            labels=rows[given.searchsorted(labels)],
            attributes=self._attributes,
            parts=self._parts,
            train=samples.train,
            test=samples.test,
            class_names=names,
            sample_names=None if isinstance(samples.names, range) else samples.names,
            attribute_names=self.encoding.names,
            pictures=samples.pictures,
            provenance=json.dumps(made_with | {"encoding": self.encoding.as_json()}),
        )


def load_dataset(
    path: File,
    *,
    splits: File | None = None,
    attributes: File | None = None,
    labels: File | None = None,
    header: bool | None = None,
    columns: Sequence[str | int] | None = None,
    decimal: str | None = None,
) -> Dataset:
    """Read a dataset: an `.npz` file, the `.mat` layout of Xian et al., or features and a table.

    Args:
        path: an `.npz` whose keys are `Dataset`'s fields, the `.mat` file that holds `features`,
            or a folder with one such file. With `attributes`, any file of features.
        splits: a file that `pyzsl split` wrote, in place of the dataset's own split. For the
            `.mat` layout, also any other than `att_splits.mat`. A path, or a name in its folder.
        attributes: a table with a row for each class, or the field's matrix or word vectors.
        labels: with `attributes`, a file of labels, if the features have none.
        header: whether the first row of a table of features names its columns.
        columns: its features: names, 0-based numbers, or ranges as "first:last".
        decimal: "." or ",", the decimal mark of a table whose numbers do not show it.

    Raises:
        OSError: a file is missing or cannot be opened.
        ValueError: a file is wrong or ambiguous. The message names the file and the cause.
    """
    choice("decimal", decimal or ".", (".", ","))
    if not (columns is None or isinstance(columns, str)):
        columns = [*map(str, columns)]
    options, file = TableOptions(header, columns, decimal), find_file(path)
    is_plain, table = file.name.lower().endswith(PLAIN_SUFFIXES), attributes
    split = None if splits is None else Path(splits)
    if table is None and is_plain and Path(path).is_dir():
        table = file_named(Path(path), "attributes", *tables.SUFFIXES)
    if table is not None:
        data = _joined(path, Path(table), labels, options)
    elif is_plain or labels is not None:
        raise FileError(file, "needs a table of the classes' attributes (--attributes)")
    else:
        if file.suffix.lower() != ".mat":
            data = _from_npz(file)
        elif split is not None and tables.is_table(split):
            data = read_xian(file, None)
        else:
            data, split = read_xian(file, splits), None
        Samples(data.features, ()).tell(path)
    if split is not None:
        data = with_split(data, split := beside(file, split))
        splits = split
    return noting_files(data, path=path, splits=splits, attributes=attributes, labels=labels)


def _joined(path: File, table: Path, labels: File | None, options: TableOptions) -> Dataset:
    with file_context(table):
        described = AttributeFile(table, options.decimal)
    with file_context(find_file(path)):
        samples = load_samples(
            path, Known(classes=described.names, images=True), options, labelled=True, labels=labels
        )
        classes = EncodedClasses(described, [*map(str, np.unique(samples.labelled))], "the labels")
        given = {name: value for name, value in options._asdict().items() if value is not None}
        data = classes.dataset(samples, **{"read_with": given} if given else {})
    described_by = (
        f"{table} has {len(classes.names)} classes, and columns: {classes.encoding.summary()}"
    )
    samples._replace(notes=[*samples.notes, described_by, *classes.left_out]).tell(path)
    return data


def _from_npz(path: Path) -> Dataset:
    if path.suffix.lower() != ".npz":
        raise FileError(path, "a dataset must be a .mat or .npz file, or a folder with one")
    required = ["features", "labels", "attributes"]
    arrays: dict[str, Any] = read_npz(path, required, OPTIONAL_KEYS, allow_others=False)
    with file_context(path):
        if "parts" in arrays:
            cells = as_text("parts", arrays["parts"], len(arrays["attributes"]), "classes")
            arrays["parts"] = [cell.split("\t") for cell in cells]
        return Dataset(**arrays)


def noting_files(data: Dataset, **given: File | None) -> Dataset:
    """A path that leads nowhere stays as it is: a splits file may go by a bare name."""
    paths = {name: Path(path) for name, path in given.items() if path is not None}
    files = {name: path.resolve() if path.exists() else path for name, path in paths.items()}
    vars(data := copy(data))["files"] = {**(data.files or {}), **files}
    return data
