"""Samples, their classes' attributes, and a split into training and test rows."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyzsl._io import convert
from pyzsl._io.columns import check_order, columns_of, with_columns
from pyzsl._io.convert import Floats, Indices
from pyzsl._io.names import match, normalised
from pyzsl._io.parts import Parts, described
from pyzsl._runtime.files import replacing

FORMAT_VERSION = 1
OPTIONAL_KEYS = (
    "train",
    "test",
    "class_names",
    "sample_names",
    "attribute_names",
    "parts",
    "pictures",
    "provenance",
)


@dataclass(frozen=True, kw_only=True, eq=False, init=False, repr=False)
class Dataset:
    """N samples of D features, in C classes described by A attributes.

    Args:
        features: `[N, D]`, finite. A DataFrame's column names are noted in `provenance`. Images
            `[N, channels, height, width]` are held as rows, and their shape is noted there too.
        labels: `[N]`: 0-based rows of `attributes`, or entries of `class_names`.
        attributes: `[C, A]`, finite. Or a list of parts for each class, and then A is 0.
        train: 0-based rows of `features`, or a boolean mask. By default, all rows not in `test`.
        test: likewise, sharing no row with `train`. By default, none.
        class_names: C distinct strings.
        sample_names: N strings.
        attribute_names: A strings, by which contrasts name the attributes. By default, a
            DataFrame's columns.
        parts: a list of strings for each class, beside its `attributes`.
        pictures: `[N, height, width, 3]` uint8, a small picture of each sample, for reports.
        provenance: a JSON object, in which `pyzsl extract` notes how it made the arrays.
        files: the paths that `load_dataset` read it from, which a model notes. They are not saved.
    """

    features: Floats
    labels: Indices
    attributes: Floats
    train: Indices
    test: Indices
    class_names: tuple[str, ...] | None
    sample_names: tuple[str, ...] | None
    attribute_names: tuple[str, ...] | None
    parts: Parts | None = None
    pictures: NDArray[np.uint8] | None
    provenance: str | None
    files: Mapping[str, Path] | None = None

    # Written out because it accepts more types than the fields hold.
    def __init__(
        self,
        *,
        features: ArrayLike,
        labels: ArrayLike,
        attributes: ArrayLike,
        train: ArrayLike | None = None,
        test: ArrayLike | None = None,
        class_names: Sequence[str] | NDArray[np.str_] | None = None,
        sample_names: Sequence[str] | NDArray[np.str_] | None = None,
        attribute_names: Sequence[str] | NDArray[np.str_] | None = None,
        parts: Sequence[Sequence[str]] | None = None,
        pictures: ArrayLike | None = None,
        provenance: str | None = None,
        files: Mapping[str, Path] | None = None,
    ) -> None:
        if (columns := columns_of(features)) is not None:
            provenance = json.dumps(made_with(provenance) | {"columns": columns})
        features, shape = convert.flattened("features", features)
        if shape is not None:
            provenance = json.dumps(made_with(provenance) | {"image_shape": shape})
        features = convert.as_matrix("features", features)
        table, (attributes, parts) = attributes, described(attributes, parts)
        samples, classes = len(features), len(attributes)
        if class_names is not None:
            class_names = convert.as_text("class_names", class_names, classes, "rows of attributes")
            convert.check_distinct("class_names", class_names)
            check_order("class_names", class_names, table, "index")
        if sample_names is not None:
            sample_names = convert.as_text("sample_names", sample_names, samples, "samples")
        if attribute_names is None:
            attribute_names = columns_of(table)
        if attribute_names is not None:
            attribute_names = convert.as_text(
                "attribute_names", attribute_names, attributes.shape[1], "columns of attributes"
            )
            check_order("attribute_names", attribute_names, table, "columns")
        train, test = split_rows(train, test, samples)
        vars(self).update(
            features=features,
            labels=_labels(labels, samples, classes, class_names),
            attributes=attributes,
            train=train,
            test=test,
            class_names=class_names,
            sample_names=sample_names,
            attribute_names=attribute_names,
            parts=parts,
            pictures=None if pictures is None else as_pictures(pictures, samples),
            provenance=None if provenance is None else str(provenance),
            files=files,
        )
        made_with(self.provenance)

    @property
    def columns(self) -> list[str] | None:
        """The features' names, if they have any."""
        return columns_in(self.provenance, self.features)

    def rows(self, rows: Indices) -> NDArray[Any]:
        # Their features, with the names by which a model matches the columns.
        return with_columns(self.features[rows], self.columns)

    @property
    def train_features(self) -> Floats:
        return self.features[self.train]

    @property
    def train_labels(self) -> Indices:
        return self.labels[self.train]

    @property
    def test_features(self) -> Floats:
        return self.features[self.test]

    @property
    def test_labels(self) -> Indices:
        return self.labels[self.test]

    @property
    def seen(self) -> NDArray[np.bool_]:
        """`[C]`: whether each class has a training sample."""
        return np.bincount(self.train_labels, minlength=len(self.attributes)) > 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` file that `load_dataset` reads. An earlier file is replaced at once."""
        if Path(path).suffix.lower() != ".npz":
            raise ValueError(f"{path}: the name of a dataset file must end in .npz")
        arrays = {n: own for n, own in vars(self).items() if own is not None and n != "files"}
        if self.parts is not None:
            arrays["parts"] = ["\t".join(own) for own in self.parts]
        with replacing(path) as temporary, temporary.open("wb") as file:
            # Pixels pack well, and a network's features do not.
            write = np.savez_compressed if "image_shape" in made_with(self.provenance) else np.savez
            write(file, format_version=FORMAT_VERSION, **arrays)

    def __repr__(self) -> str:
        seen = self.seen
        return (
            f"Dataset({len(self.train)} train and {len(self.test)} test samples, "
            f"{self.features.shape[1]} features, {seen.sum()} seen and {(~seen).sum()} unseen "
            f"classes, {self.attributes.shape[1]} attributes{' and parts' * bool(self.parts)})"
        )


def made_with(provenance: object) -> dict[str, Any]:
    """May hold `backbone`, `encoding`, `columns`, and `image_shape` if the features are pixels."""
    try:
        return {} if provenance is None else {**json.loads(str(provenance))}
    except (TypeError, ValueError) as error:
        raise ValueError(f"provenance must be a JSON object ({error})") from error


def columns_in(provenance: object, features: NDArray[Any]) -> list[str] | None:
    """The features' names, unless the features have since been replaced by others."""
    columns: list[str] | None = made_with(provenance).get("columns")
    return columns if columns and features.shape[1:] == (len(columns),) else None


def as_pictures(pictures: ArrayLike, samples: int) -> NDArray[np.uint8]:
    array = convert.as_array("pictures", pictures)
    if (
        array.dtype != np.uint8
        or array.ndim != 4
        or array.shape[::3] != (samples, 3)
        or not array.size
    ):
        raise ValueError(
            f"pictures must be uint8 [{samples}, height, width, 3], "
            f"got {array.dtype} {list(array.shape)}"
        )
    return np.ascontiguousarray(array)


def _labels(
    labels: ArrayLike, samples: int, classes: int, class_names: Sequence[str] | None
) -> Indices:
    labels = convert.as_complete("labels", labels)
    convert.check_length("labels", len(labels), samples, "rows of features")
    if labels.dtype.kind not in "SU":
        return convert.as_indices("labels", labels, classes, "rows of attributes")
    if class_names is None:
        raise ValueError("labels are names, so class_names must name each row of attributes")
    names = convert.as_text("labels", labels, samples, "samples")
    if (rows := match(names, class_names, normalised)).min() < 0:
        raise ValueError(f"labels must be among class_names, got {names[rows.argmin()]!r}")
    return rows


def split_rows(
    train: ArrayLike | None, test: ArrayLike | None, samples: int
) -> tuple[Indices, Indices]:
    test = convert.as_rows("test", [] if test is None else test, samples)
    if train is None:
        train = np.delete(np.arange(samples), test)
    train = convert.as_rows("train", train, samples)
    if train.size == 0:
        raise ValueError("train must hold at least one sample, got none")
    convert.check_no_leak("train", train, test)
    return train, test
