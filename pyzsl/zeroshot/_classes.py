"""A model's classes: their attributes, their names, and the labels that users give and get."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyzsl._core.estimator import as_tensor, on_host
from pyzsl._core.lazy import lazy
from pyzsl._io import convert
from pyzsl._io.attributes import Cells, Encoding
from pyzsl._io.columns import check_order, columns_of, in_order
from pyzsl._io.dataset import Dataset, columns_in, made_with
from pyzsl._io.names import match
from pyzsl._io.reading import file_context
from pyzsl.metrics.gzsl import Array

Name = str | int


def as_matrix(name: str, values: Any, *, allow_nan: bool = False, first_row: int = 0) -> Tensor:
    array = convert.as_matrix(name, on_host(values), allow_nan=allow_nan, first_row=first_row)
    return as_tensor(array)


def as_features(values: Any, width: int, *, allow_nan: bool = False, first_row: int = 0) -> Tensor:
    """Samples for a trained model, of which there may be none."""
    if getattr(values, "shape", None) == (0, width):
        return torch.empty(0, width, dtype=torch.float32)
    x = as_matrix("features", values, allow_nan=allow_nan, first_row=first_row)
    if x.shape[1] != width:
        raise ValueError(f"features has {x.shape[1]} columns but the model was trained on {width}")
    return x


def training_columns(features: Any, x: Tensor, attributes: Any) -> list[str] | None:
    """The features' names. A `Dataset` that stands for the attributes names those of an array."""
    if (columns := columns_of(features)) is None and isinstance(attributes, Dataset):
        return columns_in(attributes.provenance, x.numpy())
    return columns


def _as_names(name: str, values: Any, count: int) -> tuple[Name, ...]:
    array = convert.as_complete(name, on_host(values))
    convert.check_length(name, len(array), count, "rows of attributes")
    if array.dtype.kind not in "Uiu":
        raise ValueError(f"{name} must be strings or integers, got dtype {array.dtype}")
    convert.check_distinct(name, array.tolist())
    return tuple(array.tolist())


def _is_frame(values: Any) -> bool:
    return hasattr(values, "columns") and hasattr(values, "index")


def _holds_numbers(frame: Any) -> bool:
    return convert.as_array("attributes", frame).dtype.kind in "biuf"


def _names_of(attributes: Any, names: Any, argument: str, count: int) -> tuple[Name, ...] | None:
    if names is not None:
        given = _as_names(argument, names, count)
        check_order(argument, given, attributes, "index")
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

    @classmethod
    def read(
        cls, attributes: Any, labels: Any, names: Any, samples: int, columns: Any = None
    ) -> tuple["Classes", Tensor]:
        """The classes of a training set, and each sample's row. `attributes` may be a `Dataset`."""
        values, encoding = attributes, None
        if isinstance(attributes, Dataset):
            values, names, columns = (
                attributes.attributes,
                attributes.class_names,
                attributes.attribute_names,
            )
            saved = made_with(attributes.provenance).get("encoding")
            encoding = saved and Encoding.from_json(saved)
        elif _is_frame(attributes) and not _holds_numbers(attributes):
            encoding, values = Encoding.fit(Cells.of_frame(attributes))
            columns = encoding.names
        elif columns is None:
            columns = columns_of(attributes)
        matrix = as_matrix("attributes", values).clone()
        if columns is not None:
            columns = convert.as_text("attribute_names", columns, matrix.shape[1], "attributes")
            check_order("attribute_names", columns, attributes, "columns")
        names = _names_of(attributes, names, "class_names", len(matrix))
        labels = convert.as_complete("labels", on_host(labels))
        by_name = names is not None and (labels.dtype.kind in "SU" or isinstance(names[0], int))
        seen = torch.zeros(len(matrix), dtype=torch.bool)
        classes = cls(matrix, seen, names, columns, by_name, encoding)
        rows = classes.rows("labels", labels, samples)
        seen[rows] = True
        return classes, rows

    def __len__(self) -> int:
        return len(self.attributes)

    def rows(self, name: str, labels: Any, samples: int | None = None) -> Tensor:
        array = convert.as_complete(name, on_host(labels))
        if samples is not None:
            convert.check_length(name, len(array), samples, "rows of features")
        is_text = array.dtype.kind in "SU"
        if self.names is None and is_text:
            raise ValueError(
                f"{name} are names, but the classes have none: give attributes as a DataFrame "
                "indexed by name, or give class_names"
            )
        if self.names is None or not (is_text or self.by_name):
            return torch.from_numpy(convert.as_indices(name, array, len(self), "classes"))
        row_of = {known: row for row, known in enumerate(self.names)}
        try:
            return torch.tensor([row_of[label] for label in array.tolist()], dtype=torch.int64)
        except KeyError as error:
            raise ValueError(f"{name} holds {error}, which is not the name of a class") from None

    def labels(self, rows: Tensor) -> Array:
        """The row -1 has the label -1, or None among strings."""
        if self.names is None or not self.by_name:
            return rows.numpy()
        return self._labels.take(rows.numpy())

    @lazy
    def _labels(self) -> Array:
        assert self.names is not None
        return np.array([*self.names, -1 if isinstance(self.names[0], int) else None])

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
        labels, known = ([*map(str, own.labels(torch.arange(len(own))))] for own in (self, other))
        return torch.from_numpy(match(labels, known))

    def extended(self, attributes: Any, names: Sequence[Name] | None) -> "Classes":
        """With more unseen classes at the end. A table is encoded as the first one was."""
        if isinstance(attributes, str | os.PathLike):
            with file_context(Path(attributes)):
                if self.encoding is None:
                    raise ValueError(
                        "the model's attributes were not made from a table; give them as numbers"
                    )
                table = Cells.read(Path(attributes))
                return self.extended(
                    self.encoding.encode(table), table.classes if names is None else names
                )
        if _is_frame(attributes) and self.encoding is not None:
            values = self.encoding.encode(Cells.of_frame(attributes))
        else:
            values = in_order("attributes", attributes, self.columns, others=False)
        matrix = as_matrix("attributes", values)
        if matrix.shape[1] != self.attributes.shape[1]:
            raise ValueError(
                f"attributes has {matrix.shape[1]} columns but the model was trained with "
                f"{self.attributes.shape[1]}"
            )
        new = _names_of(attributes, names, "names", len(matrix))
        return replace(
            self,
            attributes=torch.cat([self.attributes, matrix]),
            seen=torch.cat([self.seen, self.seen.new_zeros(len(matrix))]),
            names=self._joined_names(new, len(matrix)),
        )

    def _joined_names(self, new: tuple[Name, ...] | None, count: int) -> tuple[Name, ...] | None:
        if new is None and self.names is None:
            return None
        if self.by_name and new is None:
            raise ValueError("names must be given, since the model's labels are names")
        # Where labels are row numbers, a class without a name goes by its number.
        old, added = self.names or range(len(self)), new or range(len(self), len(self) + count)
        if not self.by_name:
            return _as_names("names", [*map(str, old), *map(str, added)], len(self) + count)
        if type(old[0]) is not type(added[0]):
            raise ValueError(f"names must be like the model's {old[0]!r}, got {added[0]!r}")
        return _as_names("names", [*old, *added], len(self) + count)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        config = {"by_name": self.by_name, "columns": self.columns, "names": self.names}
        encoding = {} if self.encoding is None else {"encoding": self.encoding.as_json()}
        return {"attributes": self.attributes, "seen": self.seen}, {"classes": config | encoding}

    @classmethod
    def from_state(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Classes":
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
        )
