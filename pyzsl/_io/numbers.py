"""Numbers as people write them: with either decimal mark, grouped digits, or a unit."""

import re
from collections.abc import Iterable
from math import isfinite

import numpy as np

from pyzsl._io import convert

_GROUPING = "[ '\u00a0\u202f\u2019{}]"
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{_GROUPING.format(other)}\d{{3}})+|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_WITH_UNIT = re.compile(r"([$€£¥]?)\s*(.*?\d[.,]?)\s*([^\d\s.,][^\d]{0,15}[23]?)?")
# What `pandas.read_csv` takes for a missing value.
NA_SPELLINGS = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "None", "NULL", "null"}
    | {sign + nan for sign in ("", "-") for nan in ("nan", "NaN", "1.#IND", "1.#QNAN")}
)
# And how else people, pandas and spreadsheets mark one.
_MISSING = re.compile(r"\?|NaT|(?i:nan|n/a|<na>|#n/a|#[a-z/0]+[!?])")


class Exact(str):
    """A number that came as one, from a workbook or a DataFrame, and so has no decimal mark."""


def as_cell(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | np.floating) and isfinite(value):
        return Exact(float(value))
    return "" if convert.is_missing(value) else str(value).strip()


def is_missing(cell: str) -> bool:
    return cell in NA_SPELLINGS or bool(_MISSING.fullmatch(cell))


def is_number(cell: str) -> bool:
    return any(as_number(cell, mark) is not None for mark in ".,")


def counts(cells: list[str]) -> bool:
    """Whether they run 0, 1, 2 or 1, 2, 3, as pandas and R number rows and columns."""
    return cells in ([*map(str, range(first, first + len(cells)))] for first in (0, 1))


def as_number(text: str, mark: str) -> float | None:
    if isinstance(text, Exact):
        return float(text)
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if not _PATTERNS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(mark, "."))


def split_unit(text: str) -> tuple[str, str] | None:
    """A number and its unit, which may be empty. None for other text."""
    if is_number(text):
        return text, ""
    match = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    if match is None or not is_number(match[2]):
        return None
    return match[2], (match[1] + (match[3] or "")).casefold()


def decimal_mark(numbers: Iterable[str], separator: str) -> str:
    """The one that fits all of a table's numbers. A guess could be wrong a thousandfold."""
    proofs, unclear = dict[str, str](), dict[str, str]()
    for text in numbers:
        point, comma = as_number(text, "."), as_number(text, ",")
        if (point is None) != (comma is None):
            proofs.setdefault("," if point is None else ".", text)
        elif point != comma:
            unclear.setdefault("," if "," in text else ".", text)
    if len(proofs) > 1:
        raise ValueError(f"mixes decimal marks, as in {proofs['.']!r} and {proofs[',']!r}")
    doubt = unclear.get(",") or (separator not in (",", " ") and unclear.get("."))
    if doubt and not proofs:
        raise ValueError(
            f"{doubt!r} could have three decimals or a thousands separator; write numbers without "
            "thousands separators, and one of them with another number of decimals"
        )
    return next(iter(proofs), ".")
