"""The losses of GCM-CF, on one encoded batch."""

from typing import NamedTuple

from torch import Tensor

from pyzsl.nn import Generator
from pyzsl.ops import counterfactual_loss


class Batch(NamedTuple):
    x: Tensor
    labels: Tensor  # rows of `classes`
    classes: Tensor  # as the generator reads them
    negatives: Tensor | None  # [B, M], or None for all classes
    noise: Tensor  # [B, Z], standard normal


def kl_to_standard_normal(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL(q(z|x) || N(0, I)), summed over latents and averaged over the batch."""
    return 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(-1).mean()


def sample_latent(mean: Tensor, log_var: Tensor, noise: Tensor) -> Tensor:
    return mean + (0.5 * log_var).exp() * noise


def reconstruction(generator: Generator, batch: Batch, z: Tensor) -> Tensor:
    """-log p(x | z, class) for Gaussian noise of unit variance, up to a constant."""
    generated: Tensor = generator(z, batch.classes[batch.labels])
    return 0.5 * (generated - batch.x).square().sum(-1).mean()


def contrastive(generator: Generator, batch: Batch, z: Tensor, scale: float) -> Tensor:
    """L_Y: a sample should lie nearer to its reconstruction than to its counterfactuals."""
    return counterfactual_loss(
        batch.x,
        generator.sample_hidden(z),
        generator.class_hidden(batch.classes),
        generator.fc2.weight,
        generator.fc2.bias,
        batch.labels,
        scale=scale,
        candidates=batch.negatives,
        activation=generator.activation,
        negative_slope=generator.negative_slope,
    )
