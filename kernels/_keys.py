"""A logit and its class as one int64 key, and unordered lists of the largest keys.

A larger key is a larger logit or, in a tie, a lower class, so the order in which keys are offered
does not matter.
"""

import triton
import triton.language as tl

from ._interpreter import span

MAX_CLASSES = 1 << 32
_LAST_CLASS = tl.constexpr(MAX_CLASSES - 1)
_UNUSED = tl.constexpr((1 << 63) - 1)
# The one key of -inf, which marks an absent class. NaN gets it too: the log-sum-exp reports those.
EMPTY = tl.constexpr((0x807FFFFF - (1 << 32)) << 32)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Makes the bits of floats order as signed integers do. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def encode(logits: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    keys = (_flip_negatives(bits).to(tl.int64) << 32) | (~index & _LAST_CLASS)
    return tl.where(logits > float("-inf"), keys, EMPTY)


@triton.jit
def decode(keys: tl.tensor) -> tl.tuple:
    logits = _flip_negatives((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return logits, tl.where(logits > float("-inf"), ~keys & _LAST_CLASS, -1)


@triton.jit
def offer(best: tl.tensor, keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Keeps each row's k largest keys in the first k places of `best`.

    A list soon holds keys that few others beat, so most tiles cost two reductions.
    """
    place = tl.arange(0, best.shape[1])[None, :]
    top = tl.max(keys, 1, keep_dims=True)
    worst = tl.min(tl.where(place < k, best, _UNUSED), 1, keep_dims=True)
    while tl.max((top > worst).to(tl.int32)) > 0:
        vacated = tl.min(tl.where(best == worst, place, k), 1, keep_dims=True)
        best = tl.where((place == vacated) & (top > worst), top, best)
        keys = tl.where(keys == top, EMPTY, keys)
        top = tl.max(keys, 1, keep_dims=True)
        worst = tl.min(tl.where(place < k, best, _UNUSED), 1, keep_dims=True)
    return best


@triton.jit
def in_order(best: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Each row's k keys, the largest first."""
    place = tl.arange(0, best.shape[1])[None, :]
    ordered = best
    for rank in span(0, k):
        top = tl.max(best, 1, keep_dims=True)
        ordered = tl.where(place == rank, top, ordered)
        best = tl.where(best == top, EMPTY, best)
    return ordered
