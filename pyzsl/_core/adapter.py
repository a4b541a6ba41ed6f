"""A learned linear map of given features. A hidden layer did worse on held-out classes."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn

from pyzsl._core.sample_encoders import FeatureSpace, Scatter

_GRID, _WIDEST, _SHRINKAGE = (1, 16), 512, 0.4


class Adapter(nn.Module):
    """It reads whitened features, so its augmentation is noise of the size of a class's scatter."""

    grid = _GRID

    def __init__(self, shape: Sequence[int], depth: int, scaling: str, components: int) -> None:
        super().__init__()
        self.space, size = FeatureSpace(scaling, shape[0], components), _GRID[1] * depth
        self.layer, self.decoder = nn.Linear(components, size), nn.Linear(size, components)

    @staticmethod
    def components(x: Tensor) -> int:
        return min(_WIDEST, *x.shape)

    def fit_scale(self, x: Tensor, labels: Tensor) -> None:
        scatter = Scatter(x, labels, self.space.scaling)
        self.space = scatter.space(_SHRINKAGE, self.layer.in_features)[0]

    def prepared(self, x: Tensor, augmentation: float = 0) -> Tensor:
        points: Tensor = self.space(x)
        if not augmentation:
            return points
        return points + augmentation * torch.randn(points.shape, dtype=torch.float32).to(x.device)

    def forward(self, points: Tensor) -> Tensor:
        features: Tensor = self.layer(points).float()
        return features

    def redrawn(self, features: Tensor, points: Tensor) -> Tensor:
        drawn: Tensor = self.decoder(features * sqrt(features.shape[2])).float()
        return drawn

    def unprepared(self, points: Tensor, x: Tensor) -> Tensor:
        return self.space.restore(points, x)
