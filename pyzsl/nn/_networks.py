"""The encoder and the generator."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear

from pyzsl.ops import _checks
from pyzsl.ops._torch import ACTIVATIONS


class Encoder(nn.Module):
    """q(z | x): the mean and log-variance of a sample's class-free latent."""

    def __init__(
        self, feature_size: int, latent_size: int, *, hidden_size: int, negative_slope: float = 0.2
    ) -> None:
        super().__init__()
        self.fc1 = nn.Linear(feature_size, hidden_size)
        self.fc2 = nn.Linear(hidden_size, 2 * latent_size)
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var = self.fc2(leaky_relu(self.fc1(x), self.negative_slope)).chunk(2, dim=-1)
        return mean, log_var


class Generator(nn.Module):
    """activation(fc2(leaky_relu(fc1(cat(z, attributes))))), the form that the kernels fuse."""

    def __init__(
        self,
        latent_size: int,
        attribute_size: int,
        feature_size: int,
        *,
        hidden_size: int,
        activation: str = "sigmoid",
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__()
        self.activation, self.negative_slope = _checks.activation(activation, negative_slope)
        self.latent_size = latent_size
        self.fc1 = nn.Linear(latent_size + attribute_size, hidden_size)
        self.fc2 = nn.Linear(hidden_size, feature_size)

    def sample_hidden(self, z: Tensor) -> Tensor:
        """The samples' term in the first layer, as `pyzsl.ops` takes it."""
        return linear(z, self.fc1.weight[:, : self.latent_size], self.fc1.bias)

    def class_hidden(self, attributes: Tensor) -> Tensor:
        """The classes' term in the first layer, as `pyzsl.ops` takes it."""
        return linear(attributes, self.fc1.weight[:, self.latent_size :])

    def forward(self, z: Tensor, attributes: Tensor) -> Tensor:
        """The leading dimensions of `z` and `attributes` broadcast."""
        hidden = torch.add(self.sample_hidden(z), self.class_hidden(attributes))
        return ACTIVATIONS[self.activation](self.fc2(leaky_relu(hidden, self.negative_slope)))
