"""A two-layer generator, rewritten so that the kernels meet small numbers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, linear

from pyzsl.nn._layers import Layers
from pyzsl.nn._resolution import widest
from pyzsl.ops._activations import ACTIVATIONS

# How many times the range of the class terms an offset must be, in the hidden layer or in the
# outputs, to be worth a product in float64 at each call.
_HIDDEN_OFFSET, _OUTPUT_OFFSET = 1, 16
_FEW = 4096


def bounds_of(rows: Tensor) -> Tensor:
    """[2, columns], the least and the largest of each column. Zero for no rows."""
    if rows.shape[0] == 0:
        return rows.new_zeros(2, rows.shape[1])
    return torch.stack([rows.amin(0), rows.amax(0)])


def _centre_of(attributes: Tensor) -> Tensor | None:
    """Each column's value that is nearest to zero, where the column lies far from zero.

    Unlike a mean, this makes no class's attributes larger, and so coarser, than they were.
    """
    # More rows only widen a column's range, so a few of them settle the usual case.
    if len(attributes) > _FEW and _centre_of(attributes[:: 1 + len(attributes) // _FEW]) is None:
        return None
    low, high = bounds_of(attributes)
    nearest = torch.zeros_like(low).clamp(low, high)
    centre = nearest.where(nearest.abs() > high - low, 0)
    return None if centre.is_meta or not centre.any() else centre


class Centred(NamedTuple):
    """The attributes' offset has moved into the samples' term, which is summed in float64."""

    centre: Tensor | None
    latent_weight: Tensor
    attribute_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor
    activation: str
    negative_slope: float

    @classmethod
    def of(cls, layers: Layers, attributes: Tensor, activation: str, slope: float) -> "Centred":
        centre, bias = _centre_of(attributes), widest(layers.hidden_bias)
        if centre is not None:
            bias = bias + widest(layers.attribute_weight) @ widest(centre)
        first = widest(layers.latent_weight), layers.attribute_weight, bias
        return cls(centre, *first, layers.weight, layers.bias, activation, slope)

    def suits(self, attributes: Tensor) -> bool:
        """Whether the centre leaves these attributes no larger than they are."""
        centre = self.centre
        return centre is None or bool(((attributes - centre).abs() <= attributes.abs()).all())

    def class_terms(self, attributes: Tensor) -> Tensor:
        offsets = attributes if self.centre is None else attributes - self.centre
        return linear(offsets, self.attribute_weight)

    def sample_terms(self, z: Tensor) -> Tensor:
        """In float64."""
        return linear(widest(z), self.latent_weight, self.hidden_bias)

    def products(self, terms: Tensor) -> Tensor:
        """The outputs before their activation. It overwrites the first layer's `terms`."""
        return linear(leaky_relu(terms, self.negative_slope, inplace=True), self.weight, self.bias)

    def generate(self, z: Tensor, attributes: Tensor) -> Tensor:
        terms = self.class_terms(attributes) + self.sample_terms(z).float()[:, None]
        return ACTIVATIONS[self.activation](self.products(terms))

    def has_offset(self, bounds: Tensor) -> bool:
        """Whether `Folding` would take much out, for class terms within these `bounds`."""
        if self.activation != "identity" or bounds.is_meta:
            return False
        gains, bias = self.weight.norm(dim=0), self.hidden_bias.float()
        extent = (gains * (bounds[1] - bounds[0])).norm()
        excess = (gains * (bias - bias.clamp(-bounds[1], -bounds[0]))).norm()
        return bool(
            (excess > _HIDDEN_OFFSET * extent) | (self.bias.norm() > _OUTPUT_OFFSET * extent)
        )

    def balanced(self, attributes: Tensor, folded: bool) -> "Centred":
        """The same function, with each hidden unit's size shared between its value and its weights.

        int8 rounds all of a pair's hidden values to one step, and all of an output's weights to
        another, so a small unit with large weights would be lost. The factors are powers of two,
        which change no floating-point result.
        """
        terms = self.class_terms(attributes)
        squares = terms.square().mean(0)
        if not folded:
            squares = (terms + self.hidden_bias).square().mean(0) + self.latent_weight.square().sum(
                1
            )
        exponent = (self.weight.norm(dim=0) / squares.sqrt()).log2().nan_to_num(0) / 2
        factor = exponent.clamp(-16, 16).round().exp2().float()
        return self._replace(
            latent_weight=self.latent_weight * factor[:, None],
            attribute_weight=self.attribute_weight * factor[:, None],
            hidden_bias=self.hidden_bias * factor,
            weight=self.weight / factor,
        )


class Folding(NamedTuple):
    """Takes off `x` what all of a sample's counterfactuals share. It needs linear outputs.

    If a sample's term s keeps a unit on one side of zero for every class term t, then
    leaky_relu(s + t) = leaky_relu(s' + t) + leaky_relu(s - s'), with s' the least term that does.
    The last part is the same for all classes, however large an offset has made it.
    """

    weight: Tensor  # in float64
    bias: Tensor
    negative_slope: float

    @classmethod
    def of(cls, network: Centred) -> "Folding":
        return cls(widest(network.weight), widest(network.bias), network.negative_slope)

    def __call__(self, x: Tensor, terms: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """What is left of `x` and of the samples' `terms`, for class terms within `bounds`."""
        kept = terms.float().clamp(-bounds[1], -bounds[0])
        shared = linear(leaky_relu(terms - kept, self.negative_slope), self.weight, self.bias)
        return (x - shared).float(), kept
