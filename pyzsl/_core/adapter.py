"""A learned linear map of given features. A hidden layer did worse on held-out classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyzsl._core.sample_encoders import FeatureSpace, Scatter, usual_scaling
from pyzsl._core.sample_network import SampleNetwork

_GRID, _WIDEST, _SHRINKAGE = (1, 16), 512, 0.4


class Adapter(SampleNetwork):
    """It reads whitened features, so its augmentation is noise of the size of a class's scatter."""

    grid = _GRID

    def __init__(self, shape: Sequence[int], scaling: str, components: int) -> None:
        super().__init__()
        self.space = FeatureSpace(scaling, shape[0], components)
        self.layer = nn.Linear(components, _GRID[1] * self.depth)

    @staticmethod
    def details(x: Tensor) -> dict[str, Any]:
        return {"scaling": usual_scaling(x), "components": min(_WIDEST, *x.shape)}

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
