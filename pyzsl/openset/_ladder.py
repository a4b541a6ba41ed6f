"""For images: a convolutional ladder VAE whose top latent splits into z and a class part y.

It is CGDL (Sun et al., CVPR 2020, https://arxiv.org/abs/2003.08823), as GCM-CF extends it.
"""

from itertools import pairwise
from math import ceil, log2, prod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    adaptive_avg_pool2d,
    affine_grid,
    cross_entropy,
    grid_sample,
    leaky_relu,
    normalize,
)

from pyzsl._core import Terms, losses
from pyzsl.openset._network import ModelOutput, Network, Schedule

_Z, _Y, _RUNG, _HIDDEN, _CANVAS = 10, 32, 4, 256, 32
# Of the stages, each of which halves the image. Later ones repeat the last.
_CHANNELS = (24, 48, 96)
_KL_WEIGHT, _CLASS_WEIGHT, _CONTRASTIVE_WEIGHT, _SCALE = 2.0, 100.0, 20.0, 40.0
# The weights above are for this many numbers in an image.
_PIXELS = 784
# With more classes, L_Y draws this many negatives, and only the likeliest are regenerated.
_NEGATIVES, _LIKELIEST = 9, 16
# The largest random change of an image: of its linear map's entries, and as a share of its side.
_DISTORTION, _SHIFT = 0.15, 0.06
# The detail of an image that has none.
_FLAT = 0.01


class Gaussian(NamedTuple):
    mean: Tensor
    log_var: Tensor

    @classmethod
    def of(cls, output: Tensor) -> "Gaussian":
        mean, log_var = output.float().chunk(2, -1)
        return cls(mean, log_var.clamp(-10, 10))

    def product(self, other: "Gaussian") -> "Gaussian":
        """The ladder's merge, weighted by precision."""
        share = torch.sigmoid(self.log_var - other.log_var)
        log_var = -torch.logaddexp(-self.log_var, -other.log_var)
        return Gaussian(self.mean + share * (other.mean - self.mean), log_var)

    def divergence(self, prior: "Gaussian") -> Tensor:
        standardised = (self.mean - prior.mean) * (-prior.log_var / 2).exp()
        return losses.kl_to_standard_normal(standardised, self.log_var - prior.log_var)


def _convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return [layer, nn.GroupNorm(4, outputs), nn.LeakyReLU(0.2, inplace=True)]


def _enlargement(outputs: int, factor: int) -> nn.Module:
    layer = nn.Conv2d(_CANVAS, outputs * factor**2, 3, padding=1)
    return nn.Sequential(nn.LeakyReLU(0.2), layer, *[nn.PixelShuffle(factor)] * (factor > 1))


def _normal(*shape: int, like: Tensor) -> Tensor:
    return torch.randn(shape, dtype=torch.float32).to(like.device)


def jitter(images: Tensor) -> Tensor:
    """A small affine change of each image, to a random degree."""
    limits = torch.tensor([_DISTORTION, _DISTORTION, 2 * _SHIFT], dtype=torch.float32)
    change, degree = torch.rand(len(images), 2, 3).float(), torch.rand(len(images), 1, 1).float()
    maps = torch.eye(2, 3).float() + (2 * change - 1) * limits * (2 * degree).clamp(max=1)
    grid = affine_grid(maps.to(images.device), list(images.shape), align_corners=False)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)


