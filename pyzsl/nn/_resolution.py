"""Whether an arithmetic can tell a catalogue's classes apart.

Rounding moves a counterfactual in proportion to the numbers that it is made of. That is harmless
while the move is small beside the distance between neighbouring classes, their spacing.
"""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from pyzsl.nn._duplicates import fingerprints

# The share of the classes that may lie closer together than their spacing says.
_CLOSEST = 0.02
# The largest move that bfloat16 may cause, in spacings. int8 may cause more, since float32 then
# chooses among its finalists.
BFLOAT16_MOVE, _INT8_MOVE = 0.125, 0.5


def widest(tensor: Tensor) -> Tensor:
    """In float64, which Apple's GPUs lack."""
    return tensor.float() if tensor.is_mps else tensor.double()


def spacing(points: Tensor, attributes: Tensor, share: float = _CLOSEST) -> float:
    """The distance within which this share of the distinct classes' `points` have a neighbour."""
    distinct = np.unique(fingerprints(attributes), return_index=True)[1]
    if len(distinct) < 2 or points.is_meta:
        return inf
    points = points.cpu()[distinct].double()
    nearest = torch.cdist(points, points).fill_diagonal_(inf).nan_to_num(inf, inf).amin(1)
    return float(nearest.sort().values[int(share * (len(nearest) - 1))])


class Rounding(NamedTuple):
    """How far the product with `fc2` moves for given hidden values, in tolerable moves."""

    each: Tensor  # [H], for each unit's own size
    largest: float  # for the size of the largest unit

    @classmethod
    def in_bfloat16(cls, weight: Tensor) -> "Rounding":
        return cls(weight.norm(dim=0) * (2**-9 / BFLOAT16_MOVE), 0)

    @classmethod
    def in_int8(cls, weight: Tensor) -> "Rounding":
        """A row of either operand has 127 steps, and errs by a twelfth of a step's square."""
        error = 1 / (127 * sqrt(12) * _INT8_MOVE)
        each = float(vector_norm(weight, inf, dim=1).norm()) if weight.numel() else 0.0
        return cls(weight.new_full(weight.shape[1:], error * each), error * float(weight.norm()))

    def least_spacing(self, sizes: Tensor) -> Tensor:
        """[B], the spacing that hidden values of these absolute `sizes` [B, H] can resolve."""
        move: Tensor = vector_norm(sizes * self.each, dim=1)
        return move.add_(sizes.amax(1), alpha=self.largest) if self.largest else move
