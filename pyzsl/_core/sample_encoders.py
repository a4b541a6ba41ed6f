"""The space in which distances are measured, and the way back from it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from pyzsl._core.random import seeded
from pyzsl._runtime.lazy import lazy

# "root" takes signed square roots and then unit length; "unit" only the length; "standard" gives
# every feature the same spread; "plain" leaves them be.
SCALINGS = ("root", "unit", "standard", "plain")

# Wider inputs are first cut to this many principal components, since whitening is cubic.
_WIDEST = 2048
# Scatter within classes counts as at least this share of the whole, so noiseless data has a scale.
_LEAST_SCATTER = 1e-3
LEAST_SPHERICAL = 64
_TINY = 1e-12
# Rows whose intermediate results stay in the cache, and the fewest that repay a call of oneDNN.
_ROWS, _LEAST_FOR_ONEDNN = 512, 256


def class_means(x: Tensor, labels: Tensor) -> Tensor:
    """`labels` run from 0 with no gaps."""
    counts = torch.bincount(labels)
    return x.new_zeros(len(counts), x.shape[1]).index_add_(0, labels, x) / counts[:, None]


def signed_power(values: Tensor, power: float) -> Tensor:
    return values.abs().pow_(power).copysign_(values)


def spread(values: Tensor, *, by_column: bool) -> Tensor:
    """A divisor for each column that brings `values` to a moderate size."""
    largest = values.abs().max().clamp(min=torch.finfo(values.dtype).tiny)
    relative = (values / largest).std(0, correction=0)
    return largest * (relative.where(relative > 0, 1) if by_column else torch.ones_like(relative))


def usual_scaling(x: Tensor) -> str:
    """Roots suit a network's pooled features. Narrower or signed vectors keep their lengths."""
    return "root" if x.shape[1] >= LEAST_SPHERICAL and bool(x.min() >= 0) else "standard"


