"""Attribute tables: numbers in any unit, yes and no, words and descriptions, made into vectors."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.attribute_table import TEXT_WORDS, AttributeTable
from pyzsl._io.cells import FLAGS, as_number, decimal_mark, is_missing, split_unit
from pyzsl._io.columns import places_of, with_columns
from pyzsl._io.convert import Floats, as_matrix
from pyzsl._io.names import loose
from pyzsl._io.parts import Parts, are_parts, split_cells
from pyzsl._io.pretrained import TEXT_MODEL, Pooling, embed_texts, located, place_of, pooling_of
from pyzsl._io.reading import some
from pyzsl._runtime.warn import warn

_CROSSES, _BLANKS = {"x", "\u00d7"}, {"", "-", "\u2013", "\u2014"}
_TICKS = {"+", "*", "●", "•"} | {word for word, value in FLAGS.items() if value} - {"1"}
_TEXT_NAMES = ("description", "text", "definition")
_MOST_WORDS = 10_000
_LEAST_ON_ONE_SCALE = 16  # columns


def _complete(table: AttributeTable, column: str) -> list[str]:
    cells: list[str] = table.columns[column]
    rows = zip(table.classes, cells, strict=True)
    if empty := [f"{column} of {name}" for name, cell in rows if is_missing(cell)]:
        hint = "; 'None' marks a missing value, so write 'none' for the word" * ("None" in cells)
        raise ValueError(f"has no value for {some(empty)}{hint}")
    return cells


def _words(cell: str) -> list[str]:
    return [word for part in re.split("[,;|/]", cell) if (word := loose(part).rstrip("."))]


Kind = Literal["number", "flag", "tick", "tick or cross", "words", "text", "parts"]


def _shown_mark(table: AttributeTable) -> str | None:
    """The decimal mark, by a cell such as 0.5 or 0,05 that can be neither a list nor thousands."""
    cells = (
        cell for own in table.columns.values() if isinstance(own, list | tuple) for cell in own
    )
    found = (re.fullmatch(r"-?\d+(?:(\.)\d\d?|(,)0\d)", c) for c in cells if type(c) is str)
    return next((own[1] or own[2] for own in found if own), None)


def _are_lists(cells: list[str], table: AttributeTable) -> bool:
    """Whether commas part whole numbers. "1,2" alone could as well be a decimal, and is refused."""
    lists = [cell.split(",") for cell in cells if "," in cell]
    if not lists or not all(re.fullmatch(r"\d+(, ?(0|[1-9]\d*))*", cell) for cell in cells):
        return False
    if any(as_number(cell, ",") is None and as_number(cell, ".") is None for cell in cells):
        return True
    if table.decimal is not None:
        return table.decimal == "." and any(as_number(cell, ".") is None for cell in cells)
    rising = all(int(own[0]) < int(own[1]) for own in lists)
    if any(len(own[1]) != 3 for own in lists) and (
        table.separator in "," or (rising and table.separator != ";")
    ):
        raise ValueError(
            f"{','.join(lists[0])!r} could be a number or a list; write lists as 1;2, or name the "
            'decimal mark with decimal="." or ",", or --decimal'
        )
    return False


def _kind(name: str, table: AttributeTable) -> Kind:
    cells, alone = table.columns[name], len(table.columns) == 1
    if isinstance(cells, np.ndarray):
        return "number"
    if are_parts(name, cells):
        return "parts"
    if (marks := {*map(loose, cells)}) <= FLAGS.keys():
        return "flag"
    if marks - {""} and (marks - _BLANKS <= _TICKS or marks - _BLANKS <= _CROSSES):
        return "tick"
    if marks <= _TICKS | _CROSSES:
        return "tick or cross"
    if _are_lists(_complete(table, name), table):
        return "words"
    if 2 * sum(split_unit(cell) is not None for cell in cells) > len(cells):
        return "number"
    uses = Counter(word for cell in cells for word in set(_words(cell)))
    unique = sum(count == 1 for count in uses.values())
    wordy = fmean(len(cell.split()) for cell in cells) >= TEXT_WORDS
    if all(word.isdecimal() for word in uses) and any(map(re.compile("[;|]").search, cells)):
        return "words"
    if 2 * unique > uses.total() and (wordy or alone or loose(name) in _TEXT_NAMES):
        return "text"
    if 2 * sum(loose(cell) in FLAGS or cell[0].isdigit() for cell in cells) >= len(cells):
        warn(f"the column {name!r} is read as words, since it holds {some(dict.fromkeys(cells))}")
    elif unique == len(uses) and len(cells) > 3:
        warn(
            f"no two classes share a word in the column {name!r}, so it cannot describe a new class"
        )
    return "words"


def _numbers(
    table: AttributeTable, units: dict[str, str], cased: bool = True
) -> dict[str, NDArray[np.float64]]:
    """The columns that `units` names. A number may lack its column's unit, unless it is %."""
    arrays = {n: own for n in units if isinstance(own := table.columns[n], np.ndarray)}
    texts = defaultdict(list)
    for column, unit in units.items():
        for name, cell in zip(
            table.classes, [] if column in arrays else _complete(table, column), strict=False
        ):
            parts = split_unit(cell if cased else cell.casefold())
            if parts is None or parts[1] not in (unit, "%" if unit == "%" and cell != "0" else ""):
                wanted = f"a number in {unit}" if unit else "a number"
                raise ValueError(
                    f"{column!r} of {name!r} must be {wanted} like the others, not {cell!r}"
                )
            texts[column].append(parts[0])
    mark = decimal_mark(texts.values(), table.separator, table.decimal) or "."
    return arrays | {
        n: np.array([as_number(t, mark) for t in own], float) for n, own in texts.items()
    }


