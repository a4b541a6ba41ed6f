"""A small convolutional network from images to a map of features."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from pyzsl._core.augmentation import augment
from pyzsl._core.sample_network import SampleNetwork

# The map has about so many cells, and the first layer four times as many along each side.
_CELLS, _LONGEST_STRIDE = 16, 4


class Canvas(nn.Module):
    """Brings flattened images to unit variance, and to a size that the map's cells divide."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        channels, height, width = self.shape = tuple(shape)
        rows = min(max(round(sqrt(_CELLS * height / width)), 1), _CELLS)
        self.grid = rows, max(round(_CELLS / rows), 1)
        self.stride = min(max(round(sqrt(height * width / _CELLS) / 4), 1), _LONGEST_STRIDE)
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("deviation", torch.ones(channels, 1, 1))

    def fit(self, x: Tensor) -> None:
        images = x[:: 1 + x.numel() // 2**24].reshape(-1, *self.shape).double()
        deviation, mean = torch.std_mean(images, (0, 2, 3), correction=0)
        self.mean[:, 0, 0], self.deviation[:, 0, 0] = mean, deviation.where(deviation > 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        images = (x.reshape(-1, *self.shape) - self.mean) / self.deviation
        return _resized(images, [4 * self.stride * cells for cells in self.grid])

    def restore(self, images: Tensor) -> Tensor:
        return (_resized(images, [*self.shape[1:]]) * self.deviation + self.mean).flatten(1)


def _resized(images: Tensor, size: list[int]) -> Tensor:
    if [*images.shape[2:]] != size:
        images = interpolate(images, size, mode="bilinear", antialias=True)
    return images


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    padding = (size - stride + 1) // 2
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class ImageEncoder(SampleNetwork):
    """It ends in a map, and not in a mean over it, so that a part keeps its place."""

    def __init__(self, shape: Sequence[int], width: int) -> None:
        super().__init__()
        self.canvas = Canvas(shape)
        self.grid, stride = self.canvas.grid, self.canvas.stride
        self.layers = nn.Sequential(
            *_layer(shape[0], width, stride + 2, stride),
            *_layer(width, width),
            *_layer(width, 2 * width, 2, 2),
            *_layer(2 * width, 2 * width),
            *_layer(2 * width, 2 * width),
            *_layer(2 * width, 4 * width, 2, 2),
            *_layer(4 * width, 4 * width, 1),
            nn.Conv2d(4 * width, self.depth, 1),
        )

    def fit_scale(self, x: Tensor, labels: Tensor) -> None:
        self.canvas.fit(x)

    def prepared(self, x: Tensor, augmentation: float = 0) -> Tensor:
        images: Tensor = self.canvas(x)
        return augment(images, augmentation) if augmentation else images

    def forward(self, images: Tensor) -> Tensor:
        # A single channel counts as either layout, so the copy makes sure of the faster one.
        maps: Tensor = self.layers(images.to(memory_format=torch.channels_last, copy=True))
        return maps.permute(0, 2, 3, 1).flatten(1).float()
