"""How near a counterfactual is to its sample. A logit is `-scale * distance`."""

from torch import Tensor
from torch.linalg import vecdot
from torch.nn.functional import normalize

METRICS = ("sqeuclidean", "cosine", "dot")


def unit(rows: Tensor) -> Tensor:
    """At length 1. As in `torch.nn.functional.normalize`, a row of zeros stays zero."""
    return normalize(rows, dim=-1)


def measure(metric: str, x: Tensor, generated: Tensor) -> Tensor:
    """The distance along the last axis. That of a similarity is its negative."""
    if metric == "sqeuclidean":
        return (generated - x).square_().sum(-1)
    if metric == "cosine":
        x, generated = unit(x), unit(generated)
    distance: Tensor = -vecdot(x, generated)
    return distance
