"""The cells that describe each class, from a table, a DataFrame, or the field's own text files."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyzsl._io.cells import (
    FLAGS,
    are_classes,
    are_whole,
    as_cell,
    as_list,
    counts,
    is_number,
    is_text,
    role_of,
)
from pyzsl._io.columns import columns_of
from pyzsl._io.names import loose
from pyzsl._io.parts import are_parts
from pyzsl._io.reading import MAX_NUMBERS, file_context, file_named, open_text, read_list, some
from pyzsl._io.tables import Table
from pyzsl._runtime.warn import warn

# Cells of so many words read as sentences.
TEXT_WORDS = 4
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")

Columns = list[tuple[str, Any]]  # each one's header, and its cells or an array of its numbers


def _unlisted(name: str, cells: Any) -> Any:
    """A list of words, as pandas writes it, becomes one as people do."""
    if isinstance(cells, np.ndarray) or not all(cell.startswith(("[", "(", "{")) for cell in cells):
        return cells
    if any(re.fullmatch(r"\[\s*-?\d[-+\d\s.,e]*\]", cell) for cell in cells):
        raise ValueError(f"{name!r} holds lists of numbers; give each number a column of its own")
    lists = [[cell] if (own := as_list(cell)) is None else own for cell in cells]
    spaced = [" ".join(word.replace(" ", "_") for word in own) for own in lists]
    return spaced if are_parts(name, spaced) else ["; ".join(own) or "none" for own in lists]


class AttributeTable(NamedTuple):
    classes: list[str]
    columns: dict[str, Any]
    separator: str = ""  # of its file, if that is text
    decimal: str | None = None  # the mark, if it was given
    left_out: Sequence[str] = ()  # a note on each such column

    @classmethod
    def of(cls, classes: Sequence[str], columns: Columns, *form: Any) -> "AttributeTable":
        for what, names in [("class", classes), ("column", [loose(name) for name, _ in columns])]:
            if twice := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"names the {what} {some(twice)} more than once")
        return cls([*classes], {name: _unlisted(name, own) for name, own in columns}, *form)

    @classmethod
    def of_frame(cls, frame: Any) -> "AttributeTable":
        """A frame has a None of its own, so the string is a word, as after `fillna("None")`."""
        classes, *columns = zip(*(map(as_cell, row) for row in frame.itertuples()), strict=True)
        cells = (["none" if cell == "None" else cell for cell in own] for own in columns)
        return cls.of(classes, [*zip(columns_of(frame) or [], cells, strict=True)])


class AttributeFile:
    """Its columns, of which the labels decide the one that names the classes."""

    def __init__(self, path: Path, decimal: str | None = None) -> None:
        self.path, self._form = path, (" ", decimal)
        is_bare = re.search(r"\.(txt|vec|tsv)(\.\w+)?$", path.name.lower())
        if columns := is_bare and _bare_numbers(path):
            self._columns, self._lines = columns, []
            return
        table = Table(path)
        (header, *rows), self._form = table.rows.values(), (table.separator, decimal)
        if len(header) < 2 or not rows:
            raise ValueError(
                "needs a header, then a row for each class: its name, and at least one attribute"
            )
        if "" in header[1:]:
            raise ValueError(f"column {header.index('', 1) + 1} has no name in line {table.line}")
        if not (counts(header[1:]) or role_of(header[0])) and _is_data(header, rows):
            raise ValueError(f"line {table.line} must name the columns, but holds {some(header)}")
        self._columns = [*zip(header, map(list, zip(*rows, strict=True)), strict=True)]
        self._lines = [*table.rows][1:]

    def _keys(self) -> list[int]:
        """The columns that could name the classes: the first, and those of distinct words."""
        lists = [(n, own) for n, (_, own) in enumerate(self._columns) if isinstance(own, list)]
        return [n for n, own in lists if not n or (is_text(own) and len({*own} - {""}) == len(own))]

    @property
    def names(self) -> set[str]:
        return {name for place in self._keys() for name in self._columns[place][1]}

    def table(self, labels: Collection[str] = (), wanted: Collection[str] = ()) -> AttributeTable:
        """`wanted` are the attributes of a trained model, to which these classes are added."""
        columns, kept = self._columns, set(map(loose, wanted))
        keys = [n for n in self._keys() if loose(columns[n][0]) not in kept] or [0]
        # Whole numbers before the names number the rows, unless they are the labels.
        usual = keys[bool(keys[1:]) and are_whole(columns[keys[0]][1])]
        key = next((n for n in (usual, *keys) if are_classes(labels, columns[n][1])), usual)

        if nameless := [
            n for n, name in zip(self._lines, columns[key][1], strict=False) if not name
        ]:
            raise ValueError(f"has no class name in line {some(nameless)}")

        def is_key(place: int, name: str, cells: Any) -> bool:
            """Another name or number for each class."""
            if loose(name) in {*kept, "category", "target"} or not isinstance(cells, list):
                return False
            is_distinct = place in keys or (are_whole(cells) and len({*cells}) == len(cells))
            return (is_distinct and role_of(name) is not None) or (not place and counts(cells))

        spare = [n for n, own in enumerate(columns) if n != key and is_key(n, *own)]
        others = [own for n, own in enumerate(columns) if n != key and n not in spare]
        if not others:
            raise ValueError("has no attribute, but only the classes' names and numbers")
        notes = [f"left out column {columns[n][0]!r}: another name for each class" for n in spare]
        for (name, cells), note in zip((columns[n] for n in spare), notes, strict=True):
            if re.fullmatch(".+ (idx?|key)", loose(name)) and not counts(cells):
                warn(f"{self.path}: {note}; rename it if it is an attribute")
        return AttributeTable.of(columns[key][1], others, *self._form, notes)


class AttributeFrame(NamedTuple):
    """A DataFrame in the place of an `AttributeFile`. Its index names the classes."""

    frame: Any
    decimal: str | None = None
    path: Path = Path("attributes")  # for messages

    def table(self, labels: Collection[str] = ()) -> AttributeTable:
        return AttributeTable.of_frame(self.frame)._replace(decimal=self.decimal)


def attribute_source(attributes: Any, decimal: str | None) -> AttributeFile | AttributeFrame:
    if hasattr(attributes, "itertuples"):
        return AttributeFrame(attributes, decimal)
    if not isinstance(attributes, str | os.PathLike):
        kind = type(attributes).__name__
        raise TypeError(f"attributes must be a table's path or a DataFrame, not {kind}")
    with file_context(Path(attributes)):
        return AttributeFile(Path(attributes), decimal)


def _is_data(header: list[str], rows: list[list[str]]) -> bool:
    """Whether what should be the header describes a class."""
    if all(is_number(name) or (loose(name) in FLAGS and len(name) > 1) for name in header[1:]):
        return True
    if len(header) == 2 and min(len(row[1].split()) for row in [header, *rows]) > TEXT_WORDS:
        return True
    # One column may well be named by a value, as "wild" for wild and tame.
    alike = [
        is_number(name) or loose(name) in {loose(row[column]) for row in rows}
        for column, name in enumerate(header[1:], 1)
    ]
    return len(alike) > 1 and 2 * sum(alike) > len(alike)


def numbered_list(
    folders: Sequence[Path], *stems: str, but: Path | None = None
) -> list[str] | None:
    """The first such .txt file, without the numbers 1, 2, 3 that may start its lines."""
    for file in filter(None, (file_named(f, stem, ".txt") for f in folders for stem in stems)):
        if file == but:
            continue
        lines = read_list(file)
        names = [re.fullmatch(rf"{number}\s+(.+)", line) for number, line in enumerate(lines, 1)]
        return [name[1] for name in names if name] if all(names) else lines
    return None


def _numbers(line: str) -> tuple[str, list[str]]:
    """What a line starts with, and the numbers that end it."""
    parts = line.split()
    count = len([*takewhile(_PLAIN_NUMBER.fullmatch, reversed(parts))])
    return " ".join(parts[: len(parts) - count]), parts[len(parts) - count :]


def _count_up(first: list[str], below: list[str]) -> bool:
    """As numbered columns do, or wavelengths above fractions."""
    rises = (np.diff(np.array(first, float)) > 0).all()
    return bool(first[1:]) and (counts(first) or (bool(rises) and not are_whole(below)))


def _bare_numbers(path: Path) -> Columns | None:
    """AwA2's and CUB's matrix, or the vectors of GloVe or word2vec. None for any other text."""
    with open_text(path, 4 * MAX_NUMBERS) as file:
        lines: Iterator[str] = filter(str.strip, file)
        head = [*islice(lines, 3)] or ["?"]
        size = head[0].split()
        if head[1:] and are_whole(size) and size[1:] == [str(len(_numbers(head[1])[1]))]:
            head = head[1:] if not is_number(head[1].split()[0]) else head  # word2vec's counts
        (name, numbers), *others = map(_numbers, head[:2])
        lines = chain(head, lines)
        if not name and numbers[1:] and not any(own for own, _ in others):
            return _matrix(path, np.loadtxt(lines, ndmin=2))
        is_header = role_of(name) or (
            are_whole(numbers)
            and (" " in name or _count_up(numbers, [n for _, own in others for n in own]))
        )
        if not numbers or is_header or not all(own for _, own in others):
            return None
        classes = numbered_list([path.parent], "classes")
        words = {word for name in classes or () for word in _spellings(name)}
        # A word may hold a space or a quotation mark, so these lines are no table.
        parts = (line.encode().strip().rsplit(None, len(numbers)) for line in lines)
        vectors = [
            (w.decode(), np.array(own, float))
            for w, *own in parts
            if not words or w.decode() in words
        ]
    if odd := [word for word, vector in vectors if len(vector) != len(numbers)]:
        raise ValueError(f"is cut off, or has too few numbers for {some(odd)}")
    if classes:
        by_word = dict(vectors)
        vectors = [(name, _vector_of(name, by_word)) for name in classes]
    names, values = [word for word, _ in vectors], np.stack([vector for _, vector in vectors])
    return [("class", names), *((f"dimension {n}", own) for n, own in enumerate(values.T, 1))]


def _spellings(name: str) -> list[str]:
    """The whole name, as it is and as vocabularies join it, then its words."""
    words = loose(re.sub(r"^\d+\.", "", name)).split()
    return [name, "_".join(name.split()), "_".join(words), *words]


def _vector_of(name: str, vectors: dict[str, Any]) -> Any:
    spellings = _spellings(name)
    words = [whole for whole in spellings[:3] if whole in vectors][:1] or spellings[3:]
    if absent := [word for word in words if word not in vectors]:
        raise ValueError(f"has no vector for {some(absent)}, of the class {name!r} in classes.txt")
    return np.mean([vectors[word] for word in words], axis=0)


def _matrix(path: Path, values: Any) -> Columns:
    """CUB keeps its classes one folder above the matrix, and its attributes two."""
    folders = [*path.resolve().parents][:3]
    classes = numbered_list(folders[:2], "classes") or []
    if len(classes) != len(values):
        raise ValueError(
            f"has no header or names, so it needs a classes.txt beside it with a line for each of "
            f"its {len(values)} rows, and there are {len(classes)}"
        )
    names = (
        numbered_list(folders, "predicates", "attribute_names", "attributes", but=path.resolve())
        or []
    )
    if len(names) != values.shape[1]:
        names = [f"attribute {n}" for n in range(1, values.shape[1] + 1)]
    numbers = [*map(str, range(1, len(classes) + 1))]
    return [("id", numbers), ("class", classes), *zip(names, values.T, strict=True)]