class Ladder(Network):
    kind = "images"
    schedule = Schedule(30, 300, 2500, 64, 0.05)
    combination: ClassVar = {"relative": 2.0, "gaussian": 1.0, "neighbour": 1.0, "logit": 1.0}
    mean: Tensor
    spread: Tensor
    bounds: Tensor

    def __init__(self, shape: list[int], classes: int) -> None:
        super().__init__()
        self.sizes, self.shape = {"shape": list(shape), "classes": classes}, tuple(shape)
        colours, *sides = shape
        count = max(2, ceil(log2(max(sides) / 4)))
        widths = [_CHANNELS[min(stage, len(_CHANNELS) - 1)] for stage in range(count)]
        self.stages = nn.ModuleList(
            nn.Sequential(*_convolution(inputs, width, 1), *_convolution(width, width, 2))
            for inputs, width in pairwise([colours, *widths])
        )
        self.rungs = nn.ModuleList(nn.Linear(4 * width, 2 * _RUNG) for width in widths[:-1])
        top = [ceil(side / 2**count) for side in sides]
        self.summary = nn.Linear(widths[-1] * top[0] * top[1], _HIDDEN)
        self.top = nn.Linear(_HIDDEN, 2 * (_Z + _Y))
        self.classifier = nn.Linear(_Y, classes)
        self.embeddings = nn.Parameter(torch.randn(classes, _Y))

        self.descent = nn.Linear(_Z + _Y, _HIDDEN)
        self.priors = nn.ModuleList(nn.Linear(_HIDDEN, 2 * _RUNG) for _ in self.rungs)
        self.entries = nn.ModuleList(nn.Linear(_RUNG, _HIDDEN) for _ in self.rungs)
        # The decoder runs once for every class, so it stays at a quarter of the image's side.
        doublings = max(0, count - 3)
        self._grid = tuple(ceil(side / 2 ** (doublings + 2)) for side in sides)
        self.canvas = nn.Linear(_HIDDEN, prod(self._grid) * _CANVAS)
        self.picture = nn.Sequential(
            *(_enlargement(_CANVAS, 2) for _ in range(doublings)),
            _enlargement(_CANVAS, 1),
            _enlargement(colours, 4),
        )

        self.register_buffer("mean", torch.zeros(colours, 1, 1))
        self.register_buffer("spread", torch.ones(colours, 1, 1))
        self.register_buffer("bounds", torch.zeros(2))
        self.float()

    @classmethod
    def fit(cls, samples: Tensor, labels: Tensor) -> "Ladder":
        network = cls(list(samples.shape[1:]), int(labels.max()) + 1)
        some = samples[torch.randperm(len(samples))[: max(2, (1 << 24) // samples[0].numel())]]
        spread, mean = torch.std_mean(some.double(), (0, 2, 3), correction=0, keepdim=True)
        network.mean, network.spread = mean[0].float(), spread.where(spread > 0, 1)[0].float()
        network.bounds = torch.stack(samples.aminmax())
        return network

    def parts(self) -> dict[str, tuple[nn.Module, float]]:
        return {"network": (self, 3e-3)}

    def _encode(self, x: Tensor) -> tuple[Tensor, Gaussian, list[Gaussian]]:
        """The last feature map at unit length, the top latent, and each rung's from below."""
        maps = [x.contiguous(memory_format=torch.channels_last)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        rungs = [
            Gaussian.of(rung(adaptive_avg_pool2d(features, 2).flatten(1)))
            for rung, features in zip(self.rungs, maps[1:-1], strict=True)
        ]
        hidden = leaky_relu(self.summary(maps[-1].flatten(1)), 0.2)
        return normalize(maps[-1].flatten(1)), Gaussian.of(self.top(hidden)), rungs

    def _decode(self, z: Tensor, y: Tensor, rungs: list[Gaussian]) -> tuple[Tensor, Tensor]:
        """[B, M, ...] images for the class parts y [B, M, Y], and the rungs' KL for the first."""
        hidden = leaky_relu(
            self.descent(torch.cat([z[:, None].expand(-1, y.shape[1], -1), y], 2)), 0.2
        )
        divergence = z.new_zeros(())
        for below, prior_of, entry in zip(reversed(rungs), self.priors, self.entries, strict=True):
            prior = Gaussian.of(prior_of(hidden))
            merged = prior.product(Gaussian(below.mean[:, None], below.log_var[:, None]))
            latent = merged.mean
            if self.training:
                latent = losses.sample_latent(*merged, _normal(len(z), 1, _RUNG, like=z))
                own, own_prior = (Gaussian(g.mean[:, 0], g.log_var[:, 0]) for g in (merged, prior))
                divergence = divergence + own.divergence(own_prior)
            hidden = hidden + leaky_relu(entry(latent), 0.2)
        canvas = self.canvas(hidden).view(-1, *self._grid, _CANVAS).permute(0, 3, 1, 2)
        images = self.picture(canvas)[..., : self.shape[1], : self.shape[2]]
        return images.float().unflatten(0, y.shape[:2]), divergence

    def _standardised(self, samples: Tensor) -> Tensor:
        return (samples - self.mean) / self.spread

    def losses(self, x: Tensor, labels: Tensor) -> Terms:
        """CGDL's reconstruction, KL and classification terms, and L_Y of GCM-CF (eq. 7)."""
        with torch.autocast(x.device.type, enabled=False):
            x = jitter(self._standardised(x))
        _, top, rungs = self._encode(x)
        z, y = losses.sample_latent(*top, _normal(*top.mean.shape, like=x)).split([_Z, _Y], 1)
        classes = len(self.embeddings)
        steps = torch.rand(len(x), classes - 1).topk(min(classes - 1, _NEGATIVES)).indices + 1
        listed = torch.cat([labels[:, None], (labels[:, None] + steps.to(x.device)) % classes], 1)
        parts = torch.cat([y[:, None], self.embeddings[listed]], 1)
        images, of_rungs = self._decode(z, parts, rungs)
        centre = torch.cat([torch.zeros_like(z), self.embeddings[labels]], 1)
        of_top = losses.kl_to_standard_normal(top.mean - centre, top.log_var)
        images, x = images.flatten(2), x.flatten(1)
        return {
            "reconstruction": (
                _PIXELS / x.shape[1],
                losses.gaussian_reconstruction(images[:, :2], x[:, None], 1),
            ),
            "kl": (_KL_WEIGHT, of_top + of_rungs),
            "classification": (_CLASS_WEIGHT, cross_entropy(self.classifier(y).float(), labels)),
            "contrastive": (
                _CONTRASTIVE_WEIGHT,
                losses.contrastive_unfused(images[:, 1:], x, listed, _SCALE / x.shape[1]),
            ),
        }

    def infer(self, samples: Tensor, labels: Tensor | None = None) -> ModelOutput:
        x = self._standardised(samples)
        embedding, top, rungs = self._encode(x)
        z, y = top.mean.split([_Z, _Y], 1)
        logits = self.classifier(y)
        likeliest = logits.topk(min(logits.shape[1], _LIKELIEST)).indices
        listed = likeliest if labels is None else labels[:, None]
        images = self._decode(z, torch.cat([y[:, None], self.embeddings[listed]], 1), rungs)[0]
        errors = (images - x[:, None]).square().flatten(2).sum(2)
        least, place = errors[:, 1:].min(1, keepdim=True)
        # An image with many edges is hard to redraw, whatever its class.
        edges = x.diff(dim=2).square().mean((1, 2, 3)) + x.diff(dim=3).square().mean((1, 2, 3))
        nearest = listed.gather(1, place)[:, 0]
        return ModelOutput(logits, embedding, y, errors[:, 0], least[:, 0], nearest, edges + _FLAT)

    def counterfactuals(self, samples: Tensor, classes: Tensor) -> Tensor:
        _, top, rungs = self._encode(self._standardised(samples))
        parts = self.embeddings[classes].expand(len(samples), -1, -1)
        images = self._decode(top.mean[:, :_Z], parts, rungs)[0]
        return (images * self.spread + self.mean).clamp(*self.bounds)
