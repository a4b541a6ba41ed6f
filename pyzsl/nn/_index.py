"""Guesses a sample's nearest classes at a small part of the cost of generating them all.

Each class has a prototype at each of a few latents, the centres, and a sample is compared with
those of its nearest centre. Together a class's prototypes are cut to their leading principal
components, so that one small table and one matrix product serve all centres.

Most of what a latent does to the output is the same for every class. So a few anchor classes are
generated at the sample's own latent, and their mean shift from the centre is taken off the sample.

The components describe the bulk of the classes. Among classes that lie far from it they are blind,
and the scores cancel, so the index tells which samples have gone there.

For the cosine all of this is done at length 1, where the squared distance is 2 - 2 cos.
"""

from functools import partial
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue, Tile
from pyzsl.nn._cells import Cells
from pyzsl.nn._engine import Generate, Query, check_width, over_tiles, rank_logits
from pyzsl.nn._recording import is_exported
from pyzsl.nn._resolution import spacing, widest
from pyzsl.nn._ridge import ridge
from pyzsl.nn._tables import Table
from pyzsl.ops._metrics import unit

# Classes that the components are fitted on, for each component.
_CLASSES_PER_COMPONENT = 8
_ANCHORS = 4
_MOST_EXAMPLES = 8192
# The numbers in a centre's matrix, up to which it is copied for each sample.
_GATHERED = 1 << 14
# Prototypes that are generated together, where the classes are few.
_PROTOTYPES = 512
# Scores that exist at once, and the fewest classes among them.
_BLOCK, _LEAST_STEP = 1 << 22, 1024
# Likewise off the CPU, where each further block costs launches.
_DEVICE_BLOCK = 1 << 26
# A class is far beyond this many spacings from the middle one. Up to there, float32 scores err by
# about a thousandth of a squared spacing.
_FAR = 64
# Or beyond this many times the median distance from it, since a sigmoid keeps every class near.
_OUTSIDE = 8
# A class's components are cut to this, so that their squares stay finite.
_LARGEST = 1e17
# Each metric's -distance, as so many times x · prototype less so many times |prototype|².
_WEIGHTS = {"sqeuclidean": (2, 1), "cosine": (1, 0.5), "dot": (1, 0)}
# The classes on which a saved index is checked, and how far another machine's rounding may move it.
_CHECKED, _ROUNDING = 16, 1e-3


def _close(rows: Tensor, others: Tensor) -> bool:
    rows, others = widest(rows), widest(others)
    return bool(((rows - others).norm(dim=1) <= _ROUNDING * others.norm(dim=1)).all())


def _as_compared(generate: Generate, metric: str) -> Generate:
    return (lambda z, attributes: unit(generate(z, attributes))) if metric == "cosine" else generate


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    # In float64, where an offset of the latents does not cancel.
    points, centres = widest(points.flatten(1)), widest(centres.flatten(1))
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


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


