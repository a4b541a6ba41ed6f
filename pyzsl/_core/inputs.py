"""What a model takes from its caller: arrays, which it checks, and torch's modes, which it ends."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyzsl._io import convert
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import autocast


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


def as_matrix(name: str, values: Any, *, allow_nan: bool = False, first_row: int = 0) -> Tensor:
    array = convert.as_matrix(name, on_host(values), allow_nan=allow_nan, first_row=first_row)
    return as_tensor(array)


def as_samples(
    name: str, values: Any, *, allow_nan: bool = False, first_row: int = 0
) -> tuple[Tensor, tuple[int, ...] | None]:
    """[N, D], and [channels, height, width] if they were images."""
    array, shape = convert.flattened(name, on_host(values))
    return as_matrix(name, array, allow_nan=allow_nan, first_row=first_row), shape


def digest(*tensors: Tensor | None) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            total.update(str(list(tensor.shape)).encode())
            total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()
