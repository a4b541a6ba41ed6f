"""How a class is given to the networks: by default, as a prediction of its mean sample."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyzsl._core.random import seeded
from pyzsl._core.sample_encoders import signed_power, spread

# "soft" evens out large and small values with a signed power; "standard" gives every attribute the
# same spread; "plain" leaves them be.
SCALINGS = ("soft", "standard", "plain")
_SOFT_POWER = 0.7

# With more seen classes, the kernel is expanded over a sample of them (Nyström's method).
_MOST_LANDMARKS = 1024
_ROWS = 4096
# The mean squared length of the attributes that a generator reads beside a prototype.
_ATTRIBUTE_SQUARES = 48
# A class is a landmark if their kernel is this near 1. Only rounding then tells them apart.
_SAME = 1e-11


class UnitAttributes(nn.Module):
    """The papers' embedding: a class is its attributes, at unit length."""

    scaling = "unit"

    def scaled(self, attributes: Tensor) -> Tensor:
        return attributes.double()

    def standardised(self, scaled: Tensor) -> Tensor:
        return normalize(scaled, dim=-1, eps=1e-300).float()

    def residuals_of(self, scaled: Tensor) -> None:
        return None

    def prototypes(self, scaled: Tensor, residuals: Tensor | None = None) -> Tensor:
        return self.standardised(scaled)


class ClassEmbedding(nn.Module):
    """Kernel ridge regression to prototypes, in float64, as a wide kernel is nearly singular.

    `residuals` are what the samples of each landmark show of it, and its attributes do not.
    """

    divisor: Tensor
    landmarks: Tensor
    sharpness: Tensor
    coefficients: Tensor
    residuals: Tensor | None

    def __init__(
        self, scaling: str, attributes: int, landmarks: int, outputs: int, residuals: bool = False
    ) -> None:
        super().__init__()
        self.scaling = scaling
        self.register_buffer("divisor", torch.ones(attributes).double())
        self.register_buffer("landmarks", torch.zeros(landmarks, attributes).double())
        self.register_buffer("sharpness", torch.ones(()).double())
        self.register_buffer("coefficients", torch.zeros(landmarks, outputs).double())
        self.register_buffer("residuals", self.coefficients.clone() if residuals else None)

    def scaled(self, attributes: Tensor) -> Tensor:
        values = attributes.double() / self.divisor
        return signed_power(values, _SOFT_POWER) if self.scaling == "soft" else values

    def kernel(self, scaled: Tensor) -> Tensor:
        return torch.exp(-self.sharpness * torch.cdist(scaled, self.landmarks).square())

    def regression(self, scaled: Tensor) -> Tensor:
        parts = map(self.kernel, scaled.split(_ROWS))
        return torch.cat([(kernel @ self.coefficients).float() for kernel in parts])

    def residuals_of(self, scaled: Tensor) -> Tensor | None:
        """Zero for a class that is no landmark."""
        if self.residuals is None:
            return None
        matches = ((self.kernel(rows) > 1 - _SAME).double() for rows in scaled.split(_ROWS))
        return torch.cat([(normalize(same, p=1) @ self.residuals).float() for same in matches])

    def prototypes(self, scaled: Tensor, residuals: Tensor | None = None) -> Tensor:
        """By default, with the classes' own residuals."""
        residuals = self.residuals_of(scaled) if residuals is None else residuals
        return self.regression(scaled) + (0 if residuals is None else residuals)

    def standardised(self, scaled: Tensor) -> Tensor:
        """The attributes themselves, about the seen classes' mean and at a fixed size."""
        variance, mean = torch.var_mean(self.landmarks, 0, correction=0)
        gain = (_ATTRIBUTE_SQUARES / variance.sum().clamp(min=1e-12)).sqrt()
        return ((scaled - mean) * gain).float()


def fit_residuals(embedding: ClassEmbedding, means: Tensor, counts: Tensor) -> None:
    """Moves each seen class from the regression toward its mean, by empirical Bayes.

    Samples have unit variance about their class, so a mean of n is off by 1 / n in each dimension.
    Whatever the regression misses beyond that is real.
    """
    if len(embedding.landmarks) < len(means):
        return
    missed, noise = means.double() - embedding.regression(embedding.landmarks), 1 / counts[:, None]
    if (real := (missed.square() - noise).mean()) > 0:
        embedding.residuals = missed * real / (real + noise)


def _landmark_rows(scaled: Tensor, count: int) -> Tensor:
    """Drawn in proportion to how unusual each class is.

    The kernel cannot tell attributes apart that no landmark has, and an even draw misses rare ones.
    """
    variance, mean = torch.var_mean(scaled, 0, correction=0)
    unusual = (scaled - mean).square_() @ variance.reciprocal().where(variance > 0, 0)
    with seeded("landmarks"):
        priority = unusual / torch.rand(len(scaled), dtype=torch.float64)
    return priority.topk(count).indices.sort().values


def fit_embedding(
    attributes: Tensor, means: Tensor, scaling: str, sharpness: float, ridge: float
) -> ClassEmbedding:
    """Takes the seen classes. `sharpness` is relative to their mean squared distance."""
    count = min(len(attributes), _MOST_LANDMARKS)
    embedding = ClassEmbedding(scaling, attributes.shape[1], count, means.shape[1])
    embedding.divisor = spread(attributes.double(), by_column=scaling == "standard")
    scaled = embedding.scaled(attributes)
    embedding.landmarks = scaled[_landmark_rows(scaled, count)]
    embedding.sharpness = sharpness / (2 * scaled.var(0, correction=0).sum()).clamp(min=1e-12)

    # Ridge regression on features whose inner products are the kernel. The penalty follows the
    # sharpness, so that a wide kernel tends to a linear fit and not to a constant.
    jitter = 1e-9 * torch.eye(count, dtype=torch.float64)
    root = torch.linalg.cholesky(embedding.kernel(embedding.landmarks) + jitter)
    features = torch.linalg.solve_triangular(root, embedding.kernel(scaled).T, upper=False)
    gram = features @ features.T
    gram.diagonal().add_(ridge * sharpness)
    weights = torch.linalg.solve(gram, features @ means.double())
    embedding.coefficients = torch.linalg.solve_triangular(root.T, weights, upper=True)
    return embedding