def _usual_unit(cells: Any) -> str:
    if isinstance(cells, np.ndarray):
        return ""
    return Counter(parts[1] for parts in map(split_unit, cells) if parts).most_common(1)[0][0]


def _ranges(numbers: Mapping[str, Any], units: Mapping[str, str]) -> dict[str, tuple[float, float]]:
    """What becomes 0 and 1 in each column: its own extremes, unless it shares a scale with many.

    Such are percentages and ratings, of which many columns span most of the scale. Stretching the
    others would give a trait that no class really has the weight of one that tells them apart.
    """
    ranges = {name: (float(own.min()), float(own.max())) for name, own in numbers.items()}
    for unit, count in Counter(units.values()).items():
        names = [name for name in units if units[name] == unit]
        lows, highs = np.array([ranges[name] for name in names]).T
        whole = float(lows.min()), float(highs.max())
        if count >= _LEAST_ON_ONE_SCALE and np.mean(highs - lows >= np.ptp(whole) / 2) >= 1 / 4:
            ranges |= dict.fromkeys(names, whole)
    return ranges


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    unit: str = ""  # or, of parts, what stands between them
    low: float = 0.0
    span: float = 1.0
    words: Sequence[str] = ()
    width: int = 1

    def marks(self, table: AttributeTable) -> NDArray[Any]:
        """Of a column of flags or words."""
        cells = table.columns[self.name] if self.kind == "tick" else _complete(table, self.name)
        if self.kind != "words":
            flags = FLAGS | dict.fromkeys(_TICKS, 1.0) | dict.fromkeys(_BLANKS, 0.0)
            flags |= dict.fromkeys(_CROSSES, float(self.kind != "tick or cross"))
            for name, cell in zip(table.classes, cells, strict=True):
                if loose(cell) not in flags:
                    raise ValueError(f"{self.name!r} of {name!r} must be yes or no, not {cell!r}")
            return np.array([flags[loose(cell)] for cell in cells])
        places = {word: place for place, word in enumerate(self.words)}
        marks = np.zeros((len(cells), self.width), bool)
        for row, cell in zip(marks, cells, strict=True):
            row[[places[word] for word in _words(cell) if word in places]] = True
        if new := sorted({word for cell in cells for word in _words(cell)} - places.keys()):
            warn(f"the model knows no {some(new)} in {self.name!r}; ignored")
        return marks


