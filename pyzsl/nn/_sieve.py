"""Chooses each sample's directions for the sieve of the pruned search. See csrc/cpu/sieve.h.

All but one are those in which the classes' outputs vary most. The last leads from the sample to a
middling class, and so takes in what no class can reach.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, normalize

from pyzsl.nn._plan import Linear
from pyzsl.nn._screen import UNDERFLOW, bias_error, float32_error, spectral_bound
from pyzsl.ops._native import native
from pyzsl.ops._search import Sieve

# With fewer classes, choosing a sample's directions costs more than it saves.
LEAST_CLASSES = 1024
# The classes that the directions are fitted on.
_FITTED = 128
_BFLOAT16_UNIT = 2**-8


class Spread(NamedTuple):
    """Of a catalogue, in float64."""

    directions: Tensor  # [R, D], orthonormal
    middle: Tensor  # [H], a class term
    concentrated: bool  # whether the directions hold most of the variance

    @classmethod
    def of(cls, outputs: Tensor, class_terms: Tensor) -> "Spread":
        """From some classes, of which there must be more than directions."""
        points, count = outputs[:_FITTED].nan_to_num(0, 0, 0).double(), native.SIEVE_DIRECTIONS - 1
        offsets = points - points.mean(0)
        variances, weights = torch.linalg.eigh(offsets @ offsets.T)
        directions = torch.linalg.qr(offsets.T @ weights[:, -count:])[0].T.contiguous()
        middle = class_terms.nan_to_num(0, 0, 0).double().mean(0)
        return cls(directions, middle, bool(2 * variances[-count:].sum() > variances.sum()))


class Sieves(NamedTuple):
    spread: Spread
    head: Linear  # in float64
    shared: Tensor  # [H, R], the head along the spread's directions
    slope: float
    errors: tuple[float, float]

    @classmethod
    def of(cls, spread: Spread, head: Linear, slope: float, precision: str) -> "Sieves":
        """`head` holds the numbers that the search multiplies at this precision."""
        weight, bias = head
        per_length = 2 * float32_error(weight)  # in the search, and again in the sieve
        if precision == "bfloat16":
            per_length += _BFLOAT16_UNIT * spectral_bound(weight, 1)
        errors = 1.01 * max(1, abs(slope)) * per_length, bias_error(bias) + UNDERFLOW
        head = Linear(weight.double(), bias.double())
        return cls(spread, head, (head.weight.T @ spread.directions.T).float(), slope, errors)

    def for_samples(self, x: Tensor, sample_terms: Tensor) -> Sieve:
        (directions, middle, _), (weight, bias), x = self.spread, self.head, x.double()
        width = weight.shape[1]
        own = self.head(leaky_relu(sample_terms[:, :width] + middle[:width], self.slope)) - x
        own = normalize(own.addmm_(own @ directions.T, directions, alpha=-1)).nan_to_num_(0)
        # Again, since next to nothing may have been left, and that at no right angle.
        own.addmm_(own @ directions.T, directions, alpha=-1)
        weights = self.shared.expand(len(x), -1, -1), (own @ weight).float()[..., None]
        offsets = bias - x
        parts = offsets @ directions.T, (offsets * own).sum(1, keepdim=True)
        return Sieve(torch.cat(weights, 2).flatten(1), torch.cat(parts, 1).float(), *self.errors)
