"""The engine for a two-layer generator, on the fused kernels."""

from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, linear

from pyzsl.nn._catalogue import Catalogue, Table, Tile
from pyzsl.nn._engine import Query, over_tiles
from pyzsl.nn._index import Index
from pyzsl.ops._backends import multiplies_faster_in_torch
from pyzsl.ops._cpu import pack_weight
from pyzsl.ops._merge import renumbered
from pyzsl.ops._problem import Problem, Ranking
from pyzsl.ops._search import Panels, Search
from pyzsl.ops._torch import ACTIVATIONS

# Pruning needs classes to drop, and outputs to skip.
_LEAST_CLASSES_PER_K, _LEAST_OUTPUTS = 32, 33
# The index that picks the classes to try first, and how many it picks for each place in a list.
_GUESS_RANK, _GUESSES = 32, 2
# Samples that are searched together: there is a bit for each of their pairs.
_BATCH = 256


class Layers(NamedTuple):
    """In float32. The first layer is split by what it reads."""

    latent_weight: Tensor
    attribute_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor

    def class_terms(self, attributes: Tensor) -> Tensor:
        return linear(attributes.float(), self.attribute_weight)

    def sample_terms(self, z: Tensor) -> Tensor:
        return linear(z.float(), self.latent_weight, self.hidden_bias)

    def balanced(self, attributes: Tensor) -> "Layers":
        """The same function, with each hidden unit's size shared between its value and its weights.

        Integers give all units one step, in which a small unit with large weights would be lost.
        The factors are powers of two, so floating-point results do not change.
        """
        terms = linear(attributes, self.attribute_weight, self.hidden_bias)
        value = (terms.square().mean(0) + self.latent_weight.square().sum(1)).sqrt()
        exponent = (self.weight.norm(dim=0) / value).log2().nan_to_num(0) / 2
        factor = exponent.clamp(-16, 16).round().exp2()
        return Layers(
            self.latent_weight * factor[:, None],
            self.attribute_weight * factor[:, None],
            self.hidden_bias * factor,
            self.weight / factor,
            self.bias,
        )


class Options(NamedTuple):
    activation: str
    negative_slope: float
    precision: str
    prune: bool
    memory_budget: float


@dataclass(frozen=True)
class _Network:
    layers: Layers
    options: Options

    def __call__(self, z: Tensor, attributes: Tensor) -> Tensor:
        terms = self.layers.class_terms(attributes) + self.layers.sample_terms(z)[:, None]
        hidden = leaky_relu(terms, self.options.negative_slope, inplace=True)
        output = linear(hidden, self.layers.weight, self.layers.bias)
        return ACTIVATIONS[self.options.activation](output)


