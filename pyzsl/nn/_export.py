"""Reads a module's graph with `torch.export`.

The module is exported at two fixed batch sizes, and a number that differs between the two graphs is
a multiple of the batch size. Unlike a symbolic size, that survives `len(z)` and `int(z.size(0))`.
"""

import logging
import operator
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from pyzsl.nn._graph import Graph, Node, in_order
from pyzsl.nn._operators import operator_named
from pyzsl.nn._program import Here, Rows, leaves
from pyzsl.nn._spellings import plainly

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# Primes, unlikely to be a layer's width, on either side of any usual threshold on the batch size.
_FEW, _MANY = 7, 10007
_BATCH_SIZE = "forward does something else for another batch size"


class UnreadableError(Exception):
    """The module has no graph that a `Program` can run. The message says why."""


class UnexportableError(UnreadableError):
    """It has no graph at all, even for one batch size."""


class _Budget(TorchFunctionMode):
    """Counts the calls of torch, and cuts short a loop over many rows."""

    def __init__(self, most: float = inf) -> None:
        super().__init__()
        self.most, self.calls = most, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls += 1
        if self.calls > self.most:
            raise UnreadableError(_BATCH_SIZE)
        return func(*args, **(kwargs or {}))


class _Caller(nn.Module):
    def __init__(self, generator: nn.Module, budget: _Budget) -> None:
        super().__init__()
        self.generator, self.budget = generator, budget

    def forward(self, z: Tensor, attributes: Tensor) -> Any:
        with self.budget:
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
    return {part.untyped_storage()._cdata for part in parts if isinstance(part, Tensor)}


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
        if isinstance(node.target, torch._ops.HigherOrderOperator)
        or (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable)
    }
    if None in targets.values():
        return program.run_decompositions({})
    for node, target in targets.items():
        node.target = target
    return program


def _exported(
    module: nn.Module, inputs: tuple[Tensor, Tensor], rows: int, budget: _Budget
) -> "ExportedProgram":
    # Only the shapes matter, so the rows take no memory.
    examples = tuple(given[:1].expand(rows, *given.shape[1:]) for given in inputs)
    with _quietly():
        return _functional(torch.export.export(_Caller(module, budget), examples, strict=False))


