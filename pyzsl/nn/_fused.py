"""The engine for a two-layer generator, on the fused kernels."""

from copy import copy
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from pyzsl.nn._catalogue import Catalogue, Tile
from pyzsl.nn._centred import Centred, Folding, bounds_of
from pyzsl.nn._engine import Generate, Query, over_tiles
from pyzsl.nn._index import Index
from pyzsl.nn._layers import Layers
from pyzsl.nn._resolution import Rounding, spacing
from pyzsl.nn._settings import Settings
from pyzsl.nn._tables import Table
from pyzsl.ops._activations import ACTIVATIONS
from pyzsl.ops._backends import multiplies_faster_in_torch
from pyzsl.ops._cpu import pack_weight
from pyzsl.ops._merge import renumbered
from pyzsl.ops._problem import Problem, Ranking
from pyzsl.ops._search import MOST_INT8_HIDDEN, Panels, Search

# Pruning needs classes to drop, and outputs to skip.
_LEAST_CLASSES_PER_K, _LEAST_OUTPUTS = 32, 33
# The index that picks the classes to try first, and how many it picks for each place in a list.
_GUESS_RANK, _GUESSES = 32, 2
# Samples that are searched together: there is a bit for each of their pairs.
_BATCH = 256
# The classes that stand for the catalogue, and the fewest and most new ones that are measured.
_SAMPLE, _LEAST_NEW, _MOST_NEW = 256, 16, 32
# The share of those that must lie close together. One close pair says little.
_CLOSEST_NEW = 0.25


class _Weights(NamedTuple):
    """The second layer at one precision."""

    matrix: Tensor
    packed: Tensor | None = None  # for the dense kernels
    panels: Panels | None = None  # for the pruned search


