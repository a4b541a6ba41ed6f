"""Joins the rankings of disjoint sets of classes."""

from collections.abc import Sequence
from math import nan

import torch
from torch import Tensor

from pyzsl._problem import Ranking


def renumbered(ranking: Ranking, classes: Tensor) -> Ranking:
    """Takes a ranking of the places in `classes`. Those must rise, so that ties fall alike."""
    if len(classes) == 0:
        return ranking
    return ranking._replace(classes=classes[ranking.classes].masked_fill_(ranking.classes < 0, -1))


def joined(parts: Sequence[Ranking]) -> Ranking:
    """Their lists end to end, under the normaliser of all their classes."""
    normalizer = parts[0].normalizer
    if len(normalizer):
        peaks, log_sums = torch.stack([part.normalizer for part in parts], 1)
        peak = peaks.amax(0)
        log_sum = ((peaks - peak.nan_to_num(0, 0, 0)) + log_sums).logsumexp(0)
        normalizer = torch.stack([peak, log_sum])
    logits, classes = [part.logits for part in parts], [part.classes for part in parts]
    return Ranking(torch.cat(logits, -1), torch.cat(classes, -1), normalizer)


def best_of(lists: Ranking, k: int) -> Ranking:
    """Puts lists in order, with ties to the lower class, and keeps up to `k` of each."""
    classes, by_class = lists.classes.sort()
    logits = lists.logits.gather(-1, by_class)
    best = logits.argsort(descending=True, stable=True)[..., :k]
    logits, classes = logits.gather(-1, best), classes.gather(-1, best)
    spoilt = logits[0, :, :1].isnan()  # a NaN is sorted first, and fills both of a part's lists
    return Ranking(
        logits.masked_fill(spoilt, nan), classes.masked_fill(spoilt, -1), lists.normalizer
    )


def merge(parts: Sequence[Ranking]) -> Ranking:
    """What one pass over all their classes would give."""
    return best_of(joined(parts), parts[0].logits.shape[-1])
