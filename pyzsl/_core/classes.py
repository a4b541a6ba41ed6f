"""A model's classes: their attributes, their names, and the labels that users give and get."""

import os
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyzsl._core.encoders import Encoders
from pyzsl._core.inputs import as_tensor, on_host
from pyzsl._core.storage import Saved
from pyzsl._io import convert
from pyzsl._io.attribute_table import AttributeFile, AttributeTable
from pyzsl._io.attributes import Encoding, plain_numbers
from pyzsl._io.cells import are_whole
from pyzsl._io.columns import check_order, columns_of, in_order
from pyzsl._io.dataset import Dataset, made_with
from pyzsl._io.names import match, normalised
from pyzsl._io.parts import Parts, described
from pyzsl._io.reading import file_context, some
from pyzsl._runtime.lazy import lazy
from pyzsl._runtime.warn import warn
from pyzsl.metrics.gzsl import Array

Name = str | int
# The row of a sample that is of no class. Its label is -1, among names too.
UNKNOWN = -2


def _as_names(name: str, values: Any, count: int) -> tuple[Name, ...]:
    array = convert.as_complete(name, on_host(values))
    convert.check_length(name, len(array), count, "rows of attributes")
    if array.dtype.kind not in "Uiu":
        raise ValueError(f"{name} must be strings or integers, got dtype {array.dtype}")
    convert.check_distinct(name, array.tolist())
    return tuple(array.tolist())


def as_several(labels: Any) -> Any:
    """One label stands for a list of it."""
    if isinstance(labels, str | int | np.generic):
        return [labels]
    return sorted(labels) if isinstance(labels, Set) else labels


def _is_frame(values: Any) -> bool:
    return hasattr(values, "columns") and hasattr(values, "index") and not isinstance(values, tuple)


def _holds_numbers(frame: Any) -> bool:
    has_lists = any(
        isinstance(cell, list | tuple | np.ndarray) for cell in frame.iloc[:1].to_numpy().flat
    )
    return not has_lists and convert.as_array("attributes", frame).dtype.kind in "biuf"


def _names_of(attributes: Any, names: Any, argument: str, count: int) -> tuple[Name, ...] | None:
    if names is not None:
        given = _as_names(argument, names, count)
        check_order(argument, given, attributes if _is_frame(attributes) else None, "index")
        return given
    if not _is_frame(attributes):
        return None
    index = convert.as_complete("the index of attributes", attributes.index)
    numbered = index.tolist() == list(range(count))
    return None if numbered else _as_names("the index of attributes", index, count)


