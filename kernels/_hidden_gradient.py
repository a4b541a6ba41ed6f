"""The gradient of the two hidden terms: activation'(sample + class) * (grad_product @ weight)."""

import triton.language as tl
from torch import Tensor

from pyzsl._problem import Problem

from ._activations import activate_backward_at
from ._generator import (
    at,
    at_least_one,
    by_pair,
    class_at,
    hidden_arguments,
    load_rows,
    locate,
    pair_arguments,
    within,
)
from ._interpreter import add_product, span, widen
from ._launch import ceil_div, kernel, launch
from ._tiling import Tile
from ._tuning import Space, choose, product_arguments

SPACE = Space(
    "hidden_gradient",
    narrow=(Tile(4, 16, 64, 64), Tile(8, 16, 128, 64, warps=8)),
    tf32=(Tile(4, 16, 64, 32),),
    ieee=(Tile(4, 16, 64, 16),),
)


@kernel
def _hidden_gradient(
    sample_hidden: tl.tensor,
    sample_stride: tl.tensor,
    class_hidden: tl.tensor,
    class_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    grad_products: tl.tensor,
    sample_terms: tl.tensor,
    class_terms: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    hidden_width: tl.tensor,
    output_width: tl.tensor,
    HIDDEN_ACTIVATION: tl.constexpr,
    PARAMETER: tl.constexpr,
    PRECISION: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(hidden_width, BLOCK_HIDDEN)
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    sample_tile, slot_tile, sample, slot = locate(tile, samples, BLOCK_SAMPLES, BLOCK_SLOTS)
    has_sample, has_slot = sample < samples, slot < slots
    pair = sample * slots + slot
    row = by_pair(pair, BLOCK_SAMPLES, BLOCK_SLOTS)
    has_row = by_pair(has_sample & has_slot, BLOCK_SAMPLES, BLOCK_SLOTS)
    units = block * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)
    column, unit = units[None, :], units[None, None, :]
    hby_pair = within(column, hidden_width, WHOLE_BLOCKS)

    grad = tl.zeros((BLOCK_SAMPLES * BLOCK_SLOTS, BLOCK_HIDDEN), tl.float32)
    for first_output in span(0, at_least_one(output_width), BLOCK_OUTPUTS):
        outputs = first_output + tl.arange(0, BLOCK_OUTPUTS)
        has_output = within(outputs, output_width, WHOLE_BLOCKS)
        has_grad, has_weight = has_row & has_output[None, :], has_output[:, None] & hby_pair
        arriving = load_rows(grad_products, output_width, row, outputs[None, :], has_grad)
        weights = load_rows(weight, weight_stride, outputs[:, None], column, has_weight)
        grad = add_product(grad, arriving, weights, PRECISION)

    has_unit = within(unit, hidden_width, WHOLE_BLOCKS)
    index, has_class = class_at(candidates, candidate_stride, sample, slot, samples, slots)
    sample_term = load_rows(sample_hidden, sample_stride, sample, unit, has_sample & has_unit)
    class_term = load_rows(class_hidden, class_stride, index, unit, has_class & has_unit)
    hidden_input = widen(sample_term) + widen(class_term)
    grad = grad.reshape(BLOCK_SAMPLES, BLOCK_SLOTS, BLOCK_HIDDEN)
    grad = activate_backward_at(grad, hidden_input, HIDDEN_ACTIVATION, PARAMETER)
    grad = tl.where(has_sample & has_class, grad, 0.0)

    if sample_terms is not None:
        place = at(sample_terms, hidden_width, slot_tile * samples + sample, unit)
        tl.store(place, tl.sum(grad, 1, keep_dims=True), mask=has_sample & has_unit)
    if class_terms is not None:
        if candidates is None:
            place = at(class_terms, hidden_width, sample_tile * slots + slot, unit)
            tl.store(place, tl.sum(grad, 0, keep_dims=True), mask=has_slot & has_unit)
        else:
            place = at(class_terms, hidden_width, pair, unit)
            tl.store(place, grad, mask=has_sample & has_slot & has_unit)


def hidden_gradient(
    whole: Problem, wave: Problem, grad_products: Tensor, *, of_samples: bool, of_classes: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The terms of the gradients of `sample_hidden` and `class_hidden`, if they are wanted.

    The first are [tiles, B, H]. The second are [tiles, C, H], or [B, M, H] with candidates.
    """
    weight, (samples, slots) = wave.weight, wave.shape
    width = weight.shape[1]

    def run(tile: Tile) -> tuple[Tensor | None, Tensor | None]:
        sample_tiles, slot_tiles = tile.counts(wave.shape)
        groups = sample_tiles if wave.candidates is None else samples
        sample_terms = wave.new_result(slot_tiles, samples, width) if of_samples else None
        class_terms = wave.new_result(groups, slots, width) if of_classes else None
        launch(
            _hidden_gradient,
            sample_tiles * slot_tiles * ceil_div(width, tile.hidden),
            weight=weight,
            weight_stride=weight.stride(0),
            grad_products=grad_products,
            sample_terms=sample_terms,
            class_terms=class_terms,
            **pair_arguments(wave),
            **hidden_arguments(wave),
            **product_arguments(tile, weight),
        )
        return sample_terms, class_terms

    return run(choose(SPACE, whole, run))
