"""The generator on a tile of pairs. A tile's axes are samples, slots and a layer's units."""

from typing import Any

import triton
import triton.language as tl

from pyzsl._problem import Problem

from ._activations import activate
from ._interpreter import widen


def pair_arguments(problem: Problem) -> dict[str, Any]:
    samples, slots = problem.shape
    return {
        "candidates": problem.candidates,
        "candidate_stride": 0 if problem.candidates is None else problem.candidates.stride(0),
        "samples": samples,
        "slots": slots,
        "output_width": problem.weight.shape[0],
    }


def hidden_arguments(problem: Problem) -> dict[str, Any]:
    return {
        "sample_hidden": problem.sample_hidden,
        "sample_stride": problem.sample_hidden.stride(0),
        "class_hidden": problem.class_hidden,
        "class_stride": problem.class_hidden.stride(0),
        "hidden_width": problem.weight.shape[1],
        "HIDDEN_ACTIVATION": problem.hidden_activation,
        "PARAMETER": problem.negative_slope,
    }


def output_arguments(problem: Problem) -> dict[str, Any]:
    return {
        "x": problem.x,
        "x_stride": problem.x.stride(0),
        "bias": problem.bias,
        "ACTIVATION": problem.activation,
        "METRIC": problem.metric,
    }


@triton.jit
def at(matrix: tl.tensor, stride: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The address of matrix[row, column]. A wave's pairs fit in 32 bits, but offsets may not."""
    return matrix + row.to(tl.int64) * stride + column


@triton.jit
def locate(
    tile: tl.tensor, samples: tl.tensor, BLOCK_SAMPLES: tl.constexpr, BLOCK_SLOTS: tl.constexpr
) -> tl.tuple:
    """A tile's place along the samples and the slots, then its samples and its slots.

    Neighbouring tiles share their classes, which therefore leave device memory once.
    """
    sample_tiles = tl.cdiv(samples, BLOCK_SAMPLES)
    sample_tile, slot_tile = tile % sample_tiles, tile // sample_tiles
    sample = sample_tile * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)[:, None, None]
    slot = slot_tile * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)[None, :, None]
    return sample_tile, slot_tile, sample, slot


@triton.jit
def class_at(
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    sample: tl.tensor,
    slot: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
) -> tl.tuple:
    """Each slot's class, and whether there is one. Without candidates the samples share both."""
    if candidates is None:
        index = tl.where(slot < slots, slot, -1)
    else:
        inside = (sample < samples) & (slot < slots)
        index = tl.load(at(candidates, candidate_stride, sample, slot), mask=inside, other=-1)
    return index, index >= 0


@triton.jit
def at_least_one(width: tl.tensor) -> tl.tensor:
    """A loop's bound: ptxas serialises the matrix products of a loop that might not run."""
    return tl.maximum(width, 1)


@triton.jit
def within(index: tl.tensor, width: tl.tensor, WHOLE_BLOCKS: tl.constexpr) -> tl.tensor:
    """index < width. Where that is known to hold, the masks leave the hot loop."""
    return (index < width) | WHOLE_BLOCKS


@triton.jit
def load_rows(
    matrix: tl.tensor, stride: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """matrix[row, column], with zeros outside it."""
    return tl.load(at(matrix, stride, row, column), mask=inside, other=0.0)


@triton.jit
def by_pair(values: tl.tensor, BLOCK_SAMPLES: tl.constexpr, BLOCK_SLOTS: tl.constexpr) -> tl.tensor:
    """A row for each pair, as in a matrix product."""
    each = tl.broadcast_to(values, (BLOCK_SAMPLES, BLOCK_SLOTS, values.shape[2]))
    return each.reshape(BLOCK_SAMPLES * BLOCK_SLOTS, values.shape[2])


@triton.jit
def generate(
    product: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    has_output: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """activation(product + bias)."""
    if bias is not None:
        product += widen(tl.load(bias + output, mask=has_output, other=0.0))
    return activate(product, ACTIVATION, 0.0)
