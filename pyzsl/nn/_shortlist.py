"""Approximate search: the index estimates every logit, and the engine scores the likeliest classes.

A fitted shortlist scores a fixed number of them. A tuned one follows the sample:

1. It scores each side's first few. They show how far the estimates are off for this sample: their
   shift and their spread. If no other class comes near to mattering, it stops.
2. It estimates again, with the best class so far as the anchor, and measures those two again.
3. It scores the likeliest of the classes whose estimates lie within so many spreads of the logit
   that would change the label, and goes back to 2 until there are none.

A sample is left to the full search if those are too many, or if its distance, its spread or its
latent is beyond all that tuning saw.

This is the plain definition. For a fused plan on the CPU, csrc/cpu/shortlist.h does it in one call.
"""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Engine, Query, cut, rank_logits
from pyzsl.nn._index import Index
from pyzsl.nn._plan import Plan
from pyzsl.nn._settings import Rule
from pyzsl.ops._gate import log_sums
from pyzsl.ops._merge import merge
from pyzsl.ops._problem import Ranking

# The fewest classes of a side from which the estimates' error is judged.
_LEAST_FIRST = 8
# The first estimates settle a sample if they leave this many more spreads than the rule asks.
_CLEARANCE = 3
# The classes of a side in the second round. Each later round takes twice as many.
_SECOND_ROUND = 12
# The most classes of a side that a tuned search tries: a quarter of the catalogue, within these.
_MOST = 256, 4096
# Estimates that exist at once.
_BLOCK = 1 << 22
# The most far classes that join a shortlist off the CPU.
_MOST_FAR = 1024


class Attempt(NamedTuple):
    ranking: Ranking
    unresolved: Tensor | None  # [B], the samples that need the full search
    # [B, 5]: the classes tried, the three that a `Rule` limits, and the classes estimated
    work: Tensor | None = None