class Fused:
    def __init__(self, layers: Layers, catalogue: Catalogue, options: Options) -> None:
        if options.precision == "int8":
            layers = layers.balanced(catalogue.sample(256, len(catalogue)).float())
        self._layers, self._catalogue, self._options = layers, catalogue, options
        self.generate = _Network(layers, options)
        self._terms = Table(self._layers.class_terms, catalogue.attributes, options.memory_budget)
        self._weight = (
            layers.weight.bfloat16() if options.precision == "bfloat16" else layers.weight
        )
        self._packed = pack_weight(self._weight) if self._weight.is_cpu else None
        self._prepare_search()

    def _prepare_search(self) -> None:
        catalogue, options, weight = self._catalogue, self._options, self._weight
        self._guesses: Index | None = None
        self._panels: dict[str, Panels] = {}
        self._fitted = len(catalogue)
        if not weight.is_cpu:
            return
        order = torch.arange(len(weight), device="cpu")
        prunes = options.prune and len(weight) >= _LEAST_OUTPUTS
        if prunes and len(catalogue) >= _LEAST_CLASSES_PER_K:
            origin = self._layers.latent_weight.new_zeros(1, self._layers.latent_weight.shape[1])
            spread = self.generate(origin, catalogue.sample(256, len(catalogue)))[0].var(0)
            order = spread.argsort(descending=True, stable=True)
            if self._terms.rows is not None:
                self._guesses = Index(self.generate, catalogue, origin, _GUESS_RANK, len(catalogue))
            if not multiplies_faster_in_torch(weight):
                precision = "bfloat16" if options.precision == "bfloat16" else "float32"
                self._panels["exact"] = Panels.of(weight, self._layers.bias, order, precision)
        if options.precision == "int8":
            self._panels["rough"] = Panels.of(weight, self._layers.bias, order, "int8")

    def append(self, attributes: Tensor) -> None:
        self._terms.append(attributes)
        if len(self._catalogue) > 2 * self._fitted:
            self._prepare_search()
        elif self._guesses is not None:
            self._guesses.append(attributes)

    def remove(self, classes: Tensor) -> None:
        if self._guesses is not None:
            self._guesses.remove(classes)

    def rank(self, query: Query) -> Ranking:
        if query.candidates is not None:
            return self._rank_listed(query, query.candidates)
        if query.normalize:
            return self._rank_densely(query, self._weight)
        if self._options.precision == "int8":
            return self._rank_in_two_rounds(query)
        enough = sum(self._catalogue.sides) >= _LEAST_CLASSES_PER_K * query.k
        if enough and "exact" in self._panels:
            return self._search_all(query, self._panels["exact"])
        return self._rank_densely(query, self._weight)

    def _rank_in_two_rounds(self, query: Query) -> Ranking:
        """Off the CPU, bfloat16 takes the place of integers."""
        # Enough finalists that rounding seldom keeps one of the true k out.
        wider = query._replace(k=query.k + max(4, query.k // 2))
        if "rough" in self._panels:
            rough = self._search_all(wider, self._panels["rough"])
        else:
            rough = self._rank_densely(wider, self._weight.bfloat16())
        finalists = rough.classes.transpose(0, 1).flatten(1)
        best = self._rank_densely(query._replace(candidates=finalists), self._weight)
        return best._replace(logits=best.logits.masked_fill(rough.logits[..., :1].isnan(), nan))

    def _rank_listed(self, query: Query, candidates: Tensor) -> Ranking:
        terms, likeliest = self._terms.rows, 2 * query.k + 4
        if terms is None or "exact" not in self._panels:
            return self._rank_densely(query, self._weight)
        search = self._search(query, Tile(None, terms, self._catalogue.seen))
        search = search._replace(first=candidates[:, :likeliest], rest=candidates[:, likeliest:])
        return search.run(self._panels["exact"], query.k)

    def _rank_densely(self, query: Query, weight: Tensor) -> Ranking:
        catalogue, terms = self._catalogue, self._terms.rows

        def rank(query: Query, tile: Tile, listed: Tensor | None) -> Ranking:
            problem = Problem(
                query.x, self._layers.sample_terms(query.z), tile.rows, weight, self._layers.bias,
                listed, self._packed, self._options.activation, self._options.negative_slope,
            )  # fmt: skip
            arguments = tile.seen, query.k, query.scale, query.normalize
            return Ranking(*torch.ops.pyzsl.rank_counterfactuals("auto", *arguments, *problem))

        def rank_formed(query: Query) -> Ranking:
            """Each slot becomes a class of its own, whose term is formed for this call."""
            assert query.candidates is not None
            listed, classes = query.candidates, query.candidates.flatten()
            formed = self._layers.class_terms(catalogue.attributes[classes])
            slots = torch.arange(len(classes), device=classes.device).view_as(listed)
            tile = Tile(classes, formed, catalogue.seen[classes])
            return renumbered(rank(query, tile, slots.where(listed >= 0, -1)), classes)

        if query.candidates is None:
            return over_tiles(catalogue.tiles(self._terms), lambda tile, _: rank(query, tile, None))
        rising = query.candidates.sort().values
        if terms is not None:
            return rank(query, Tile(None, terms, catalogue.seen), rising)
        size = max(1, self._terms.tile_rows // max(1, rising.shape[1]))
        return query._replace(candidates=rising).in_batches(size, rank_formed)

    def _search(self, query: Query, tile: Tile) -> Search:
        return Search(
            query.x, self._layers.sample_terms(query.z), tile.rows, tile.seen,
            self._options.activation, self._options.negative_slope, query.scale,
        )  # fmt: skip

    def _search_all(self, query: Query, panels: Panels) -> Ranking:
        catalogue, terms = self._catalogue, self._terms.rows

        def guided(query: Query) -> Ranking:
            assert terms is not None
            search = self._search(query, Tile(None, terms, catalogue.seen))
            if self._guesses is not None:
                first = self._guesses.candidates(query.x, query.z, 2 * _GUESSES * query.k)
                search = search._replace(first=first)
            return search._replace(present=catalogue.present).run(panels, query.k)

        def continued(tile: Tile, so_far: Ranking | None) -> Ranking:
            floor = None if so_far is None else so_far.logits[..., -1]
            return self._search(query, tile)._replace(floor=floor).run(panels, query.k)

        if terms is None:
            return over_tiles(catalogue.tiles(self._terms), continued)
        return query.in_batches(_BATCH, guided)
