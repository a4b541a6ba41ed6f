"""What the estimators share: converting input, recording a fit, and saving."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

import pyzsl
from pyzsl._learning import storage
from pyzsl._learning.loop import Losses
from pyzsl.metrics._gzsl import Array
from pyzsl.ops._checks import choice

Fitted = TypeVar("Fitted")


class NotFittedError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr(model, "classes_")` tells a fitted model."""


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Models predict and are calibrated in float32, whatever autocast the caller is under."""
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Sets aside the caller's autocast and gradient mode."""
    with full_precision(device), torch.inference_mode(False), torch.no_grad():
        yield


def on_host(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.is_floating_point() else values).numpy(force=True)


def as_tensor(array: Array) -> Tensor:
    # torch has no read-only tensors.
    return torch.from_numpy(np.require(array, requirements="W"))


def digest(*tensors: Tensor | None) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            total.update(str(list(tensor.shape)).encode())
            total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()


@dataclass(eq=False, repr=False)
class Saved(Generic[Fitted]):
    """An estimator whose fields are its arguments, and whose `fit` sets the three attributes."""

    def __post_init__(self) -> None:
        self._fitted: Fitted | None = None
        self._record: dict[str, Any] = {}
        self._history: Losses = {}

    @staticmethod
    def _new_record(method: str, parameters: dict[str, Any], data: str) -> dict[str, Any]:
        versions = {"pyzsl": pyzsl.__version__, "torch": torch.__version__, "numpy": np.__version__}
        return {
            "method": method,
            "parameters": parameters,
            "versions": versions,
            "training_data_sha256": data,
        }

    @property
    def _trained(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError("this model is not trained yet; call fit, or use pyzsl.load")
        return self._fitted

    @property
    def history_(self) -> dict[str, Array]:
        """Each unweighted loss of the last training run, as its mean in each epoch."""
        _ = self._trained
        return {name: np.array(values) for name, values in self._history.items()}

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The fitted model, as tensors and JSON."""
        raise NotImplementedError

    def _restore(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
        """The reverse of `_state`, on the CPU."""
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        raise NotImplementedError

    def _whole(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that `_open` takes."""
        tensors, config = self._state()
        history = {name: torch.from_numpy(values) for name, values in self.history_.items()}
        return tensors | storage.prefixed("history", history), self._record | config

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the folder that `pyzsl.load` reads. A failure leaves an earlier model whole."""
        storage.write(Path(folder), *self._whole())

    def _open(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> Self:
        self._history = {name: t.tolist() for name, t in storage.take("history", tensors).items()}
        self._record = config
        self._restore(tensors, config)
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments by name, as in scikit-learn. `deep` has no effect."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **arguments: Any) -> Self:
        """Changes arguments, which the next `fit` checks."""
        for name in arguments:
            choice("a parameter", name, self.get_params())
        vars(self).update(arguments)
        return self

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in changed)})"