class Fused:
    def __init__(self, layers: Layers, catalogue: Catalogue, settings: Settings) -> None:
        precision, hidden = settings.precision, len(layers.hidden_bias)
        if precision == "int8" and hidden > MOST_INT8_HIDDEN:
            raise ValueError(f"int8 takes at most {MOST_INT8_HIDDEN} hidden units, not {hidden}")
        self._layers, self._settings = layers, settings
        self._fitted = self._measured = len(catalogue)
        attributes, sample = catalogue.attributes, catalogue.sample(_SAMPLE)
        present = attributes if catalogue.whole else attributes[catalogue.live()]
        network = Centred.of(layers, present, settings.activation, settings.negative_slope)
        folded = network.has_offset(bounds_of(network.class_terms(sample)))
        self._network = network = (
            network.balanced(sample, folded) if precision == "int8" else network
        )
        self._folding = Folding.of(network) if folded else None
        self._bias = torch.zeros_like(network.bias) if folded else network.bias
        self._terms = Table.of(network.class_terms, attributes, settings.memory_budget)
        self._bounds: Tensor | None = None  # of the class terms
        if folded or precision != "float32":
            tiles = catalogue.tiles(self._terms, network.class_terms)
            self._bounds = bounds_of(torch.cat([bounds_of(tile.rows) for tile in tiles]))
        self._prepare_search(catalogue, sample)

    @property
    def generate(self) -> Generate:
        return self._network.generate

    def _products(self, attributes: Tensor) -> Tensor:
        """At z = 0, before the activation, which shrinks rounding errors and spacings alike."""
        network = self._network
        return network.products(network.class_terms(attributes) + network.hidden_bias.float())

    def _prepare_search(self, catalogue: Catalogue, sample: Tensor) -> None:
        weight, precision = self._network.weight, self._settings.precision
        prunes = self._settings.prune and weight.is_cpu and len(weight) >= _LEAST_OUTPUTS
        prunes = prunes and sum(catalogue.sides) >= _LEAST_CLASSES_PER_K
        products = self._products(sample if prunes or precision != "float32" else sample[:0])
        self._order: Tensor | None = None  # of the outputs, where the search prunes
        self._guesses: Index | None = None
        if prunes:
            spread = ACTIVATIONS[self._settings.activation](products).var(0)
            self._order = spread.argsort(descending=True, stable=True)
        if prunes and self._terms.rows is not None:
            origin = weight.new_zeros(1, self._network.latent_weight.shape[1])
            self._guesses = Index.of(self.generate, catalogue, origin, _GUESS_RANK, len(catalogue))

        # float32 stands by for the samples whose classes a narrower type cannot tell apart.
        self._wide = _Weights(weight) if precision == "bfloat16" else self._packed(weight)
        self._narrow: _Weights | None = None
        self._spacing, self._resolved = inf, True
        if precision == "int8" and weight.is_cpu:
            order = torch.arange(len(weight), device="cpu") if self._order is None else self._order
            self._narrow = _Weights(weight, panels=Panels.of(weight, self._bias, order, "int8"))
            self._rounding = Rounding.in_int8(weight)
        elif precision != "float32":  # off the CPU, bfloat16 takes the place of integers
            self._narrow = self._packed(weight.bfloat16())
            self._rounding = Rounding.in_bfloat16(weight)
        if self._narrow is not None:
            self._spacing = spacing(products, sample)
            self._check_resolution()

    def _packed(self, weight: Tensor) -> _Weights:
        if not weight.is_cpu:
            return _Weights(weight)
        panels = None
        if self._order is not None and not multiplies_faster_in_torch(weight):
            precision = "bfloat16" if weight.dtype == torch.bfloat16 else "float32"
            panels = Panels.of(weight, self._bias, self._order, precision)
        return _Weights(weight, pack_weight(weight), panels)

    def _check_resolution(self) -> None:
        """At z = 0. A GPU goes by this, since it would have to be waited for to ask each sample."""
        assert self._bounds is not None
        terms = self._network.hidden_bias.float()[None]
        if self._folding is not None:
            terms = terms.clamp(-self._bounds[1], -self._bounds[0])
        self._resolved = terms.is_meta or not self._least_spacing(terms) > self._spacing
        if not self._resolved and self._wide.packed is None:
            self._wide = self._packed(self._wide.matrix)

    def _least_spacing(self, sample_terms: Tensor) -> Tensor:
        """[B]: how far apart the narrow type needs these samples' counterfactuals to be."""
        assert self._bounds is not None
        ends = leaky_relu(sample_terms + self._bounds[:, None], self._settings.negative_slope, True)
        return self._rounding.least_spacing(ends.abs_().amax(0))

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> "Fused":
        network, count = self._network, len(catalogue)
        if count > 2 * self._fitted or not network.suits(attributes):
            return Fused(self._layers, catalogue, self._settings)
        new = copy(self)
        new._terms = self._terms.extended(network.class_terms, attributes)
        moved = new._widen_bounds(attributes)
        if count - self._measured >= _LEAST_NEW or count <= _LEAST_NEW:
            new._measure_latest(catalogue)
            moved |= new._spacing < self._spacing
        if self._narrow is not None and moved:
            new._check_resolution()
        return new

    def _measure_latest(self, catalogue: Catalogue) -> None:
        """The work for new classes that can wait until there are several."""
        start, count = self._measured, len(catalogue)
        if self._guesses is not None:
            self._guesses = self._guesses.extended(self.generate, catalogue.attributes[start:])
        if self._narrow is not None:  # they may lie closer together than the old ones
            latest = catalogue.attributes[0 if count <= _LEAST_NEW else start :][-_MOST_NEW:]
            products = self._products(latest)
            self._spacing = min(self._spacing, spacing(products, latest, _CLOSEST_NEW))
        self._measured = count

    def _widen_bounds(self, attributes: Tensor) -> bool:
        """Takes in the latest classes, and says whether that changed the bounds."""
        old, rows = self._bounds, self._terms.rows
        if old is None:
            return False
        if rows is None:
            parts = map(self._network.class_terms, attributes.split(self._terms.tile_rows))
            rows = torch.cat([bounds_of(part) for part in parts])
        else:
            rows = rows[-len(attributes) :]
        self._bounds = bounds_of(torch.cat([old, rows]))
        return old.is_meta or not torch.equal(old, self._bounds)

    def without(self, catalogue: Catalogue, classes: Tensor) -> "Fused":
        """Starts afresh if these were the far classes that kept the narrow type from use."""
        if self._resolved or self._bounds is None:
            return self
        parts = catalogue.attributes[classes].split(self._terms.tile_rows)
        own = bounds_of(torch.cat([bounds_of(self._network.class_terms(part)) for part in parts]))
        outermost = torch.isclose(own, self._bounds, rtol=1e-4, atol=0).any(0)
        far = len(classes) > 0 and outermost.float().mean() > 0.5
        return Fused(self._layers, catalogue, self._settings) if far else self

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        terms, narrow = self._network.sample_terms(query.z), self._narrow
        if self._folding is None:
            query = query._replace(operands=(query.x, terms.float()))
        else:
            assert self._bounds is not None
            query = query._replace(operands=self._folding(query.x, terms, self._bounds))

        def in_float32(query: Query) -> Ranking:
            return self._rank_once(catalogue, query, self._wide)

        integers = self._settings.precision == "int8"
        if narrow is None or (integers and (query.normalize or query.candidates is not None)):
            return in_float32(query)

        def as_asked(query: Query) -> Ranking:
            rank = self._rank_in_two_rounds if integers else self._rank_once
            return rank(catalogue, query, narrow)

        if not query.x.is_cpu:
            return as_asked(query) if self._resolved else in_float32(query)
        least = self._least_spacing(query.operands[1])
        doubtful = least > self._spacing
        if not (self._resolved or torch.compiler.is_compiling()) and doubtful.all():
            return in_float32(query)
        if self._settings.activation == "sigmoid":
            least = least / 4  # its steepest slope
        return query.unless_crowded(least, as_asked, in_float32, doubtful)

    def _rank_once(self, catalogue: Catalogue, query: Query, weights: _Weights) -> Ranking:
        panels, terms, candidates = weights.panels, self._terms.rows, query.candidates
        if panels is None or query.normalize:
            return self._rank_densely(catalogue, query, weights)
        if candidates is None and sum(catalogue.sides) >= _LEAST_CLASSES_PER_K * query.k:
            return self._search_all(catalogue, query, panels)
        if candidates is None or terms is None:
            return self._rank_densely(catalogue, query, weights)
        search, likeliest = self._search(query, Tile(None, terms, catalogue.seen)), 2 * query.k + 4
        search = search._replace(first=candidates[:, :likeliest], rest=candidates[:, likeliest:])
        return search.run(panels, query.k)

    def _rank_in_two_rounds(self, catalogue: Catalogue, query: Query, rough: _Weights) -> Ranking:
        # Enough finalists that rounding seldom keeps one of the true k out.
        wider = query._replace(k=query.k + max(4, query.k // 2))
        if rough.panels is None:
            first = self._rank_densely(catalogue, wider, rough)
        else:
            first = self._search_all(catalogue, wider, rough.panels)
        finalists = first.classes.transpose(0, 1).flatten(1)
        best = self._rank_densely(catalogue, query._replace(candidates=finalists), self._wide)
        return best._replace(logits=best.logits.masked_fill(first.logits[..., :1].isnan(), nan))

    def _rank_densely(self, catalogue: Catalogue, query: Query, weights: _Weights) -> Ranking:
        terms, network = self._terms.rows, self._network

        def rank(query: Query, tile: Tile, listed: Tensor | None) -> Ranking:
            x, sample_terms = query.operands
            problem = Problem(
                x, sample_terms, tile.rows, weights.matrix, self._bias, listed, weights.packed,
                network.activation, network.negative_slope,
            )  # fmt: skip
            arguments = tile.seen, query.k, query.scale, query.normalize
            return Ranking(*torch.ops.pyzsl.rank_counterfactuals("auto", *arguments, *problem))

        def rank_formed(query: Query) -> Ranking:
            """Each slot becomes a class of its own, whose term is formed for this call."""
            assert query.candidates is not None
            listed, classes = query.candidates, query.candidates.flatten()
            formed = network.class_terms(catalogue.attributes[classes])
            slots = torch.arange(len(classes), device=classes.device).view_as(listed)
            tile = Tile(classes, formed, catalogue.seen[classes])
            return renumbered(rank(query, tile, slots.where(listed >= 0, -1)), classes)

        if query.candidates is None:
            tiles = catalogue.tiles(self._terms, network.class_terms)
            return over_tiles(tiles, lambda tile, _: rank(query, tile, None))
        rising = query.candidates.sort().values
        if terms is not None:
            return rank(query, Tile(None, terms, catalogue.seen), rising)
        if len(catalogue) == 0:
            rising = rising[:, :0]
        size = max(1, self._terms.tile_rows // max(1, rising.shape[1]))
        return query._replace(candidates=rising).in_batches(size, rank_formed)

    def _search(self, query: Query, tile: Tile) -> Search:
        (x, sample_terms), network = query.operands, self._network
        form = network.activation, network.negative_slope
        return Search(x, sample_terms, tile.rows, tile.seen, *form, query.scale)

    def _search_all(self, catalogue: Catalogue, query: Query, panels: Panels) -> Ranking:
        terms = self._terms.rows

        def guided(query: Query) -> Ranking:
            assert terms is not None
            search = self._search(query, Tile(None, terms, catalogue.seen))
            if self._guesses is not None:
                count = 2 * _GUESSES * query.k
                first = self._guesses.candidates(self.generate, catalogue, query, count)
                search = search._replace(first=first)
            return search._replace(present=catalogue.present).run(panels, query.k)

        def continued(tile: Tile, so_far: Ranking | None) -> Ranking:
            floor = None if so_far is None else so_far.logits[..., -1]
            return self._search(query, tile)._replace(floor=floor).run(panels, query.k)

        if terms is None:
            return over_tiles(catalogue.tiles(self._terms, self._network.class_terms), continued)
        return query.in_batches(_BATCH, guided)
