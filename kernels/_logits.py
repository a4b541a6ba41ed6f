"""A wave of logits, as the reductions read it. A tile's axes are samples and slots."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ._generator import load_rows
from ._interpreter import span, widen


class Logits(NamedTuple):
    """logit = factor * parts.sum(0)."""

    parts: Tensor  # [parts, B, M]
    factor: float
    candidates: Tensor | None  # [B, M]
    rows: slice  # where the wave lies among the samples
    first_slot: int

    def arguments(self) -> dict[str, Any]:
        parts, samples, slots = self.parts.shape
        return {
            "values": self.parts,
            "part_stride": self.parts.stride(0),
            "row_stride": self.parts.stride(1),
            "parts": parts,
            "factor": self.factor,
            "candidates": self.candidates,
            "candidate_stride": 0 if self.candidates is None else self.candidates.stride(0),
            "samples": samples,
            "slots": slots,
            "first_slot": self.first_slot,
            # A logit must be rounded before its peak is subtracted, or the peak's is not zero.
            "enable_fp_fusion": False,
        }


@triton.jit
def samples_of(tile: tl.tensor, BLOCK_SAMPLES: tl.constexpr) -> tl.tensor:
    return tile.to(tl.int64) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)[:, None]


@triton.jit
def load_logits(
    values: tl.tensor,
    part_stride: tl.tensor,
    row_stride: tl.tensor,
    parts: tl.tensor,
    factor: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    sample: tl.tensor,
    slot: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
) -> tl.tuple:
    """A tile's logits and classes. They are -inf and -1 where there is no class."""
    inside = (sample < samples) & (slot < slots)
    total = widen(load_rows(values, row_stride, sample, slot, inside))
    for _ in span(1, parts):
        values += part_stride
        total += widen(load_rows(values, row_stride, sample, slot, inside))
    if candidates is None:
        index = tl.where(inside, first_slot + slot.to(tl.int64), -1)
    else:
        index = tl.load(candidates + sample * candidate_stride + slot, mask=inside, other=-1)
    return tl.where(index >= 0, factor * total, float("-inf")), index
