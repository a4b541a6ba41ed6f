"""A cosine's sums over blocks of outputs, put together. Its samples already have length 1."""

import triton.language as tl
from torch import Tensor

from pyzsl import _problem

from ._interpreter import span
from ._launch import ceil_div, kernel, launch

LEAST_LENGTH = tl.constexpr(_problem.LEAST_LENGTH)
_BLOCK_PAIRS = 1024


@kernel
def _cosine(
    dots: tl.tensor,
    squares: tl.tensor,
    distances: tl.tensor,
    lengths: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    inside = pair < part_stride
    dot, square = tl.zeros((BLOCK_PAIRS,), tl.float32), tl.zeros((BLOCK_PAIRS,), tl.float32)
    for _ in span(0, parts):
        dot += tl.load(dots + pair, mask=inside, other=0.0)
        square += tl.load(squares + pair, mask=inside, other=0.0)
        dots += part_stride
        squares += part_stride
    length = tl.sqrt(square)
    divisor = tl.where(length < LEAST_LENGTH, LEAST_LENGTH, length)
    tl.store(distances + pair, dot / divisor, mask=inside)
    tl.store(lengths + pair, length, mask=inside)


def cosine(dots: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """From the terms of -x . g and of g . g, each [parts, B, M], to -cos and |g|, each [1, B, M].

    Unlike `Tensor.sum`, this adds in an order that does not depend on the wave's shape.
    """
    distances, lengths = (dots.new_empty(1, *dots.shape[1:]) for _ in range(2))
    launch(
        _cosine,
        ceil_div(distances.numel(), _BLOCK_PAIRS),
        dots=dots,
        squares=squares,
        distances=distances,
        lengths=lengths,
        parts=len(dots),
        part_stride=distances.numel(),
        BLOCK_PAIRS=_BLOCK_PAIRS,
    )
    return distances, lengths
