"""Copies of a user's module, and the body of a plan that has to call one."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyzsl.nn._program import leaves


class _Converting(TorchFunctionMode):
    """Lets `deepcopy` take any tensor, such as the weight that `weight_norm` leaves on a layer."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return self.convert(args[0])
        return func(*args, **(kwargs or {}))


def _holds_weights(cell: CellType) -> bool:
    return cell != CellType() and isinstance(cell.cell_contents, (nn.Module, Tensor))


def _closures(module: nn.Module) -> Iterator[FunctionType]:
    """Hooks and lambdas that refer to a layer. `deepcopy` leaves them with the original."""
    for part in leaves([vars(layer) for layer in module.modules()]):
        if isinstance(part, FunctionType) and any(map(_holds_weights, part.__closure__ or ())):
            yield part


def copy_of(module: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> nn.Module:
    """A deep copy without gradients. Its floating-point tensors take `dtype`, if that is given."""
    registered = set(map(id, tensors_of(module).values()))

    def convert(tensor: Tensor) -> Tensor:
        own = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        if tensor.is_meta:
            return torch.zeros_like(tensor, dtype=own, device=device)
        # Loading would not bring back the values of a tensor that is not registered.
        lost = device.type == "meta" and id(tensor) not in registered
        return tensor.detach().to(tensor.device if lost else device, own, copy=True)

    memo: dict[int, Any] = {
        id(weight): nn.Parameter(convert(weight), requires_grad=False)
        for weight in module.parameters()
    }
    cells: list[CellType] = []
    for function in set(_closures(module)):
        closure = tuple(
            CellType(cell.cell_contents) if _holds_weights(cell) else cell
            for cell in function.__closure__ or ()
        )
        cells += filter(_holds_weights, closure)
        twin = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, closure
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        memo[id(function)] = twin
    with _Converting(convert):
        copied = deepcopy(module, memo)
        for cell in cells:
            cell.cell_contents = deepcopy(cell.cell_contents, memo)
    for layer in copied.modules():
        if isinstance(layer, torch.jit.ScriptModule):  # which is copied in C++
            layer.to(device=device, dtype=dtype)
    return copied


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


@dataclass(frozen=True, eq=False)
class Copied:
    """Calls a module that has no graph. It may look at its whole batch, so each sample has one."""

    module: nn.Module
    width: int
    most_rows: int  # in one call: 1 if a class's output can depend on the classes beside it
    least_rows: int = 1  # 2 if the module fails on a single row, as after `squeeze()`
    dtype: torch.dtype = torch.float32  # in which it computes

    @torch.no_grad()
    def _call(self, z: Tensor, attributes: Tensor) -> Tensor:
        count = len(z)
        # Indexing copies, which keeps the inputs from a module that works in place.
        rows = torch.arange(max(count, self.least_rows), device=z.device) % count
        given = [
            x[rows].to(self.dtype) if x.is_floating_point() else x[rows] for x in (z, attributes)
        ]
        generated: Tensor = self.module(*given)
        return generated.reshape(len(rows), self.width)[:count].to(torch.float32, copy=True)

    def __call__(self, z: Tensor, attributes: Tensor) -> Tensor:
        if len(z) == 0:
            return z.new_empty(0, self.width)
        flat = z.reshape(len(z), -1)
        same = flat[1:].isclose(flat[:-1], rtol=0, atol=0, equal_nan=True).all(1)
        changes = (~same).nonzero()[:, 0] + 1
        parts = [
            slice(start, min(start + self.most_rows, end))
            for first, end in pairwise([0, *changes.tolist(), len(z)])
            for start in range(first, end, self.most_rows)
        ]
        return torch.cat([self._call(z[part], attributes[part]) for part in parts])

    def __repr__(self) -> str:
        return f"a copy of the {type(self.module).__name__}"