def _origin(node: fx.Node) -> str:
    """The layer or the function that `node` came from."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    path, name = path.removeprefix("generator").removeprefix("."), kind.rpartition(".")[2]
    if path and kind.startswith("torch.nn.") and name != "Sequential":
        return f"layer '{path}' ({name})"
    function = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    return f"{function} in " + (f"layer '{path}' ({name})" if path else "forward")


class _Reader:
    """Walks the two graphs side by side, and computes at once all that is constant."""

    def __init__(
        self, few: "ExportedProgram", many: "ExportedProgram", device: torch.device
    ) -> None:
        self.device = device
        self.values: dict[fx.Node, Any] = {}
        self.inputs: list[Node] = []
        nodes, others = list(few.graph.nodes), list(many.graph.nodes)
        if len(nodes) != len(others):
            raise UnreadableError(_BATCH_SIZE)
        self.twins: dict[fx.Node, fx.Node] = dict(zip(nodes, others, strict=True))
        tensors, other_tensors = (p.state_dict | p.constants for p in (few, many))
        specs = few.graph_signature.input_specs, many.graph_signature.input_specs
        for node, spec, other in zip(nodes, *specs, strict=False):
            if spec.kind.name == "USER_INPUT":
                side = "class" if self.inputs else "sample"
                self.inputs.append(Node(side, [], *self._layout(node)))
                self.values[node] = self.inputs[-1]
            else:
                found = tensors.get(spec.target or ""), other_tensors.get(other.target or "")
                self.values[node] = self._merged(*found)

    def _merged(self, few: Any, many: Any) -> Any:
        """One argument for any batch size, from its two instances."""
        if isinstance(few, fx.Node) and self.twins[few] is many:
            return self.values[few]
        if isinstance(few, (list, tuple)) and isinstance(many, (list, tuple)):
            if len(few) == len(many):
                return [self._merged(*pair) for pair in zip(few, many, strict=True)]
        elif isinstance(few, Tensor) and isinstance(many, Tensor):
            if few is many or torch.equal(few, many):
                return few.detach()
        elif few == many or (few != few and many != many):
            return few
        elif type(few) is int and few % _FEW == 0 and few * _MANY == many * _FEW:
            return Rows(few // _FEW)
        raise UnreadableError(_BATCH_SIZE)

    def _layout(self, node: fx.Node) -> tuple[tuple[Any, ...] | None, torch.dtype | None]:
        few, many = node.meta.get("val"), self.twins[node].meta.get("val")
        if isinstance(few, (list, tuple)):
            return None, None
        if not isinstance(few, Tensor) or not all(type(size) is int for size in few.shape):
            raise UnreadableError(f"{_origin(node)} gives a size or a number that the data decide")
        assert isinstance(many, Tensor)
        return tuple(self._merged(few.shape, many.shape)), few.dtype

    def read(self, node: fx.Node) -> Any:
        twin, target, origin = self.twins[node], node.target, _origin(node)
        if target != twin.target or node.kwargs.keys() != twin.kwargs.keys():
            raise UnreadableError(_BATCH_SIZE)
        if not callable(target):
            raise UnreadableError("forward holds control flow, such as torch.cond")
        args = self._merged(node.args, twin.args)
        kwargs = {name: self._merged(node.kwargs[name], twin.kwargs[name]) for name in node.kwargs}
        if not any(isinstance(part, (Node, Rows)) for part in leaves([args, kwargs])):
            return target(*args, **kwargs)
        name = "item" if target is operator.getitem else str(target).removeprefix("aten.")
        if isinstance(target, torch._ops.OpOverload):
            for formal in target._schema.arguments[len(args) :]:
                if not formal.kwarg_only:
                    args.append(kwargs.pop(formal.name, formal.default_value))
        for storage in ("layout", "pin_memory", "memory_format"):
            kwargs.pop(storage, None)
        if "device" in kwargs:
            kwargs["device"] = Here()
        return plainly(Node(name, args, *self._layout(node), origin, kwargs), self.device)


def _needed(output: fx.Node) -> set[fx.Node]:
    needed = {output}
    for node in reversed(output.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def graph_of(module: nn.Module, z: Tensor, attributes: Tensor) -> Graph:
    """Raises `UnreadableError` if there is none."""
    try:
        few = _exported(module, (z, attributes), _FEW, counted := _Budget())
    except Exception as error:
        raise UnexportableError(_failure(error)) from error
    try:
        many = _exported(module, (z, attributes), _MANY, _Budget(2 * counted.calls))
    except Exception as error:
        raise UnreadableError(_BATCH_SIZE) from error
    reader = _Reader(few, many, z.device)
    # The inputs and buffers that were written to come first.
    last = few.graph.output_node().args[0][-1]
    needed = _needed(last)
    for node in few.graph.nodes:
        if node in needed and node not in reader.values:
            reader.values[node] = reader.read(node)
    output = reader.values[last]
    if not isinstance(output, Node) or output.row_shape is None:
        raise UnreadableError(_BATCH_SIZE)
    for node in in_order(output):
        if node not in reader.inputs:
            _check(node)
    return Graph(reader.inputs[0], reader.inputs[1], output, z.device)


def _check(node: Node) -> None:
    if operator_named(node.operator) is None or not all(
        map(_is_plain, leaves([node.args, node.kwargs]))
    ):
        raise UnreadableError(f"{node.origin} is not among the operations that a plan can hold")
    if node.reads and node.shape is not None and not any(isinstance(s, Rows) for s in node.shape):
        raise UnreadableError(f"{node.origin} looks at the whole batch")


def _is_plain(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return (
            type(argument) is Tensor
            and argument.layout == torch.strided
            and not argument.is_quantized
        )
    return argument is None or isinstance(
        argument, (Node, Rows, Here, int, float, str, torch.dtype)
    )
