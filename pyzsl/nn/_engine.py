"""What a gate needs of a generator, whatever its form."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from math import inf
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue, Tile
from pyzsl.nn._recording import is_exported
from pyzsl.ops._merge import merge, renumbered
from pyzsl.ops._torch_reduce import Block, rank

Generate = Callable[[Tensor, Tensor], Tensor]
Rank = Callable[["Query"], Ranking]


class Query(NamedTuple):
    x: Tensor
    z: Tensor
    k: int
    scale: float
    normalize: bool
    metric: str = "sqeuclidean"
    candidates: Tensor | None = None  # [B, M], distinct or -1, with the likeliest first
    operands: tuple[Tensor, ...] = ()  # what an engine has made of `x` and `z`, a row for each

    def part(self, rows: slice | Tensor) -> "Query":
        return self._replace(
            x=self.x[rows],
            z=self.z[rows],
            candidates=None if self.candidates is None else self.candidates[rows],
            operands=tuple(operand[rows] for operand in self.operands),
        )

    def in_batches(self, size: int, rank: Rank) -> Ranking:
        if self.x.shape[0] <= size:
            return rank(self)
        starts = range(0, self.x.shape[0], size)
        parts = [rank(self.part(slice(start, start + size))) for start in starts]
        return Ranking(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))

    def either(self, doubtful: Tensor, careful: Rank, usual: Rank) -> Ranking:
        """`careful` for the samples that are `doubtful` [B], and `usual` for the others."""
        if is_exported():
            return self._either_in_a_graph(doubtful, careful, usual)
        count = int(doubtful.count_nonzero())
        if count == 0:
            return usual(self)
        if count == len(doubtful):
            return careful(self)
        rows = doubtful.nonzero()[:, 0]
        fields = zip(usual(self), careful(self.part(rows)), strict=True)
        return Ranking(*(field.index_copy(1, rows, better) for field, better in fields))

    def unless_crowded(
        self, least: Tensor, rough: Rank, careful: Rank, doubtful: Tensor | bool = False
    ) -> Ranking:
        """`rough`, which tells apart only classes that lie `least` [B] apart, or else `careful`.

        That takes the samples that are `doubtful` already, and those with two classes within
        `least` of them. It finds the close classes that a sample of the catalogue misses.
        """
        found = rough(self if self.k > 1 else self._replace(k=2))
        near = (found.logits > least.square().mul_(-self.scale).unsqueeze(1)).sum((0, 2))
        return self.either((near > 1) | doubtful, careful, lambda _: cut(found, self.k))

    def _either_in_a_graph(self, doubtful: Tensor, careful: Rank, usual: Rank) -> Ranking:
        first = usual(self)

        def amended() -> tuple[Tensor, ...]:
            logits, classes, normalizer = careful(self)
            return (
                logits.where(doubtful[:, None], first.logits),
                classes.where(doubtful[:, None], first.classes),
                normalizer.where(doubtful, first.normalizer),
            )

        return Ranking(*torch.cond(doubtful.any(), amended, lambda: tuple(map(torch.clone, first))))


class Engine(Protocol):
    """Ranks the classes of the catalogue that it was made for. It never changes."""

    @property
    def generate(self) -> Generate:
        """Gives [N, M, D] in float32, for N latents and M classes."""

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> "Engine":
        """The engine for `catalogue`, which has gained these classes."""

    def without(self, catalogue: Catalogue, classes: Tensor) -> "Engine":
        """The engine for `catalogue`, which has lost these classes."""

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking: ...


def over_tiles(tiles: Iterable[Tile], rank: Callable[[Tile, Ranking | None], Ranking]) -> Ranking:
    """Merges rank(tile, the ranking so far) over the tiles."""
    total = None
    for tile in tiles:
        part = rank(tile, total)
        part = part if tile.classes is None else renumbered(part, tile.classes)
        total = part if total is None else merge([total, part])
    assert total is not None
    return total


def rank_logits(logits: Tensor, seen: Tensor, k: int, normalize: bool = False) -> Ranking:
    return Ranking(*torch.ops.pyzsl.rank_logits("auto", logits, seen, k, normalize))


def rank_distances(query: Query, distances: Tensor, tile: Tile, listed: Tensor | None) -> Ranking:
    """They are to each of the tile's classes, or to those `listed`, which rise. It changes them."""
    logits = distances.mul_(-query.scale)
    if tile.prior is not None:
        logits += tile.prior if listed is None else tile.prior[listed]
    if listed is None:
        return rank_logits(logits, tile.seen, query.k, query.normalize)
    out = Ranking.empty(query.x, query.k, query.normalize)
    block = Block(slice(None), listed, logits.masked_fill_(listed < 0, -inf))
    rank([block] if logits.numel() else [], tile.seen, out)
    return out


def joined(lists: Tensor) -> Tensor:
    """Both sides' lists [2, B, M], as one row for each sample."""
    return lists.transpose(0, 1).flatten(1)


def cut(ranking: Ranking, k: int) -> Ranking:
    """The first k of each list."""
    logits, classes = (field[..., :k].contiguous() for field in ranking[:2])
    return Ranking(logits, classes, ranking.normalizer)


def autocast(device: torch.device, enabled: bool) -> AbstractContextManager[object]:
    """Turns bfloat16 autocast on or off. It leaves no trace in a graph if it is off already."""
    kind = "cpu" if device.type == "meta" else device.type
    if enabled or torch.is_autocast_enabled(kind):
        return torch.autocast(kind, torch.bfloat16, enabled=enabled)
    return nullcontext()


def check_width(x: Tensor, width: int) -> None:
    if x.shape[1] != width:
        raise ValueError(f"x has {x.shape[1]} numbers in a sample but the generator gives {width}")