@dataclass(frozen=True, eq=False)
class Classes:
    attributes: Tensor
    seen: Tensor
    names: tuple[Name, ...] | None
    columns: tuple[str, ...] | None  # the attributes' names
    by_name: bool  # whether labels are names, and not row numbers
    encoding: Encoding | None = None  # if the attributes were made from a table
    parts: Parts | None = None
    # Once parts have been read, `attributes` are learned embeddings, and these are the user's.
    given: Tensor | None = None
    # The number and the title of each class that was removed. No other class gets that number.
    removed: tuple[tuple[int, Name], ...] = ()

    @classmethod
    def read(
        cls, attributes: Any, labels: Any, names: Any, samples: int, columns: Any = None
    ) -> tuple["Classes", Tensor]:
        """The classes of a training set, and each sample's row. `attributes` may be a `Dataset`."""
        values, encoding, parts = attributes, None, None
        if isinstance(attributes, Dataset):
            values, names, columns = (
                attributes.attributes,
                attributes.class_names,
                attributes.attribute_names,
            )
            parts = attributes.parts
            saved = made_with(attributes.provenance).get("encoding")
            encoding = saved and Encoding.from_json(saved)
        elif _is_frame(attributes) and not _holds_numbers(attributes):
            encoding, values = Encoding.fit(table := AttributeTable.of_frame(attributes))
            columns, parts = encoding.names, encoding.parts(table)
        elif columns is None:
            columns = columns_of(attributes)
        array, parts = described(on_host(values), parts)
        matrix = as_tensor(array).clone()
        if columns is not None:
            columns = convert.as_text("attribute_names", columns, matrix.shape[1], "attributes")
            check_order("attribute_names", columns, attributes, "columns")
        names = _names_of(attributes, names, "class_names", len(matrix))
        labels = convert.as_complete("labels", on_host(labels))
        by_name = names is not None and (labels.dtype.kind in "SU" or isinstance(names[0], int))
        seen = torch.zeros(len(matrix), dtype=torch.bool)
        classes = cls(matrix, seen, names, columns, by_name, encoding, parts)
        rows = classes.rows("labels", labels, samples)
        seen[rows] = True
        return classes, rows

    @classmethod
    def numbered(cls, attributes: Tensor, seen: Tensor) -> "Classes":
        return cls(attributes, seen, None, None, by_name=False)

    @classmethod
    def of_labels(cls, labels: Any, samples: int) -> tuple["Classes", Tensor]:
        """Those that occur in `labels`, with no attributes, and each sample's row."""
        given = convert.as_labels("labels", on_host(labels), samples)
        names, rows = np.unique(given, return_inverse=True)
        attributes = torch.empty(len(names), 0, dtype=torch.float32)
        seen = torch.ones(len(names), dtype=torch.bool)
        return cls(attributes, seen, tuple(names.tolist()), None, True), torch.from_numpy(rows)

    def __len__(self) -> int:
        return len(self.attributes)

    @lazy
    def numbers(self) -> Array:
        """[C], rising: each class's row, had none been removed."""
        gone = [number for number, _ in self.removed]
        return np.delete(np.arange(len(self) + len(gone)), gone)

    def _rows_of_numbers(self, numbers: Array) -> Array:
        """-1 for a class that was removed."""
        rows = np.full(len(self) + len(self.removed), -1)
        rows[self.numbers] = np.arange(len(self))
        return rows[numbers]

    def rows(self, name: str, labels: Any, samples: int | None = None) -> Tensor:
        array = convert.as_complete(name, on_host(labels))
        if samples is not None:
            convert.check_length(name, len(array), samples, "rows of features")
        if array.dtype.kind == "f" and (array % 1).any():
            raise ValueError(f"{name} must be names or whole numbers, not continuous values")
        is_text = array.dtype.kind in "SU"
        if self.names is None and is_text:
            raise ValueError(
                f"{name} are names, but the classes have none: give attributes as a DataFrame "
                "indexed by name, or give class_names"
            )
        if self.names is None or not (is_text or self.by_name):
            numbers = convert.as_indices(name, array, len(self) + len(self.removed), "classes")
            if gone := numbers[(rows := self._rows_of_numbers(numbers)) < 0].tolist():
                raise ValueError(f"{name} holds {gone[0]}, a class that was removed")
            return torch.from_numpy(rows)
        given, inverse = np.unique(array, return_inverse=True)
        if is_text and self.is_named:
            rows = match(given.astype(str).tolist(), [*map(str, self.names)], normalised)
        else:
            row_of = {known: row for row, known in enumerate(self.names)}
            rows = np.array([row_of.get(label, -1) for label in given.tolist()], np.int64)
        if odd := given[rows < 0].tolist():
            raise ValueError(f"{name} holds {odd[0]!r}, which is not the name of a class")
        return torch.from_numpy(rows[inverse])

    def labels(self, rows: Tensor | None = None) -> Array:
        """By default, of all classes. The row -1 has the label -1, or None among strings."""
        rows = torch.arange(len(self)) if rows is None else rows
        return self._labels.take(rows.numpy())

    @lazy
    def _labels(self) -> Array:
        """With those of the rows `UNKNOWN` and -1 at the end."""
        if self.names is None or not self.by_name:
            return np.append(self.numbers, [-1, -1])
        return np.array([*self.names, -1, -1 if isinstance(self.names[0], int) else None])

    @lazy
    def titles(self) -> Sequence[Name]:
        """For people: the classes' names if they have any, whatever their labels are."""
        return self.names or (self.numbers.tolist() if self.removed else range(len(self)))

    def rows_by_title(self, titles: Array, *, absent: str = "refused") -> Tensor:
        """For a file's labels, which may be spelt loosely.

        `absent` says which classes that the model lacks get -1: "removed", "any" or none.
        """
        given, inverse = np.unique(titles.astype(str), return_inverse=True)
        rows = match(given.tolist(), [*map(str, self.titles)])
        missing = given[rows < 0]
        if absent == "removed":
            missing = missing[match(missing.tolist(), [str(own) for _, own in self.removed]) < 0]
        if len(missing) and absent != "any":
            raise ValueError(f"the model has no class {some(missing.tolist())}")
        return torch.from_numpy(rows[inverse])

    def rows_in(self, data: Dataset, samples: Array, *, absent: str = "refused") -> Tensor:
        """The class of each of these samples: by name if both sides have names, or else by row."""
        labels, count = data.labels[samples], len(self) + len(self.removed)
        if data.class_names is not None and self.names is not None:
            return self.rows_by_title(np.array(data.class_names)[labels], absent=absent)
        shared = self.numbers < len(data.attributes)
        if self.encoding is not None and not np.array_equal(
            data.attributes[self.numbers[shared]], self.described.numpy()[shared]
        ):
            raise ValueError("the dataset has no class names, and the model's classes go by name")
        if data.labels.max() >= count and absent != "any":
            raise ValueError(
                f"the dataset has {len(data.attributes)} classes but the model has {len(self)}"
            )
        rows = np.where(labels < count, self._rows_of_numbers(labels.clip(max=count - 1)), -1)
        if absent == "refused" and (gone := labels[rows < 0].tolist()):
            raise ValueError(f"the model has no class {gone[0]}")
        return torch.from_numpy(rows)

    @property
    def is_named(self) -> bool:
        return self.names is not None and isinstance(self.names[0], str)

    def places_in(self, other: "Classes") -> Tensor:
        """Each class's row in `other`, or -1.

        Names decide if both have them. Otherwise attributes do, if each class's are those of just
        one class there. Otherwise labels do, so a name never stands for a row number.
        """
        if self.names and other.names and self.is_named == other.is_named:
            return torch.from_numpy(match(map(str, self.names), [*map(str, other.names)]))
        ours, theirs = ([row.tobytes() for row in own.attributes.numpy()] for own in (self, other))
        row_of = {attributes: row for row, attributes in enumerate(theirs)}
        if len(row_of) == len(other) and len(row_of.keys() & ours) == len(self):
            return torch.tensor([row_of[attributes] for attributes in ours])
        labels, known = ([*map(str, own.labels())] for own in (self, other))
        return torch.from_numpy(match(labels, known))

    @property
    def described(self) -> Tensor:
        """The attributes that the user gave."""
        return self.attributes if self.given is None else self.given

    def embedded(self, encoders: Encoders | None) -> "Classes":
        """Classes of parts get their embeddings as attributes."""
        if self.parts is None or encoders is None:
            return self
        if unknown := encoders.unknown(self.parts):
            strange = {*unknown}
            count = sum(not strange.isdisjoint(own) for own in self.parts)
            warn(
                f"no training class has the parts {some(unknown)}, which are all read as one "
                f"unknown part; {count} of {len(self)} classes have such a part"
            )
        embeddings = encoders.embeddings(self.attributes, self.parts)
        return replace(self, attributes=embeddings, given=self.attributes)

    def _new_values(self, attributes: Any) -> tuple[Any, Any]:
        """The attributes and the parts of more classes. A table is encoded as the first one was."""
        if _is_frame(attributes) and self.encoding is not None:
            attributes = AttributeTable.of_frame(attributes)
        if isinstance(attributes, AttributeTable) and self.encoding is not None:
            return self.encoding.encode(attributes), self.encoding.parts(attributes)
        if isinstance(attributes, AttributeTable):
            attributes = plain_numbers(attributes)
        return on_host(in_order("attributes", attributes, self.columns, others=False)), None

    def _table(self, path: Path) -> AttributeTable:
        if self.encoding is None and self.parts:
            raise ValueError(
                "the model's attributes were not made from a table; give them as lists of parts"
            )
        wanted = self.columns or ()
        if self.encoding is not None:
            wanted = tuple(column.name for column in self.encoding.columns)
        return AttributeFile(path).table(wanted=wanted)

    def _like(self, attributes: Any, encoders: Encoders | None) -> "Classes":
        """Other classes, of which only the attributes and the parts count."""
        array, parts = described(*self._new_values(attributes))
        if (parts is None) != (self.parts is None):
            kind = "a list of parts" if self.parts else "a row of numbers"
            raise ValueError(f"attributes must have {kind} for each class, as in training")
        if array.shape[1] != self.described.shape[1]:
            raise ValueError(
                f"attributes has {array.shape[1]} columns but the model was trained with "
                f"{self.described.shape[1]}"
            )
        return replace(self, attributes=as_tensor(array), parts=parts).embedded(encoders)

    def extended(
        self, attributes: Any, names: Sequence[Name] | None, encoders: Encoders | None = None
    ) -> "Classes":
        """With more unseen classes at the end. `encoders` read their parts."""
        if isinstance(attributes, str | os.PathLike):
            with file_context(Path(attributes)):
                table = self._table(Path(attributes))
                own: Sequence[Name] = table.classes
                if self.by_name and not self.is_named and are_whole(table.classes):
                    own = [int(float(name)) for name in table.classes]
                return self.extended(table, own if names is None else names, encoders)
        new = self._like(attributes, encoders)
        return replace(
            self,
            attributes=torch.cat([self.attributes, new.attributes]),
            seen=torch.cat([self.seen, self.seen.new_zeros(len(new))]),
            names=self._joined_names(_names_of(attributes, names, "names", len(new)), len(new)),
            parts=self.parts and new.parts and self.parts + new.parts,
            given=None if self.given is None else torch.cat([self.given, new.described]),
        )

    def updated(self, attributes: Any, names: Any, encoders: Encoders | None) -> "Classes":
        """Some of them with other attributes. Without names, `attributes` describes them all."""
        if isinstance(attributes, str | os.PathLike):
            with file_context(Path(attributes)):
                return self.updated(self._table(Path(attributes)), names, encoders)
        new = self._like(attributes, encoders)
        names = _names_of(attributes, as_several(names), "names", len(new))
        if names is not None:
            rows = self.rows("names", names)
        elif isinstance(attributes, AttributeTable):
            rows = self.rows_by_title(np.array(attributes.classes))
        elif len(new) == len(self):
            rows = torch.arange(len(self))
        else:
            raise ValueError(
                f"attributes describes {len(new)} of the {len(self)} classes, so names must say "
                "which"
            )
        convert.check_distinct("names", [self.titles[row] for row in rows.tolist()])
        parts = dict(zip(rows.tolist(), new.parts or (), strict=False))
        return replace(
            self,
            attributes=self.attributes.index_copy(0, rows, new.attributes),
            parts=self.parts and tuple(parts.get(row, own) for row, own in enumerate(self.parts)),
            given=None if self.given is None else self.given.index_copy(0, rows, new.described),
        )

    def only(self, kept: Tensor) -> "Classes":
        """Those of a mask. Each keeps its label."""
        flags = kept.tolist()
        gone = [
            (int(self.numbers[row]), self.titles[row])
            for row, stays in enumerate(flags)
            if not stays
        ]
        return replace(
            self,
            attributes=self.attributes[kept],
            seen=self.seen[kept],
            names=self.names and tuple(compress(self.names, flags)),
            parts=self.parts and tuple(compress(self.parts, flags)),
            given=None if self.given is None else self.given[kept],
            removed=(*self.removed, *gone),
        )

    def _joined_names(self, new: tuple[Name, ...] | None, count: int) -> tuple[Name, ...] | None:
        if new is None and self.names is None:
            return None
        if self.by_name and new is None:
            raise ValueError("names must be given, since the model's labels are names")
        # Where labels are row numbers, a class without a name goes by its number.
        first = len(self) + len(self.removed)
        old, added = self.titles, new or range(first, first + count)
        if not self.by_name:
            return _as_names("names", [*map(str, old), *map(str, added)], len(self) + count)
        if type(old[0]) is not type(added[0]):
            raise ValueError(f"names must be like the model's {old[0]!r}, got {added[0]!r}")
        return _as_names("names", [*old, *added], len(self) + count)

    def saved(self) -> Saved:
        config: dict[str, Any] = {
            "by_name": self.by_name,
            "columns": self.columns,
            "names": self.names,
        }
        config |= {"removed": self.removed} if self.removed else {}
        tensors = {"attributes": self.attributes, "seen": self.seen}
        if self.given is not None:
            config["parts"], tensors["given"] = self.parts, self.given
        encoding = {} if self.encoding is None else {"encoding": self.encoding.as_json()}
        return tensors, {"classes": config | encoding}

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Classes":
        """Takes its own out of `tensors`."""
        saved = config["classes"]
        names, columns, encoding = saved["names"], saved["columns"], saved.get("encoding")
        return cls(
            tensors.pop("attributes"),
            tensors.pop("seen"),
            names and tuple(names),
            columns and tuple(columns),
            saved["by_name"],
            encoding and Encoding.from_json(encoding),
            saved.get("parts") and tuple(map(tuple, saved["parts"])),
            tensors.pop("given", None),
            tuple(map(tuple, saved.get("removed", ()))),
        )
