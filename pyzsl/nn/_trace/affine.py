"""Affine maps of flattened rows, composed in float64 on the CPU."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl.nn._aten import operator_named
from pyzsl.nn._program import Rows, mapped
from pyzsl.nn._trace.graph import Node

# These only move or repeat the numbers of their first argument.
_MOVES = {"reshape", "expand", "repeat", "tile", "repeat_interleave", "flip", "roll", "permute"}
_MOVES |= {"transpose", "movedim", "cat", "stack", "hstack", "column_stack"}
_MOVES |= {"slice", "select", "narrow", "index", "index_select"}
SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unbind"}


def exact(values: Tensor | float) -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu().double()
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _counting(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


class Matrix(NamedTuple):
    """Dense, or with one number in each row, which spares a wide layer its identity matrix."""

    values: Tensor  # [outputs, inputs], or [outputs] with `columns`
    inputs: int
    columns: Tensor | None = None

    @property
    def diagonal(self) -> bool:
        return self.columns is not None and torch.equal(self.columns, _counting(self.inputs))

    def dense(self) -> Tensor:
        if self.columns is None:
            return self.values
        zeros = self.values.new_zeros(len(self.values), self.inputs)
        return zeros.scatter_(1, self.columns[:, None], self.values[:, None])

    def scaled(self, factors: Tensor) -> "Matrix":
        factors = factors[:, None] if self.columns is None else factors
        return self._replace(values=self.values * factors)

    def rows(self, index: Tensor) -> "Matrix":
        columns = None if self.columns is None else self.columns[index]
        return Matrix(self.values[index], self.inputs, columns)

    def then(self, weight: Tensor) -> "Matrix":
        if self.columns is None:
            return Matrix(weight @ self.values, self.inputs)
        if self.diagonal:
            return Matrix(weight * self.values, self.inputs)
        zeros = weight.new_zeros(len(weight), self.inputs)
        return Matrix(zeros.index_add_(1, self.columns, weight * self.values), self.inputs)

    def plus(self, other: "Matrix") -> "Matrix":
        if self.columns is not None and other.columns is not None:
            own = self.values != 0
            if not (own & (other.values != 0) & (self.columns != other.columns)).any():
                columns = self.columns.where(own, other.columns)
                return Matrix(self.values + other.values, self.inputs, columns)
        return Matrix(self.dense() + other.dense(), self.inputs)


class Affine(NamedTuple):
    """bias + the sum of matrix @ (a node's flattened row)."""

    parts: dict[Node, Matrix]
    bias: Tensor

    @classmethod
    def identity(cls, node: Node) -> "Affine":
        ones = exact(1.0).repeat(node.width)
        return cls({node: Matrix(ones, node.width, _counting(node.width))}, 0 * ones)

    @property
    def reads(self) -> set[str]:
        return {side for node in self.parts for side in node.reads}

    def _each(self, change: Callable[[Matrix], Matrix], bias: Tensor) -> "Affine":
        return Affine({node: change(matrix) for node, matrix in self.parts.items()}, bias)

    def scaled(self, factors: Tensor | float) -> "Affine":
        each = exact(factors).expand_as(self.bias)
        return self._each(lambda matrix: matrix.scaled(each), self.bias * each)

    def rows(self, index: Tensor) -> "Affine":
        if torch.equal(index, _counting(len(self.bias))):
            return self
        return self._each(lambda matrix: matrix.rows(index), self.bias[index])

    def then(self, weight: Tensor) -> "Affine":
        return self._each(lambda matrix: matrix.then(weight), weight @ self.bias)

    def plus(self, other: "Affine") -> "Affine":
        parts = dict(self.parts)
        for node, matrix in other.parts.items():
            parts[node] = parts[node].plus(matrix) if node in parts else matrix
        return Affine(parts, self.bias + other.bias)


FormOf = Callable[[Node], Affine | None]


class _NotAffineError(Exception):
    pass


def _known(operand: Any, form_of: FormOf) -> Affine:
    form = form_of(operand) if isinstance(operand, Node) else None
    if form is None:
        raise _NotAffineError
    return form


def _constant(operand: Any) -> Tensor:
    if not isinstance(operand, (Tensor, int, float)):
        raise _NotAffineError
    return exact(operand)


def _broadcast(operand: Any, node: Node, form_of: FormOf) -> Affine:
    """An operand of an elementwise `node`, with a number for each of that node's."""
    assert node.row_shape is not None
    shape = (1, *node.row_shape)
    if not isinstance(operand, Node):
        return Affine({}, _constant(operand).expand(shape).flatten())
    form = _known(operand, form_of)
    if operand.row_shape is None or len(operand.row_shape) != len(node.row_shape):
        raise _NotAffineError
    return form.rows(_counting(operand.width).view(operand.row_shape).expand(shape).flatten())


def factors(node: Node, form_of: FormOf) -> tuple[Affine, Affine] | None:
    """The two operands of a product."""
    try:
        return _broadcast(node.args[0], node, form_of), _broadcast(node.args[1], node, form_of)
    except _NotAffineError:
        return None


def _moved(node: Node, form_of: FormOf) -> Affine:
    """Runs the operation on two rows of labels, to see where each number goes."""
    call = node.args[0] if node.name == "item" else node
    sources = list(dict.fromkeys(call.operands))
    firsts = call.args[0] if isinstance(call.args[0], list) else call.args[:1]
    if len(call.operands) != sum(isinstance(first, Node) for first in firsts):
        raise _NotAffineError  # the indices are data
    forms = [_known(source, form_of) for source in sources]
    widths = [source.width for source in sources]
    total = sum(widths)
    labels = dict(zip(sources, _counting(2 * total).view(2, -1).split(widths, 1), strict=True))

    def labelled(argument: Any) -> Any:
        if isinstance(argument, Node):
            return labels[argument].reshape(2, *argument.row_shape or ()).double()
        if isinstance(argument, Rows):
            return 2 * argument.factor
        return argument.cpu() if isinstance(argument, Tensor) else argument

    operator = operator_named(call.operator)
    assert operator is not None
    result = operator(*mapped(labelled, call.args), **mapped(labelled, call.kwargs))
    index, second = (result if call is node else result[node.args[1]]).reshape(2, -1).long()
    if not torch.equal(index + total, second):
        raise _NotAffineError
    whole, start = Affine({}, exact(0.0).repeat(len(index))), 0
    for form, width in zip(forms, widths, strict=True):
        inside = (index >= start) & (index < start + width)
        if inside.any():
            part = form.rows((index - start).clamp(0, width - 1))
            whole = whole.plus(part if inside.all() else part.scaled(inside))
        start += width
    return whole


def _product(node: Node, rows: Any, weight: Tensor, form_of: FormOf) -> Affine:
    form = _known(rows, form_of)
    if weight.dim() != 2 or weight.shape != (node.width, len(form.bias)):
        raise _NotAffineError  # one layer over many positions of a row
    return form.then(weight)


def _batch_norm(node: Node, form_of: FormOf) -> Affine:
    rows, weight, bias, mean, variance, training, _, eps, _ = node.args
    if training or not node.row_shape:
        raise _NotAffineError
    gain = (_constant(variance) + eps).rsqrt() * _constant(1 if weight is None else weight)
    shift = _constant(0 if bias is None else bias) - _constant(mean) * gain
    each = prod(node.row_shape[1:])
    scaled = _known(rows, form_of).scaled(gain.repeat_interleave(each))
    return scaled.plus(Affine({}, shift.repeat_interleave(each)))


def _composed(node: Node, form_of: FormOf) -> Affine:
    name, args = node.name, node.args

    def operand(place: int) -> Affine:
        return _broadcast(args[place], node, form_of)

    if name in _MOVES or (name == "item" and args[0].name in SPLITS):
        return _moved(node, form_of)
    if name == "to":
        return operand(0)
    if name == "neg":
        return operand(0).scaled(-1)
    if name in ("add", "sub", "rsub"):
        alpha = _constant(args[2] if len(args) > 2 else node.kwargs.get("alpha", 1))
        first, second = (operand(1), operand(0)) if name == "rsub" else (operand(0), operand(1))
        return first.plus(second.scaled(alpha if name == "add" else -alpha))
    if name == "mul":
        first, second = sorted([operand(0), operand(1)], key=lambda form: len(form.parts))
        if not first.parts:
            return second.scaled(first.bias)
    if node.operator in ("div.Tensor", "div.Scalar") and not (divisor := operand(1)).parts:
        return operand(0).scaled(1 / divisor.bias)
    if name == "linear":
        product = _product(node, args[0], _constant(args[1]), form_of)
        return product if args[2] is None else product.plus(operand(2))
    if name in ("matmul", "mm") and _constant(args[1]).dim() == 2:
        return _product(node, args[0], _constant(args[1]).T, form_of)
    if name == "addmm":
        beta, alpha = (_constant(node.kwargs.get(factor, 1)) for factor in ("beta", "alpha"))
        product = _product(node, args[1], _constant(args[2]).T, form_of)
        return product.scaled(alpha).plus(operand(0).scaled(beta))
    if name == "batch_norm":
        return _batch_norm(node, form_of)
    raise _NotAffineError


def composed(node: Node, form_of: FormOf) -> Affine | None:
    """The node in terms of what its operands are made of, if it is affine in them."""
    if node.row_shape is None or node.dtype != torch.float32 or node.width == 0:
        return None
    try:
        return _composed(node, form_of)
    except _NotAffineError:
        return None
