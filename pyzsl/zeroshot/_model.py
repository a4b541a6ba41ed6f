"""The generative model: its preprocessing, and the networks that outlive training."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyzsl._core import ClassEmbedding, Encoders, FeatureSpace, MinMaxSpace, UnitAttributes, init
from pyzsl.nn import CounterfactualGate, Critic, Encoder, Feedback, Generator, SemanticDecoder
from pyzsl.ops import ACTIVATIONS, counterfactual_distance
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._preprocessing import Prepared

# Samples, or (sample, class) pairs, that go through the networks together.
BATCH = 1024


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
    encoder: str = "plain"  # or "conditional", or "none"
    decoder: bool = False
    feedback: str = "none"  # or the network that it comes from: "decoder" or "critic"
    synthesis_strength: float = 0.0
    noise: float = 1.0  # the spread of a sample about the generator's output
    residuals: bool = False  # whether seen classes' prototypes are corrected by their samples

    @property
    def min_max(self) -> bool:
        return self.feature_scaling == MinMaxSpace.scaling

    @property
    def description_size(self) -> int:
        if self.min_max:
            return self.attribute_size
        return self.width + self.reads_attributes * self.attribute_size

    @classmethod
    def of(cls, prepared: Prepared, config: Config) -> "Architecture":
        task, embedding, width = prepared.task, prepared.embedding, prepared.points.shape[1]
        networks = config.networks
        encoder = "conditional" if networks.conditional_encoder else "plain"
        fitted = isinstance(embedding, ClassEmbedding)
        return cls(
            feature_scaling=prepared.space.scaling,
            attribute_scaling=embedding.scaling,
            feature_size=task.x.shape[1],
            attribute_size=task.attributes.shape[1],
            landmarks=len(embedding.landmarks) if isinstance(embedding, ClassEmbedding) else 0,
            width=width,
            latent_size=networks.latent_size or task.attributes.shape[1],
            hidden_size=networks.hidden_size or 2 * max(width, 128),
            reads_attributes=fitted and networks.compositional,
            encoder=encoder if config.weights.vae_weight else "none",
            decoder=config.weights.decoder_weight > 0,
            feedback=networks.feedback,
            synthesis_strength=networks.synthesis_strength,
            noise=networks.noise,
            residuals=fitted and embedding.residuals is not None,
        )


class GenerativeModel(nn.Module):
    """The generator reads a class as its embedding, and generates points of the feature space.

    `classes` are always such embeddings, and their leading dimensions broadcast with those of `z`.
    """

    learned: Encoders | None  # if the features are learned, and not given

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        self.space: FeatureSpace | MinMaxSpace
        self.embedding: ClassEmbedding | UnitAttributes
        if a.min_max:
            self.space, self.embedding = MinMaxSpace(a.feature_size), UnitAttributes()
        else:
            self.space = FeatureSpace(a.feature_scaling, a.feature_size, a.width)
            self.embedding = ClassEmbedding(
                a.attribute_scaling, a.attribute_size, a.landmarks, a.width, a.residuals
            )
        self.generator = Generator(
            a.latent_size,
            a.description_size,
            a.width,
            hidden_size=a.hidden_size,
            activation="sigmoid" if a.min_max else "identity",
        )
        self.learned = self.encoder = self.decoder = self.feedback = self.critic = None
        if a.encoder != "none":
            self.encoder = Encoder(
                a.width,
                a.latent_size,
                hidden_size=a.hidden_size,
                attribute_size=a.description_size if a.encoder == "conditional" else 0,
                bottleneck=a.min_max,
            )
        if a.decoder:
            self.decoder = SemanticDecoder(a.width, a.attribute_size, hidden_size=a.hidden_size)
        if a.feedback != "none":
            self.feedback = Feedback(a.hidden_size)
        if a.feedback == "critic":
            self.critic = self.new_critic(a.description_size)
        for network in self.children():
            if network is not self.embedding:
                network.float()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For format 1's pickles."""
        super().__setstate__(state | ({} if "learned" in state["_modules"] else {"learned": None}))  # type: ignore[no-untyped-call]

    @classmethod
    def initial(cls, prepared: Prepared, config: Config) -> "GenerativeModel":
        model = cls(Architecture.of(prepared, config))
        # Copies, because moving the model to a device would take the originals along.
        model.space, model.embedding = deepcopy(prepared.space), deepcopy(prepared.embedding)
        if model.architecture.min_max:
            init.normal(model)
        else:
            model._init_at_prototypes()
        return model

    @torch.no_grad()
    def _init_at_prototypes(self) -> None:
        """The model then generates each class's prototype, which training has to improve on."""
        init.pass_through(self.generator, self.architecture.width)
        if self.feedback is not None:
            self.feedback.fc2.weight /= 100
            self.feedback.fc2.bias.zero_()

    def new_critic(self, description_size: int) -> Critic:
        a = self.architecture
        critic = Critic(a.width, description_size, hidden_size=a.hidden_size).float()
        if a.min_max:
            init.normal(critic)
        return critic

    @property
    def device(self) -> torch.device:
        return self.generator.fc1.weight.device

    def encode_classes(self, attributes: Tensor) -> Tensor:
        """Classes as the generator reads them."""
        parts = attributes.to(self.device).split(4 * BATCH)
        return torch.cat([self.encode_scaled(self.embedding.scaled(part)) for part in parts])

    def encode_scaled(self, scaled: Tensor, residuals: Tensor | None = None) -> Tensor:
        prototypes = self.embedding.prototypes(scaled, residuals)
        if not self.architecture.reads_attributes:
            return prototypes
        return torch.cat([prototypes, self.embedding.standardised(scaled)], dim=1)

    def semantics(self, attributes: Tensor) -> Tensor:
        """Classes as the decoder should give them."""
        return normalize(
            self.embedding.standardised(self.embedding.scaled(attributes.to(self.device)))
        )

    def posterior(self, points: Tensor, classes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The latent's mean and log-variance. Only a conditional encoder reads `classes`."""
        if self.encoder is None:
            zeros = points.new_zeros(*points.shape[:-1], self.architecture.latent_size)
            return zeros, zeros
        mean, log_var = self.encoder(points, None if self.encoder.condition is None else classes)
        return mean.float(), log_var.float()

    def output(self, z: Tensor, classes: Tensor, strength: float) -> Tensor:
        """G(z, a) before its activation, with the feedback g + δ F(h) (TF-VAEGAN, eq. 6)."""
        hidden = self.generator.hidden(z, classes)
        if self.feedback is not None and strength:
            # Training passes no gradient through the first pass. A contrast needs all of it.
            with torch.set_grad_enabled(classes.requires_grad):
                first = self.activate(self.generator.fc2(hidden))
                if self.critic is not None:
                    source = self.critic.hidden(first, classes)
                else:
                    assert self.decoder is not None
                    source = self.decoder.hidden(first)
            hidden = hidden + strength * self.feedback.term(source)
        output: Tensor = self.generator.fc2(hidden)
        return output.float()

    def activate(self, output: Tensor) -> Tensor:
        return ACTIVATIONS[self.generator.activation](output)

    def generate(self, z: Tensor, classes: Tensor) -> Tensor:
        return self.activate(self.output(z, classes, self.architecture.synthesis_strength))

    def features(self, x: Tensor) -> Tensor:
        return (x if self.learned is None else self.learned.features(x)).to(self.device)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's point in the feature space, and its `latent`."""
        points = self.space(self.features(x))
        return points, self.latent(points)

    def restore(self, points: Tensor, x: Tensor) -> Tensor:
        """Maps [N, M, d] back to samples like `x` [N, D]."""
        features = self.space.restore(points, self.features(x))
        return features if self.learned is None else self.learned.samples_of(features, x)

    def latent(self, points: Tensor) -> Tensor:
        """What `counterfactuals` needs: the likeliest z or, if that needs a class, the point."""
        if self.architecture.encoder == "conditional":
            return points
        return self.posterior(points, None)[0]

    def counterfactuals(self, z: Tensor, classes: Tensor) -> Tensor:
        if self.architecture.encoder == "conditional":
            z = self.posterior(z, classes)[0]
        return self.generate(z, classes)

    @property
    def fused(self) -> bool:
        """Whether counterfactuals have the form that the kernels fuse."""
        return self.feedback is None and self.architecture.encoder != "conditional"

    def distances(self, points: Tensor, z: Tensor, classes: Tensor) -> Tensor:
        """[N, C], from each point to its counterfactuals."""
        g = self.generator
        if self.fused:
            return counterfactual_distance(
                points,
                g.sample_hidden(z),
                g.class_hidden(classes),
                g.fc2.weight,
                g.fc2.bias,
                activation=g.activation,
                negative_slope=g.negative_slope,
            )
        columns = [
            (self.counterfactuals(z[:, None], tile) - points[:, None]).square().sum(-1)
            for tile in classes.split(max(1, BATCH // max(1, len(points))))
        ]
        return torch.cat(columns, dim=1)

    def build_gate(
        self, classes: Tensor, seen: Tensor, k: int, precision: str = "float32"
    ) -> CounterfactualGate:
        g = self.generator
        if not self.fused:
            return CounterfactualGate.from_generator(
                self.counterfactuals, classes, seen, k=k, precision=precision
            )
        return CounterfactualGate(
            g.fc1,
            g.fc2,
            classes,
            seen,
            activation=g.activation,
            negative_slope=g.negative_slope,
            k=k,
            precision=precision,
        )


class Prototypes(GenerativeModel):
    """A model without its generator: every sample's counterfactual is the class's prototype."""

    fused = True

    def __init__(self, model: GenerativeModel) -> None:
        vars(self).update(vars(model))

    def encode_scaled(self, scaled: Tensor, residuals: Tensor | None = None) -> Tensor:
        return self.embedding.prototypes(scaled, residuals)

    def latent(self, points: Tensor) -> Tensor:
        return points[..., :0]

    def counterfactuals(self, z: Tensor, classes: Tensor) -> Tensor:
        return classes + classes.new_zeros(*z.shape[:-1], 1)

    def distances(self, points: Tensor, z: Tensor, classes: Tensor) -> Tensor:
        return torch.cdist(points.double(), classes.double()).square_().float()

    def build_gate(
        self, classes: Tensor, seen: Tensor, k: int, precision: str = "float32"
    ) -> CounterfactualGate:
        return CounterfactualGate.from_prototypes(classes, seen, k=k, precision=precision)
