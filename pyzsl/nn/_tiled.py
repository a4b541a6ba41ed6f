"""The engine for a generator of any form, which is called on a tile of pairs at a time."""

from math import inf

import torch
from torch import Tensor

from pyzsl.nn._catalogue import Catalogue, Table, Tile
from pyzsl.nn._engine import Generate, Query, check_width, over_tiles, rank_logits
from pyzsl.ops._problem import Ranking
from pyzsl.ops._torch_reduce import Block, rank

# Logits that exist at once, and the samples that they belong to.
_BLOCK, _BATCH = 1 << 20, 256


class Tiled:
    def __init__(
        self, generate: Generate, pairs: int, catalogue: Catalogue, bfloat16: bool
    ) -> None:
        self._generate, self._catalogue = generate, catalogue
        self._pairs, self._bfloat16 = pairs, bfloat16
        self._attributes = Table(lambda attributes: attributes, catalogue.attributes, budget=-1)

    def _call(self, z: Tensor, attributes: Tensor) -> Tensor:
        with torch.autocast(z.device.type, torch.bfloat16, enabled=self._bfloat16):
            generated = self._generate(z, attributes)
        if not isinstance(generated, Tensor):
            raise TypeError(f"generate must return a tensor, not {type(generated).__name__}")
        if generated.dim() < 2 or len(generated) != len(z):
            raise ValueError(
                f"generate must return a sample for each of its {len(z)} rows, "
                f"not the shape {list(generated.shape)}"
            )
        return generated.flatten(1).float()

    def generate(self, z: Tensor, attributes: Tensor) -> Tensor:
        count = len(attributes)
        parts = torch.arange(len(z) * count, device=z.device).split(self._pairs)
        width = max(1, count)
        rows = torch.cat(
            [self._call(z[pairs // width], attributes[pairs % width]) for pairs in parts]
        )
        return rows.view(len(z), count, rows.shape[1])

    def append(self, attributes: Tensor) -> None:
        """Nothing is kept for a class."""

    def remove(self, classes: Tensor) -> None:
        """Nothing is kept for a class."""

    def _logits(self, query: Query, attributes: Tensor, listed: Tensor | None) -> Tensor:
        """[B, rows of attributes], or [B, M] for the rows that are listed."""
        x, width = query.x, len(attributes) if listed is None else listed.shape[1]
        distances = x.new_empty(len(x) * width)
        for start in range(0, len(distances), self._pairs):
            end = min(start + self._pairs, len(distances))
            pairs = torch.arange(start, end, device=x.device)
            samples, slots = pairs // width, pairs % width
            rows = slots if listed is None else listed[samples, slots]
            generated = self._call(query.z[samples], attributes[rows])
            check_width(x, generated.shape[1])
            distances[start:end] = x[samples].sub_(generated).square_().sum(1)
        return distances.view(len(x), width).mul_(-query.scale)

    def rank(self, query: Query) -> Ranking:
        if query.candidates is not None:
            return self._rank_listed(query, query.candidates)

        def batch(query: Query) -> Ranking:
            def of_tile(tile: Tile, _: Ranking | None) -> Ranking:
                logits = self._logits(query, tile.rows, None)
                return rank_logits(logits, tile.seen, query.k, query.normalize)

            most = _BLOCK // max(1, len(query.x))
            return over_tiles(self._catalogue.tiles(self._attributes, most), of_tile)

        return query.in_batches(_BATCH, batch)

    def _rank_listed(self, query: Query, candidates: Tensor) -> Ranking:
        rising, out = candidates.sort().values, Ranking.empty(query.x, query.k, normalize=False)
        logits = self._logits(query, self._catalogue.attributes, rising).masked_fill_(
            rising < 0, -inf
        )
        rank([Block(slice(None), rising, logits)], self._catalogue.seen, out)
        return out
