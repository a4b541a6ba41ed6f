"""The seen/unseen decision, taken from the two top-K lists."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True, eq=False)
class GateOutput:
    """The gate's answer for a batch. It carries no gradients.

    Attributes:
        label: [B], the best class of the chosen side; -1 where `log_odds` is NaN.
        is_seen: [B], whether the seen side was chosen.
        log_odds: [B], log S - log U, the mean top probabilities of the seen and unseen classes.
        seen_classes: [B, k], best first, padded with -1. Ties go to the lower index.
        seen_logits: [B, k], padded with -inf.
        unseen_classes: [B, k], likewise.
        unseen_logits: [B, k], likewise.
        log_normalizer: [B], the log-sum-exp of all logits; None unless `normalize=True`.
    """

    label: Tensor
    is_seen: Tensor
    log_odds: Tensor
    seen_classes: Tensor
    seen_logits: Tensor
    unseen_classes: Tensor
    unseen_logits: Tensor
    log_normalizer: Tensor | None = None


torch.export.register_dataclass(GateOutput, serialized_type_name="pyzsl.ops.GateOutput")


def pick_side(
    log_odds: Tensor, margin: float, seen_classes: Tensor, unseen_classes: Tensor
) -> tuple[Tensor, Tensor]:
    """`label` and `is_seen`."""
    # An empty unseen side loses even to a margin that is infinite in float32.
    is_seen = (log_odds > margin) | (log_odds == inf)
    label = torch.where(is_seen, seen_classes[:, 0], unseen_classes[:, 0])
    return label.masked_fill(log_odds.isnan(), -1), is_seen


def padded(logits: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A `Ranking`'s lists at length `k`. They are made no longer than the classes can fill."""
    missing = k - logits.shape[-1]
    if missing == 0:
        return logits, classes
    filler = logits[..., :1].clamp(max=-inf).expand(-1, -1, missing)  # NaN stays NaN
    return torch.cat([logits, filler], -1), pad(classes, (0, missing), value=-1)


def log_sums(logits: Tensor, classes: Tensor) -> Tensor:
    """[2, B]: the log-sum-exp of each side's list."""
    # Both sides count the same number of classes, or the smaller one would gain. Each keeps its
    # best in any case, so an empty side is -inf against something finite.
    uneven = classes.amin(0) < 0
    uneven[:, 0] = False
    return logits.masked_fill(uneven, -inf).logsumexp(-1)


def decide(
    logits: Tensor, classes: Tensor, normalizer: Tensor, margin: float, k: int | None = None
) -> GateOutput:
    """Takes the fields of a `Ranking`. The answer's lists are padded to `k`, if that is given."""
    seen_classes, unseen_classes = classes.unbind()
    log_seen, log_unseen = log_sums(logits, classes).unbind()
    log_odds = log_seen - log_unseen
    label, is_seen = pick_side(log_odds, margin, seen_classes, unseen_classes)
    if k is not None and k != logits.shape[-1]:
        logits, classes = padded(logits, classes, k)
        seen_classes, unseen_classes = classes.unbind()
    return GateOutput(
        label=label,
        is_seen=is_seen,
        log_odds=log_odds,
        seen_classes=seen_classes,
        seen_logits=logits[0],
        unseen_classes=unseen_classes,
        unseen_logits=logits[1],
        log_normalizer=normalizer.sum(0) if normalizer.shape[0] else None,
    )
