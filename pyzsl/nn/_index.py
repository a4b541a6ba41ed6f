"""Guesses a sample's nearest classes at a small part of the cost of generating them all.

Each class has a prototype at each of a few latents, the centres, and a sample is compared with
those of its nearest centre. Together a class's prototypes are cut to their leading principal
components, so that one small table and one matrix product serve all centres.

Most of what a latent does to the output is the same for every class. So a few anchor classes are
generated at the sample's own latent, and their mean shift from the centre is taken off the sample.
"""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pyzsl.nn._catalogue import Catalogue, Table, Tile
from pyzsl.nn._engine import Generate, check_width, over_tiles, rank_logits

# Classes that the components are fitted on, for each component.
_CLASSES_PER_COMPONENT = 8
_ANCHORS = 4
_MOST_EXAMPLES = 8192
# Scores that exist at once, and the fewest classes among them.
_BLOCK, _LEAST_STEP = 1 << 22, 1024
# A removed class's squared length. It is finite because it gets multiplied by zero.
_FAR = 1e30


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return torch.cdist(points.flatten(1).float(), centres.flatten(1)).argmin(1)


def k_means(points: Tensor, count: int) -> Tensor:
    """Up to `count` centres of the distinct points. The same points give the same centres."""
    random = torch.Generator("cpu").manual_seed(0)

    def some(values: Tensor, most: int) -> Tensor:
        return values[torch.randperm(len(values), generator=random, device="cpu")[:most]]

    flat = some(points.flatten(1), _MOST_EXAMPLES).float()
    centres = some(flat.unique(dim=0), count) if flat.shape[1] else flat[:1]
    for _ in range(20):
        members = one_hot(_nearest(flat, centres), len(centres)).T.float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ flat / sizes, centres)
    return centres.view(len(centres), *points.shape[1:])


class _Components(NamedTuple):
    """For J centres, D outputs and R components."""

    generate: Generate
    centres: Tensor  # [J, ...]
    means: Tensor  # [J, D]
    basis: Tensor  # [J, D, R]
    grams: Tensor  # [J, R, R]
    anchors: Tensor  # their attributes
    anchored: Tensor  # [J, D], the classes' mean less the anchors'

    @classmethod
    def of(cls, generate: Generate, centres: Tensor, sample: Tensor, count: int) -> "_Components":
        prototypes = torch.cat([generate(z, sample) for z in centres.split(1)]).nan_to_num(0, 0, 0)
        means = prototypes.mean(1).nan_to_num()
        offsets = (prototypes - means[:, None]).transpose(0, 1).flatten(1)
        gram = (offsets @ offsets.T).double().nan_to_num(0, 0, 0)
        weights = torch.linalg.eigh(gram)[1].flip(1)[:, :count].float()
        basis = torch.linalg.qr(offsets.T @ weights)[0]
        basis = basis.reshape(*means.shape, basis.shape[1]).contiguous()
        anchors = sample[:: max(1, len(sample) // _ANCHORS)][:_ANCHORS].nan_to_num(0, 0, 0)
        anchored = means - generate(centres, anchors).mean(1)
        return cls(generate, centres, means, basis, basis.mT @ basis, anchors, anchored)

    def rows(self, attributes: Tensor) -> Tensor:
        """[N, R + J]: the components, and the squared length of each prototype that they give."""
        found = self.basis.new_zeros(len(attributes), self.basis.shape[2])
        for z, mean, basis in zip(self.centres, self.means, self.basis, strict=True):
            found.addmm_(self.generate(z[None], attributes)[0] - mean, basis)
        return torch.cat([found, (found @ self.grams * found).sum(2).T], dim=1)

    def queries(self, x: Tensor, z: Tensor) -> Tensor:
        """Their products with a class's row are -distance, up to a constant for each sample."""
        count = self.centres.shape[0]
        x = x - self.generate(z, self.anchors).mean(1)
        if count == 1:
            return pad(2 * (x - self.anchored) @ self.basis[0], (0, 1), value=-1)
        centre = _nearest(z, self.centres)
        found = torch.bmm((x - self.anchored[centre])[:, None], self.basis[centre])[:, 0]
        chosen = centre[:, None] == torch.arange(count, device=x.device)
        return torch.cat([2 * found, -chosen.float()], dim=1)


class Index:
    """Its components are fitted on the first `fitted` classes, and serve later ones too."""

    def __init__(
        self, generate: Generate, catalogue: Catalogue, centres: Tensor, count: int, fitted: int
    ) -> None:
        sample = catalogue.sample(_CLASSES_PER_COMPONENT * count, fitted)
        self._catalogue, self._components = (
            catalogue,
            _Components.of(generate, centres, sample, count),
        )
        self._table = Table(self._components.rows, catalogue.attributes, inf)
        if not catalogue.whole:
            self.remove(~catalogue.present)

    def append(self, attributes: Tensor) -> None:
        self._table.append(attributes)

    def remove(self, classes: Tensor) -> None:
        assert self._table.rows is not None
        self._table.rows[classes] = 0
        self._table.rows[classes, -len(self._components.centres) :] = _FAR

    def candidates(self, x: Tensor, z: Tensor, size: int) -> Tensor:
        """[B, size] at most: each side's likeliest in turn. A short side leaves room to the other.

        A sample with NaN still gets classes, so that ranking them shows the NaN.
        """
        catalogue, rows = self._catalogue, self._table.rows
        assert rows is not None
        seen_count = min(catalogue.sides[0], max(size // 2, size - catalogue.sides[1]))
        unseen_count = min(catalogue.sides[1], size - seen_count)
        check_width(x, self._components.means.shape[1])
        k, queries = (
            max(seen_count, unseen_count, 1),
            self._components.queries(x, z).nan_to_num(0, 0, 0),
        )
        step = max(_LEAST_STEP, _BLOCK // max(1, x.shape[0]))

        def tile(start: int) -> Tile:
            part = slice(start, min(start + step, len(catalogue)))
            classes = torch.arange(start, part.stop, device=x.device) if start else None
            return Tile(classes, rows[part], catalogue.seen[part])

        seen, unseen = over_tiles(
            map(tile, range(0, max(1, len(catalogue)), step)),
            lambda tile, _: rank_logits(queries @ tile.rows.T, tile.seen, k),
        ).classes
        both = min(seen_count, unseen_count)
        turns = torch.stack([seen[:, :both], unseen[:, :both]], dim=2).flatten(1)
        return torch.cat([turns, seen[:, both:seen_count], unseen[:, both:unseen_count]], dim=1)