def most_tried(catalogue: Catalogue, k: int) -> int:
    return max(min(sum(catalogue.sides) // 4, _MOST[1]), _MOST[0], 4 * k)


def of_fixed_size(
    index: Index, engine: Engine, catalogue: Catalogue, query: Query, size: int
) -> Attempt:
    # Asking each sample whether it is astray would wait for a GPU, so all try the far classes.
    tries_far = index.any_far and not query.x.is_cpu
    if size >= sum(catalogue.sides) or (tries_far and index.far_count > _MOST_FAR):
        return Attempt(engine.rank(catalogue, query), None)
    listed = index.candidates(engine.generate, catalogue, query, size)
    astray = index.astray(listed) if index.any_far and not tries_far else None
    listed = index.with_far(catalogue, listed) if tries_far else listed
    return Attempt(engine.rank(catalogue, query._replace(candidates=listed)), astray)


def as_needed(
    index: Index,
    engine: Engine,
    plan: Plan,
    catalogue: Catalogue,
    query: Query,
    rule: Rule,
    margin: float,
) -> Attempt:
    """With a `margin` of NaN, every place in the lists matters, and not only the label."""
    if len(query.x) > (size := max(1, _BLOCK // len(catalogue))):
        starts = range(0, len(query.x), size)
        parts = (query.part(slice(start, start + size)) for start in starts)
        lists, *rest = zip(
            *(as_needed(index, engine, plan, catalogue, part, rule, margin) for part in parts),
            strict=True,
        )
        return Attempt(
            Ranking(*(torch.cat(f, 1) for f in zip(*lists, strict=True))), *map(torch.cat, rest)
        )

    def scored(listed: Tensor, k: int) -> Ranking:
        candidates = listed.transpose(0, 1).flatten(1)
        return engine.rank(catalogue, query._replace(candidates=candidates, k=k))

    length, most = max(query.k, _LEAST_FIRST), most_tried(catalogue, query.k)
    guesses, listed, _ = index.likeliest(engine.generate, catalogue, query, length)
    first, tried = scored(listed, length), listed
    unresolved = first.logits[0, :, 0].isnan() | (first.classes[..., 0] < 0).all(0)
    centres = index.components.centres.flatten(1)
    strangeness = (query.z.flatten(1)[:, None] - centres).norm(dim=2).amin(1).float()
    unresolved |= strangeness > rule.most_latent_distance
    if index.any_far:
        unresolved |= index.astray(listed[..., 0].T)
    best, quota, guesses = cut(first, query.k), _SECOND_ROUND, guesses * query.scale
    places = listed.argsort(dim=2).gather(2, first.classes.argsort(dim=2).argsort(dim=2))
    shift, first_spread = _errors(first, guesses.gather(2, places))
    unresolved |= ~(first_spread <= rule.most_spread * query.scale)
    reach = shift + (rule.deviations + _CLEARANCE) * first_spread
    near = (listed[..., -1] >= 0) & (guesses[..., -1] + reach >= _logits_that_matter(best, margin))
    while (pending := near.any(0) & ~unresolved).any():
        leaders = best.classes[..., 0].gather(0, best.logits[..., 0].argmax(0, keepdim=True))[0]
        outputs = plan(query.z, catalogue.attributes[leaders])
        estimates = index.estimates_near(catalogue, query, leaders, outputs)
        shift, spread = _errors(
            first, estimates.expand(2, -1, -1).gather(2, first.classes.clamp(min=0))
        )
        floors = _logits_that_matter(best, margin) - shift - rule.deviations * spread
        wanted = estimates >= floors[0, :, None].where(catalogue.seen, floors[1, :, None])
        done = tried.transpose(0, 1).flatten(1)
        wanted.scatter_(1, done.where(done >= 0, leaders.clamp(min=0)[:, None]), False)
        wanted &= pending[:, None]
        listed = rank_logits(estimates.where(wanted, -inf), catalogue.seen, quota).classes
        listed = listed[..., (listed >= 0).any(1).any(0)]
        if listed.shape[2] == 0:
            break
        best, tried = merge([best, scored(listed, query.k)]), torch.cat([tried, listed], 2)
        unresolved |= ((tried >= 0).sum(2) > most).any(0)
        near, quota = listed[..., 0] >= 0, 2 * quota

    logits = best.logits[..., 0]
    if catalogue.prior is not None:
        logits = logits - catalogue.prior[best.classes[..., 0]].nan_to_num(0, 0, 0)
    nearest = logits.amax(0) / -query.scale
    limited = nearest, first_spread / query.scale, strangeness
    estimated = torch.full_like(nearest, len(catalogue))
    work = torch.stack([(tried >= 0).sum((0, 2)), *limited, estimated], 1)
    return Attempt(best, unresolved | (nearest > rule.most_distance), work)


def _errors(known: Ranking, estimates: Tensor) -> tuple[Tensor, Tensor]:
    """[B] each: the mean and the standard deviation of logit - estimate."""
    fields = known.logits - estimates, known.classes
    errors, classes = (field.transpose(0, 1).flatten(1) for field in fields)
    errors, counts = errors.where(classes >= 0, 0), (classes >= 0).sum(1)
    shift = errors.sum(1) / counts
    offsets = (errors - shift[:, None]).where(classes >= 0, 0)
    return shift, offsets.norm(dim=1) / (counts - 1).clamp(min=1).sqrt()


def _logits_that_matter(best: Ranking, margin: float) -> Tensor:
    """[2, B]: the logit that one more class of each side would need, to change the label."""
    sums = log_sums(best.logits, best.classes)
    lead = sums[0] - sums[1] - margin
    gap = lead.abs().nan_to_num(0, inf)
    # It would take the place of the last one, and raise the side's sum by the factor exp(gap).
    more = (sums + gap + (-(-gap).expm1()).log()).nan_to_num(-inf, inf, -inf)
    needed = torch.logaddexp(best.logits[..., -1], more)
    winning = torch.stack([lead > 0, ~(lead > 0)])
    return needed.minimum(best.logits[..., 0].where(winning, inf))
