"""A small convolutional network from images to a map of features, and another for the way back."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pyzsl._core.augmentation import augment

# The map has about so many cells, and the first layer four times as many along each side.
_CELLS, _LONGEST_STRIDE = 16, 4
_STYLE = 8


def grid_of(height: int, width: int) -> tuple[int, int]:
    """The map's rows and columns, in the image's proportions."""
    rows = min(max(round(sqrt(_CELLS * height / width)), 1), _CELLS)
    return rows, max(round(_CELLS / rows), 1)


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    padding = (size - stride + 1) // 2
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class ImageEncoder(nn.Module):
    """Samples are flattened images, and features are flattened maps [rows, columns, depth]."""

    mean: Tensor
    deviation: Tensor
    bounds: Tensor

    def __init__(self, shape: Sequence[int], depth: int, width: int) -> None:
        super().__init__()
        channels, height, across = self.shape = tuple(shape)
        self.grid, self.depth = grid_of(height, across), depth
        stride = min(max(round(sqrt(height * across / _CELLS) / 4), 1), _LONGEST_STRIDE)
        self._size = [4 * stride * cells for cells in self.grid]
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("deviation", torch.ones(channels, 1, 1))
        self.register_buffer("bounds", torch.zeros(2))
        self.layers = nn.Sequential(
            *_layer(channels, width, stride + 2, stride),
            *_layer(width, width),
            *_layer(width, 2 * width, 2, 2),
            *_layer(2 * width, 2 * width),
            *_layer(2 * width, 2 * width),
            *_layer(2 * width, 4 * width, 2, 2),
            *_layer(4 * width, 4 * width, 1),
            nn.Conv2d(4 * width, depth, 1),
        )
        # Features leave out a sample's style, so the way back reads that from the sample itself.
        self.style = nn.Sequential(
            *(nn.Conv2d(channels, 16, 2 * stride, 2 * stride), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, _STYLE, 1)),
        )
        self.decoder = nn.Sequential(
            *(nn.Conv2d(depth + _STYLE, 128, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(128, 4 * 64, 1), nn.PixelShuffle(2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(64, channels * (2 * stride) ** 2, 1), nn.PixelShuffle(2 * stride)),
        )

    def fit_scale(self, x: Tensor, labels: Tensor) -> None:
        images = x[:: 1 + len(x) // 4096].reshape(-1, *self.shape).double()
        deviation, mean = torch.std_mean(images, (0, 2, 3), correction=0)
        self.mean[:, 0, 0], self.deviation[:, 0, 0] = mean, deviation.where(deviation > 0, 1)
        self.bounds = torch.stack(x.aminmax())

    def prepared(self, x: Tensor, augmentation: float = 0) -> Tensor:
        """As the layers read them."""
        images: Tensor = (x.reshape(-1, *self.shape) - self.mean) / self.deviation
        if [*images.shape[2:]] != self._size:
            images = interpolate(images, self._size, mode="bilinear", antialias=True)
        return augment(images, augmentation) if augmentation else images

    def forward(self, images: Tensor) -> Tensor:
        # A single channel counts as either layout, so the copy makes sure of the faster one.
        maps: Tensor = self.layers(images.to(memory_format=torch.channels_last, copy=True))
        return maps.permute(0, 2, 3, 1).flatten(1).float()

    def redrawn(self, features: Tensor, images: Tensor) -> Tensor:
        """[N, M, ...] prepared images, from features [N, M, F] and in the style of `images`."""
        maps = features.reshape(-1, *self.grid, self.depth).permute(0, 3, 1, 2)
        style = self.style(images).repeat_interleave(features.shape[1], 0)
        both = torch.cat([maps * sqrt(features.shape[2]), style.expand(-1, -1, *self.grid)], dim=1)
        drawn: Tensor = self.decoder(both).float()
        return drawn.unflatten(0, features.shape[:2])

    def unprepared(self, images: Tensor, x: Tensor) -> Tensor:
        """[N, M, D], the reverse of `prepared`."""
        resized = interpolate(images.flatten(0, 1), self.shape[1:], mode="bilinear", antialias=True)
        pixels: Tensor = (resized * self.deviation + self.mean).clamp(*self.bounds)
        return pixels.reshape(*images.shape[:2], -1)
