"""The weights that training starts from."""

import torch
from torch import nn

from pyzsl.nn import Generator


def normal(network: nn.Module) -> None:
    """As in the papers: weights N(0, 0.02²), and biases 0."""
    for name, parameter in network.named_parameters():
        nn.init.normal_(parameter, std=0 if name.endswith("bias") else 0.02)


@torch.no_grad()
def pass_through(generator: Generator, width: int) -> None:
    """Makes the generator return its first `width` attributes, given twice as many hidden units."""
    (half, odd), start = divmod(generator.fc1.out_features, 2), generator.latent_size
    # leaky_relu(u) - leaky_relu(-u) = (1 + slope) u, so mirrored units pass u on unchanged.
    rotation = nn.init.orthogonal_(torch.empty(half, width, dtype=torch.float32))
    mirrored = torch.cat([rotation, -rotation, rotation.new_zeros(odd, width)])
    normal(generator)
    generator.fc1.weight[:, start : start + width] = mirrored
    generator.fc1.weight[:, start + width :] /= 2
    generator.fc2.weight.copy_(mirrored.T / (1 + generator.negative_slope))