@dataclass(frozen=True)
class Encoding:
    """How a table becomes attributes. It is kept with a model, for the classes that come later."""

    columns: tuple[Column, ...]
    text_model: str = TEXT_MODEL
    pooling: Pooling = "declared"
    cased: bool = True  # format 1 kept units in lower case
    decimal: str | None = None  # the mark, if it was given
    revision: str | None = None  # of the text model
    local_copy: str | None = None

    @classmethod
    def fit(cls, table: AttributeTable, text_model: str = TEXT_MODEL) -> tuple["Encoding", Floats]:
        """Also gives the table's attributes. Numbers run from 0 to 1 in it."""
        shown = table._replace(decimal=table.decimal or _shown_mark(table))
        kinds = {name: _kind(name, shown) for name in table.columns}
        units = {n: _usual_unit(table.columns[n]) for n, kind in kinds.items() if kind == "number"}
        if (sequences := [name for name, kind in kinds.items() if kind == "parts"])[1:]:
            raise ValueError(f"may have one column of parts, and has {some(sequences)}")
        text_model, revision = located(text_model), None
        if "text" in kinds.values():
            from pyzsl._io.checkpoint import pinned  # imports torch, which tables do not need

            text_model, revision = pinned(text_model)
        place = place_of(text_model, revision, None)
        ranges, columns = _ranges(_numbers(table, units), units), []
        for name, kind in kinds.items():
            cells, details = table.columns[name], dict[str, Any]()
            if kind == "number":
                low, high = ranges[name]
                details = {"unit": units[name], "low": low, "span": high - low or 1.0}
            elif kind == "words":
                words = sorted({word for cell in cells for word in _words(cell)})
                if len(words) > _MOST_WORDS:
                    raise ValueError(f"{name!r} has over the limit of {_MOST_WORDS} distinct words")
                details = {"words": words, "width": len(words)}
            elif kind == "text":
                details = {"width": embed_texts(cells[:1], place).shape[1]}
            elif kind == "parts":
                details = {"unit": " " * any(" " in cell for cell in cells), "width": 0}
            columns.append(Column(name, kind, **details))
        encoding = cls(tuple(columns), text_model, decimal=table.decimal, revision=revision)
        attributes = encoding.encode(table)
        check_told_apart(attributes, table.classes, encoding.parts(table))
        return encoding, attributes

    @property
    def names(self) -> tuple[str, ...]:
        """All of a description's numbers bear its column's name."""
        return tuple(
            name
            for column in self.columns
            for name in [f"{column.name}: {word}" for word in column.words]
            or [column.name] * column.width
        )

    @property
    def text_place(self) -> str:
        return place_of(self.text_model, self.revision, self.local_copy)

    def _matched(self, table: AttributeTable) -> AttributeTable:
        """Columns match by name."""
        own, given = [column.name for column in self.columns], list(table.columns)
        places = places_of("attributes", given, own, others=False)
        order = given if places is None else [given[place] for place in places]
        if len(order) != len(own):
            raise ValueError(f"attributes has {len(order)} columns but the model's had {len(own)}")
        cells = {name: table.columns[other] for name, other in zip(own, order, strict=True)}
        return table._replace(columns=cells, decimal=table.decimal or self.decimal)

    def parts(self, table: AttributeTable) -> Parts | None:
        for column in (own for own in self.columns if own.kind == "parts"):
            return split_cells(_complete(self._matched(table), column.name), bool(column.unit))
        return None

    def encode(self, table: AttributeTable) -> Floats:
        """All but the parts."""
        table, columns = self._matched(table), [own for own in self.columns if own.kind != "parts"]
        if not columns:
            return np.empty((len(table.classes), 0), np.float32)
        numbers = _numbers(
            table, {c.name: c.unit for c in self.columns if c.kind == "number"}, self.cased
        )

        def values(column: Column) -> NDArray[Any]:
            if column.kind == "number":
                return (numbers[column.name] - column.low) / column.span
            if column.kind == "text":
                return embed_texts(_complete(table, column.name), self.text_place, self.pooling)
            return column.marks(table)

        return as_matrix("attributes", np.column_stack([*map(values, columns)]))

    def summary(self) -> str:
        titles = {
            "number": "numbers",
            "flag": "yes and no",
            "tick": "ticks",
            "tick or cross": "ticks",
            "words": "words",
            "text": "text",
            "parts": "parts",
        }
        counts = Counter(titles[column.kind] for column in self.columns)
        return ", ".join(f"{count} of {title}" for title, count in counts.items())

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoding":
        columns = tuple(Column(**column) for column in saved["columns"])
        more = {name: saved.get(name) for name in ("decimal", "revision", "local_copy")}
        return cls(
            columns, saved["text_model"], pooling_of(saved), saved.get("cased", False), **more
        )


def check_told_apart(attributes: Floats, classes: Sequence[object], parts: Parts | None) -> None:
    twins = defaultdict(list)
    for name, row, own in zip(classes, attributes, parts or [()] * len(classes), strict=True):
        twins[row.tobytes(), own].append(name)
    if groups := [some(names) for names in twins.values() if len(names) > 1]:
        raise ValueError(
            f"no model can tell classes with the same attributes apart: {'; '.join(groups[:5])}"
        )


def plain_numbers(table: AttributeTable) -> NDArray[Any]:
    """[C, A] with the columns' names, as they stand: for a model that was given plain numbers."""
    numbers = _numbers(table, dict.fromkeys(table.columns, ""))
    return with_columns(
        np.column_stack([numbers[name] for name in table.columns]), [*table.columns]
    )
