"""Exports a module's forward as functional operations, or says why that cannot be done."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import alpha_dropout, dropout, dropout1d, dropout2d, dropout3d
from torch.overrides import TorchFunctionMode

from pyzsl.nn._program import leaves
from pyzsl.nn._trace.graph import Graph
from pyzsl.nn._trace.reader import BATCH_SIZE, FEW, MANY, UnreadableError, read

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_DATA = vars(torch._C.TensorBase)["data"]  # noqa: SLF001
_DROPOUTS = dropout, dropout1d, dropout2d, dropout3d, alpha_dropout


class UnexportableError(UnreadableError):
    """The module has no graph at all, even for one batch size."""


def _as_when_eager(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if func == _DATA.__set__:
        raise NotImplementedError("an export does not record assignments to .data")
    if func == _DATA.__get__:
        return args[0].detach()
    # An export would copy the input, and so miss what is written to it through the result.
    if func in _DROPOUTS and not (kwargs["training"] and kwargs["p"]):
        return args[0]
    return func(*args, **kwargs)


def _is_row_by_row(args: Any, result: Any) -> bool:
    if not args or not isinstance(args[0], Tensor):
        return False
    if not isinstance(result, (list, tuple)) or len(result) != FEW:
        return False
    whole = any(isinstance(part, Tensor) and FEW in part.shape for part in result)
    return args[0].shape[:1] == (FEW,) and not whole


class _Watcher(TorchFunctionMode):
    """Sees each call of torch, for what an export would miss, and cuts short a loop over rows."""

    def __init__(self, most: float = inf) -> None:
        super().__init__()
        self.most, self.calls, self.row_by_row = most, 0, False
        self.errors: list[Exception] = []  # even those that forward catches

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        if self.calls > self.most:
            raise UnreadableError(BATCH_SIZE)
        try:
            result = _as_when_eager(func, args, kwargs or {})
        except Exception as error:
            self.errors.append(error)
            raise
        self.row_by_row |= _is_row_by_row(args, result)
        return result


class _Caller(nn.Module):
    def __init__(self, generator: nn.Module, watcher: _Watcher) -> None:
        super().__init__()
        self.generator, self.watcher = generator, watcher

    def forward(self, z: Tensor, attributes: Tensor) -> Any:
        with self.watcher:
            return self.generator(z.clone(), attributes.clone())


@contextmanager
def _quietly() -> Iterator[None]:
    """An export that fails prints its partial graph, and logs a traceback."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _failure(error: Exception) -> str:
    ours = (
        Path(torch.__file__).parent,
        Path(__file__),
        Path(traceback.__file__).parent / "contextlib.py",
    )
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(path) for path in ours)
    ]
    place = "forward"
    if frames:
        place = f"{frames[-1].name} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    if "DataDependent" in type(error).__name__:
        return f"{place} branches on the data"
    if "numpy" in str(error).lower():
        return f"{place} hands a tensor to NumPy"
    return f"torch.export cannot follow {place}, and raises {type(error).__name__}"


def _storage(node: fx.Node) -> set[int]:
    parts = leaves(node.meta.get("val"))
    return {part.untyped_storage()._cdata for part in parts if isinstance(part, Tensor)}  # noqa: SLF001


def _out_of_place(node: fx.Node, order: dict[fx.Node, int]) -> Any:
    """The operator that can stand for one that writes, if nothing later sees the writing."""
    name, _, overload = getattr(node.target, "__name__", "").partition(".")
    if not name.endswith("_") or not isinstance(written := node.args[0], fx.Node):
        return None
    if any(
        getattr(read.meta.get("val"), "dtype", None) is torch.float64
        for read in node.all_input_nodes
    ):
        return None  # out of place, the result could have a wider dtype
    memory = _storage(written)
    aliases = [other for other in order if order[other] < order[node] and _storage(other) & memory]
    if any(order[user] > order[node] for alias in aliases for user in alias.users):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)


def _functional(program: "ExportedProgram") -> "ExportedProgram":
    """torch's own way takes longer than the export, so it is kept for the hard cases."""
    order = {node: place for place, node in enumerate(program.graph.nodes)}
    targets = {
        node: _out_of_place(node, order)
        for node in order
        if isinstance(node.target, torch._ops.HigherOrderOperator)  # noqa: SLF001
        or (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable)  # noqa: SLF001
    }
    if None in targets.values():
        decomposed: ExportedProgram = program.run_decompositions({})
        return decomposed
    for node, target in targets.items():
        node.target = target
    return program


def _exported(
    module: nn.Module, inputs: tuple[Tensor, Tensor], rows: int, watcher: _Watcher
) -> "ExportedProgram":
    # Only the shapes matter, so the rows take no memory.
    examples = tuple(given[:1].expand(rows, *given.shape[1:]) for given in inputs)
    with _quietly():
        program = torch.export.export(_Caller(module, watcher), examples, strict=False)
        if watcher.errors:
            raise watcher.errors[0]
        return _functional(program)


def graph_of(module: nn.Module, z: Tensor, attributes: Tensor) -> Graph:
    """Raises `UnreadableError` if there is none."""
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise UnexportableError("torch.export cannot read TorchScript")
    try:
        few = _exported(module, (z, attributes), FEW, counted := _Watcher())
    except Exception as error:
        raise UnexportableError(_failure(error)) from error
    if counted.row_by_row:
        raise UnreadableError("forward takes its batch apart, row by row")
    try:
        many = _exported(module, (z, attributes), MANY, _Watcher(2 * counted.calls))
    except Exception as error:
        raise UnreadableError(BATCH_SIZE) from error
    try:
        return read(few, many, z.device)
    except (RuntimeError, TypeError) as error:  # from an operator that was called on constants
        raise UnreadableError(f"its constants cannot be computed ahead ({error})") from error
