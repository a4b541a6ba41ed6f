"""The distance from x to activation(hidden_activation(sample + class) @ weight.T + bias)."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pyzsl._problem import Problem

from ._activations import activate
from ._cosine import cosine
from ._generator import (
    at,
    at_least_one,
    by_pair,
    class_at,
    generate,
    hidden_arguments,
    load_rows,
    locate,
    output_arguments,
    pair_arguments,
    within,
)
from ._interpreter import add_product, finished, narrow, span, widen
from ._launch import ceil_div, kernel, launch
from ._tiling import Tile
from ._tuning import Space, choose, product_arguments

# Hidden rows are formed again for each block of outputs, so the widest block hides that best. The
# middle one leaves room for a second program to multiply while the first takes sigmoids.
SPACE = Space(
    "distance",
    narrow=(Tile(4, 16, 64, 64), Tile(8, 16, 64, 128, warps=8), Tile(8, 16, 64, 256, warps=8)),
    tf32=(Tile(4, 16, 32, 64), Tile(8, 16, 32, 128, warps=8)),
    ieee=(Tile(4, 16, 16, 64), Tile(8, 16, 16, 128, warps=8)),
)


@kernel
def _distance(
    x: tl.tensor,
    x_stride: tl.tensor,
    sample_hidden: tl.tensor,
    sample_stride: tl.tensor,
    class_hidden: tl.tensor,
    class_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    distances: tl.tensor,
    squares: tl.tensor,
    products: tl.tensor,
    keep: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    parts: tl.tensor,
    hidden_width: tl.tensor,
    output_width: tl.tensor,
    HIDDEN_ACTIVATION: tl.constexpr,
    PARAMETER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    METRIC: tl.constexpr,
    PRECISION: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = BLOCK_SAMPLES * BLOCK_SLOTS
    dtype: tl.constexpr = weight.dtype.element_ty
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    _, _, sample, slot = locate(tile, samples, BLOCK_SAMPLES, BLOCK_SLOTS)
    index, has_class = class_at(candidates, candidate_stride, sample, slot, samples, slots)
    has_sample = sample < samples
    output = part * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    has_output = within(output, output_width, WHOLE_BLOCKS)

    # The hidden layer is the left operand, which tensor cores can take straight from registers.
    product = tl.zeros((PAIRS, BLOCK_OUTPUTS), tl.float32)
    for first_unit in span(0, at_least_one(hidden_width), BLOCK_HIDDEN):
        units = first_unit + tl.arange(0, BLOCK_HIDDEN)
        unit, column = units[None, None, :], units[:, None]
        has_unit = within(unit, hidden_width, WHOLE_BLOCKS)
        sample_term = load_rows(sample_hidden, sample_stride, sample, unit, has_sample & has_unit)
        class_term = load_rows(class_hidden, class_stride, index, unit, has_class & has_unit)
        hidden = activate(widen(sample_term) + widen(class_term), HIDDEN_ACTIVATION, PARAMETER)
        hidden = narrow(hidden, dtype).reshape(PAIRS, BLOCK_HIDDEN)
        has_weight = has_output & within(column, hidden_width, WHOLE_BLOCKS)
        weights = load_rows(weight, weight_stride, output, column, has_weight)
        product = finished(add_product(product, hidden, weights, PRECISION))

    pair = by_pair(sample * slots + slot, BLOCK_SAMPLES, BLOCK_SLOTS)
    has_pair = by_pair(has_sample & (slot < slots), BLOCK_SAMPLES, BLOCK_SLOTS)
    # Decided at run time, so that the backward pass runs the very code that the forward pass did.
    # At a large scale, one rounding's difference in a distance would ruin its probability.
    if keep:
        place = at(products, output_width, pair, output)
        tl.store(place, narrow(product, dtype), mask=has_pair & has_output)

    # x takes the product's shape. The other way round, the product would go through shared memory.
    wanted = widen(
        load_rows(x, x_stride, sample, output[None, :, :], has_sample & has_output[None, :, :])
    )
    generated = generate(product, bias, output, has_output, ACTIVATION)
    wanted = by_pair(wanted, BLOCK_SAMPLES, BLOCK_SLOTS)
    if METRIC == "sqeuclidean":
        error = tl.where(has_output, generated - wanted, 0.0)
        distance = tl.sum(error * error, 1, keep_dims=True)
    else:
        generated = tl.where(has_output, generated, 0.0)
        distance = -tl.sum(generated * wanted, 1, keep_dims=True)
    counts = by_pair(has_class, BLOCK_SAMPLES, BLOCK_SLOTS)
    distance = tl.where(counts, distance, float("inf"))
    tl.store(at(distances, samples * slots, part, pair), distance, mask=has_pair)
    if METRIC == "cosine":
        square = tl.where(counts, tl.sum(generated * generated, 1, keep_dims=True), 1.0)
        tl.store(at(squares, samples * slots, part, pair), square, mask=has_pair)


class Distances(NamedTuple):
    parts: Tensor  # [parts, B, M], terms that add up to each distance
    lengths: Tensor | None = None  # [1, B, M], of the counterfactuals, for the cosine


def distance_parts(whole: Problem, wave: Problem, products: Tensor | None = None) -> Distances:
    """The wave's distances, with a term for each block of outputs. A cosine has only one.

    The tile follows from the whole problem, so a pair's terms do not depend on its wave.
    `products`, [B, M, D], receives `hidden @ weight.T`.
    """
    weight = wave.weight

    def run(tile: Tile) -> Distances:
        parts = max(1, ceil_div(weight.shape[0], tile.outputs))
        distances = wave.new_result(parts, *wave.shape)
        squares = wave.new_result(parts, *wave.shape) if wave.metric == "cosine" else None
        launch(
            _distance,
            tile.count(wave.shape) * parts,
            weight=weight,
            weight_stride=weight.stride(0),
            distances=distances,
            squares=squares,
            products=weight.new_empty(0) if products is None else products,
            keep=int(products is not None),
            parts=parts,
            **pair_arguments(wave),
            **hidden_arguments(wave),
            **output_arguments(wave),
            **product_arguments(tile, weight),
        )
        return Distances(distances) if squares is None else Distances(*cosine(distances, squares))

    return run(choose(SPACE, whole, run))
