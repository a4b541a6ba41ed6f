"""What a gate needs of a generator, whatever its form."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyzsl.nn._catalogue import Tile
from pyzsl.ops._merge import merge, renumbered
from pyzsl.ops._problem import Ranking

Generate = Callable[[Tensor, Tensor], Tensor]


class Query(NamedTuple):
    x: Tensor
    z: Tensor
    k: int
    scale: float
    normalize: bool
    candidates: Tensor | None = None  # [B, M], distinct or -1, with the likeliest first

    def in_batches(self, size: int, rank: Callable[["Query"], Ranking]) -> Ranking:
        if self.x.shape[0] <= size:
            return rank(self)
        parts = []
        for start in range(0, self.x.shape[0], size):
            rows = slice(start, start + size)
            listed = None if self.candidates is None else self.candidates[rows]
            parts.append(rank(self._replace(x=self.x[rows], z=self.z[rows], candidates=listed)))
        return Ranking(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))


class Engine(Protocol):
    """Ranks the classes of the catalogue that it was made with."""

    @property
    def generate(self) -> Generate:
        """Gives [N, M, D] in float32, for N latents and M classes."""

    def append(self, attributes: Tensor) -> None:
        """Follows classes that have been added to the catalogue."""

    def remove(self, classes: Tensor) -> None:
        """Follows classes that have been removed from it."""

    def rank(self, query: Query) -> Ranking: ...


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


def check_width(x: Tensor, width: int) -> None:
    if x.shape[1] != width:
        raise ValueError(f"x has {x.shape[1]} numbers in a sample but the generator gives {width}")
