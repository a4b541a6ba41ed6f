"""Keeps the "torch" back end's tie rule among classes that have equal terms.

A matrix product rounds a row by its place, so such twins can get logits that differ in the last
bit. They are put right in the finished lists.
"""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from pyzsl._problem import Problem, Ranking
from pyzsl.ops._merge import best_of
from pyzsl.ops._tiles import classes_of, tiles
from pyzsl.ops._torch_reduce import Block, rank

# So many columns tell nearly all rows apart, which spares reading the rest.
_FIRST_COLUMNS = 8
_BLOCK_PAIRS = 1 << 18


def _keys(terms: Tensor) -> Tensor:
    """Equal for equal rows: `cumsum`, unlike `sum`, adds every row in the same order."""
    return (terms.double() * torch.arange(terms.shape[1], device=terms.device).exp()).cumsum(1)[
        :, -1
    ]


def _repeated(problem: Problem, listed: Tensor) -> Tensor:
    """The classes that may be twins, of which one is `listed`."""
    terms, candidates = problem.class_hidden[:, :_FIRST_COLUMNS], problem.candidates
    if candidates is None:
        tried = torch.arange(len(terms), device=terms.device)
    else:
        tried = candidates[candidates >= 0].unique()
    keys = _keys(terms[tried])
    alike = torch.isin(keys, _keys(terms[listed[listed >= 0]]))
    _, groups, sizes = keys[alike].unique(return_inverse=True, return_counts=True)
    suspects: Tensor = tried[alike][sizes[groups] > 1]
    return suspects


def settle_ties(problem: Problem, seen: Tensor, out: Ranking) -> None:
    """Gives twins the best of their logits, and their places in a list to the lowest of them."""
    if problem.class_hidden.numel() == 0 or len(twins := _repeated(problem, out.classes)) == 0:
        return
    terms = problem.class_hidden[twins].nan_to_num(0, inf, -inf)  # NaN cannot be sorted
    distinct, groups = terms.unique(dim=0, return_inverse=True)
    alone = len(distinct)  # the group of every other class, and of the class -1
    group_of = groups.new_full([len(seen) + 1], alone).index_copy_(0, twins, groups)
    listed = group_of[out.classes]

    def blocks() -> Iterator[Block]:
        for rows, slots in tiles(problem.shape, _BLOCK_PAIRS):
            shared = out.logits.new_full((rows.stop - rows.start, alone + 1), -inf)
            for side in (0, 1):
                shared.scatter_reduce_(1, listed[side, rows], out.logits[side, rows], "amax")
            shared[:, alone] = -inf
            classes = classes_of(problem, rows, slots)
            yield Block(rows, classes, shared.gather(1, group_of[classes].expand(len(shared), -1)))

    k = out.logits.shape[2]
    rank(blocks(), seen, again := Ranking.empty(problem.x, k, normalize=False))
    logits = torch.cat([out.logits.where(listed == alone, -inf), again.logits], 2)
    classes = torch.cat([out.classes.where(listed == alone, -1), again.classes], 2)
    best = best_of(Ranking(logits, classes, out.normalizer), k)
    out.logits.copy_(best.logits)
    out.classes.copy_(best.classes)
