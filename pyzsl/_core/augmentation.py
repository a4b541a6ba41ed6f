"""Random changes to an image that leave its class alone. Nothing is mirrored."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate, pad

# Standard deviations at a strength of 1. Lengths are shares of half a side.
_STRETCH, _SHEAR, _SHIFT, _WARP, _WEIGHT, _CONTRAST = 0.07, 0.05, 0.04, 0.03, 0.5, 0.15
_WARP_POINTS = 6  # along each side


def _noise(images: Tensor, *shape: int) -> Tensor:
    return torch.randn(len(images), *shape, dtype=torch.float32).to(images.device)


def _warped(images: Tensor, strength: float) -> Tensor:
    spread = torch.tensor([[_STRETCH, _SHEAR, _SHIFT], [_SHEAR, _STRETCH, _SHIFT]]).to(images)
    matrices = torch.eye(2, 3).to(images) + strength * spread * _noise(images, 2, 3)
    size = [len(images), 1, _WARP_POINTS, _WARP_POINTS]
    coarse = affine_grid(matrices, size, align_corners=True).permute(0, 3, 1, 2)
    coarse = coarse + strength * _WARP * _noise(images, *coarse.shape[1:])
    grid = interpolate(coarse, images.shape[2:], mode="bilinear", align_corners=True)
    return grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=True)


def _reweighted(images: Tensor, strength: float) -> Tensor:
    """Bright or dark areas grow by up to a pixel, as a stroke does in a bolder font."""
    weight = (strength * _WEIGHT * _noise(images, 1, 1, 1)).clamp(-1, 1)
    grown = pad(images * weight.sign(), (0, 1, 0, 1), mode="replicate")
    grown = torch.maximum(grown[..., 1:], grown[..., :-1])
    grown = torch.maximum(grown[:, :, 1:], grown[:, :, :-1])
    return images.lerp(grown * weight.sign(), weight.abs())


def augment(images: Tensor, strength: float) -> Tensor:
    """`images` are [N, channels, height, width], about a mean of 0."""
    images = _reweighted(_warped(images, strength), strength)
    return images * (1 + strength * _CONTRAST * _noise(images, 1, 1, 1))
