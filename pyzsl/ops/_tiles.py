"""Cuts a problem into parts of a bounded size."""

from collections.abc import Iterator, Sequence
from math import isqrt

import torch
from torch import Tensor

from pyzsl._problem import Problem


def tiles(shape: Sequence[int], pairs: int, step: int = 1) -> Iterator[tuple[slice, slice]]:
    """Covers [samples, slots] with tiles of about `pairs`, each sample's slots in rising order.

    Tiles start at multiples of `step`, and a narrower one counts as that wide.
    """

    def side(other: int) -> int:
        return max(1, pairs // max(1, other) // step) * step

    samples, slots = shape
    width = side(min(samples, max(step, isqrt(pairs) // 4)))
    height = side(max(step, min(slots, width)))
    for row in range(0, samples, height):
        for column in range(0, slots, width):
            yield slice(row, min(row + height, samples)), slice(column, min(column + width, slots))


def part(problem: Problem, rows: slice, slots: slice) -> Problem:
    tile = problem._replace(x=problem.x[rows], sample_hidden=problem.sample_hidden[rows])
    if problem.candidates is None:
        return tile._replace(class_hidden=problem.class_hidden[slots])
    return tile._replace(candidates=problem.candidates[rows, slots])


def classes_of(problem: Problem, rows: slice, slots: slice) -> Tensor:
    if problem.candidates is None:
        return torch.arange(slots.start, slots.stop, device=problem.x.device)
    return problem.candidates[rows, slots]
