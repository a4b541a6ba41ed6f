"""Turns what `torch.export` gives into a `Graph`.

A module is exported at two fixed batch sizes, and a number that differs between the two graphs is
a multiple of the batch size. Unlike a symbolic size, that survives `len(z)` and `int(z.size(0))`.
"""

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from pyzsl.nn._aten import operator_named, updates_statistics
from pyzsl.nn._program import Here, Rows, leaves
from pyzsl.nn._trace.graph import Graph, Node, in_order
from pyzsl.nn._trace.spellings import plainly

if TYPE_CHECKING:
    from torch.export import ExportedProgram

# Primes, unlikely to be a layer's width, on either side of any usual threshold on the batch size.
FEW, MANY = 7, 10007
BATCH_SIZE = "forward does something else for another batch size"


class UnreadableError(Exception):
    """The module has no graph that a `Program` can run. The message says why."""


def _origin(node: fx.Node) -> str:
    """The layer or the function that `node` came from."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    path, name = path.removeprefix("generator").removeprefix("."), kind.rpartition(".")[2]
    if path and kind.startswith("torch.nn.") and name != "Sequential":
        return f"layer '{path}' ({name})"
    owner, _, function = node.meta.get("torch_fn", ("", ""))[1].partition(".")
    if not function or owner.startswith("OpOverload"):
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
            raise UnreadableError(BATCH_SIZE)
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
            if few is many or torch.equal(few.nan_to_num(), many.nan_to_num()):
                return few.detach()
        elif few == many or (few != few and many != many):
            return few
        elif type(few) is int and few % FEW == 0 and few * MANY == many * FEW:
            return Rows(few // FEW)
        raise UnreadableError(BATCH_SIZE)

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
            raise UnreadableError(BATCH_SIZE)
        if not callable(target):
            raise UnreadableError("forward holds control flow, such as torch.cond")
        args = self._merged(node.args, twin.args)
        kwargs = {name: self._merged(node.kwargs[name], twin.kwargs[name]) for name in node.kwargs}
        if not any(isinstance(part, (Node, Rows)) for part in leaves([args, kwargs])):
            return target(*args, **kwargs)
        name = "item" if target is operator.getitem else str(target).removeprefix("aten.")
        if isinstance(target, torch._ops.OpOverload):  # noqa: SLF001
            for formal in target._schema.arguments[len(args) :]:  # noqa: SLF001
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


def _check(node: Node) -> None:
    if updates_statistics(node.operator, node.args, node.kwargs):
        raise UnreadableError(f"{node.origin} updates its statistics")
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


def read(few: "ExportedProgram", many: "ExportedProgram", device: torch.device) -> Graph:
    """The graph of two functional programs, which were exported for `FEW` and `MANY` rows."""
    reader = _Reader(few, many, device)
    # The inputs and buffers that were written to come first.
    last = few.graph.output_node().args[0][-1]
    needed = _needed(last)
    for node in few.graph.nodes:
        if node in needed and node not in reader.values:
            reader.values[node] = reader.read(node)
    output = reader.values[last]
    if not isinstance(output, Node) or output.row_shape is None:
        raise UnreadableError(BATCH_SIZE)
    for part in in_order(output):
        if part not in reader.inputs:
            _check(part)
    return Graph(reader.inputs[0], reader.inputs[1], output, device)
