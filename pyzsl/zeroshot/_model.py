"""The generative model: its preprocessing and its networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyzsl.nn import CounterfactualGate, Encoder, Generator
from pyzsl.nn._outputs import concatenate, on_host
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._embedding import ClassEmbedding
from pyzsl.zeroshot._preprocessing import Prepared
from pyzsl.zeroshot._space import FeatureSpace

# Samples that are encoded together.
BATCH = 1024


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Models train and are calibrated in float32, whatever autocast the caller is under."""
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a model for saved weights."""

    feature_scaling: str
    attribute_scaling: str
    feature_size: int
    attribute_size: int
    landmarks: int
    width: int
    latent_size: int
    hidden_size: int
    reads_attributes: bool = False  # whether the generator gets them as well as the prototype


class GenerativeModel(nn.Module):
    """The generator reads a class as its embedding, and generates points of the feature space."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        self.space = FeatureSpace(a.feature_scaling, a.feature_size, a.width)
        self.embedding = ClassEmbedding(a.attribute_scaling, a.attribute_size, a.landmarks, a.width)
        self.encoder = Encoder(a.width, a.latent_size, hidden_size=a.hidden_size).float()
        description = a.width + a.reads_attributes * a.attribute_size
        self.generator = Generator(
            a.latent_size, description, a.width, hidden_size=a.hidden_size, activation="identity"
        ).float()

    @classmethod
    def starting_from(
        cls, prepared: Prepared, latent_size: int, reads_attributes: bool
    ) -> "GenerativeModel":
        """A model that generates each class's prototype, which training then has to improve on."""
        space, embedding = prepared.space, prepared.embedding
        (features, width), (landmarks, attributes) = (
            space.projection.shape,
            embedding.landmarks.shape,
        )
        half = max(width, 128)
        sizes = features, attributes, landmarks, width, latent_size, 2 * half, reads_attributes
        model = cls(Architecture(space.scaling, embedding.scaling, *sizes))
        # Copies, because moving the model to a device would take the originals along.
        model.space, model.embedding = deepcopy(space), deepcopy(embedding)

        # leaky_relu(u) - leaky_relu(-u) = (1 + slope) u, so mirrored units pass u on unchanged.
        generator = model.generator
        rotation = nn.init.orthogonal_(torch.empty(half, width, dtype=torch.float32))
        mirrored = torch.cat([rotation, -rotation])
        with torch.no_grad():
            generator.fc1.weight[:, :latent_size].normal_(std=0.02)
            generator.fc1.weight[:, latent_size : latent_size + width] = mirrored
            generator.fc1.weight[:, latent_size + width :].normal_(std=0.01)
            generator.fc2.weight.copy_(mirrored.T / (1 + generator.negative_slope))
            generator.fc1.bias.zero_()
            generator.fc2.bias.zero_()
        return model

    @property
    def device(self) -> torch.device:
        return self.space.mean.device

    def describe(self, attributes: Tensor) -> Tensor:
        """Classes as the generator reads them."""
        attributes = attributes.to(self.device)
        prototypes: Tensor = self.embedding(attributes)
        if not self.architecture.reads_attributes:
            return prototypes
        return torch.cat([prototypes, self.embedding.standardised(attributes)], dim=1)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's point in the feature space, and its most likely latent."""
        points = self.space(x.to(self.device))
        return points, self.encoder(points)[0]

    def build_gate(
        self, attributes: Tensor, seen: Tensor, k: int, precision: str = "float32"
    ) -> CounterfactualGate:
        g = self.generator
        return CounterfactualGate(
            g.fc1,
            g.fc2,
            self.describe(attributes),
            seen,
            activation=g.activation,
            negative_slope=g.negative_slope,
            k=k,
            precision=precision,
        )

    def run(self, gate: CounterfactualGate, x: Tensor) -> GateOutput:
        """Takes and gives tensors on the CPU."""
        return concatenate([on_host(gate(*self.encode(rows))) for rows in x.split(BATCH)])
