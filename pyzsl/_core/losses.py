"""The papers' losses. Each is a mean over the batch."""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, leaky_relu

from pyzsl.nn import Critic, Generator
from pyzsl.ops import counterfactual_loss


def kl_to_standard_normal(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL(q(z|x) || N(0, I)), summed over latents."""
    return 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(-1).mean()


def sample_latent(mean: Tensor, log_var: Tensor, noise: Tensor) -> Tensor:
    return mean + (0.5 * log_var).exp() * noise


def gaussian_reconstruction(generated: Tensor, x: Tensor, deviation: float) -> Tensor:
    """-log N(x; generated, deviation² I), up to a constant."""
    return 0.5 * (generated - x).square().sum(-1).mean() / deviation**2


def bernoulli_reconstruction(logits: Tensor, x: Tensor) -> Tensor:
    """Binary cross-entropy, summed over features. `x` may leave [0, 1]."""
    return binary_cross_entropy_with_logits(logits, x, reduction="sum") / len(x)


def contrastive(
    generator: Generator,
    x: Tensor,
    z: Tensor,
    classes: Tensor,
    labels: Tensor,
    negatives: Tensor | None,
    scale: float,
) -> Tensor:
    """L_Y: a sample should lie nearer to its reconstruction than to its counterfactuals."""
    return counterfactual_loss(
        x,
        generator.sample_hidden(z),
        generator.class_hidden(classes),
        generator.fc2.weight,
        generator.fc2.bias,
        labels,
        scale=scale,
        candidates=negatives,
        activation=generator.activation,
        negative_slope=generator.negative_slope,
    )


def contrastive_of(generated: Tensor, x: Tensor, listed: Tensor, scale: float) -> Tensor:
    """L_Y of [B, M, D] counterfactuals for the classes `listed`, of which the first is right."""
    repeated = (listed[:, :, None] == listed[:, None]).tril(-1).any(-1)
    logits = -scale * (generated - x[:, None]).square().sum(-1)
    return -logits.masked_fill(repeated, -inf).log_softmax(1)[:, 0].mean()


def wasserstein(
    critic: Critic, real: Tensor, fake: Tensor, classes: Tensor | None, share: Tensor
) -> tuple[Tensor, Tensor]:
    """WGAN-GP: D(fake) - D(real), and (‖∇D‖ - 1)² at `share` of the way from fake to real."""
    slope, inputs = critic.negative_slope, critic.hidden_input(torch.stack([real, fake]), classes)
    of_real, of_fake = critic.fc2(leaky_relu(inputs, slope)).float()
    # The first layer is linear, so between two samples its output lies between theirs. That
    # tells which units are active, and the gradient then needs one product and no second autograd.
    between = inputs[1].detach().float().lerp(inputs[0].detach().float(), share)
    gradient = (
        torch.where(between > 0, 1.0, slope).to(critic.fc2.weight) * critic.fc2.weight
    ) @ critic.fc1.weight
    return (of_fake - of_real).mean(), (gradient.float().norm(dim=1) - 1).square().mean()


def cycle(decoded: Tensor, attributes: Tensor, *, weighted: bool) -> Tensor:
    """One term of L_R: the L1 error, or that with each error e weighted by e² / ‖e‖."""
    error = (decoded.float() - attributes).abs()
    if weighted:
        error = error**3 / error.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return error.sum(1).mean()
