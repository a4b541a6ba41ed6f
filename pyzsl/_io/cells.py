"""A table's cells as people write them: numbers with any mark, grouping or unit, and yes and no."""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from math import isfinite, nan

import numpy as np

from pyzsl._io import convert
from pyzsl._io.names import loose, match
from pyzsl._runtime.warn import warn

_GROUPING = "[ '\u00a0\u202f\u2019{}]"
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{_GROUPING.format(other)}\d{{3}})+|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_WITH_UNIT = re.compile(r"([$€£¥]?)\s*(.*?\d[.,]?)\s*([^\d\s.,][^\d]{0,15}(?:(?<=[^\W\d])[23])?)?")
# Case tells mega from milli, molar from metres, siemens from seconds and bytes from bits.
_CASED_UNIT = re.compile(r"[mMpP](Wh?|[VAJNΩ]|Hz|Pa|eV)|[mnµμu][MS]|M[mg]|[kKMGT]B")
# What `pandas.read_csv` takes for a missing value.
NA_SPELLINGS = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "None", "NULL", "null"}
    | {sign + nan for sign in ("", "-") for nan in ("nan", "NaN", "1.#IND", "1.#QNAN")}
)
# And how else people, pandas and spreadsheets mark one.
_MISSING = re.compile(r"\?|NaT|(?i:nan|n/a|<na>|#n/a|#[a-z/0]+[!?])")
_YES = "yes y true t 1 present ja oui wahr vrai ✓ ✔ ✔\ufe0f ✅ ☑ ☑\ufe0f"
_NO = "no n false f 0 absent nein non falsch faux ✗ ✘ ❌ ☐"
FLAGS = dict.fromkeys(_YES.split(), 1.0) | dict.fromkeys(_NO.split(), 0.0)
# Whether each word of a split means testing. Models hold out their own samples, so "val" does not.
_TRAIN = "train val training trainval valid validation dev restval"
_TEST = "test testing test_seen test_unseen eval holdout"
SIDES = dict.fromkeys(_TRAIN.split(), False) | dict.fromkeys(map(loose, _TEST.split()), True)
SIDE_FLAG = r"(?:i[sn] ?)?(train|test)\w*( \w+)?"  # a header above yes and no
# What a header says of its column. A key, such as a label's number, is no feature.
_ROLES = {
    "sample": r"(sample|file|image|img|photo) ?(file ?)?(name|path|file|id)?|path|name|id",
    "label": r"labels?|class( ?name)?|category|target",
    "split": r"split|is ?(train|test)\w*( \w+)?",
    "key": r"|.+ (id|idx|key)|(row|class|label|target|category) ?"
    r"(id|index|no|nr|num|number|code|encoded)|index|idx|#"
    r"|unnamed: [\d.]+|(index )?level \d+|\.\.\.\d+",
}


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


def is_value(cell: str) -> bool:
    """Whether it could be a feature."""
    return is_missing(cell) or any(as_value(cell, mark) is not None for mark in ".,")


def is_text(cells: Sequence[str]) -> bool:
    return not all(map(is_missing, cells)) and all(is_missing(c) or not is_value(c) for c in cells)


def are_flags(cells: Sequence[str]) -> bool:
    return bool(cells) and all(loose(cell) in FLAGS for cell in cells)


def words_of(header: str) -> str:
    return loose(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-zA-Z])[.-](?=[a-zA-Z])", " ", header))


def role_of(header: str) -> str | None:
    words = words_of(header)
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, words)), None)


def are_classes(labels: Collection[str], classes: Collection[str]) -> bool:
    names = {*as_labels(labels, classes)} - {""}
    return bool(names) and bool(match(names, [*classes]).min() >= 0)


def are_whole(cells: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.0)?", cell) for cell in cells)


def counts(cells: list[str]) -> bool:
    """Whether they run 0, 1, 2 or 1, 2, 3, as pandas and R number rows and columns."""
    first = int(cells[:1] == ["1"])
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, first))


def as_number(text: str, mark: str) -> float | None:
    if isinstance(text, Exact):
        return float(text)
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if not _PATTERNS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(mark, "."))


def as_value(cell: str, mark: str) -> float | None:
    """A feature, which may also be missing, infinite, true or false. None for other text."""
    if mark == "." or "." not in cell:
        with suppress(ValueError):
            return float(cell.replace(mark, ".").replace("_", "?"))  # Python would read 1_2 as 12
    if is_missing(cell):
        return nan
    return {"true": 1.0, "false": 0.0}.get(cell.lower(), as_number(cell, mark))


def as_labels(cells: Collection[str], classes: Collection[str]) -> list[str]:
    """NumPy and pandas write whole numbers as floats. A missing label is empty."""
    gaps = NA_SPELLINGS.union(["NaT"]).difference(classes)
    labels = {cell: "" if cell in gaps else cell for cell in {*cells}}
    floats = (re.fullmatch(r"-?\d+\.\d*(e\+\d+)?", own) and float(own) % 1 == 0 for own in labels)
    if all(floats) and not labels.keys() <= {*classes}:
        labels = {own: str(int(float(own))) for own in labels}
    return [*map(labels.__getitem__, cells)]


def split_unit(text: str) -> tuple[str, str] | None:
    """A number and its unit, which may be empty. None for other text."""
    if is_number(text):
        return text, ""
    found = _WITH_UNIT.fullmatch(text) if len(text) < 100 else None
    if found is None or not is_number(found[2]):
        return None
    unit = found[1] + (found[3] or "")
    return found[2], unit if _CASED_UNIT.match(unit) and not unit[
        3:4
    ].isalpha() else unit.casefold()


_STRING = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\""
_ENTRY = rf"(?:np\.str_\()?(?:{_STRING})\)?|nan|None|null"
_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_ENTRY}),?\s*)*[\])}}]", re.DOTALL)


def as_list(cell: str) -> list[str] | None:
    """The strings of a list, tuple, set or array, as pandas writes one. None for other text."""
    if not _LIST.fullmatch(cell):
        return None
    try:
        return [ast.literal_eval(string) for string in re.findall(_STRING, cell)]
    except SyntaxError:
        raise ValueError(f"has a list that is not well formed: {cell!r}") from None


def decimal_mark(
    columns: Iterable[Iterable[str]], separator: str, given: str | None = None
) -> str | None:
    """The one that fits a table's numbers, or else `given`. A guess is off a thousandfold."""
    proofs, unclear, is_ragged = dict[str, str](), dict[str, str](), False
    for column in columns:
        kinds = set()
        for text in column:
            point, comma = as_number(text, "."), as_number(text, ",")
            if (point is None) != (comma is None):
                proofs.setdefault("," if point is None else ".", text)
            elif point is not None:
                kinds.add(point == comma)
                unclear |= {} if point == comma else {"," if "," in text else ".": text}
        is_ragged |= len(kinds) > 1  # as grouped digits are, where some numbers are below 1,000
    if len(proofs) > 1:
        raise ValueError(f"mixes decimal marks, as in {proofs['.']!r} and {proofs[',']!r}")
    if proofs or given or not unclear or ("," not in unclear and separator in (",", " ")):
        return next(iter(proofs), given or next(iter(unclear), None))
    doubt = (
        f"{unclear.get(',') or unclear['.']!r} could have three decimals or a thousands separator"
    )
    option = 'decimal="." or ",", or --decimal, names the decimal mark'
    if "," in unclear or separator == ";" or is_ragged:
        raise ValueError(f"{doubt}; {option}")
    warn(f"{doubt}. All have three, so they are read as decimals; {option}")
    return "."
