"""The gradient of the cross-entropy in each distance: scale * (is_target - probability)."""

import triton.language as tl
from torch import Tensor

from ._launch import kernel, launch
from ._logits import Logits, load_logits, samples_of
from ._tiling import row_tile


@kernel
def _loss_gradient(
    values: tl.tensor,
    part_stride: tl.tensor,
    row_stride: tl.tensor,
    parts: tl.tensor,
    factor: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    target: tl.tensor,
    normalizer: tl.tensor,
    normalizer_stride: tl.tensor,
    grad_loss: tl.tensor,
    grad_distance: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    slot_tiles = tl.cdiv(slots, BLOCK_SLOTS)
    sample = samples_of(tl.program_id(0) // slot_tiles, BLOCK_SAMPLES)
    slot = tl.program_id(0) % slot_tiles * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)[None, :]
    has_sample = sample < samples
    logits, index = load_logits(
        values,
        part_stride,
        row_stride,
        parts,
        factor,
        candidates,
        candidate_stride,
        sample,
        slot,
        samples,
        slots,
        first_slot,
    )
    peak = tl.load(normalizer + sample, mask=has_sample, other=0.0)
    log_sum = tl.load(normalizer + normalizer_stride + sample, mask=has_sample, other=0.0)
    probability = tl.exp((logits - peak) - log_sum)
    is_target = index == tl.load(target + sample, mask=has_sample, other=0)
    arriving = tl.load(grad_loss + sample, mask=has_sample, other=0.0)
    grad = factor * arriving * (probability - is_target.to(tl.float32))
    tl.store(grad_distance + sample * slots + slot, grad, mask=has_sample & (slot < slots))


def loss_gradient(logits: Logits, target: Tensor, normalizer: Tensor, grad_loss: Tensor) -> Tensor:
    """[B, M] for the wave. The other arguments cover every sample."""
    _, samples, slots = logits.parts.shape
    tile, grad_distance = row_tile((samples, slots)), normalizer.new_empty(samples, slots)
    launch(
        _loss_gradient,
        tile.count((samples, slots)),
        target=target[logits.rows],
        normalizer=normalizer[:, logits.rows],
        normalizer_stride=normalizer.stride(0),
        grad_loss=grad_loss[logits.rows],
        grad_distance=grad_distance,
        **logits.arguments(),
        **tile.arguments(),
    )
    return grad_distance
