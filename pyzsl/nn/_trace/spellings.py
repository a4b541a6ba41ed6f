"""One spelling for each operation that has several."""

from dataclasses import replace
from typing import Any

import torch

from pyzsl.nn._program import Here, Rows, mapped
from pyzsl.nn._trace.graph import Node, in_order

_NOTHING = {"clone", "contiguous", "alias", "detach", "lift_fresh_copy", "positive"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_RESHAPES = {"reshape", "reshape_as", "view", "view_as", "_unsafe_view"}
_RESHAPES |= {"flatten", "unflatten", "ravel", "squeeze", "unsqueeze"}
_FILLED = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
_SYNONYMS = {
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "special_expit": "sigmoid",
}


def plainly(node: Node, device: torch.device) -> Any:
    """The node or a constant, so that nothing seems to read a tensor for its shape or its dtype."""
    name, args, shape = node.name, node.args, node.shape
    first = args[0] if args else None

    def respelt(operator: str, *args: Any, **kwargs: Any) -> Node:
        return replace(node, operator=operator, args=list(args), kwargs=kwargs)

    if name in _NOTHING or (name in _DROPOUTS and not (args[1] and args[2])):
        return first
    if name in ("to", "_to_copy", "type_as"):
        if not isinstance(first, Node):
            return args[0].to(node.dtype)
        return first if first.dtype == node.dtype else respelt("to.dtype", first, node.dtype)
    if name in _RESHAPES and node.operator != "view.dtype":
        assert shape is not None
        if not isinstance(first, Node):
            return args[0].reshape(shape)
        # Never a view, which would depend on the strides that the inputs happen to have.
        return first if first.shape == shape else respelt("reshape.default", first, list(shape))
    if name in ("expand", "expand_as", "broadcast_to"):
        assert shape is not None
        return respelt("expand.default", first, list(shape))
    if (kind := name.removeprefix("new_").removesuffix("_like")) in _FILLED:
        assert shape is not None
        value: Any = args[-1] if kind == "full" else _FILLED[kind]
        if not any(isinstance(size, Rows) for size in [*shape, value]):
            return torch.full(shape, value, dtype=node.dtype, device=device)
        return respelt("full.default", list(shape), value, dtype=node.dtype, device=Here())
    if name == "item" and args[0].name == "_native_batch_norm_legit_no_training" and args[1] == 0:
        *tensors, momentum, eps = args[0].args
        return respelt("batch_norm.default", *tensors, False, momentum, eps, True)
    if name in _SYNONYMS:
        return replace(node, operator=node.operator.replace(name, _SYNONYMS[name]))
    return node


def _broadcast(operator: str, like: Node, *args: Any, **kwargs: Any) -> Node:
    return Node(operator, list(args), like.shape, like.dtype, like.origin, kwargs)


def _other_factor(product: Any, factor: Any) -> Any:
    if isinstance(product, Node) and product.name == "mul":
        for one, other in (product.args, product.args[::-1]):
            if one is factor:
                return other
    return None


def _with_one_row(node: Node) -> Node:
    """The kernels hold one row for a pair, so an expression may mention that row only once."""
    name, args = node.name, node.args
    if name == "addcmul":
        product = _broadcast("mul.Tensor", node, *args[1:])
        alpha = node.kwargs.get("value", 1)
        return _with_one_row(_broadcast("add.Tensor", node, args[0], product, alpha=alpha))
    if node.operator == "div.Tensor" and isinstance(args[1], Node) and not args[1].joint:
        return _broadcast("mul.Tensor", node, args[0], args[1].then("reciprocal.default"))
    if name in ("mul", "add"):
        for row, other in (args[:2], args[1::-1]):
            if not isinstance(other, Node):
                continue
            if name == "mul" and other.name == "sigmoid" and other.args[0] is row:
                return _broadcast("silu.default", node, row)
            gain = _other_factor(other, row)
            plain = node.operator == "add.Tensor" and node.kwargs.get("alpha", 1) == 1
            if plain and isinstance(gain, Node) and not gain.joint:  # h + h * g
                return _broadcast("mul.Tensor", node, row, gain.then("add.Tensor", 1.0))
    return node


def for_fusion(output: Node) -> Node:
    """The same graph, with what reads both inputs spelt as the kernels have it."""
    new: dict[Node, Node] = {}

    def renewed(argument: Any) -> Any:
        return new.get(argument, argument) if isinstance(argument, Node) else argument

    for node in in_order(output):
        if node.joint:
            args, kwargs = mapped(renewed, [node.args, node.kwargs])
            new[node] = _with_one_row(replace(node, args=args, kwargs=kwargs))
    return new.get(output, output)
