"""What the feature space discards of a vector, and what a new class may differ in all the same."""

import torch
from torch import Tensor, nn

from pyzsl._core.space import FeatureSpace, class_means, spread

# A residual counts as at least this share of the scatter within classes, so rounding is no news.
_LEAST_RESIDUAL = 0.05


class Discarded(nn.Module):
    """The residual outside the leading components, and any lengths that were divided out.

    The peak is the largest deviation of one feature, which a root or a sum over many would hide.
    """

    constant: Tensor  # [D]: the weight of a feature that never varied in training, and else 0
    floor: Tensor
    centre: Tensor  # [D], in the samples' units
    spread: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("constant", torch.zeros(features))
        self.register_buffer("floor", torch.zeros(()))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def fit(self, space: FeatureSpace, samples: Tensor, labels: Tensor) -> None:
        x, varies = space.centred(samples), (samples != samples[0]).any(0)
        scatter = (x - class_means(x, labels)[labels]).square().sum(1).mean()
        self.floor = _LEAST_RESIDUAL * (scatter + 1e-3 * x.square().sum(1).mean())
        self.centre, own = samples.mean(0), spread(samples, by_column=True)
        if varies.any():
            # Such a feature has no spread of its own, so it is measured by that of the others.
            self.constant = (space.divisor / space.divisor[varies].median()).where(~varies, 0)
            self.spread = own.where(varies, own[varies].median())

    def forward(self, space: FeatureSpace, samples: Tensor) -> dict[str, Tensor]:
        """[N] each, and all of them squared."""
        x = space.centred(samples)
        outside = x - x @ space.projection @ space.inverse
        outside = outside.where(self.constant == 0, x * self.constant)
        found = {
            "residual": 1 + outside.square().sum(1) / self.floor.clamp(min=1e-30),
            "peak": 1 + ((samples - self.centre) / self.spread).square().amax(1),
        }
        if space.spherical:
            before, after = space.lengths(samples)
            found |= {"length": before.square(), "projected_length": after.square()}
        return found
