"""Features as a table: a row for each sample, perhaps with its name, label and split."""

import re
from itertools import chain, islice
from math import nan
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyzsl.data._convert import Floats, as_matrix
from pyzsl.data._names import loose
from pyzsl.data._numbers import as_number, decimal_mark
from pyzsl.data._reading import MAX_NUMBERS, some
from pyzsl.data._table import Row, read_table

SAMPLE_COLUMNS = ("sample", "file name", "filename", "file", "path", "image", "photo", "name")
_ROLES = {
    **dict.fromkeys((*SAMPLE_COLUMNS, "id", "index", ""), "sample"),
    **dict.fromkeys(("label", "labels", "class", "class name", "category", "target"), "label"),
    "split": "split",
}
_NO_VALUE = re.compile(r"|nan|na|n/a|#n/a|[+-]?inf", re.IGNORECASE)
# The cells from which the decimal mark is told.
_EXAMPLES = 20_000


def _is_value(cell: str) -> bool:
    return bool(_NO_VALUE.fullmatch(cell)) or any(as_number(cell, m) is not None for m in ".,")


def _is_header(cells: list[str]) -> bool:
    """pandas numbers the columns of an array."""
    values = [cell for cell in cells if cell and _is_value(cell)]
    counted = len(values) > 1 and values in ([*map(str, range(n, n + len(values)))] for n in (0, 1))
    return counted or not values


def _roles(first: Row) -> dict[str, int]:
    """The columns that hold no feature."""
    if not _is_header(first.cells):
        return {} if _is_value(first.cells[0]) else {"sample": 0}
    roles: dict[str, int] = {}
    for column, name in enumerate(first.cells):
        role = _ROLES.get(loose(name))
        if role and (other := first.cells[roles.setdefault(role, column)]) != name:
            if other:
                raise ValueError(
                    f"has two columns for the {role}, {other!r} and {name!r}; keep one"
                )
            # pandas writes row numbers under no name.
            roles |= {"row number": roles[role], role: column}
    return roles


def _values(row: Row, columns: list[int], mark: str) -> NDArray[np.float64]:
    cells = [row.cells[column] for column in columns]
    if mark == "." or "." not in "".join(cells):
        try:
            return np.array(cells if mark == "." else [c.replace(",", ".") for c in cells], float)
        except ValueError:
            pass  # the slow way knows more forms, and names the cell
    values = [nan if _NO_VALUE.fullmatch(cell) else as_number(cell, mark) for cell in cells]
    if None in values:
        place = values.index(None)
        raise ValueError(
            f"line {row.line}, column {columns[place] + 1}: {cells[place]!r} is not a number; only "
            "columns with the headers 'sample', 'label' and 'split' may hold text"
        )
    return np.array(values)


def read_feature_table(path: Path) -> tuple[Floats, dict[str, list[str]]]:
    """The features, with NaN for an empty cell, and the other columns by their role."""
    first, rows, separator = read_table(path, limit=4 * MAX_NUMBERS)
    roles = _roles(first)
    columns = [column for column in range(len(first.cells)) if column not in roles.values()]
    rows = rows if _is_header(first.cells) else chain([first], rows)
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
    return np.concatenate(values), others
