"""How near a counterfactual is to its sample. A logit is `-scale * distance`."""

from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from pyzsl._problem import LEAST_LENGTH

METRICS = ("sqeuclidean", "cosine", "dot")


def unit(rows: Tensor) -> Tensor:
    """At length 1. As in `torch.nn.functional.normalize`, a row of zeros stays zero."""
    return normalize(rows, dim=-1, eps=LEAST_LENGTH)


def unit_backward(rows: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `rows`, given that of `unit(rows)`."""
    length: Tensor = vector_norm(rows, dim=-1, keepdim=True)
    divisor = length.clamp(min=LEAST_LENGTH)
    direction = rows / divisor
    along = (grad * direction).sum(-1, keepdim=True).masked_fill_(length < LEAST_LENGTH, 0)
    return (grad - along * direction) / divisor


def measure(metric: str, x: Tensor, generated: Tensor) -> Tensor:
    """The distance along the last axis. That of a similarity is its negative."""
    if metric == "sqeuclidean":
        return (generated - x).square_().sum(-1)
    if metric == "cosine":
        x, generated = unit(x), unit(generated)
    return -(x * generated).sum(-1)  # autocast would narrow `vecdot`
