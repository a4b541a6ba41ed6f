"""How a model was made, and from what. It is saved with the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

import pyzsl
from pyzsl._core.inputs import digest, on_host
from pyzsl._io.columns import columns_of, in_order, with_columns
from pyzsl._io.convert import as_array
from pyzsl._io.dataset import Dataset, columns_in, made_with
from pyzsl._io.leaks import fingerprints
from pyzsl._io.samples import Samples


class TrainingSet(NamedTuple):
    """The dataset whose training side a model learnt, by which the commands find it again."""

    files: Mapping[str, Path] = {}  # as in `Dataset.files`
    sha256: str | None = None  # of the training features
    options: Mapping[str, Any] = {}  # with which `load_dataset` read its tables

    def may_be(self, x: Tensor) -> bool:
        return self.sha256 is None or self.sha256 == digest(x)


def training_columns(features: Any, x: Tensor, source: object) -> list[str] | None:
    """The features' names. A dataset that they come from names those of an array."""
    if (columns := columns_of(features)) is None and isinstance(source, Dataset | Samples):
        return columns_in(source.provenance, x.numpy())
    return columns


@dataclass(frozen=True)
class Provenance:
    method: str
    parameters: Mapping[str, Any]  # the arguments that decide the model, after their checks
    versions: Mapping[str, str]
    training_data_sha256: str  # of all that `fit` learnt from
    columns: list[str] | None = None  # the features' names
    # Set if arrays have them in another order, as an explainer's classifier may get them.
    array_columns: list[str] | None = None
    backbone: dict[str, Any] | None = None  # the network that made the features from photos
    image_shape: list[int] | None = None  # set if the features are pixels
    trained_on: TrainingSet = field(default_factory=TrainingSet)
    # What one kind of model adds, such as its settings and its held-out scores.
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_fit(
        cls,
        method: str,
        parameters: Mapping[str, Any],
        columns: list[str] | None,
        *data: Tensor | None,
    ) -> Self:
        versions = {"pyzsl": pyzsl.__version__, "torch": torch.__version__, "numpy": np.__version__}
        return cls(method, parameters, versions, digest(*data), columns)

    @property
    def images(self) -> tuple[int, ...] | None:
        """Channels, height and width, if the features are pixels."""
        return None if self.image_shape is None else (1, *self.image_shape)[-3:]

    def changed(self, **changes: Any) -> Self:
        """Sets fields by name. Any other name is one of the `details`."""
        own = {name: changes.pop(name, value) for name, value in vars(self).items()}
        own["details"] = {**self.details, **changes}
        return type(self)(**own)

    def with_source(self, source: object, x: Tensor) -> Self:
        """Notes how a dataset was made and where it lies, as far as `x` are its own samples.

        After a transformation, as in a scikit-learn pipeline, they no longer are.
        """
        if not isinstance(source, Dataset | Samples):
            return self
        noted = made_with(source.provenance)
        changes: dict[str, Any] = {n: noted[n] for n in ("backbone", "image_shape") if n in noted}
        if changes and not np.isin(fingerprints(x.numpy()), fingerprints(source.features)).all():
            return self
        if isinstance(source, Dataset) and np.array_equal(x.numpy(), source.train_features):
            changes["trained_on"] = TrainingSet(
                source.files or {}, digest(x), noted.get("read_with", {})
            )
        return self.changed(**changes)

    def in_order(self, name: str, samples: Any) -> Any:
        """With the columns that training had. Those of an array go by position."""
        if (assumed := self.array_columns) and columns_of(samples) is None:
            array = as_array(name, on_host(samples))
            samples = with_columns(array, assumed if array.shape[1:] == (len(assumed),) else None)
        return in_order(name, samples, self.columns)

    def as_json(self) -> dict[str, Any]:
        """The fields that are set, and the details beside them."""
        found = {name: value for name, value in vars(self).items() if value is not None}
        files, sha256, options = found.pop("trained_on")
        if sha256 is not None:
            paths = {name: str(path) for name, path in files.items()}
            found["trained_on"] = {"sha256": sha256, "files": paths, "options": dict(options)}
        details = found.pop("details")
        return {**found, **details}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        details = dict(saved)
        own = {f.name: details.pop(f.name) for f in fields(cls) if f.name in details}
        if noted := own.get("trained_on"):
            files = {name: Path(path) for name, path in noted["files"].items()}
            own["trained_on"] = TrainingSet(files, noted["sha256"], noted.get("options", {}))
        return cls(**own, details=details)
