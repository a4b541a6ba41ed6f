"""Classes that are sequences of parts, such as a character's components."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pyzsl._io import convert
from pyzsl._io.names import loose, normalised

Parts = tuple[tuple[str, ...], ...]  # a sequence for each class

MOST_PARTS = 256
# Unicode's ideographic description characters. Each comes before the parts that it lays out.
OPERANDS = dict.fromkeys("⿰⿱⿴⿵⿶⿷⿸⿹⿺⿻⿼⿽㇯", 2) | {"⿲": 3, "⿳": 3, "⿾": 1, "⿿": 1}


def symbols_of(text: str) -> tuple[str, ...]:
    """Its words if it has spaces, or else its characters. {12} is an unencoded component."""
    words = text.split()
    return tuple(words if words[1:] else re.findall(r"\{\d+\}|\S", text))


def are_parts(header: str, cells: Sequence[str]) -> bool:
    """A column of descriptions in Unicode's notation, or one that is named so and is no list."""
    if 2 * sum(cell[:1] in OPERANDS for cell in cells) > len(cells):
        return True
    text = "".join(cells)
    if re.search("[,;|/]", text) or not re.search(r"[^\W\d]", text):
        return False
    return loose(header) == "sequence" or (
        loose(header) == "parts" and (" " in text or not text.isascii())
    )


def split_cells(cells: Sequence[str], spaced: bool) -> Parts:
    return checked("parts", [cell.split() if spaced else symbols_of(cell) for cell in cells])


def _holds_parts(values: Any) -> bool:
    """Whether these attributes are a list with a sequence of strings for each class."""
    is_list = isinstance(values, list | tuple) or (
        getattr(values, "ndim", 0) == 1 and getattr(values, "dtype", None) == np.dtype(object)
    )
    rows = values if is_list else ()
    first = next(
        (own for own in rows if isinstance(own, list | tuple | np.ndarray) and len(own)), ()
    )
    return any(isinstance(part, str) for part in first)


def checked(name: str, sequences: Iterable[Any]) -> Parts:
    found = []
    for row, own in enumerate(sequences):
        is_sequence = isinstance(own, list | tuple | np.ndarray)
        if not (is_sequence and len(own) and all(isinstance(p, str) and p.strip() for p in own)):
            raise ValueError(
                f"{name} must have a list of one or more strings for each class, and row {row} "
                f"is {own!r:.80}"
            )
        if len(own) > MOST_PARTS:
            raise ValueError(f"row {row} of {name} is over the limit of {MOST_PARTS} parts")
        found.append(tuple(normalised(" ".join(part.split())) for part in own))
    return tuple(found)


def described(attributes: Any, parts: Any = None) -> tuple[convert.Floats, Parts | None]:
    """Checks both. The attributes may be the parts, and beside parts there need be none."""
    if parts is None and _holds_parts(attributes):
        parts = checked("attributes", attributes)
        return np.empty((len(parts), 0), np.float32), parts
    if parts is None:
        return convert.as_matrix("attributes", attributes), None
    matrix = convert.as_array("attributes", attributes)
    if matrix.shape[1:] != (0,):
        matrix = convert.as_matrix("attributes", matrix)
    convert.check_length("parts", len(parts), len(matrix), "rows of attributes")
    return matrix.astype(np.float32), checked("parts", parts)
