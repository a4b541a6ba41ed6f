"""A file of labels, and how they find their samples."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pyzsl._io import cells, convert, tables
from pyzsl._io.arrays import map_npy
from pyzsl._io.cells import are_classes, are_whole, counts, role_of
from pyzsl._io.convert import Indices
from pyzsl._io.feature_table import is_split, label_column
from pyzsl._io.names import match_paths, match_samples
from pyzsl._io.reading import read_list, some
from pyzsl._runtime.warn import warn


class LabelFile(NamedTuple):
    labels: Any
    keys: dict[str, list[str]]  # the columns that may say whose they are, by header
    split: tuple[str, list[str]] | None = None
    taken_for_header: str | None = None

    @property
    def may_have_header(self) -> bool:
        """pandas heads a column of no name with 0, and R with x. Either could be a class."""
        return isinstance(self.labels, list) and self.labels[:1] in (["0"], ["x"]) and not self.keys

    def rows_for(self, names: Sequence[str] | range) -> Indices:
        """Each sample's row: by name if both files have some, and otherwise in order."""
        keys, count = self.keys.items(), len(self.labels)
        if not isinstance(names, range) and keys and [*names] not in self.keys.values():
            for header, own in keys:
                # pandas' index is no file's number.
                rows = (match_samples if header or not counts(own) else match_paths)(names, own)
                labelled = {*zip(own, self.labels, strict=True)}
                if rows.min() >= 0 and len(labelled) == len({*own}):
                    return rows
            if not any(counts(own) or (are_whole(own) and not header) for header, own in keys):
                absent = np.array(names)[rows < 0] if rows.min() < 0 else np.array(names)
                raise ValueError(f"has no single label for {some(absent.tolist())}")
        if isinstance(names, range) or [*names] not in self.keys.values():
            numbers = [own for _, own in keys if are_whole(own)]
            if not any(map(counts, numbers)) and any(counts(sorted(n, key=float)) for n in numbers):
                raise ValueError(
                    "its row numbers are shuffled, and the samples may or may not be too; sort it "
                    "by them, or leave them out if it is in the samples' order"
                )
        if count == len(names) + 1 and self.may_have_header:
            warn(f"the first label, {self.labels[0]!r}, is one too many, and is taken for a header")
            return np.arange(1, count)
        if count != len(names):
            hint = ""
            if count + 1 == len(names) and self.taken_for_header:
                hint = f"; {self.taken_for_header!r} is no class, so it was read as a header"
            elif abs(count - len(names)) == 1:
                hint = "; header=, or --header or --no-header, says if a table of features has one"
            rule = f"labels must have one entry for each of the {len(names)} samples"
            raise ValueError(f"{rule}, got {count}{hint}")
        return np.arange(count)


def _rows(path: Path, classes: Collection[str]) -> list[list[str]]:
    """A class's name may hold a comma or a space, so a list is not split as a table is."""
    if path.suffix.lower() not in (".xlsx", ".parquet"):
        lines = [line.strip('"') for line in read_list(path)] or [""]
        parts = [re.split(r'"?[,;|\s]+"?', line) for line in lines]
        # Labels recur, and the samples that they are listed for do not.
        firsts = {own[0] for own in parts}
        is_keyed = all(own[1:] for own in parts[1:]) and len(firsts) == len(parts)
        headers = (own for own in parts[:10] if own[1:] and role_of(" ".join(own)) is None)
        has_columns = any("label" in map(role_of, own) for own in headers)
        if are_classes(lines[1:] or lines, classes) or not (is_keyed or has_columns):
            return [[line] for line in lines]
    return [*tables.Table(path).rows.values()]


def read_labels(path: Path, classes: Collection[str]) -> LabelFile:
    if path.suffix.lower() == ".npy":
        return LabelFile(convert.as_vector("labels", np.array(map_npy(path))), {})
    if not tables.is_table(path):
        raise ValueError("labels must be a .npy file, a table, or text with one on each line")
    first, *rows = _rows(path, classes)
    columns = {n: [row[n] for row in rows] for n in range(len(first))}
    if (place := label_column(first, columns, classes)) is None:
        if first[2:]:
            raise ValueError(f"has several columns, and none is named 'label': {some(first)}")
        place = len(first) - 1
    is_header = any(map(role_of, first if first[1:] else filter(None, first)))
    is_no_class = (
        not is_header
        and are_classes(columns[place], classes)
        and not are_classes([first[place]], classes)
        and first[place] not in cells.NA_SPELLINGS
    )
    if not (is_header or is_no_class):
        columns = {n: [first[n], *own] for n, own in columns.items()}
        first = [f"column {n + 1}" for n in columns]
    labels = cells.as_labels(columns.pop(place), classes)
    named = {first[n]: own for n, own in columns.items()}
    split = next(((name, own) for name, own in named.items() if is_split(name, own)), None)
    keys = {
        name: named[name]
        for name in sorted(named, key=lambda name: (are_whole(named[name]), not name))
        if role_of(name) != "label" and (name, named[name]) != split
    }
    return LabelFile(labels, keys, split, first[place] if is_no_class else None)
