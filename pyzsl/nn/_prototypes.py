"""The engine of `from_prototypes`, whose classes are rows of a table and need no generator."""

from functools import partial
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._at_origin import AtOrigin, centre_of, directions, rank_tile
from pyzsl.nn._catalogue import Catalogue, Tile
from pyzsl.nn._engine import Generate, Query, joined, over_tiles
from pyzsl.nn._resolution import widest
from pyzsl.nn._scan import Scan
from pyzsl.nn._settings import Settings
from pyzsl.ops._metrics import measure
from pyzsl.ops._torch_reduce import Block, rank

# Numbers held at once.
_BLOCK = 1 << 22
# The classes that the centre is taken from.
_SAMPLE = 64


def _expanded(z: Tensor, attributes: Tensor) -> Tensor:
    return attributes.expand(z.shape[0], -1, -1)


def _rank_listed(catalogue: Catalogue, query: Query) -> Ranking:
    """Measures each sample's candidates directly."""

    def batch(query: Query) -> Ranking:
        assert query.candidates is not None
        rising = query.candidates.sort().values[:, : None if len(catalogue) else 0]
        x, rows = widest(query.x)[:, None], widest(catalogue.attributes[rising])
        logits = measure(query.metric, x, rows).mul_(-query.scale)
        if catalogue.prior is not None:
            logits += catalogue.prior[rising]
        logits = logits.float().where((rising >= 0) & catalogue.present[rising], -inf)
        out = Ranking.empty(query.x, query.k, query.normalize)
        rank([Block(slice(None), rising, logits)] if logits.numel() else [], catalogue.seen, out)
        return out

    assert query.candidates is not None
    numbers = query.candidates.shape[1] * query.x.shape[1]
    return query.in_batches(max(1, _BLOCK // max(1, numbers)), batch)


class Finalists(NamedTuple):
    """For any device: a matrix product finds each side's finalists, which are then measured."""

    product: AtOrigin

    @classmethod
    def of(cls, catalogue: Catalogue, metric: str, budget: float) -> "Finalists":
        origin = catalogue.attributes.new_zeros(1, 0)
        return cls(AtOrigin.of(_expanded, origin, catalogue, budget, metric))

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> "Finalists":
        return Finalists(self.product.extended(_expanded, attributes))

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        if query.candidates is not None:
            return _rank_listed(catalogue, query)
        if query.metric == "sqeuclidean" and self.product.reach is None:
            return self._rank_directly(catalogue, query)
        # No second measurement corrects the normaliser.
        product = self.product._replace(reach=None) if query.normalize else self.product
        rough = product.rank(_expanded, catalogue, query._replace(k=2 * query.k))
        finalists = joined(rough.classes)
        best = _rank_listed(catalogue, query._replace(candidates=finalists, normalize=False))
        logits = best.logits.masked_fill(rough.logits[..., :1].isnan(), nan)
        return Ranking(logits, best.classes, rough.normalizer)

    def _rank_directly(self, catalogue: Catalogue, query: Query) -> Ranking:
        """For classes so far from the centre that a product might cancel even in float64."""

        def of_tile(query: Query, tile: Tile, _: Ranking | None) -> Ranking:
            lengths = torch.cdist(
                widest(query.x), tile.rows, compute_mode="donot_use_mm_for_euclid_dist"
            )
            return rank_tile(query, tile, lengths.square_().mul_(-query.scale))

        def batch(query: Query) -> Ranking:
            return over_tiles(catalogue.tiles(table, widest), partial(of_tile, query))

        table = self.product.table._replace(kept=None)
        return query.in_batches(max(1, _BLOCK // table.tile_rows), batch)


class Prototypes(NamedTuple):
    """The catalogue's attributes are the prototypes. Every precision runs the same search."""

    settings: Settings
    search: Scan | Finalists
    fitted: int  # how many classes there were when the search took its centre

    @classmethod
    def of(cls, catalogue: Catalogue, settings: Settings) -> "Prototypes":
        metric, budget = settings.metric, settings.memory_budget
        if not catalogue.attributes.is_cpu:
            return cls(settings, Finalists.of(catalogue, metric, budget), len(catalogue))
        sample = catalogue.sample(_SAMPLE)
        centre = centre_of(directions(sample).float() if metric == "cosine" else sample)
        scan = Scan.of(catalogue, metric, centre, budget if settings.prune else 0)
        return cls(settings, scan, len(catalogue))

    @property
    def generate(self) -> Generate:
        return _expanded

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> "Prototypes":
        if len(catalogue) > 2 * self.fitted:
            return Prototypes.of(catalogue, self.settings)
        return self._replace(search=self.search.extended(catalogue, attributes))

    def without(self, catalogue: Catalogue, classes: Tensor) -> "Prototypes":
        return self

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        given, width = query.x.shape[1], catalogue.attributes.shape[1]
        if given != width:
            raise ValueError(f"x has {given} numbers in a sample but a prototype has {width}")
        return self.search.rank(catalogue, query)
