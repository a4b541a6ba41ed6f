"""The papers' losses. Each is a mean over the batch.

GCM-CF: Yue et al., CVPR 2021, https://arxiv.org/abs/2103.00887
TF-VAEGAN: Narayan et al., ECCV 2020, https://arxiv.org/abs/2003.07833
"""

from math import inf

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, leaky_relu

from pyzsl.nn import Critic, Generator
from pyzsl.ops import counterfactual_loss


def kl_to_standard_normal(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL(q(z|x) || N(0, I)), summed over latents: the first term of L_V (TF-VAEGAN, eq. 1)."""
    return 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(-1).mean()


def sample_latent(mean: Tensor, log_var: Tensor, noise: Tensor) -> Tensor:
    return mean + (0.5 * log_var).exp() * noise


def gaussian_reconstruction(generated: Tensor, x: Tensor, deviation: float) -> Tensor:
    """-log N(x; generated, deviation² I) + c: the first term of L_Z (GCM-CF, eq. 6)."""
    return 0.5 * (generated - x).square().sum(-1).mean() / deviation**2


def bernoulli_reconstruction(logits: Tensor, x: Tensor) -> Tensor:
    """-log G(x | z, a) in L_V (TF-VAEGAN, eq. 1), as binary cross-entropy summed over features.

    It is taken from logits, since noise may push `x` out of [0, 1].
    """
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
    """L_Y = -log softmax_c(-scale ‖G(z, a_c) - x‖²)[label] (GCM-CF, eq. 7), by the fused kernel.

    A sample should lie nearer to its reconstruction than to its counterfactuals.
    """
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


def contrastive_unfused(generated: Tensor, x: Tensor, listed: Tensor, scale: float) -> Tensor:
    """L_Y (GCM-CF, eq. 7) of counterfactuals [B, M, D] in the classes `listed`, the true first."""
    repeated = (listed[:, :, None] == listed[:, None]).tril(-1).any(-1)
    logits = -scale * (generated - x[:, None]).square().sum(-1)
    return -logits.masked_fill(repeated, -inf).log_softmax(1)[:, 0].mean()


def wasserstein(
    critic: Critic, real: Tensor, fake: Tensor, classes: Tensor | None, share: Tensor
) -> tuple[Tensor, Tensor]:
    """The two terms of WGAN-GP: L_W (TF-VAEGAN, eq. 2) and L_F (GCM-CF, eq. 8).

    They are D(fake) - D(real), and (‖∇D‖ - 1)² at `share` of the way from fake to real.
    """
    slope, inputs = critic.negative_slope, critic.hidden_input(torch.stack([real, fake]), classes)
    of_real, of_fake = critic.fc2(leaky_relu(inputs, slope)).float()
    # The first layer is linear, so between two samples its output lies between theirs. That
    # tells which units are active, and the gradient then needs one product and no second autograd.
    between = inputs[1].detach().float().lerp(inputs[0].detach().float(), share)
    gradient = (
        torch.where(between > 0, 1.0, slope).to(critic.fc2.weight) * critic.fc2.weight
    ) @ critic.fc1.weight
    return (of_fake - of_real).mean(), (gradient.float().norm(dim=1) - 1).square().mean()


def cycle_consistency(decoded: Tensor, attributes: Tensor, *, weighted: bool) -> Tensor:
    """‖Dec(x) - a‖₁, which L_R sums over a real and a generated x (TF-VAEGAN, eq. 4).

    The authors' code weights each error e by e² / ‖e‖₂, as `weighted` does.
    """
    error = (decoded.float() - attributes).abs()
    if weighted:
        error = error**3 / error.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return error.sum(1).mean()
