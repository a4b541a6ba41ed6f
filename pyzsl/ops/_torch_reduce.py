"""The running softmax and top-K lists in plain PyTorch."""

from collections.abc import Iterable, Iterator
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking


class Block(NamedTuple):
    """Some logits of some samples. A sample meets its classes in rising order."""

    rows: slice
    classes: Tensor  # [M] or [rows, M]
    logits: Tensor  # [rows, M]


def running_normalizer(blocks: Iterable[Block], out: Tensor) -> Iterator[Block]:
    """Passes the blocks on, and keeps each sample's peak logit and log(sum(exp(logit - peak)))."""
    peak, log_sum = out.fill_(-inf)
    for block in blocks:
        rows, _, logits = block
        new_peak = torch.maximum(peak[rows], logits.amax(1))
        shift = new_peak.nan_to_num(0, 0, 0)
        earlier = (peak[rows] - shift) + log_sum[rows]
        log_sum[rows] = torch.logaddexp(earlier, (logits - shift[:, None]).logsumexp(1))
        peak[rows] = new_peak
        yield block


def _best_places(logits: Tensor, k: int) -> Tensor:
    """The places of the k largest, best first. Unlike in `topk`, a tie goes to the earlier one."""
    count = logits.shape[-1]
    kth = logits.topk(k).values[..., -1:]
    earliness = torch.arange(count, 0, -1, device=logits.device)
    priority = earliness.where(logits == kth, 0).masked_fill_(logits > kth, count + 1)
    places = priority.topk(k).indices.sort().values
    order = logits.gather(-1, places).argsort(descending=True, stable=True)
    return places.gather(-1, order)


def rank(blocks: Iterable[Block], seen: Tensor, out: Ranking) -> None:
    out.logits.fill_(-inf)
    out.classes.fill_(-1)
    met_nan = torch.zeros(out.logits.shape[1], dtype=torch.bool, device=seen.device)
    if len(out.normalizer):
        blocks = running_normalizer(blocks, out.normalizer)
    seen = torch.cat([seen, seen.new_zeros(1)])  # the class -1 reads this one
    for rows, classes, logits in blocks:
        met_nan[rows] |= logits.isnan().any(1)
        is_seen = seen[classes]
        sides = torch.stack([logits.where(is_seen, -inf), logits.where(~is_seen, -inf)])
        # The lists come first, so their padding wins every tie at -inf.
        pool = torch.cat([out.logits[:, rows], sides], -1)
        pool_classes = torch.cat([out.classes[:, rows], classes.expand_as(sides)], -1)
        places = _best_places(pool, out.logits.shape[-1])
        out.logits[:, rows] = pool.gather(-1, places)
        out.classes[:, rows] = pool_classes.gather(-1, places)
    out.logits.masked_fill_(met_nan[:, None], nan)
    out.classes.masked_fill_(met_nan[:, None], -1)
