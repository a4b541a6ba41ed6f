"""Attribute tables: numbers in any unit, yes and no, words and descriptions, made into vectors."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.columns import columns_of, places_of
from pyzsl._io.convert import Floats, as_matrix
from pyzsl._io.feature_table import LABEL_COLUMNS
from pyzsl._io.names import loose
from pyzsl._io.numbers import (
    as_cell,
    as_number,
    counts,
    decimal_mark,
    is_missing,
    is_number,
    split_unit,
)
from pyzsl._io.pretrained import TEXT_MODEL, Pooling, embed_texts, located, pooling_of
from pyzsl._io.reading import some
from pyzsl._io.table import read_table
from pyzsl._runtime.warn import warn

_FLAGS = dict.fromkeys(("yes", "y", "true", "1"), 1.0) | dict.fromkeys(
    ("no", "n", "false", "0"), 0.0
)
_TEXT_NAMES, _TEXT_WORDS = ("description", "text", "definition"), 4
_MOST_WORDS = 10_000


class Cells(NamedTuple):
    """A table of text, with a row for each class."""

    classes: list[str]
    columns: dict[str, list[str]]
    separator: str = ","

    @classmethod
    def of(
        cls, header: Sequence[str], rows: Sequence[Sequence[str]], separator: str = ","
    ) -> "Cells":
        """Each row starts with its class's name, and `header` names the rest."""
        classes = [row[0] for row in rows]
        for what, names in [("class", classes), ("column", [*map(loose, header)])]:
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"names the {what} {some(twice)} more than once")
        columns = {name: [row[i] for row in rows] for i, name in enumerate(header, 1)}
        empty = [
            f"{column} of {name}"
            for column, cells in columns.items()
            for name, cell in zip(classes, cells, strict=True)
            if is_missing(cell)
        ]
        if empty:
            is_word = any("None" in cells for cells in columns.values())
            hint = "; 'None' marks a missing value, so write 'none' for the word" * is_word
            raise ValueError(f"has no value for {some(empty)}{hint}")
        return cls(classes, columns, separator)

    @classmethod
    def of_frame(cls, frame: Any) -> "Cells":
        """A frame has a None of its own, so the string is a word, as after `fillna("None")`."""
        rows = [
            [name, *("none" if cell == "None" else cell for cell in cells)]
            for name, *cells in (map(as_cell, row) for row in frame.itertuples())
        ]
        return cls.of(columns_of(frame) or [], rows)

    @classmethod
    def read(cls, path: Path) -> "Cells":
        (line, header), others, separator = read_table(path)
        rows = list(others)
        if len(header) < 2 or not rows:
            raise ValueError(
                "needs a header, then a row for each class: its name, and at least one attribute"
            )
        has_row_numbers = not header[0] and counts([row.cells[0] for row in rows])
        if has_row_numbers and loose(header[1]) in (*LABEL_COLUMNS, "name"):
            header, rows = header[1:], [row._replace(cells=row.cells[1:]) for row in rows]
        if "" in header[1:]:
            raise ValueError(f"column {header.index('', 1) + 1} has no name in line {line}")
        if not counts(header[1:]) and _is_data(header, [row.cells for row in rows]):
            raise ValueError(f"line {line} must name the columns, but holds {some(header)}")
        if nameless := [row.line for row in rows if not row.cells[0]]:
            raise ValueError(f"has no class name in line {some(nameless)}")
        return cls.of(header[1:], [row.cells for row in rows], separator)


def _is_data(header: list[str], rows: list[list[str]]) -> bool:
    """Whether what should be the header describes a class."""
    if all(is_number(name) or loose(name) in _FLAGS for name in header[1:]):
        return True
    if len(header) == 2 and min(len(row[1].split()) for row in [header, *rows]) > _TEXT_WORDS:
        return True
    # One column may well be named by a value, as "wild" for wild and tame.
    alike = [
        is_number(name) or loose(name) in {loose(row[column]) for row in rows}
        for column, name in enumerate(header[1:], 1)
    ]
    return len(alike) > 1 and 2 * sum(alike) > len(alike)


def _words(cell: str) -> list[str]:
    return [word for part in re.split("[,;|/]", cell) if (word := loose(part).rstrip("."))]


Kind = Literal["number", "flag", "words", "text"]


def _kind(name: str, cells: list[str], alone: bool) -> Kind:
    if all(loose(cell) in _FLAGS for cell in cells):
        return "flag"
    if 2 * sum(split_unit(cell) is not None for cell in cells) > len(cells):
        return "number"
    uses = Counter(word for cell in cells for word in set(_words(cell)))
    unique = sum(count == 1 for count in uses.values())
    wordy = fmean(len(cell.split()) for cell in cells) >= _TEXT_WORDS
    if 2 * unique > uses.total() and (wordy or alone or loose(name) in _TEXT_NAMES):
        return "text"
    if 2 * sum(loose(cell) in _FLAGS or cell[0].isdigit() for cell in cells) >= len(cells):
        warn(f"the column {name!r} is read as words, since it holds {some(dict.fromkeys(cells))}")
    elif unique == len(uses) and len(cells) > 3:
        warn(
            f"no two classes share a word in the column {name!r}, so it cannot describe a new class"
        )
    return "words"


