"""From the gradient of the distances to that of the product `hidden @ weight.T`."""

import triton.language as tl
from torch import Tensor

from pyzsl._problem import Problem

from ._activations import activate_backward
from ._cosine import LEAST_LENGTH
from ._distance import Distances
from ._generator import (
    at,
    class_at,
    generate,
    load_rows,
    locate,
    output_arguments,
    pair_arguments,
)
from ._interpreter import narrow, widen
from ._launch import ceil_div, kernel, launch
from ._tiling import Tile, arranged

_TILE = Tile(4, 16, outputs=64)


@kernel
def _output_gradient(
    x: tl.tensor,
    x_stride: tl.tensor,
    bias: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    grad_distance: tl.tensor,
    distances: tl.tensor,
    lengths: tl.tensor,
    products: tl.tensor,
    x_terms: tl.tensor,
    bias_terms: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    output_width: tl.tensor,
    ACTIVATION: tl.constexpr,
    METRIC: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(output_width, BLOCK_OUTPUTS)
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    _, slot_tile, sample, slot = locate(tile, samples, BLOCK_SAMPLES, BLOCK_SLOTS)
    _, has_class = class_at(candidates, candidate_stride, sample, slot, samples, slots)
    output = block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, None, :]
    has_sample, has_output = sample < samples, output < output_width
    inside = has_sample & (slot < slots) & has_output
    place = at(products, output_width, sample * slots + slot, output)

    product = widen(tl.load(place, mask=inside, other=0.0))
    generated = generate(product, bias, output, has_output, ACTIVATION)
    wanted = widen(load_rows(x, x_stride, sample, output, has_sample & has_output))
    has_pair = has_sample & (slot < slots)
    arriving = load_rows(grad_distance, slots, sample, slot, has_pair)
    if METRIC == "sqeuclidean":
        grad_generated = 2 * arriving * (generated - wanted)
        grad_x = -grad_generated
    elif METRIC == "dot":
        grad_generated, grad_x = -arriving * wanted, -arriving * generated
    else:
        length = load_rows(lengths, slots, sample, slot, has_pair)
        distance = load_rows(distances, slots, sample, slot, has_pair)
        is_short = length < LEAST_LENGTH
        inverse = 1 / tl.where(is_short, LEAST_LENGTH, length)
        direction = generated * inverse
        grad_generated = (
            -arriving * inverse * (wanted + tl.where(is_short, 0.0, distance) * direction)
        )
        grad_x = -arriving * direction
    # Selected, not multiplied by zero: an empty slot may hold NaN.
    counts = has_sample & has_class
    grad_x = tl.where(counts, grad_x, 0.0)
    grad_product = tl.where(counts, activate_backward(grad_generated, generated, ACTIVATION), 0.0)
    tl.store(place, narrow(grad_product, products.dtype.element_ty), mask=inside)

    term, has_term = slot_tile * samples + sample, has_sample & has_output
    if x_terms is not None:
        place = at(x_terms, output_width, term, output)
        tl.store(place, tl.sum(grad_x, 1, keep_dims=True), mask=has_term)
    if bias_terms is not None:
        place = at(bias_terms, output_width, term, output)
        tl.store(place, tl.sum(grad_product, 1, keep_dims=True), mask=has_term)


def output_gradient(
    wave: Problem,
    found: Distances,
    grad_distance: Tensor,
    products: Tensor,
    *,
    of_x: bool,
    of_bias: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Overwrites `products`, [B, M, D], with their gradient.

    Returns the terms of the gradients of `x` and `bias`, each [tiles, B, D] if it is wanted.
    """
    tile = arranged(_TILE, wave.shape, 1, wave.x.shape[1])
    sample_tiles, slot_tiles = tile.counts(wave.shape)
    x_terms, bias_terms = (
        wave.new_result(slot_tiles, *wave.x.shape) if wanted else None for wanted in (of_x, of_bias)
    )
    launch(
        _output_gradient,
        sample_tiles * slot_tiles * ceil_div(wave.x.shape[1], tile.outputs),
        grad_distance=grad_distance.contiguous(),
        distances=None if found.lengths is None else found.parts,
        lengths=found.lengths,
        products=products,
        x_terms=x_terms,
        bias_terms=bias_terms,
        **pair_arguments(wave),
        **output_arguments(wave),
        **tile.arguments(),
        BLOCK_OUTPUTS=tile.outputs,
    )
    return x_terms, bias_terms
