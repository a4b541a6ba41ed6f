"""`gate(x)` for a generator: one fixed prototype per class, in plain PyTorch.

Distances come from one matrix product, as |x|² - 2 x·p + |p|² about a centre among the classes.
That cancels for a sample that is far from the centre, so such a sample is measured in float64.
So is one whose best dot product is small beside its length times the centre's.
"""

from functools import partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue, Tile
from pyzsl.nn._engine import Generate, Query, Rank, check_width, over_tiles, rank_logits
from pyzsl.nn._resolution import spacing, widest
from pyzsl.nn._tables import Table
from pyzsl.ops._metrics import unit

# Logits held at once.
_BLOCK = 1 << 22
# While |x|² is at most this many times a distance, float32 gives that to about a thousandth.
_CANCELLATION = 1 << 13
# Offsets from a centre that is this many times a sample's size have lost what the sample needs.
_COARSE = 16
# The classes that the centre is taken from.
_SAMPLE = 64
# Squared lengths between these neither underflow nor overflow in float32.
_LEAST_REACH, _MOST_REACH = 1e-25, 1e30


def _spread_out(rows: Tensor) -> Tensor:
    return rows[:: 1 + rows.shape[0] // _SAMPLE]


def centre_of(prototypes: Tensor) -> Tensor:
    """The median, which a far class does not move."""
    if prototypes.shape[0] == 0:
        return prototypes.new_zeros(prototypes.shape[1])
    return prototypes.nanmedian(0).values.nan_to_num(0, 0, 0)


def directions(rows: Tensor) -> Tensor:
    """In float64, where no length overflows."""
    return unit(widest(rows))


def _rows(offsets: Tensor) -> Tensor:
    return torch.cat([offsets, offsets.square().sum(1, keepdim=True)], dim=1)


def _about(centre: Tensor, query: Query) -> Query:
    """Its operands are the left side of the product, and the size of the terms that may cancel."""
    if query.metric == "sqeuclidean":
        offsets = query.x - centre
        return query._replace(operands=(offsets, offsets.square().sum(1, keepdim=True)))
    x = directions(query.x) if query.metric == "cosine" else widest(query.x)
    sizes = x.norm(dim=1, keepdim=True) * widest(centre).norm()
    return query._replace(operands=((x * query.scale).to(centre.dtype), sizes))


def rank_tile(query: Query, tile: Tile, logits: Tensor) -> Ranking:
    """Adds the tile's priors to `logits`, in place."""
    if tile.prior is not None:
        logits = logits.add_(tile.prior)
    return rank_logits(logits.to(query.x.dtype), tile.seen, query.k, query.normalize)


def _rank(query: Query, tile: Tile) -> Ranking:
    rows = tile.rows

    def batch(query: Query) -> Ranking:
        offsets, lengths = query.operands
        if query.metric == "sqeuclidean":
            distances = torch.addmm(rows[:, -1], offsets, rows[:, :-1].T, alpha=-2)
            logits = distances.add_(lengths).mul_(-query.scale)
            if logits.dtype == torch.float64 or not logits.is_cpu:  # no second measurement follows
                logits = logits.clamp_(max=0)
        else:
            logits = offsets @ rows[:, :-1].T
        return rank_tile(query, tile, logits)

    return query.in_batches(max(64, _BLOCK // max(1, rows.shape[0])), batch)


def _amended(query: Query, ranking: Ranking, prior: Tensor | None, in_float64: Rank) -> Ranking:
    """Measures again the samples whose best distance has cancelled, or left float32's range."""
    if query.metric == "cosine":
        return ranking
    sizes, best = query.operands[1][:, 0], ranking.logits[..., 0]
    if prior is not None and prior.shape[0]:
        best = best - prior[ranking.classes[..., 0]].nan_to_num(0, 0, 0)
    best = best.amax(0)
    if query.metric == "dot":
        best = best.abs().neg().nan_to_num(0, 0, 0)
    sound = torch.add(best, sizes, alpha=query.scale / _CANCELLATION) < 0
    return query.either(~sound, in_float64, lambda _: ranking)


def nearest(x: Tensor, prototypes: Tensor, seen: Tensor) -> Ranking:
    """The nearest prototype of each side."""

    def in_float64(query: Query) -> Ranking:
        wide = widest(prototypes)
        return _rank(_about(wide.new_zeros(1), query), Tile(None, _rows(wide), seen))

    centre = centre_of(_spread_out(prototypes))
    query = _about(centre, Query(x, x, 1, 1.0, False))
    ranking = _rank(query, Tile(None, _rows(prototypes - centre), seen))
    return _amended(query, ranking, None, in_float64)


def _generated(
    generate: Generate, origin: Tensor, metric: str, centre: Tensor, attributes: Tensor
) -> Tensor:
    prototypes = generate(origin, attributes)[0]
    if metric == "sqeuclidean":
        return _rows(prototypes - centre)
    return _rows(directions(prototypes).float() if metric == "cosine" else prototypes)


class AtOrigin(NamedTuple):
    """The prototypes that a generator gives at z = 0."""

    origin: Tensor
    metric: str
    centre: Tensor
    table: Table
    fitted: int  # how many classes there were when the centre was taken
    # A GPU would have to be waited for to ask each sample. It uses float32 for all of them if every
    # class lies within this squared length, and float64 if this is None.
    reach: float | None

    @classmethod
    def of(
        cls, generate: Generate, origin: Tensor, catalogue: Catalogue, budget: float, metric: str
    ) -> "AtOrigin":
        sample = catalogue.attributes[_spread_out(catalogue.live())]
        prototypes = generate(origin, sample)[0]
        centre = centre_of(prototypes)
        table = Table.of(
            partial(_generated, generate, origin, metric, centre), catalogue.attributes, budget
        )
        reach = None
        if not (origin.is_cpu or origin.is_meta or torch.compiler.is_compiling()):
            reach = inf if metric == "cosine" else _CANCELLATION * spacing(prototypes, sample) ** 2
            reach = min(reach, _MOST_REACH) if reach > _LEAST_REACH else None
        return cls(origin, metric, centre, table, len(catalogue), reach).noting_far(0)

    def noting_far(self, start: int) -> "AtOrigin":
        rows, reach = self.table.rows, self.reach
        if reach is None or (rows is not None and (rows[start:, -1] <= reach).all()):
            return self
        return self._replace(reach=None)

    def extended(self, generate: Generate, attributes: Tensor) -> "AtOrigin":
        form = partial(_generated, generate, self.origin, self.metric, self.centre)
        table = self.table.extended(form, attributes)
        return self._replace(table=table).noting_far(-len(attributes))

    def rank(self, generate: Generate, catalogue: Catalogue, query: Query) -> Ranking:
        check_width(query.x, self.centre.shape[0])
        form = partial(_generated, generate, self.origin, self.metric, self.centre)

        def in_float64(query: Query) -> Ranking:
            table, centre, own_form = self.table, widest(self.centre), form
            if self._too_coarse(query.x):
                table, centre = table._replace(kept=None), torch.zeros_like(centre)
                own_form = partial(_generated, generate, self.origin, self.metric, centre)
            query = _about(centre, query)

            def of_tile(tile: Tile, _: Ranking | None) -> Ranking:
                return _rank(query, tile._replace(rows=_rows(widest(tile.rows[:, :-1]))))

            return over_tiles(catalogue.tiles(table, own_form, table.tile_rows), of_tile)

        if not query.x.is_cpu and self.reach is None:
            return in_float64(query)
        query = _about(self.centre, query)
        tiles = catalogue.tiles(self.table, form, _BLOCK // 64)
        ranking = over_tiles(tiles, lambda tile, _: _rank(query, tile))
        return _amended(query, ranking, catalogue.prior, in_float64) if query.x.is_cpu else ranking

    def _too_coarse(self, x: Tensor) -> bool:
        if self.metric != "sqeuclidean" or not x.is_cpu or torch.compiler.is_compiling():
            return False
        return bool((_COARSE * widest(x).norm(dim=1) < widest(self.centre).norm()).any())
