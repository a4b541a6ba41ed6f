"""The networks of the generative model. Leading dimensions of their arguments broadcast."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear, normalize

from pyzsl.ops._activations import ACTIVATIONS, check_activation


class _Reader(nn.Module):
    """A first layer over a sample and, if it has an `attribute_size`, the sample's class."""

    def __init__(
        self, feature_size: int, attribute_size: int, hidden_size: int, negative_slope: float
    ) -> None:
        super().__init__()
        self.fc1 = nn.Linear(feature_size, hidden_size)
        self.condition = (
            nn.Linear(attribute_size, hidden_size, bias=False) if attribute_size else None
        )
        self.negative_slope = negative_slope

    def hidden_input(self, x: Tensor, attributes: Tensor | None) -> Tensor:
        if (attributes is None) != (self.condition is None):
            raise ValueError("attributes must be given if, and only if, there is an attribute_size")
        total: Tensor = self.fc1(x)
        return total if self.condition is None else total + self.condition(attributes)

    def hidden(self, x: Tensor, attributes: Tensor | None = None) -> Tensor:
        return leaky_relu(self.hidden_input(x, attributes), self.negative_slope)


class Encoder(_Reader):
    """q(z | x), or q(z | x, a) with an `attribute_size`: the latent's mean and log-variance.

    `bottleneck` adds TF-VAEGAN's second hidden layer, of width `2 * latent_size`.
    """

    def __init__(
        self,
        feature_size: int,
        latent_size: int,
        *,
        hidden_size: int,
        attribute_size: int = 0,
        bottleneck: bool = False,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__(feature_size, attribute_size, hidden_size, negative_slope)
        self.bottleneck = nn.Linear(hidden_size, 2 * latent_size) if bottleneck else None
        self.fc2 = nn.Linear(2 * latent_size if bottleneck else hidden_size, 2 * latent_size)

    def forward(self, x: Tensor, attributes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(x, attributes)
        if self.bottleneck is not None:
            hidden = leaky_relu(self.bottleneck(hidden), self.negative_slope)
        mean, log_var = self.fc2(hidden).chunk(2, dim=-1)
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
        self.activation, self.negative_slope = check_activation(activation, negative_slope)
        self.latent_size = latent_size
        self.fc1 = nn.Linear(latent_size + attribute_size, hidden_size)
        self.fc2 = nn.Linear(hidden_size, feature_size)

    def sample_hidden(self, z: Tensor) -> Tensor:
        """The samples' term in the first layer, as `pyzsl.ops` takes it."""
        return linear(z, self.fc1.weight[:, : self.latent_size], self.fc1.bias)

    def class_hidden(self, attributes: Tensor) -> Tensor:
        """The classes' term in the first layer, as `pyzsl.ops` takes it."""
        return linear(attributes, self.fc1.weight[:, self.latent_size :])

    def hidden(self, z: Tensor, attributes: Tensor) -> Tensor:
        total = torch.add(self.sample_hidden(z), self.class_hidden(attributes))
        return leaky_relu(total, self.negative_slope)

    def forward(self, z: Tensor, attributes: Tensor, feedback: Tensor | None = None) -> Tensor:
        """`feedback` is added to the hidden layer."""
        hidden = self.hidden(z, attributes)
        hidden = hidden if feedback is None else hidden + feedback
        return ACTIVATIONS[self.activation](self.fc2(hidden))


class Critic(_Reader):
    """D(x, a), or D(x) with an `attribute_size` of 0: one number for each sample."""

    def __init__(
        self,
        feature_size: int,
        attribute_size: int,
        *,
        hidden_size: int,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__(feature_size, attribute_size, hidden_size, negative_slope)
        self.fc2 = nn.Linear(hidden_size, 1)

    def forward(self, x: Tensor, attributes: Tensor | None = None) -> Tensor:
        scores: Tensor = self.fc2(self.hidden(x, attributes))
        return scores.squeeze(-1)


class SemanticDecoder(_Reader):
    """Dec(x): a sample's attributes, at unit length, and the hidden layer that gave them."""

    def __init__(
        self,
        feature_size: int,
        attribute_size: int,
        *,
        hidden_size: int,
        negative_slope: float = 0.2,
    ) -> None:
        super().__init__(feature_size, 0, hidden_size, negative_slope)
        self.fc2 = nn.Linear(hidden_size, attribute_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(x)
        return normalize(self.fc2(hidden), dim=-1), hidden


class Feedback(nn.Module):
    """F(h): turns a decoder's or critic's hidden layer into a term of the generator's."""

    def __init__(self, hidden_size: int, *, negative_slope: float = 0.2) -> None:
        super().__init__()
        self.fc1 = nn.Linear(hidden_size, hidden_size)
        self.fc2 = nn.Linear(hidden_size, hidden_size)
        self.negative_slope = negative_slope

    def forward(self, hidden: Tensor) -> Tensor:
        """No gradient reaches `hidden`."""
        return self.term(hidden.detach())

    def term(self, hidden: Tensor) -> Tensor:
        first = leaky_relu(self.fc1(hidden), self.negative_slope)
        return leaky_relu(self.fc2(first), self.negative_slope)
