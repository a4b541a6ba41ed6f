"""The gradient of the weight: grad_product.T @ activation(sample + class)."""

import triton.language as tl
from torch import Tensor

from pyzsl._problem import Problem

from ._activations import activate
from ._generator import (
    at,
    by_pair,
    class_at,
    hidden_arguments,
    load_rows,
    locate,
    pair_arguments,
    within,
)
from ._interpreter import add_product, finished, narrow, span, widen
from ._launch import ceil_div, kernel, launch, multiprocessors
from ._tiling import Tile
from ._tuning import Space, choose, product_arguments

SPACE = Space(
    "weight_gradient",
    narrow=(Tile(4, 16, 64, 64), Tile(4, 16, 128, 256, warps=8)),
    tf32=(Tile(2, 16, 64, 64),),
    ieee=(Tile(2, 8, 64, 64),),
)


@kernel
def _weight_gradient(
    sample_hidden: tl.tensor,
    sample_stride: tl.tensor,
    class_hidden: tl.tensor,
    class_stride: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    grad_products: tl.tensor,
    terms: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    lanes: tl.tensor,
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
    PAIRS: tl.constexpr = BLOCK_SAMPLES * BLOCK_SLOTS
    hidden_blocks = tl.cdiv(hidden_width, BLOCK_HIDDEN)
    blocks = hidden_blocks * tl.cdiv(output_width, BLOCK_OUTPUTS)
    lane, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    units = block % hidden_blocks * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN)
    outputs = block // hidden_blocks * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    unit, output = units[:, None, None], outputs[None, :]
    has_unit = within(unit, hidden_width, WHOLE_BLOCKS)
    has_output = within(output, output_width, WHOLE_BLOCKS)
    tiles = tl.cdiv(samples, BLOCK_SAMPLES) * tl.cdiv(slots, BLOCK_SLOTS)

    # Transposed, so that the hidden layer is again the operand that stays in registers.
    grad = tl.zeros((BLOCK_HIDDEN, BLOCK_OUTPUTS), tl.float32)
    tl.assume(lane < tiles)  # for the same reason as at_least_one
    for tile in span(lane, tiles, lanes):
        _, _, sample, slot = locate(tile, samples, BLOCK_SAMPLES, BLOCK_SLOTS)
        pair = by_pair(sample * slots + slot, BLOCK_SAMPLES, BLOCK_SLOTS)
        has_pair = by_pair((sample < samples) & (slot < slots), BLOCK_SAMPLES, BLOCK_SLOTS)
        arriving = load_rows(grad_products, output_width, pair, output, has_pair & has_output)

        sample, slot = sample.permute(2, 0, 1), slot.permute(2, 0, 1)
        index, has_class = class_at(candidates, candidate_stride, sample, slot, samples, slots)
        has_sample = sample < samples
        sample_term = load_rows(sample_hidden, sample_stride, sample, unit, has_sample & has_unit)
        class_term = load_rows(class_hidden, class_stride, index, unit, has_class & has_unit)
        hidden_input = widen(sample_term) + widen(class_term)
        hidden = narrow(activate(hidden_input, HIDDEN_ACTIVATION, PARAMETER), arriving.dtype)
        grad = finished(add_product(grad, hidden.reshape(BLOCK_HIDDEN, PAIRS), arriving, PRECISION))

    place = at(terms, hidden_width, lane * output_width + output, units[:, None])
    tl.store(place, grad, mask=has_output & within(units[:, None], hidden_width, WHOLE_BLOCKS))


def weight_gradient(whole: Problem, wave: Problem, grad_products: Tensor) -> Tensor:
    """The terms of the gradient, [lanes, D, H]. Lanes share out the pairs of a small weight."""
    outputs, hidden = wave.weight.shape
    if wave.candidates is not None:
        # An empty slot's gradient is zero, but zero times NaN is not. A sample with a class spreads
        # its NaN in any case.
        idle = wave.candidates.amax(1, keepdim=True) < 0
        wave = wave._replace(sample_hidden=wave.sample_hidden.where(~idle, 0).contiguous())

    def run(tile: Tile) -> Tensor:
        blocks = ceil_div(hidden, tile.hidden) * ceil_div(outputs, tile.outputs)
        room = 2 * multiprocessors(wave.weight.device) // max(1, blocks)
        lanes = max(1, min(room, tile.count(wave.shape)))
        terms = wave.new_result(lanes, outputs, hidden)
        launch(
            _weight_gradient,
            lanes * blocks,
            grad_products=grad_products,
            terms=terms,
            lanes=lanes,
            **pair_arguments(wave),
            **hidden_arguments(wave),
            **product_arguments(tile, wave.weight),
        )
        return terms

    return run(choose(SPACE, whole, run))
