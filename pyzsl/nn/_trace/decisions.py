"""Finds the decisions that a forward takes on its classes, however rarely they go the other way."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyzsl.nn._program import leaves

_TO_PYTHON = {"__bool__", "__float__", "__int__", "__index__", "item"}
# A guard against NaN treats all finite rows alike.
_GUARDS = {"isnan", "isinf", "isfinite"}


def _by_memory(values: Any) -> dict[int, Tensor]:
    tensors = [part for part in leaves(values) if isinstance(part, Tensor)]
    return {t.untyped_storage()._cdata: t for t in tensors if t.layout == torch.strided}  # noqa: SLF001


class Decisions(TorchFunctionMode):
    """Follows what is computed from `attributes`, until some of it becomes a Python number."""

    def __init__(self, attributes: Tensor) -> None:
        super().__init__()
        self.on_the_class = False
        # The tensors are kept, so that no other takes their memory.
        self._derived = _by_memory(attributes)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in _GUARDS or self._derived.keys().isdisjoint(_by_memory([args, kwargs])):
            return result
        if name in _TO_PYTHON:
            line = traceback.extract_stack(limit=2)[0].line or ""
            self.on_the_class |= not line.startswith("assert ")
        self._derived |= _by_memory(args[0] if name == "__setitem__" else result)
        return result
