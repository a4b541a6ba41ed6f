"""The engine for a generator of any form, which is called on a tile of pairs at a time."""

from functools import partial
from math import frexp, inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue, Tile
from pyzsl.nn._engine import Generate, Query, autocast, check_width, over_tiles, rank_distances
from pyzsl.nn._recording import is_exported
from pyzsl.nn._resolution import BFLOAT16_MOVE, spacing
from pyzsl.nn._rounds import checked_rounds
from pyzsl.nn._tables import Table
from pyzsl.ops._metrics import measure

# Logits that exist at once, and the samples that they belong to.
_BLOCK, _BATCH = 1 << 20, 256
# The classes on which bfloat16 is tried: so many random ones, latest ones and largest ones.
_RANDOM, _LATEST, _LARGEST = 64, 32, 4


def _largest(attributes: Tensor) -> Tensor:
    return attributes[attributes.abs().sum(1).topk(min(_LARGEST, len(attributes))).indices]


def _same(attributes: Tensor) -> Tensor:
    return attributes


class _Trial:
    """Finds out, when first asked, whether the generator tells its classes apart in bfloat16."""

    def __init__(self, random: Tensor, latest: Tensor, largest: Tensor) -> None:
        self._probes = random, latest, largest
        self._verdicts: dict[int, float] = {}  # by the order of magnitude of the latents

    @classmethod
    def of(cls, catalogue: Catalogue) -> "_Trial":
        present = catalogue.attributes[catalogue.live()]
        return cls(catalogue.sample(_RANDOM), present[-_LATEST:].clone(), _largest(present))

    def extended(self, attributes: Tensor) -> "_Trial":
        random, latest, largest = self._probes
        latest = torch.cat([latest, attributes[-_LATEST:]])[-_LATEST:]
        return _Trial(random, latest, _largest(torch.cat([largest, attributes])))

    def rests_on(self, attributes: Tensor) -> bool:
        """Whether one of these classes is among the largest, which are the likeliest to fail."""
        return bool((attributes[:, None] == self._probes[2]).all(2).any())

    def least_spacing(self, engine: "Tiled", z: Tensor) -> float:
        """How far apart bfloat16 needs classes to be. Infinite if the trial fails or cannot run."""
        if z.is_meta or len(z) == 0:
            return 0
        # A graph cannot ask, and a GPU is waited for only once.
        if is_exported() or (not z.is_cpu and self._verdicts):
            return max(self._verdicts.values()) if len(self._verdicts) else inf
        sizes = z.flatten(1).norm(dim=1).nan_to_num(0, 0)
        size, row = sizes.max(0)
        magnitude = frexp(max(float(size), 1))[1] // 2
        if magnitude not in self._verdicts:
            self._verdicts[magnitude] = self._run(engine, z[row][None].nan_to_num(0, 0, 0))
        return self._verdicts[magnitude]

    def _run(self, engine: "Tiled", z: Tensor) -> float:
        probes = torch.cat(self._probes)
        if len(probes) == 0:
            return 0
        narrow = engine.generate_in(z, probes, bfloat16=True)[0]
        try:
            wide = engine.generate_in(z, probes, bfloat16=False)[0]
        except RuntimeError:  # its weights are bfloat16, and it runs only under autocast
            return 0
        least = float((narrow - wide).norm(dim=1).nan_to_num(0).max()) / BFLOAT16_MOVE
        return inf if least > spacing(wide, probes) else least


class Tiled(NamedTuple):
    function: Generate
    pairs: int  # in one call of it
    table: Table  # of the attributes themselves, which are gathered when they are read
    trial: _Trial | None  # None unless bfloat16 was asked for

    @classmethod
    def of(cls, function: Generate, pairs: int, catalogue: Catalogue, bfloat16: bool) -> "Tiled":
        table = Table.of(_same, catalogue.attributes, budget=-1)
        return cls(function, pairs, table, _Trial.of(catalogue) if bfloat16 else None)

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> "Tiled":
        return self if self.trial is None else self._replace(trial=self.trial.extended(attributes))

    def without(self, catalogue: Catalogue, classes: Tensor) -> "Tiled":
        if self.trial is None or not self.trial.rests_on(catalogue.attributes[classes]):
            return self
        return self._replace(trial=_Trial.of(catalogue))

    def _least_spacing(self, z: Tensor) -> float:
        return inf if self.trial is None else self.trial.least_spacing(self, z)

    def _call(self, z: Tensor, attributes: Tensor, bfloat16: bool) -> Tensor:
        with autocast(z.device, bfloat16):
            generated = self.function(z, attributes)
        if not isinstance(generated, Tensor):
            raise TypeError(f"generate must return a tensor, not {type(generated).__name__}")
        if generated.dim() < 2 or len(generated) != len(z):
            raise ValueError(
                f"generate must return a sample for each of its {len(z)} rows, "
                f"not the shape {list(generated.shape)}"
            )
        return generated.flatten(1).float()

    def generate(self, z: Tensor, attributes: Tensor) -> Tensor:
        return self.generate_in(z, attributes, self._least_spacing(z) < inf)

    def generate_in(self, z: Tensor, attributes: Tensor, bfloat16: bool) -> Tensor:
        count = len(attributes)
        parts = torch.arange(len(z) * count, device=z.device).split(self.pairs)
        width = max(1, count)
        rows = torch.cat(
            [self._call(z[pairs // width], attributes[pairs % width], bfloat16) for pairs in parts]
        )
        return rows.view(len(z), count, rows.shape[1])

    def _distances(
        self, query: Query, attributes: Tensor, listed: Tensor | None, bfloat16: bool
    ) -> Tensor:
        """[B, rows of attributes], or [B, M] for the rows that are listed."""
        x, width = query.x, len(attributes) if listed is None else listed.shape[1]
        distances = x.new_empty(len(x) * width)
        every = torch.arange(len(distances), device=x.device)
        if listed is not None and x.is_cpu and not is_exported():
            every = every[listed.flatten() >= 0]
        for start in range(0, len(every), self.pairs):
            pairs = every[start : start + self.pairs]
            samples, slots = pairs // width, pairs % width
            rows = slots if listed is None else listed[samples, slots]
            generated = self._call(query.z[samples], attributes[rows], bfloat16)
            check_width(x, generated.shape[1])
            distances[pairs] = measure(query.metric, x[samples], generated)
        return distances.view(len(x), width)

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        wide, narrow = (partial(self._rank_in, catalogue, bfloat16) for bfloat16 in (False, True))
        if (least := self._least_spacing(query.z)) == inf:
            return wide(query)
        if least == 0 or not query.x.is_cpu or is_exported():
            return narrow(query)
        if query.metric != "sqeuclidean" or catalogue.prior is not None:
            return checked_rounds(query, sum(catalogue.sides), narrow, wide, wide)
        return query.unless_crowded(query.x.new_full([len(query.x)], least), narrow, wide)

    def _rank_in(self, catalogue: Catalogue, bfloat16: bool, query: Query) -> Ranking:
        def of_tile(query: Query, tile: Tile, listed: Tensor | None) -> Ranking:
            distances = self._distances(query, tile.rows, listed, bfloat16)
            return rank_distances(query, distances, tile, listed)

        def batch(query: Query) -> Ranking:
            tiles = catalogue.tiles(self.table, _same, _BLOCK // max(1, len(query.x)))
            return over_tiles(tiles, lambda tile, _: of_tile(query, tile, None))

        if query.candidates is None:
            return query.in_batches(_BATCH, batch)
        rising = query.candidates.sort().values
        return of_tile(query, catalogue.tile(None, catalogue.attributes), rising)
