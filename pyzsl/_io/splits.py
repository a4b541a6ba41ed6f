"""A split as a file of its own: a table with a row for each sample, or the field's .mat file."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
from numpy.typing import NDArray

from pyzsl._io import cells, convert, tables
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.names import loose
from pyzsl._io.reading import file_context, some
from pyzsl._io.xian import read_split
from pyzsl._runtime.files import replacing


def _column(table: list[list[str]], role: str, *names: str) -> list[str] | None:
    header, *rows = table
    places = [
        n for n, own in enumerate(header) if loose(own) in names or cells.role_of(own) == role
    ]
    return [row[places[0]] for row in rows] if places else None


def _numbers(name: str, column: list[str], count: int, what: str) -> Indices:
    numbers = np.array([cells.as_number(cell, ".") for cell in column], float)
    if odd := np.array(column)[~np.isfinite(numbers)].tolist():
        raise ValueError(f"{name} must hold numbers that count from 0, not {some(odd)}")
    return convert.as_indices(name, numbers, count, what)


def read_split_table(path: Path, labels: NDArray[Any]) -> tuple[Indices, Indices]:
    """The training rows and the test rows, of samples that have these labels."""
    with file_context(path):
        table = [*tables.Table(path).rows.values()]
        samples, sides = _column(table, "sample", "row"), _column(table, "split")
        if not samples or not sides:
            raise ValueError(
                f"needs the columns 'sample' and 'split', and a row for each sample; its first "
                f"row is {some(table[0])}"
            )
        rows = _numbers("sample", samples, len(labels), "samples")
        convert.check_distinct("sample", rows.tolist())
        if odd := sorted({*map(loose, sides)} - cells.SIDES.keys()):
            raise ValueError(f"split must be 'train' or 'test', not {some(odd)}")
        if classes := _column(table, "label"):
            pairs = {*zip(map(loose, classes), labels[rows].tolist(), strict=True)}
            if not len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs}):
                raise ValueError(
                    "its column of classes does not fit the dataset's labels, so it is another "
                    "dataset's split, or its samples do not count from 0"
                )
        is_test = np.array([cells.SIDES[loose(side)] for side in sides])
        if is_test.all():
            raise ValueError("has no training sample")
    return np.sort(rows[~is_test]), np.sort(rows[is_test])


def beside(features: Path, split: Path) -> Path:
    """A bare name that leads nowhere is looked for beside the features."""
    return (
        split
        if split.exists() or not (features.parent / split).exists()
        else features.parent / split
    )


def with_split(data: Dataset, path: Path) -> Dataset:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such splits file")
    if path.suffix.lower() != ".mat":
        train, test = read_split_table(path, data.labels)
    else:
        attributes, _, train, test = read_split(path, data.labels, "the dataset")
        if not np.array_equal(attributes, data.attributes):
            raise ValueError(f"{path}: has other attributes than the dataset, which holds its own")
    fields: dict[str, Any] = vars(data) | {"train": train, "test": test}
    return Dataset(**fields)


def _write_mat(path: Path, data: Dataset, train: Indices, test: Indices) -> None:
    if data.parts is not None:
        raise ValueError("the .mat layout cannot hold classes' parts; write a .csv file")
    is_seen = np.isin(data.labels[test], data.labels[train])
    rows = {
        "trainval_loc": train,
        "test_seen_loc": test[is_seen],
        "test_unseen_loc": test[~is_seen],
    }
    arrays: dict[str, Any] = {name: own[:, None] + 1 for name, own in rows.items()}
    if data.class_names is not None:
        arrays["allclasses_names"] = np.array(data.class_names, object)[:, None]
    scipy.io.savemat(path, arrays | {"att": data.attributes.T})


def write_split(path: Path, data: Dataset, train: Indices, test: Indices) -> None:
    """The table's classes are numbers, so that no spreadsheet changes or runs a name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        if path.suffix.lower() == ".mat":
            _write_mat(temporary, data, train, test)
            return
        sides = dict.fromkeys(train.tolist(), "train") | dict.fromkeys(test.tolist(), "test")
        with temporary.open("w", encoding="utf-8", newline="") as file:
            rows = ((row, data.labels[row], sides[row]) for row in sorted(sides))
            csv.writer(file).writerows([("sample", "class", "split"), *rows])
