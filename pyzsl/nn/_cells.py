"""Divides a huge catalogue's index into cells, so that a sample scans only the nearest of them.

The cells are the clusters of a k-means in two or more levels, over the classes' components. A
cell's middle is scored like a class. Its promise is that score, plus so many deviations of its
classes' estimates, and a deviation is its radius times a factor that the sample's first cells show.
A sample opens the cells whose promise reaches the estimate that it has to beat, so one that lies
near no class opens many. See csrc/cpu/cells.h.

Middles and radii follow from the rows, so any division is a valid one, and a poor one is slow.
"""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pyzsl.nn._settings import Rule

# The fewest classes that are divided, and the mean number in a cell.
_LEAST_CLASSES, _SIZE = 50_000, 128
# New classes are scanned by every sample, until they are this share of the others.
_TAIL = 1 / 16
# Of one k-means: the most clusters, the points that place each, and the iterations.
_MOST_CLUSTERS, _POINTS, _ITERATIONS = 192, 200, 8
_CHUNK = 2048
# The reach at no deviations, what each one adds, and the deviations of a shortlist of fixed size.
_LEAST_REACH, _MORE_REACH, _UNTUNED = 1.5, 0.2, 8


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    halves = centres.square().sum(1) / 2
    scores = (torch.addmm(halves, some, centres.T, alpha=-1) for some in points.split(_CHUNK))
    # NumPy's argmin is vectorised, and PyTorch's is not.
    return torch.cat([torch.from_numpy(each.numpy().argmin(1)) for each in scores])


def _clusters(points: Tensor, count: int, random: torch.Generator) -> list[Tensor]:
    """The rows of each, by Lloyd's algorithm on a sample."""
    sample = points[torch.randperm(len(points), generator=random, device="cpu")[: count * _POINTS]]
    centres = sample[:count]
    for _ in range(_ITERATIONS):
        own = _nearest(sample, centres)
        sizes = own.bincount(minlength=count)[:, None]
        means = torch.zeros_like(centres).index_add_(0, own, sample) / sizes
        centres = means.where(sizes > 0, centres)
    own = _nearest(points, centres)
    return [rows for rows in own.argsort(stable=True).split(own.bincount().tolist()) if len(rows)]


def _divided(points: Tensor, classes: Tensor, random: torch.Generator) -> list[Tensor]:
    """The `classes` of each cell."""
    cells, levels = round(len(classes) / _SIZE), 1
    if cells <= 1:
        return [classes]
    while _MOST_CLUSTERS**levels < cells:
        levels += 1
    own = points[classes]
    parts = [classes[rows] for rows in _clusters(own - own[0], ceil(cells ** (1 / levels)), random)]
    if len(parts) == 1:  # they coincide
        return list(classes.split(_SIZE))
    if levels == 1:
        return parts
    return [cell for part in parts for cell in _divided(points, part, random)]


class Cells(NamedTuple):
    """Of a catalogue's first classes, on the CPU."""

    classes: Tensor  # cell after cell
    starts: Tensor  # where each cell begins among those, and then their number

    @classmethod
    def of(cls, points: Tensor, earlier: "Cells | None") -> "Cells | None":
        """None for few points, and the `earlier` cells if those hold nearly all of them."""
        if earlier is not None and len(points) <= (1 + _TAIL) * len(earlier.classes):
            return earlier
        if len(points) < _LEAST_CLASSES or points.shape[1] == 0:
            return None
        every = torch.arange(len(points), device="cpu")
        cells = _divided(points, every, torch.Generator("cpu").manual_seed(0))
        return cls(torch.cat(cells), every.new_tensor([0, *map(len, cells)]).cumsum(0))

    def means(self, rows: Tensor) -> Tensor:
        """Of each cell's `rows`."""
        return embedding_bag(self.classes, rows, self.starts, include_last_offset=True)

    def check(self, count: int) -> None:
        """Refuses all but a division of some of the first `count` classes."""
        classes, starts = self
        if len(classes) > count or not (
            0 < len(classes) == classes.max() + 1
            and classes.min() == 0
            and classes.bincount().all()
        ):
            raise ValueError("the shortlist's cells must hold each of the first classes once")
        if (
            starts[:1].tolist() + starts[-1:].tolist() != [0, len(classes)]
            or starts.diff().min() < 1
        ):
            raise ValueError(
                f"the starts of the shortlist's cells must rise from 0 to {len(classes)}"
            )


def reach_for(rule: Rule | None) -> float:
    """The deviations in a cell's promise. They grow with a rule's, so that tuning has one knob."""
    return _LEAST_REACH + _MORE_REACH * (_UNTUNED if rule is None else rule.deviations)