def _by_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x) if len(x) <= _ROWS else torch.cat([*map(function, x.split(_ROWS))])


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`. PyTorch gives that to MKL, which has half of oneDNN's speed on AMD's CPUs."""
    onednn = torch.backends.mkldnn
    if x.is_cpu and len(x) >= _LEAST_FOR_ONEDNN and onednn.is_available() and onednn.enabled:
        return linear(x.to_mkldnn(), matrix.T.to_mkldnn()).to_dense()
    return x @ matrix


class FeatureSpace(nn.Module):
    """Scales features, whitens their scatter within classes and keeps the leading components."""

    divisor: Tensor
    mean: Tensor
    projection: Tensor
    inverse: Tensor
    gain: Tensor
    bounds: Tensor

    def __init__(self, scaling: str, inputs: int, outputs: int) -> None:
        super().__init__()
        self.scaling, self.spherical = scaling, scaling in ("root", "unit")
        self.register_buffer("divisor", torch.ones(inputs))
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("projection", torch.zeros(inputs, outputs))
        self.register_buffer("inverse", torch.zeros(outputs, inputs))
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("bounds", torch.zeros(2))
        self.float()

    def _scale(self, x: Tensor) -> Tensor:
        x = x / self.divisor
        return signed_power(x, 0.5) if self.scaling == "root" else x

    def _unit(self, x: Tensor) -> Tensor:
        return normalize(x, dim=-1) if self.spherical else x

    def centred(self, x: Tensor) -> Tensor:
        return _by_rows(lambda rows: self._unit(self._scale(rows)) - self.mean, x)

    def forward(self, x: Tensor) -> Tensor:
        return (
            self._unit(_by_rows(lambda rows: self.centred(rows) @ self.projection, x)) * self.gain
        )

    def for_inference(self, x: Tensor) -> Tensor:
        """`forward` up to rounding, in place and so without gradients, at a third of the cost."""

        def projected(rows: Tensor) -> Tensor:
            scaled = rows / self.divisor
            if self.scaling == "root":
                # `sqrt` would go to MKL too, and take four times as long as these two.
                scaled.abs_().rsqrt_().reciprocal_().copysign_(rows)
            if self.spherical:
                normalize(scaled, out=scaled)
            return _product(scaled.sub_(self.mean), self.projection)

        return self._unit(_by_rows(projected, x)).mul_(self.gain)

    def lengths(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[N] each: those that a spherical space divides by, before and after its projection."""
        return self._scale(x).norm(dim=1), (self.centred(x) @ self.projection).norm(dim=1)

    def restore(self, points: Tensor, x: Tensor) -> Tensor:
        """Maps [N, M, d] to the input's space, with the lengths that were taken from `x` [N, D]."""
        points, (before, after) = points / self.gain, self.lengths(x)
        if self.spherical:
            points = points * after[:, None, None]
        restored = points @ self.inverse + self.mean
        if self.spherical:
            restored = restored * before[:, None, None]
        if self.scaling == "root":
            restored = signed_power(restored, 2)
        return (restored * self.divisor).clamp(*self.bounds)


class MinMaxSpace(nn.Module):
    """The papers' space: each feature runs from 0 to 1 over the training set."""

    scaling = "min-max"
    low: Tensor
    span: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.register_buffer("low", torch.zeros(inputs))
        self.register_buffer("span", torch.ones(inputs))

    @classmethod
    def of(cls, x: Tensor) -> "MinMaxSpace":
        space = cls(x.shape[1])
        space.low, high = x.aminmax(dim=0)
        space.span = (high - space.low).where(high > space.low, 1)
        return space

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.low) / self.span

    for_inference = forward

    def restore(self, points: Tensor, x: Tensor) -> Tensor:
        return points * self.span + self.low


class Scatter:
    """Samples' covariances under one scaling. Spaces of any shrinkage and width follow from it."""

    def __init__(self, x: Tensor, labels: Tensor, scaling: str) -> None:
        self._x, self._labels = x, labels
        self._start = start = FeatureSpace(scaling, x.shape[1], 0)
        start.divisor = spread(x, by_column=scaling == "standard")
        start.mean = start.centred(x).mean(0)
        start.bounds = torch.stack(x.aminmax())
        self._components: dict[float, tuple[Tensor, Tensor]] = {}

    @lazy
    def _decomposition(self) -> tuple[Tensor, Tensor, Tensor]:
        """The axes and variances of the scatter within classes, and that between them."""
        x = self._start.centred(self._x)
        basis = None
        if x.shape[1] > min(_WIDEST, len(x)):
            with seeded("components"):
                basis = torch.svd_lowrank(x, min(_WIDEST, len(x)))[2]
            x = x @ basis
        means = class_means(x, self._labels)
        residual = x - means[self._labels]
        within, axes = torch.linalg.eigh(residual.T @ residual / len(x))
        weighted = means @ axes * (torch.bincount(self._labels)[:, None].to(x) / len(x)).sqrt()
        within = within.clamp(min=0) + _LEAST_SCATTER * x.square().mean() + _TINY**2
        return axes if basis is None else basis @ axes, within, weighted.T @ weighted

    def space(self, shrinkage: float, width: int) -> tuple[FeatureSpace, Tensor]:
        """Also gives the samples in it. `shrinkage` 0 whitens fully, and 1 is plain PCA."""
        axes, within, between = self._decomposition
        if shrinkage not in self._components:
            deviation = within.lerp(within.mean(), shrinkage).sqrt()
            total = (between + within.diag()) / deviation / deviation[:, None]
            self._components[shrinkage] = deviation, torch.linalg.eigh(total)[1].flip(1)
        deviation, components = self._components[shrinkage]
        components = components[:, :width]
        # An eigenvector's sign varies with the CPU and the threads, which would ruin a resumed run.
        projection = axes @ (components / deviation[:, None])
        signs = projection.gather(0, projection.abs().argmax(0)[None]).sign()
        components = components * signs

        space = FeatureSpace(self._start.scaling, len(axes), components.shape[1])
        space.divisor, space.mean, space.bounds = (
            self._start.divisor,
            self._start.mean,
            self._start.bounds,
        )
        space.projection = projection * signs
        space.inverse = (components.T * deviation) @ axes.T
        # Unit variance within classes gives the losses' weights the same meaning on any data.
        points = space(self._x)
        residual = points - class_means(points, self._labels)[self._labels]
        variance = residual.square().mean() + _LEAST_SCATTER * points.square().mean()
        space.gain = variance.clamp(min=_TINY).rsqrt()
        return space, points * space.gain