def _bulk(prototypes: Tensor, attributes: Tensor) -> tuple[Tensor, float]:
    """Which classes are not far, and how far that is, by their `prototypes` [N, D]."""
    finite = prototypes.isfinite().all(1)
    if not finite.any():
        return finite, inf
    points = widest(prototypes[finite])
    # A class, since the medians of two groups may lie in neither.
    some = points[:: 1 + len(points) // 32]
    middle = points[(points - some.median(0).values).norm(dim=1).argmin()]
    radii, usual = (prototypes - middle).norm(dim=1), spacing(points, attributes[finite], share=0.5)
    reach = min(_FAR * usual, _OUTSIDE * max(usual, float(radii[finite].median())))
    return radii <= reach, reach


class _Components(NamedTuple):
    """For J centres, D outputs and R components."""

    centres: Tensor  # [J, ...]
    means: Tensor  # [J, D]
    basis: Tensor  # [J, D, R]
    grams: Tensor  # [J, R, R]
    anchors: Tensor  # their attributes
    anchored: Tensor  # [J, D], the classes' mean less the anchors'
    far: float  # the squared length beyond which a class is far

    @classmethod
    def of(cls, generate: Generate, centres: Tensor, sample: Tensor, count: int) -> "_Components":
        prototypes = torch.cat([generate(z, sample) for z in centres.split(1)])
        near, reach = _bulk(prototypes[0], sample)
        if not near.all():
            sample, prototypes = sample[near], prototypes[:, near]
        prototypes = prototypes.nan_to_num(0, 0, 0)
        means = prototypes.mean(1).nan_to_num()
        offsets = (prototypes - means[:, None]).transpose(0, 1).flatten(1)
        gram = (offsets @ offsets.T).double().nan_to_num(0, 0, 0)
        weights = torch.linalg.eigh(gram)[1].flip(1)[:, :count].float()
        basis = torch.linalg.qr(offsets.T @ weights)[0]
        basis = basis.reshape(*means.shape, basis.shape[1]).contiguous()
        anchors = sample[:: max(1, len(sample) // _ANCHORS)][:_ANCHORS]
        anchored = means - generate(centres, anchors).mean(1)
        return cls(centres, means, basis, basis.mT @ basis, anchors, anchored, reach * reach)

    def rows(self, generate: Generate, attributes: Tensor) -> Tensor:
        """[N, R + J]: the components, and the squared length of each prototype that they give."""
        found = self.basis.new_zeros(len(attributes), self.basis.shape[2])
        step = max(1, _PROTOTYPES // max(1, attributes.shape[0]))
        for start in range(0, self.centres.shape[0], step):
            some = slice(start, start + step)
            offsets = generate(self.centres[some], attributes) - self.means[some, None]
            found.addmm_(offsets.transpose(0, 1).flatten(1), self.basis[some].flatten(0, 1))
        return self.with_lengths(found.nan_to_num_(0).clamp_(-_LARGEST, _LARGEST))

    def with_lengths(self, found: Tensor) -> Tensor:
        return torch.cat([found, (found @ self.grams * found).sum(2).T], dim=1)

    def nearest(self, z: Tensor) -> Tensor | None:
        """[B], each latent's centre. None if there is just one."""
        if self.centres.shape[0] == 1:
            return None
        points = z.flatten(1).float(), self.centres.flatten(1)
        return torch.cdist(*points, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)

    def queries(
        self, offsets: Tensor, centre: Tensor | None, metric: str, anchors: Tensor | None = None
    ) -> Tensor:
        """Their products with a class's row are -distance, up to a constant for each sample.

        `offsets` are the samples' from the mean prototype, or from the `anchors` [B, R].
        """

        def times(rows: Tensor, matrices: Tensor) -> Tensor:
            if centre is None:
                return rows @ matrices[0]
            if rows.is_cpu and not is_exported() and len(rows) and matrices[0].numel() > _GATHERED:
                # Each is a weighted sum of its matrix's rows, which this reads in place.
                depth = matrices.shape[1]
                own = centre[:, None] * depth + torch.arange(depth, device=rows.device)
                return embedding_bag(
                    own, matrices.flatten(0, 1), mode="sum", per_sample_weights=rows
                )
            return torch.bmm(rows.unsqueeze(1), matrices.index_select(0, centre)).squeeze(1)

        found = times(offsets, self.basis)
        if anchors is not None:
            found += times(anchors, self.grams)
        chosen = found.new_ones(found.shape[0], 1)
        if centre is not None:
            chosen = (
                centre[:, None] == torch.arange(len(self.centres), device=found.device)
            ).float()
        of_product, of_length = _WEIGHTS[metric]
        return torch.cat([of_product * found, -of_length * chosen], dim=1).nan_to_num(0, 0, 0)

    def are_far(self, rows: Tensor) -> Tensor:
        return rows[..., self.basis.shape[2]] > self.far


class Index(NamedTuple):
    components: _Components
    table: Table
    metric: str
    far_count: int = 0
    cells: Cells | None = None

    @classmethod
    def of(
        cls,
        generate: Generate,
        catalogue: Catalogue,
        centres: Tensor,
        count: int,
        fitted: int,
        metric: str,
    ) -> "Index":
        """Its components are fitted on the first `fitted` classes, and serve later ones too."""
        generate = _as_compared(generate, metric)
        sample = catalogue.sample_of_first(_CLASSES_PER_COMPONENT * count, fitted)
        components = _Components.of(generate, centres, sample, count)
        table = Table.of(partial(components.rows, generate), catalogue.attributes, inf)
        return cls(components, table, metric).noting_far(0)

    @property
    def rows(self) -> Tensor:
        assert self.table.rows is not None
        return self.table.rows

    @property
    def any_far(self) -> bool:
        return self.far_count > 0

    def noting_far(self, start: int) -> "Index":
        found = int(self.components.are_far(self.rows[start:]).count_nonzero())
        return self._replace(far_count=self.far_count + found)

    def with_far(self, catalogue: Catalogue, candidates: Tensor) -> Tensor:
        """`candidates` [B, M] that hold no far class, followed by all that are present."""
        far = self.components.are_far(self.rows).nonzero_static(size=self.far_count)[:, 0]
        far = far.where(catalogue.present[far], -1)
        return torch.cat([candidates, far.expand(len(candidates), -1)], dim=1)

    def extended(self, generate: Generate, attributes: Tensor) -> "Index":
        form = partial(self.components.rows, _as_compared(generate, self.metric))
        table = self.table.extended(form, attributes)
        return self._replace(table=table).noting_far(self.rows.shape[0])

    def divided(self) -> "Index":
        """With cells, if its classes are many, and new ones if it has outgrown those."""
        return self._replace(
            cells=Cells.of(self.rows[:, : self.components.basis.shape[2]], self.cells)
        )

    def narrowed(self, count: int) -> "Index":
        """With its first `count` components alone."""
        own = self.components
        if count >= own.basis.shape[2]:
            return self
        basis, grams = own.basis[..., :count], own.grams[:, :count, :count]
        narrow = own._replace(basis=basis.contiguous(), grams=grams.contiguous())
        table = Table.of(lambda rows: narrow.with_lengths(rows[:, :count]), self.rows, inf)
        return Index(narrow, table, self.metric, cells=self.cells).noting_far(0)

    def fits(self, generate: Generate, catalogue: Catalogue) -> bool:
        """Whether the generator gives the anchors, and a few classes' rows, that are held here."""
        own, generate = self.components, _as_compared(generate, self.metric)
        anchors = generate(own.centres, own.anchors).mean(1)
        if anchors.shape != own.means.shape or not _close(own.means - anchors, own.anchored):
            return False
        some = slice(None, None, 1 + len(catalogue) // _CHECKED)
        found, width = own.rows(generate, catalogue.attributes[some]), [own.basis.shape[2]]
        parts = (rows.tensor_split(width, dim=1) for rows in (found, self.rows[some]))
        return all(map(_close, *parts))

    def astray(self, candidates: Tensor) -> Tensor:
        """[B]: whether a side's likeliest class is far, so that these candidates mean little."""
        return self.components.are_far(self.rows[candidates[:, :2]]).any(1)

    def candidates(
        self, generate: Generate, catalogue: Catalogue, query: Query, size: int
    ) -> Tensor:
        """[B, size] at most: each side's likeliest in turn.

        A sample with NaN still gets classes, so that ranking them shows the NaN. Classes that the
        index has not been given are passed over, and may leave places of -1. Off the CPU, so
        are far classes.
        """
        seen_count, unseen_count = side_sizes(catalogue, size)
        k = max(seen_count, unseen_count, 1)
        lists = self.likeliest(generate, catalogue, query, k).classes
        both = min(seen_count, unseen_count)
        turns = lists[..., :both].permute(1, 2, 0).flatten(1)
        if seen_count == unseen_count:
            return turns
        return torch.cat([turns, lists[int(unseen_count > seen_count), :, both:]], dim=1)

    def likeliest(self, generate: Generate, catalogue: Catalogue, query: Query, k: int) -> Ranking:
        """Its logits are estimates at a scale of 1, up to a constant for each sample."""
        x, rows = query.x, self.rows
        check_width(x, self.components.means.shape[1])
        own, centre = self.components, self.components.nearest(query.z)
        if self.metric != "dot":  # in which a shift of all classes is a constant
            anchors = _as_compared(generate, self.metric)(query.z, own.anchors).mean(1)
            x = (unit(x) if self.metric == "cosine" else x) - anchors
            x = x - (own.anchored if centre is None else own.anchored.index_select(0, centre))
        queries = own.queries(x, centre, self.metric)
        step = max(_LEAST_STEP, (_BLOCK if x.is_cpu else _DEVICE_BLOCK) // max(1, x.shape[0]))

        def tile(start: int) -> Tile:
            part = slice(start, min(start + step, rows.shape[0]))
            classes = torch.arange(start, part.stop, device=x.device) if start else None
            scores = self._scores(catalogue, queries, part, query.scale)
            if self.any_far and not x.is_cpu:
                scores.masked_fill_(self.components.are_far(rows[part]), -inf)
            return Tile(classes, scores, catalogue.seen[part])

        return over_tiles(
            map(tile, range(0, max(1, rows.shape[0]), step)),
            lambda tile, _: rank_logits(tile.rows, tile.seen, k),
        )

    def queries_near(self, query: Query, classes: Tensor, outputs: Tensor) -> Tensor:
        """Anchored on a class for each sample, and its `outputs`."""
        own, x, anchors = self.components, query.x, None
        if self.metric != "dot":
            x = unit(x) - unit(outputs) if self.metric == "cosine" else x - outputs
            anchors = self.rows[classes, : own.basis.shape[2]]
        return own.queries(x, own.nearest(query.z), self.metric, anchors)

    def corrected(
        self, catalogue: Catalogue, queries: Tensor, scale: float, known: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[B, C] estimated logits, after a regression of the errors at the `known` classes [B, M].

        They hold up to a constant for each sample. Also returns each known class's error, by the
        fit to the others.
        """
        rows, count = self.rows[known], self.components.basis.shape[2]
        errors = logits - scale * (rows * queries[:, None]).sum(2)
        if catalogue.prior is not None:
            errors -= catalogue.prior[known]
        slopes, left_out = ridge(rows[..., :count], errors, known >= 0)
        queries = torch.cat([queries[:, :count] + slopes / scale, queries[:, count:]], dim=1)
        return self._scores(catalogue, queries, slice(None), scale).mul_(scale), left_out

    def _scores(self, catalogue: Catalogue, queries: Tensor, part: slice, scale: float) -> Tensor:
        scores = queries @ self.rows[part].T
        if catalogue.prior is not None:
            scores += catalogue.prior[part] / scale
        if not catalogue.whole:
            scores += torch.where(catalogue.present[part], 0, -inf)
        return scores


def side_sizes(catalogue: Catalogue, size: int) -> tuple[int, int]:
    """The seen and the unseen classes in a shortlist. A short side leaves room to the other."""
    seen = min(catalogue.sides[0], max(size // 2, size - catalogue.sides[1]))
    return seen, min(catalogue.sides[1], size - seen)
