"""A running log(sum(exp(logit))), held as a peak and the sum of exp(logit - peak).

The two stay apart because logits reach the thousands, where adding them would round away a small
loss. A NaN never becomes the peak, and always reaches the sum.
"""

import triton
import triton.language as tl


@triton.jit
def absorb(peak: tl.tensor, total: tl.tensor, peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    """Adds a row of others to each sample's state. A single logit is a peak with the sum 1."""
    numbers = tl.where(peaks == peaks, peaks, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(numbers, 1, keep_dims=True))
    shift = tl.where(tl.abs(new_peak) == float("inf"), 0.0, new_peak)
    arriving = tl.sum(totals * tl.exp(peaks - shift), 1, keep_dims=True)
    return new_peak, total * tl.exp(peak - shift) + arriving
