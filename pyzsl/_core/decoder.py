"""The way back from learned features to samples, by which counterfactuals can be looked at."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from pyzsl._core.image_encoder import Canvas

_STYLE, _DEPTH = 16, 32


class _Painter(nn.Module):
    """Features leave out a sample's style, so it reads that from the sample itself."""

    def __init__(self, canvas: Canvas, size: int, width: int) -> None:
        super().__init__()
        (rows, columns), patch, channels = canvas.grid, 2 * canvas.stride, canvas.shape[0]
        self._grid, cells = canvas.grid, rows * columns * _DEPTH
        self.maps = nn.Identity() if size == cells else nn.Linear(size, cells)
        self.style = nn.Sequential(
            *(nn.Conv2d(channels, 16, patch, patch), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, _STYLE, 1)),
        )
        wide = 2 * (narrow := max(4 * width // 3, _DEPTH // 2))
        self.layers = nn.Sequential(
            *(nn.Conv2d(_DEPTH + _STYLE, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU()),
            *(nn.Conv2d(wide, 4 * narrow, 1), nn.PixelShuffle(2)),
            *(nn.BatchNorm2d(narrow), nn.ReLU()),
            *(nn.Conv2d(narrow, narrow, 3, padding=1), nn.BatchNorm2d(narrow), nn.ReLU()),
            *(nn.Conv2d(narrow, channels * patch**2, 3, padding=1), nn.PixelShuffle(patch)),
        )

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        maps = self.maps(features).reshape(-1, *self._grid, _DEPTH).permute(0, 3, 1, 2)
        style = self.style(images).repeat_interleave(features.shape[1], 0)
        both = torch.cat([maps, style.expand(-1, -1, *self._grid)], dim=1)
        drawn: Tensor = self.layers(both.contiguous(memory_format=torch.channels_last))
        return drawn


class Decoder(nn.Module):
    """For vectors, a linear map. Their numbers count as the channels of an image of one pixel."""

    bounds: Tensor

    def __init__(self, shape: Sequence[int], size: int, width: int) -> None:
        super().__init__()
        self.canvas = Canvas([*shape, 1, 1][:3])
        self.network = (
            _Painter(self.canvas, size, width) if shape[1:] else nn.Linear(size, shape[0])
        )
        self.register_buffer("bounds", torch.zeros(2))

    def fit_scale(self, x: Tensor) -> None:
        self.canvas.fit(x)
        self.bounds = torch.stack(x.aminmax()).to(self.bounds.device)

    def _drawn(self, features: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """[N * M, ...] for the features [N, M, F], and `x` in the same terms."""
        features, canvas = normalize(features, dim=-1) * sqrt(features.shape[2]), self.canvas
        if isinstance(self.network, nn.Linear):
            drawn = self.network(features).flatten(0, 1)[..., None, None]
            return drawn.float(), (x[..., None, None] - canvas.mean) / canvas.deviation
        images = canvas(x)
        return self.network(features, images).float(), images

    def loss(self, features: Tensor, x: Tensor) -> Tensor:
        return mse_loss(*self._drawn(features[:, None], x))

    def forward(self, features: Tensor, x: Tensor) -> Tensor:
        """[N, M, D]: what would have the features [N, M, F], in the style of each of `x`."""
        samples = self.canvas.restore(self._drawn(features, x)[0]).clamp(*self.bounds)
        return samples.reshape(*features.shape[:2], x.shape[1])
