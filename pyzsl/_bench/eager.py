"""The operations as most people would write them."""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, leaky_relu, linear

from pyzsl._bench.inputs import NEGATIVE_SLOPE, K


def distance(
    x: Tensor, sample_hidden: Tensor, class_hidden: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    hidden = leaky_relu(sample_hidden[:, None] + class_hidden, NEGATIVE_SLOPE)
    error = x[:, None] - linear(hidden, weight, bias).sigmoid()
    # Rounded to bfloat16, a distance is too coarse to rank classes by.
    return error.square().sum(-1, dtype=torch.promote_types(x.dtype, torch.float32))


def losses(distances: Tensor, target: Tensor, scale: float) -> Tensor:
    return cross_entropy(-scale * distances, target, reduction="none")


def masked_topk(logits: Tensor, seen: Tensor) -> tuple[Tensor, ...]:
    """The best logits and their classes, among the seen classes and then among the unseen."""
    k = min(K, len(seen))
    zeros = logits.new_zeros(len(seen))
    # Added, because on a CPU `masked_fill` and `where` over the logits take longer than `topk`.
    masked = logits + zeros.where(seen, -inf)
    best_seen = masked.topk(k)
    return (*best_seen, *torch.add(logits, zeros.where(~seen, -inf), out=masked).topk(k))