def _numbers(table: Cells, units: dict[str, str]) -> dict[str, NDArray[np.float64]]:
    """The columns that `units` names. A number may lack its column's unit, unless it is %."""
    texts = defaultdict(list)
    for column, unit in units.items():
        for name, cell in zip(table.classes, table.columns[column], strict=True):
            parts = split_unit(cell)
            if parts is None or parts[1] not in (unit, "%" if unit == "%" and cell != "0" else ""):
                wanted = f"a number in {unit}" if unit else "a number"
                raise ValueError(
                    f"{column!r} of {name!r} must be {wanted} like the others, not {cell!r}"
                )
            texts[column].append(parts[0])
    mark = decimal_mark((text for own in texts.values() for text in own), table.separator)
    return {name: np.array([as_number(text, mark) for text in own]) for name, own in texts.items()}


def _usual_unit(cells: list[str]) -> str:
    return Counter(parts[1] for parts in map(split_unit, cells) if parts).most_common(1)[0][0]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    unit: str = ""
    low: float = 0.0
    span: float = 1.0
    words: Sequence[str] = ()
    width: int = 1

    def marks(self, table: Cells) -> NDArray[Any]:
        """Of a column of flags or words."""
        cells = table.columns[self.name]
        if self.kind == "flag":
            for name, cell in zip(table.classes, cells, strict=True):
                if loose(cell) not in _FLAGS:
                    raise ValueError(f"{self.name!r} of {name!r} must be yes or no, not {cell!r}")
            return np.array([_FLAGS[loose(cell)] for cell in cells])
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

    @classmethod
    def fit(cls, table: Cells, text_model: str = TEXT_MODEL) -> tuple["Encoding", Floats]:
        """Also gives the table's attributes. Numbers run from 0 to 1 in it."""
        kinds = {n: _kind(n, cells, len(table.columns) == 1) for n, cells in table.columns.items()}
        units = {n: _usual_unit(table.columns[n]) for n, kind in kinds.items() if kind == "number"}
        numbers, columns = _numbers(table, units), []
        for name, kind in kinds.items():
            cells, details = table.columns[name], dict[str, Any]()
            if kind == "number":
                low, high = float(numbers[name].min()), float(numbers[name].max())
                details = {"unit": units[name], "low": low, "span": high - low or 1.0}
            elif kind == "words":
                words = sorted({word for cell in cells for word in _words(cell)})
                if len(words) > _MOST_WORDS:
                    raise ValueError(f"{name!r} has over the limit of {_MOST_WORDS} distinct words")
                details = {"words": words, "width": len(words)}
            elif kind == "text":
                details = {"width": embed_texts(cells[:1], text_model).shape[1]}
            columns.append(Column(name, kind, **details))
        encoding = cls(tuple(columns), located(text_model))
        attributes = encoding.encode(table)
        check_told_apart(attributes, table.classes)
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

    def encode(self, table: Cells) -> Floats:
        """Columns match by name."""
        own, given = [column.name for column in self.columns], list(table.columns)
        places = places_of("attributes", given, own, others=False)
        order = given if places is None else [given[place] for place in places]
        if len(order) != len(own):
            raise ValueError(f"attributes has {len(order)} columns but the model's had {len(own)}")
        cells = {name: table.columns[other] for name, other in zip(own, order, strict=True)}
        table = table._replace(columns=cells)
        numbers = _numbers(table, {c.name: c.unit for c in self.columns if c.kind == "number"})

        def values(column: Column) -> NDArray[Any]:
            if column.kind == "number":
                return (numbers[column.name] - column.low) / column.span
            if column.kind == "text":
                return embed_texts(cells[column.name], self.text_model, self.pooling)
            return column.marks(table)

        return as_matrix("attributes", np.column_stack([*map(values, self.columns)]))

    def summary(self) -> str:
        titles = {"number": "numbers", "flag": "yes and no", "words": "words", "text": "text"}
        counts = Counter(titles[column.kind] for column in self.columns)
        return ", ".join(f"{count} of {title}" for title, count in counts.items())

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Encoding":
        columns = tuple(Column(**column) for column in saved["columns"])
        return cls(columns, saved["text_model"], pooling_of(saved))


def check_told_apart(attributes: Floats, classes: Sequence[object]) -> None:
    twins = defaultdict(list)
    for name, row in zip(classes, attributes, strict=True):
        twins[row.tobytes()].append(name)
    if groups := [some(names) for names in twins.values() if len(names) > 1]:
        raise ValueError(
            f"no model can tell classes with the same attributes apart: {'; '.join(groups[:5])}"
        )
