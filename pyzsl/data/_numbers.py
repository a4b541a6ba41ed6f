"""Numbers as people write them: with either decimal mark, grouped digits, or a unit."""

import re
from collections.abc import Iterable

_GROUPING = "[ '\u00a0\u202f\u2019{}]"
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{_GROUPING.format(other)}\d{{3}})+|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_WITH_UNIT = re.compile(r"([$€£¥]?)\s*(.*?\d[.,]?)\s*([^\d\s.,][^\d]{0,15})?")


def as_number(text: str, mark: str) -> float | None:
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if not _PATTERNS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(mark, "."))


def split_unit(text: str) -> tuple[str, str] | None:
    """A number and its unit, which may be empty. None for other text."""
    match = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    if match is None or all(as_number(match[2], mark) is None for mark in ".,"):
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
    doubt = unclear.get(",") or (separator == ";" and unclear.get("."))
    if doubt and not proofs:
        raise ValueError(
            f"{doubt!r} could have three decimals or a thousands separator; write numbers without "
            "thousands separators, and one of them with another number of decimals"
        )
    return next(iter(proofs), ".")
