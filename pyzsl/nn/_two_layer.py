"""The engine for two layers around a leaky ReLU, under the squared distance.

For this form offsets can be taken out of the layers, and the error of a narrow type is known
before it runs.
"""

from dataclasses import replace
from functools import partial
from math import inf, nan
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._centred import Centred, Folding, bounds_of
from pyzsl.nn._engine import Query, cut
from pyzsl.nn._fused import LEAST_NEW, SAMPLE, Fused
from pyzsl.nn._layers import Layers
from pyzsl.nn._plan import Linear, Plan
from pyzsl.nn._resolution import Rounding, spacing
from pyzsl.nn._rounds import two_rounds
from pyzsl.nn._settings import Settings

# The most new classes that are measured, and the share of them that must lie close together. One
# close pair says little.
_MOST_NEW, _CLOSEST_NEW = 32, 0.25


class TwoLayer(Fused):
    def __init__(self, plan: Plan, catalogue: Catalogue, settings: Settings) -> None:
        """`Layers.within` must accept the plan."""
        layers, precision = Layers.within(plan), settings.precision
        assert layers is not None
        attributes, sample = catalogue.attributes, catalogue.sample(SAMPLE)
        present = attributes if catalogue.whole else attributes[catalogue.live()]
        network = Centred.of(layers, present, plan.activation, plan.steps[-1].parameter)
        folded = network.has_offset(bounds_of(network.class_terms(sample)))
        network = network.balanced(sample, folded) if precision == "int8" else network
        self._given, self._network = plan, network
        self._folding = Folding.of(network) if folded else None
        centred = replace(
            layers.plan(plan.activation, network.negative_slope),
            class_branch=network.class_terms,
            head=Linear(network.weight, torch.zeros_like(network.bias) if folded else network.bias),
        )
        super().__init__(centred, catalogue, settings)

        self._bounds: Tensor | None = None  # of the class terms
        if folded or precision != "float32":
            tiles = catalogue.tiles(self._terms, network.class_terms)
            self._bounds = bounds_of(torch.cat([bounds_of(tile.rows) for tile in tiles]))
        self._spacing, self._resolved = inf, True
        if self._narrow is not None:
            integers = self._narrow.precision == "int8"
            self._rounding = (Rounding.in_int8 if integers else Rounding.in_bfloat16)(
                network.weight
            )
            self._spacing = spacing(self._products(sample), sample)
            self._check_resolution()

    def generate(self, z: Tensor, attributes: Tensor) -> Tensor:
        return self._network.generate(z, attributes)

    @property
    def latent_branch(self) -> Linear | None:
        network = self._network
        return None if self._folding else Linear(network.latent_weight, network.hidden_bias)

    def operands(self, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        terms = self._network.sample_terms(z)
        if self._folding is None:
            return x, terms.float()
        assert self._bounds is not None
        return self._folding(x, terms, self._bounds)

    def _products(self, attributes: Tensor) -> Tensor:
        """At z = 0, before the activation, which shrinks rounding errors and spacings alike."""
        network = self._network
        return network.products(network.class_terms(attributes) + network.hidden_bias.float())

    def _check_resolution(self) -> None:
        """At z = 0. A GPU goes by this, since it would have to be waited for to ask each sample."""
        assert self._bounds is not None
        terms = self._network.hidden_bias.float()[None]
        if self._folding is not None:
            terms = terms.clamp(-self._bounds[1], -self._bounds[0])
        self._resolved = terms.is_meta or not self._least_spacing(terms) > self._spacing

    def _least_spacing(self, sample_terms: Tensor) -> Tensor:
        """[B]: how far apart the narrow type needs these samples' counterfactuals to be."""
        assert self._bounds is not None
        ends = leaky_relu(sample_terms + self._bounds[:, None], self._network.negative_slope, True)
        return self._rounding.least_spacing(ends.abs_().amax(0))

    def _afresh(self, catalogue: Catalogue) -> Self:
        return type(self)(self._given, catalogue, self._settings)

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> Self:
        if not self._network.suits(attributes):
            return self._afresh(catalogue)
        new = super().extended(catalogue, attributes)
        moved = new._widen_bounds(attributes) or new._spacing < self._spacing  # noqa: SLF001
        if self._narrow is not None and moved:
            new._check_resolution()  # noqa: SLF001
        return new

    def _measure_latest(self, catalogue: Catalogue) -> None:
        if self._narrow is not None:  # they may lie closer together than the old ones
            start = 0 if len(catalogue) <= LEAST_NEW else self._measured
            latest = catalogue.attributes[start:][-_MOST_NEW:]
            closest = spacing(self._products(latest), latest, _CLOSEST_NEW)
            self._spacing = min(self._spacing, closest)
        super()._measure_latest(catalogue)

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

    def without(self, catalogue: Catalogue, classes: Tensor) -> Self:
        """Starts afresh if these were the far classes that kept the narrow type from use."""
        if self._resolved or self._bounds is None:
            return self
        parts = catalogue.attributes[classes].split(self._terms.tile_rows)
        own = bounds_of(torch.cat([bounds_of(self._network.class_terms(part)) for part in parts]))
        outermost = torch.isclose(own, self._bounds, rtol=1e-4, atol=0).any(0)
        far = len(classes) > 0 and outermost.float().mean() > 0.5
        return self._afresh(catalogue) if far else self

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        if len(query.x) == 0:
            return Ranking.empty(query.x, query.k, query.normalize)
        query, narrow = query._replace(operands=self.operands(query.x, query.z)), self._narrow
        if catalogue.prior is not None:  # the checks below read distances off the logits
            return self._rank_checked(catalogue, query)

        in_float32 = partial(self._rank_once, catalogue, self._wide)
        integers = self._settings.precision == "int8"
        if narrow is None or (integers and (query.normalize or query.candidates is not None)):
            return in_float32(query)

        def as_asked(query: Query) -> Ranking:
            if not integers:
                return self._rank_once(catalogue, narrow, query)
            rough, exact = two_rounds(query, *self._rounds(catalogue))
            logits = exact.logits.masked_fill(rough.logits[..., :1].isnan(), nan)
            return cut(exact._replace(logits=logits), query.k)

        if not query.x.is_cpu:
            return as_asked(query) if self._resolved else in_float32(query)
        least = self._least_spacing(query.operands[1])
        doubtful = least > self._spacing
        if not self._resolved and doubtful.all():
            return in_float32(query)
        if self._network.activation == "sigmoid":
            least = least / 4  # its steepest slope
        return query.unless_crowded(least, as_asked, in_float32, doubtful)
