"""What a module computes, as a graph of functional operations for any batch size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from pyzsl.nn._program import Call, Program, Rows, Value, leaves, mapped

ROWS = Rows()


@dataclass(eq=False, repr=False)
class Node:
    """An operator's arguments are nodes, constant tensors, or what a `Call` holds."""

    operator: str  # or "sample" or "class", for the two inputs
    args: list[Any]
    shape: tuple[Any, ...] | None  # of ints and `Rows`; None for several results
    dtype: torch.dtype | None = torch.float32
    origin: str = ""  # the layer or the function, as the user knows it
    kwargs: dict[str, Any] = field(default_factory=dict)
    reads: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        own = {self.operator} & {"sample", "class"}
        self.reads = frozenset(own.union(*(operand.reads for operand in self.operands)))

    @property
    def operands(self) -> list["Node"]:
        return [part for part in leaves([self.args, self.kwargs]) if isinstance(part, Node)]

    @property
    def name(self) -> str:
        """The operator without its overload."""
        return self.operator.partition(".")[0]

    @property
    def joint(self) -> bool:
        return len(self.reads) == 2

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        """The shape of one row, if this is a tensor with a row for each row of the inputs."""
        if not self.shape or self.shape[0] != ROWS:
            return None
        return None if any(isinstance(size, Rows) for size in self.shape[1:]) else self.shape[1:]

    @property
    def width(self) -> int:
        assert self.row_shape is not None
        return prod(self.row_shape)

    def then(self, operator: str, *args: Any, width: int | None = None) -> "Node":
        """A float32 operation on this node, of the same shape or of [rows, width]."""
        shape = self.shape if width is None else (ROWS, width)
        return Node(operator, [self, *args], shape, origin=self.origin)

    def flattened(self) -> "Node":
        """As [rows, width], in float32."""
        node = self if self.dtype == torch.float32 else self.then("to.dtype", torch.float32)
        return node.then("reshape.default", [ROWS, self.width], width=self.width)


def in_order(output: Node) -> list[Node]:
    """All that `output` depends on and then itself, each after its operands."""
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        missing = [operand for operand in waiting[-1].operands if operand not in done]
        if missing:
            waiting.extend(reversed(missing))
        else:
            done[waiting.pop()] = None
    return list(done)


def own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def program_of(output: Node, inputs: Sequence[Node]) -> Program:
    nodes = [node for node in in_order(output.flattened()) if node not in inputs]
    parts: Iterable[Any] = leaves([[node.args, node.kwargs] for node in nodes])
    constants = {id(part): part for part in parts if isinstance(part, Tensor)}
    values = {id(part): Value(i) for i, part in enumerate([*inputs, *constants.values(), *nodes])}

    def numbered(argument: Any) -> Any:
        return values[id(argument)] if isinstance(argument, (Node, Tensor)) else argument

    calls = [Call(node.operator, *mapped(numbered, [node.args, node.kwargs])) for node in nodes]
    return Program(len(inputs), [*map(own_copy, constants.values())], calls, output.width)


@dataclass(frozen=True)
class Graph:
    z: Node
    attributes: Node
    output: Node
    device: torch.device

    def program(self, output: Node) -> Program:
        return program_of(output, [self.z, self.attributes])
