"""Adds a wave of logits to each lane's log-sum-exp and to its two lists of the best classes."""

import triton.language as tl

from ._interpreter import span
from ._keys import EMPTY, encode, offer
from ._launch import kernel
from ._log_sum_exp import absorb
from ._logits import load_logits, samples_of


@kernel
def scan(
    values: tl.tensor,
    part_stride: tl.tensor,
    row_stride: tl.tensor,
    parts: tl.tensor,
    factor: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    target: tl.tensor,
    seen: tl.tensor,
    sums: tl.tensor,
    lists: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    lanes: tl.tensor,
    k: tl.tensor,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_PLACES: tl.constexpr,
) -> None:
    lane = tl.program_id(0) % lanes
    sample = samples_of(tl.program_id(0) // lanes, BLOCK_SAMPLES)
    has_sample = sample < samples
    # Not `has_sample & (first_slot > 0)`, which Triton 3.9's interpreter refuses as a mask.
    resumed = sample < tl.where(first_slot > 0, samples, 0)
    state = sums + sample * 3 * lanes + lane
    peak = tl.load(state, mask=resumed, other=float("-inf"))
    total = tl.load(state + lanes, mask=resumed, other=0.0)
    target_logit = tl.load(state + 2 * lanes, mask=resumed, other=0.0)
    if seen is not None:
        place = tl.arange(0, BLOCK_PLACES)[None, :]
        seen_list = lists + (sample * 2 * lanes + lane) * k + place
        unseen_list = seen_list + lanes * k
        best_seen = tl.load(seen_list, mask=resumed & (place < k), other=EMPTY)
        best_unseen = tl.load(unseen_list, mask=resumed & (place < k), other=EMPTY)

    for start in span(lane * BLOCK_SLOTS, slots, lanes * BLOCK_SLOTS):
        slot = start + tl.arange(0, BLOCK_SLOTS)[None, :]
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
        peak, total = absorb(peak, total, logits, 1.0)
        if target is not None:
            is_target = index == tl.load(target + sample, mask=has_sample, other=0)
            target_logit += tl.sum(tl.where(is_target, logits, 0.0), 1, keep_dims=True)
        if seen is not None:
            keys = encode(logits, index)
            is_seen = tl.load(seen + index, mask=index >= 0, other=0) != 0
            best_seen = offer(best_seen, tl.where(is_seen, keys, EMPTY), k)
            best_unseen = offer(best_unseen, tl.where(is_seen, EMPTY, keys), k)

    tl.debug_barrier()  # several warps may each read a copy of the state
    tl.store(state, peak, mask=has_sample)
    tl.store(state + lanes, total, mask=has_sample)
    tl.store(state + 2 * lanes, target_logit, mask=has_sample)
    if seen is not None:
        tl.store(seen_list, best_seen, mask=has_sample & (place < k))
        tl.store(unseen_list, best_unseen, mask=has_sample & (place < k))
