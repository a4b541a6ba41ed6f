"""Merges each sample's lanes into its normaliser, its loss and its best classes in order."""

import triton.language as tl

from ._interpreter import span
from ._keys import EMPTY, decode, in_order, offer
from ._launch import kernel
from ._log_sum_exp import absorb
from ._logits import samples_of


@kernel
def merge(
    sums: tl.tensor,
    lists: tl.tensor,
    normalizer: tl.tensor,
    losses: tl.tensor,
    best_logits: tl.tensor,
    best_classes: tl.tensor,
    samples: tl.tensor,
    lanes: tl.tensor,
    k: tl.tensor,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_PLACES: tl.constexpr,
) -> None:
    sample = samples_of(tl.program_id(0), BLOCK_SAMPLES)
    has_sample = sample < samples
    peak = tl.full((BLOCK_SAMPLES, 1), float("-inf"), tl.float32)
    total = tl.full((BLOCK_SAMPLES, 1), 0.0, tl.float32)
    target_logit = total
    for first_lane in span(0, lanes, BLOCK_SLOTS):
        lane = first_lane + tl.arange(0, BLOCK_SLOTS)[None, :]
        state, has_lane = sums + sample * 3 * lanes + lane, has_sample & (lane < lanes)
        peaks = tl.load(state, mask=has_lane, other=float("-inf"))
        peak, total = absorb(peak, total, peaks, tl.load(state + lanes, mask=has_lane, other=0.0))
        target_logits = tl.load(state + 2 * lanes, mask=has_lane, other=0.0)
        target_logit += tl.sum(target_logits, 1, keep_dims=True)

    log_sum = tl.log(total)
    if normalizer is not None:
        tl.store(normalizer + sample, peak, mask=has_sample)
        tl.store(normalizer + samples + sample, log_sum, mask=has_sample)
    if losses is not None:
        tl.store(losses + sample, (peak - target_logit) + log_sum, mask=has_sample)
    if lists is not None:
        place = tl.arange(0, BLOCK_PLACES)[None, :]
        has_place, met_nan = has_sample & (place < k), total != total
        for side in span(0, 2):
            first_list = lists + (sample * 2 + side) * lanes * k
            best = tl.load(first_list + place, mask=has_place & (place < lanes * k), other=EMPTY)
            for first_entry in span(k, lanes * k, BLOCK_SLOTS):
                entry = first_entry + tl.arange(0, BLOCK_SLOTS)[None, :]
                has_entry = has_sample & (entry < lanes * k)
                best = offer(best, tl.load(first_list + entry, mask=has_entry, other=EMPTY), k)
            logits, index = decode(in_order(best, k))
            out = (side * samples + sample) * k + place
            tl.store(best_logits + out, tl.where(met_nan, total, logits), mask=has_place)
            tl.store(best_classes + out, tl.where(met_nan, -1, index), mask=has_place)
