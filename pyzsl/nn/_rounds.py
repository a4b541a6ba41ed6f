"""Ranks in two rounds: a narrow type picks each side's finalists, and float32 scores them."""

from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._engine import Query, Rank, cut, joined

# A side's finalists must lie this many times as far apart as rounding has moved them.
_CLEARANCE = 2


def _finalists(k: int) -> int:
    """Enough that rounding seldom keeps one of the true k out."""
    return k + max(4, k // 2)


def two_rounds(query: Query, rough: Rank, rescore: Rank) -> tuple[Ranking, Ranking]:
    """The finalists, as each round ranks them."""
    wider = query._replace(k=_finalists(query.k))
    first = rough(wider)
    return first, rescore(wider._replace(candidates=joined(first.classes)))


def checked_rounds(query: Query, classes: int, rough: Rank, rescore: Rank, full: Rank) -> Ranking:
    """`two_rounds` among so many `classes`, or `full` where that does not pay or cannot be trusted.

    The finalists' two logits show how far rounding moves a sample's classes. If that is much
    beside the lead over the last one of the first, or of the list's middle, a better class may
    have been left out. Asking that waits for a GPU, which a shortlist must not.
    """
    if query.candidates is not None and not query.x.is_cpu:
        return full(query)
    tried = classes if query.candidates is None else query.candidates.shape[1]
    if query.normalize or tried <= 4 * _finalists(query.k) or query.x.is_meta:
        return full(query)
    first, second = two_rounds(query, rough, rescore)
    moves = _by_class(first) - _by_class(second)
    best, middle, last = (first.logits[..., place] for place in (0, query.k // 2, -1))
    spread = moves.amax(2) - moves.amin(2)
    clear = (_CLEARANCE * spread <= best - last) & (spread <= middle - last)
    whole_side = (first.classes[..., -1] < 0) & ~best.isnan()
    return query.either(~(clear | whole_side).all(0), full, lambda _: cut(second, query.k))


def _by_class(ranking: Ranking) -> Tensor:
    return ranking.logits.gather(2, ranking.classes.argsort(dim=2))
