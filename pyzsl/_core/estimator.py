"""What the estimators share: converting input, recording a fit, and saving."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from threading import RLock
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

import pyzsl
from pyzsl._checks import choice
from pyzsl._core import storage
from pyzsl._core.loop import Losses
from pyzsl._io.columns import columns_of, in_order, with_columns
from pyzsl._io.convert import as_array
from pyzsl._io.leaks import Fingerprints, Known, Overlap
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import autocast

Fitted = TypeVar("Fitted")


class NotFittedError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr(model, "classes_")` tells a fitted model."""


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Models predict and are calibrated in float32, whatever autocast the caller is under."""
    with autocast(torch.device("cpu"), False), autocast(device, False):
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
    # torch takes no read-only array, and no negative stride even on an axis of length one.
    array = np.require(array, requirements=["C", "A", "W"])
    return torch.from_numpy(array.copy() if min(array.strides) < 0 else array)


def digest(*tensors: Tensor | None) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            total.update(str(list(tensor.shape)).encode())
            total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()


@dataclass(frozen=True, eq=False)
class Learned(Generic[Fitted]):
    """All that a trained model knows. No part of it changes once a model holds it."""

    fitted: Fitted
    record: Mapping[str, Any]
    history: Losses
    known: Known = field(default_factory=dict)  # the samples that it has learnt from


# Builds a model's next state. It is given a copy of the model, which nothing else can change.
Build = Callable[[Any], Learned[Fitted]]


@dataclass(eq=False, repr=False)
class Saved(Generic[Fitted]):
    """An estimator whose fields are its arguments, and whose state is one reference.

    A call that reads the state more than once works on `copy(self)`, which costs next to nothing
    and keeps the state of that moment. Every change goes through `_change`.
    """

    def __post_init__(self) -> None:
        self._learned: Learned[Fitted] | None = None
        # By process, since a forked child lacks the thread that may hold its parent's lock.
        self._locks: dict[int, RLock] = {}
        # Set if the model is part of another one, which then makes its changes.
        self._owner: Callable[[Self, Build[Fitted]], Learned[Fitted]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`."""
        return vars(self) | {"_locks": {}, "_owner": None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if "_fitted" in saved:  # pickled by version 0.1
            fitted, record, history = map(saved.pop, ("_fitted", "_record", "_history"))
            saved["_learned"] = None if fitted is None else Learned(fitted, record, history)
        self.__post_init__()
        vars(self).update(saved)

    def _change(self, build: Build[Fitted]) -> Self:
        """Builds the next state aside, then swaps it in. Writers take turns; readers never wait."""
        with self._locks.setdefault(os.getpid(), RLock()):
            before = copy(self)
            self._learned = build(before) if self._owner is None else self._owner(before, build)
        return self

    def _with(self, **changes: Any) -> Learned[Fitted]:
        return replace(self._current, **changes)

    def _note(self, **entries: Any) -> None:
        """Adds to the record."""
        self._change(lambda model: model._with(record={**model._record, **entries}))

    def _know(self, known: Known) -> None:
        """Adds to the fingerprints."""
        self._change(lambda model: model._with(known={**model._current.known, **known}))

    @property
    def _knows_samples(self) -> bool:
        """Version 0.1 kept no fingerprints."""
        return "features" in self._current.known

    def _overlap(self, x: Tensor, pictures: Array | None) -> Overlap:
        return Overlap.of(self._current.known, x.numpy(), pictures)

    @staticmethod
    def _new_record(
        method: str, parameters: dict[str, Any], data: str, columns: list[str] | None
    ) -> dict[str, Any]:
        versions = {"pyzsl": pyzsl.__version__, "torch": torch.__version__, "numpy": np.__version__}
        return {
            "method": method,
            "parameters": parameters,
            "versions": versions,
            "training_data_sha256": data,
        } | ({} if columns is None else {"columns": columns})

    @property
    def _current(self) -> Learned[Fitted]:
        if (learned := self._learned) is None:
            raise NotFittedError("this model is not trained yet; call fit, or use pyzsl.load")
        return learned

    @property
    def _trained(self) -> Fitted:
        return self._current.fitted

    @property
    def _record(self) -> Mapping[str, Any]:
        return self._current.record

    @property
    def _columns(self) -> list[str] | None:
        """The features' names, if training knew them."""
        return self._record.get("columns")

    def _in_order(self, name: str, samples: Any) -> Any:
        """With the columns that training had. Those of an array go by position."""
        # An explainer's classifier may have learnt the explainer's columns in another order.
        if (assumed := self._record.get("array_columns")) and columns_of(samples) is None:
            array = as_array(name, on_host(samples))
            samples = with_columns(array, assumed if array.shape[1:] == (len(assumed),) else None)
        return in_order(name, samples, self._columns)

    @property
    def history_(self) -> dict[str, Array]:
        """Each unweighted loss of the last training run, as its mean in each epoch."""
        return {name: np.array(values) for name, values in self._current.history.items()}

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The fitted model, as tensors and JSON."""
        raise NotImplementedError

    def _restore(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> Fitted:
        """The reverse of `_state`, on the CPU."""
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        """In place, so only for a model that has just been opened."""
        raise NotImplementedError

    def _whole(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that `_open` takes."""
        tensors, config = self._state()
        history = {name: torch.from_numpy(values) for name, values in self.history_.items()}
        for kind, (keys, chance) in self._current.known.items():
            tensors[f"fingerprints.{kind}"] = torch.from_numpy(keys)
            tensors[f"chance.{kind}"] = torch.tensor(chance, dtype=torch.float64)
        return tensors | storage.prefixed("history", history), {**self._record, **config}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the folder that `pyzsl.load` reads. A failure leaves an earlier model whole."""
        storage.write(Path(folder), *copy(self)._whole())

    def _open(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> Self:
        history = {name: t.tolist() for name, t in storage.take("history", tensors).items()}
        keys, chances = storage.take("fingerprints", tensors), storage.take("chance", tensors)
        known = {kind: Fingerprints(keys[kind].numpy(), float(chances[kind])) for kind in keys}
        self._learned = Learned(self._restore(tensors, config), config, history, known)
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments by name, as in scikit-learn. `deep` has no effect."""
        model = copy(self)
        return {own.name: getattr(model, own.name) for own in fields(model)}

    def set_params(self, **arguments: Any) -> Self:
        """Changes arguments, which the next `fit` checks."""
        for name in arguments:
            choice("a parameter", name, self.get_params())
        vars(self).update(arguments)
        return self

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in changed)})"
