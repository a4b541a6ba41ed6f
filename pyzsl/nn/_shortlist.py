"""Approximate search: the index estimates every logit, and the engine scores the likeliest classes.

A fitted shortlist scores a fixed number of them. A tuned one follows the sample:

1. It scores each side's first few. They show how far the estimates are off for this sample: their
   shift and their spread. If no other class comes near to mattering, it stops.
2. It estimates again, with the best class so far as the anchor. Much of the error that is left is
   linear in the classes' components, so a ridge regression on the scored classes takes that off.
   The shift and the spread are then those of its errors on classes that it leaves out in turn.
3. It scores the likeliest of the classes whose estimates lie within so many spreads of the logit
   that would change the label, and goes back to 2 until there are none.

A sample is left to the full search if those are too many, or if its distance, its spread or its
latent is beyond all that tuning saw.

This is the plain definition. For a fused plan on the CPU, csrc/cpu/shortlist.h does it in one call.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Engine, Query, cut, joined, rank_logits
from pyzsl.nn._index import Index
from pyzsl.nn._plan import Plan
from pyzsl.nn._settings import Rule
from pyzsl.ops._gate import log_sums
from pyzsl.ops._merge import merge

# The fewest classes of a side from which the estimates' error is judged.
_LEAST_FIRST = 8
# The first estimates settle a sample if they leave this many more spreads than the rule asks.
_CLEARANCE = 0.5
# The classes of a side in the second round. Each later round takes twice as many.
_SECOND_ROUND = 12
# Rounds of up to so many classes a side teach the estimates.
_MOST_TEACHING = 48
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
    classes = sum(catalogue.sides)
    return max(min(classes // 4, _MOST[1]), classes // 16, _MOST[0], 4 * k)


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


@dataclass(frozen=True)
class Tuned:
    """With a `margin` of NaN, every place in the lists matters, and not only the label."""

    index: Index
    engine: Engine
    plan: Plan
    catalogue: Catalogue
    rule: Rule
    margin: float

    def attempt(self, query: Query) -> Attempt:
        size = max(1, _BLOCK // len(self.catalogue))
        starts = range(0, len(query.x), size)
        parts = [self._attempt(query.part(slice(start, start + size))) for start in starts]
        lists, *rest = zip(*parts, strict=True)
        ranking = Ranking(*(torch.cat(field, 1) for field in zip(*lists, strict=True)))
        return Attempt(ranking, *map(torch.cat, rest))

    def _scored(self, query: Query, listed: Tensor) -> Ranking:
        candidates = joined(listed)
        return self.engine.rank(self.catalogue, query._replace(candidates=candidates))

    def _attempt(self, query: Query) -> Attempt:
        index, catalogue, rule = self.index, self.catalogue, self.rule
        longer = query._replace(k=max(query.k, _LEAST_FIRST))
        guesses, listed, _ = index.likeliest(self.engine.generate, catalogue, query, longer.k)
        first, guesses = self._scored(longer, listed), guesses * query.scale
        places = listed.argsort(dim=2).gather(2, first.classes.argsort(dim=2).argsort(dim=2))
        errors = (first.logits - guesses.gather(2, places))[..., :_MOST_TEACHING]
        shift, spread = _moments(joined(errors), joined(first.classes[..., :_MOST_TEACHING]) >= 0)
        centres = index.components.centres.flatten(1)
        strangeness = (query.z.flatten(1)[:, None] - centres).norm(dim=2).amin(1).float()
        usual = (spread <= rule.most_spread * query.scale) & (
            strangeness <= rule.most_latent_distance
        )
        unresolved = ~usual | (first.classes[..., 0] < 0).all(0)
        if index.any_far:
            unresolved |= index.astray(listed[..., 0].T)

        tried = (listed >= 0).sum(2)
        reach = guesses[..., -1] + shift + (rule.deviations + _CLEARANCE) * spread
        needed = _logits_that_matter(cut(first, query.k), self.margin)
        near = (listed[..., -1] >= 0) & (reach >= needed)
        rows = (near.any(0) & ~unresolved).nonzero()[:, 0]
        best, lost = self._searched_on(query, first, rows, tried)

        logits = best.logits[..., 0]
        if catalogue.prior is not None:
            logits = logits - catalogue.prior[best.classes[..., 0]].nan_to_num(0, 0, 0)
        nearest = logits.amax(0) / -query.scale
        unresolved |= lost | (nearest > rule.most_distance)
        unresolved |= (tried > most_tried(catalogue, query.k)).any(0)
        estimated = torch.full_like(nearest, len(catalogue))
        work = torch.stack([tried.sum(0), nearest, spread / query.scale, strangeness, estimated], 1)
        return Attempt(best, unresolved, work)

    def _searched_on(
        self, query: Query, first: Ranking, rows: Tensor, tried: Tensor
    ) -> tuple[Ranking, Tensor]:
        """Steps 2 and 3, for these `rows` of the batch. It adds to the counts in `tried` [2, B].

        Also returns the samples whose estimates have become NaN.
        """
        catalogue, quota = self.catalogue, _SECOND_ROUND
        best = Ranking(*(field.clone() for field in cut(first, query.k)))
        anchors = torch.full_like(tried[0], -1)
        estimates, floors = (
            query.x.new_empty(len(anchors), len(catalogue)),
            torch.zeros_like(query.x[:, 0]),
        )
        queries = query.x.new_zeros(len(anchors), self.index.rows.shape[1])
        done = joined(first.classes)
        logits, known = map(joined, cut(first, _MOST_TEACHING)[:2])
        learned = torch.zeros_like(anchors)
        while len(rows):
            own = _rows_of(best, rows)
            leaders = own.classes[..., 0].gather(0, own.logits[..., 0].argmax(0, keepdim=True))[0]
            counts = (known >= 0).sum(1)
            wiser = (counts >= learned + _SECOND_ROUND)[rows]
            stale = rows[wiser | (leaders != anchors[rows])]
            if len(moved := rows[leaders != anchors[rows]]):
                anchors[rows], part = leaders, query.part(moved)
                outputs = self.plan(part.z, catalogue.attributes[anchors[moved]])
                queries[moved] = self.index.queries_near(part, anchors[moved], outputs)
            if len(stale):
                learned[stale] = counts[stale]
                estimates[stale], floors[stale] = self._estimated_again(
                    queries[stale], query.scale, known[stale], logits[stale]
                )
            left = estimates[rows].scatter_(
                1, done[rows].where(done[rows] >= 0, leaders[:, None]), -inf
            )
            guesses, listed, _ = rank_logits(left, catalogue.seen, quota)
            needed = _logits_that_matter(own, self.margin) + floors[rows]
            listed = listed.where(guesses >= needed[..., None], -1)
            listed = listed[..., (listed >= 0).any(1).any(0)]
            if listed.shape[2] == 0:
                break
            new = self._scored(query.part(rows)._replace(k=max(query.k, listed.shape[2])), listed)
            own = merge([own, cut(new, query.k)])
            best.logits[:, rows], best.classes[:, rows] = own.logits, own.classes
            done = _extended(done, rows, joined(listed))
            if quota <= _MOST_TEACHING:
                more = cut(new, listed.shape[2])
                logits = _extended(logits, rows, joined(more.logits))
                known = _extended(known, rows, joined(more.classes))
            tried[:, rows] += (listed >= 0).sum(2)
            few = (tried[:, rows] <= most_tried(catalogue, query.k)).all(0)
            goes_on = (listed[..., 0] >= 0).any(0) & ~own.logits[0, :, 0].isnan()
            rows, quota = rows[few & goes_on], 2 * quota
        return best, floors.isnan()

    def _estimated_again(
        self, queries: Tensor, scale: float, known: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Step 2, from the `logits` of the `known` classes [B, M].

        Returns the estimates [B, C], and the least that estimate - logit is taken to be [B].
        """
        absent, order = (known < 0).sort(dim=1, stable=True)
        order = order[:, : int((~absent).sum(1).max())]
        known, logits = known.gather(1, order), logits.gather(1, order)
        found, left_out = self.index.corrected(self.catalogue, queries, scale, known, logits)
        given = known >= 0
        offset, _ = _moments(logits - found.gather(1, known.clamp(min=0)), given)
        shift, spread = _moments(left_out, given)
        return found, -offset - shift - self.rule.deviations * spread


def _rows_of(ranking: Ranking, rows: Tensor) -> Ranking:
    return Ranking(*(field[:, rows] for field in ranking))


def _extended(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """With more `columns` for these `rows`. The other rows get -1 there."""
    more = columns.new_full((len(table), columns.shape[1]), -1)
    return torch.cat([table, more.index_copy_(0, rows, columns)], 1)


def _moments(errors: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """[B] each: the mean and the standard deviation of the errors that are `given`."""
    counts = given.sum(1)
    shift = errors.where(given, 0).sum(1) / counts
    offsets = (errors - shift[:, None]).where(given, 0)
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
