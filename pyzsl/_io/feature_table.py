"""Features as a table: a row for each sample, perhaps with its name, label and split."""

import re
from collections.abc import Sequence
from itertools import chain, islice
from math import nan
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.convert import Floats, as_matrix
from pyzsl._io.names import loose
from pyzsl._io.numbers import as_number, counts, decimal_mark, is_missing, is_number
from pyzsl._io.reading import MAX_NUMBERS, some
from pyzsl._io.table import Row, read_table

SAMPLE_COLUMNS = ("sample", "file name", "filename", "file", "path", "image", "photo", "name")
LABEL_COLUMNS = ("label", "labels", "class", "class name", "category", "target")
_ROLES = {
    **dict.fromkeys((*SAMPLE_COLUMNS, "id"), "sample"),
    **dict.fromkeys(LABEL_COLUMNS, "label"),
    "split": "split",
}
# Row numbers and keys are no features. A label's number would even give the answer away.
_IGNORED = re.compile(r"|index|unnamed: \d+|.+ (id|idx)")
# The cells from which the decimal mark is told.
_EXAMPLES = 20_000


class FeatureTable(NamedTuple):
    features: Floats  # with NaN for an empty cell
    names: list[str] | None  # of the features
    others: dict[str, list[str]]  # the columns "sample", "label" and "split"


def _is_value(cell: str) -> bool:
    return is_missing(cell) or is_number(cell) or cell.lower().lstrip("+-") == "inf"


def _is_header(cells: list[str], wanted: Sequence[str]) -> bool:
    """Columns may be named by numbers, as pandas and spectrometers do."""
    # A row of small numbers may well hold most of the names 0, 1, 2.
    if 2 * len(set(wanted) & set(cells)) > len(wanted) > 1 and not counts([*wanted]):
        return True
    values = [cell for cell in cells if cell and _is_value(cell)]
    if any(loose(cell) in _ROLES for cell in cells) or not values:
        return True
    return all(map(str.isdecimal, values)) if not cells[0] else len(values) > 1 and counts(values)


def _layout(first: list[str], wanted: Sequence[str]) -> tuple[list[int], dict[str, int]]:
    """The columns of the features, and those that have a role."""
    if not _is_header(first, wanted):
        start = int(not _is_value(first[0]))
        return [*range(start, len(first))], {"sample": 0} if start else {}
    names, roles = [loose(name.lstrip("#")) for name in first], dict[str, int]()
    used = set(map(loose, wanted))
    for column, name in enumerate(names):
        role = None if name in used else _ROLES.get(name)
        if role and (other := roles.setdefault(role, column)) != column:
            raise ValueError(
                f"has two columns for the {role}, {first[other]!r} and {first[column]!r}"
            )
    if not names[0]:
        roles.setdefault("sample", 0)
    if not used or not used <= set(names):
        used |= {name for name in names if name not in _ROLES and not _IGNORED.fullmatch(name)}
    return [column for column, name in enumerate(names) if name in used], roles


def _values(row: Row, columns: list[int], mark: str) -> NDArray[np.float64]:
    cells = [row.cells[column] for column in columns]
    if mark == "." or "." not in "".join(cells):
        try:
            return np.array(cells if mark == "." else [c.replace(",", ".") for c in cells], float)
        except ValueError:
            pass  # the slow way knows more forms, and names the cell
    values = [nan if is_missing(cell) else as_number(cell, mark) for cell in cells]
    if None in values:
        place = values.index(None)
        raise ValueError(
            f"line {row.line}, column {columns[place] + 1}: {cells[place]!r} is not a number; only "
            "columns with the headers 'sample', 'label' and 'split' may hold text"
        )
    return np.array(values)


def read_feature_table(path: Path, wanted: Sequence[str] = ()) -> FeatureTable:
    """If the table has all the `wanted` columns, they are its features, whatever their names."""
    first, rows, separator = read_table(path, limit=4 * MAX_NUMBERS, whole_rows=True)
    columns, roles = _layout(first.cells, wanted)
    names = [first.cells[column] for column in columns] if _is_header(first.cells, wanted) else None
    rows = rows if names is not None else chain([first], rows)
    head = list(islice(rows, 1 + _EXAMPLES // len(first.cells)))
    if not head or not columns:
        raise ValueError(f"holds no features; line {first.line} has {some(first.cells)}")
    mark = decimal_mark((row.cells[column] for row in head for column in columns), separator)
    values, others = list[Floats](), {role: list[str]() for role in roles}
    for row in chain(head, rows):
        values.append(
            as_matrix(
                "features", _values(row, columns, mark)[None], allow_nan=True, first_row=len(values)
            )
        )
        for role, column in roles.items():
            if not row.cells[column] and role != "label":
                raise ValueError(f"line {row.line} has no {role}")
            others[role].append(row.cells[column])
    return FeatureTable(np.concatenate(values), names, others)
