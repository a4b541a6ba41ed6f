"""The gate for one fixed prototype per class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyzsl.nn._catalogue import Catalogue, Table, Tile
from pyzsl.nn._engine import Generate, Query, check_width, over_tiles, rank_logits
from pyzsl.ops._problem import Ranking

# Logits held at once.
_BLOCK = 1 << 22


def _centre_of(prototypes: Tensor) -> Tensor:
    """Distances are taken about this point, where |x|² - 2 x·p + |p|² cancels least."""
    return prototypes.nanmean(0).nan_to_num()


def _rows(offsets: Tensor) -> Tensor:
    return torch.cat([offsets, offsets.square().sum(1, keepdim=True)], dim=1)


def _rank(query: Query, rows: Tensor, seen: Tensor) -> Ranking:
    def batch(query: Query) -> Ranking:
        distances = torch.addmm(rows[:, -1], query.x, rows[:, :-1].T, alpha=-2)
        distances.add_(query.x.square().sum(1, keepdim=True)).clamp_(min=0)
        return rank_logits(distances.mul_(-query.scale), seen, query.k, query.normalize)

    return query.in_batches(max(64, _BLOCK // max(1, rows.shape[0])), batch)


def nearest(x: Tensor, prototypes: Tensor, seen: Tensor) -> Ranking:
    """The nearest prototype of each side."""
    centre = _centre_of(prototypes)
    return _rank(Query(x - centre, x, 1, 1.0, False), _rows(prototypes - centre), seen)


@dataclass(frozen=True)
class _Generated:
    generate: Generate
    z: Tensor
    centre: Tensor

    def __call__(self, attributes: Tensor) -> Tensor:
        return _rows(self.generate(self.z, attributes)[0] - self.centre)


class AtOrigin:
    """The prototypes that a generator gives at z = 0."""

    def __init__(
        self, generate: Generate, origin: Tensor, catalogue: Catalogue, budget: float
    ) -> None:
        self._catalogue = catalogue
        self._centre = _centre_of(generate(origin, catalogue.attributes[:256])[0])
        self._table = Table(
            _Generated(generate, origin, self._centre), catalogue.attributes, budget
        )

    def append(self, attributes: Tensor) -> None:
        self._table.append(attributes)

    def rank(self, x: Tensor, k: int, scale: float, normalize: bool) -> Ranking:
        check_width(x, self._centre.shape[0])
        query = Query(x - self._centre, x, k, scale, normalize)

        def of_tile(tile: Tile, _: Ranking | None) -> Ranking:
            return _rank(query, tile.rows, tile.seen)

        return over_tiles(self._catalogue.tiles(self._table, _BLOCK // 64), of_tile)
