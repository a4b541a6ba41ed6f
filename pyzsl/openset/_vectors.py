"""For feature vectors: a fused two-layer generator with learned class embeddings."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyzsl._core import FeatureSpace, Scatter, Terms, class_means, init, losses, sample_encoders
from pyzsl.nn import Encoder, Generator
from pyzsl.openset._network import ModelOutput, Network, Schedule
from pyzsl.ops import counterfactual_gate

_LATENT, _WIDTH, _SHRINKAGE = 16, 128, 0.4
# As in GCM-CF's gentle recipe, for a space of _WIDTH dimensions.
_CONTRASTIVE_WEIGHT, _SCALE, _NEGATIVES = 300.0, 2.56, 32
# The classifier's first logits, as a share of the log-likelihoods. A narrower space has less noise
# in its means, and takes more: training would make up for it by shifting the boundaries.
_CONFIDENCE = 0.2
# A residual counts as at least this share of the scatter within classes, so rounding is no news.
_LEAST_RESIDUAL = 0.05


class Discarded(nn.Module):
    """What the feature space discards of a vector, though a new class may differ in it.

    That is the residual outside the leading components, and any lengths that were divided out.
    The peak is the largest deviation of one feature, which a root or a sum over many would hide.
    """

    constant: Tensor  # [D]: the weight of a feature that never varied in training, and else 0
    floor: Tensor
    centre: Tensor  # [D], in the samples' units
    spread: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("constant", torch.zeros(features))
        self.register_buffer("floor", torch.zeros(()))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def fit(self, space: FeatureSpace, samples: Tensor, labels: Tensor) -> None:
        x, varies = space.centred(samples), (samples != samples[0]).any(0)
        scatter = (x - class_means(x, labels)[labels]).square().sum(1).mean()
        self.floor = _LEAST_RESIDUAL * (scatter + 1e-3 * x.square().sum(1).mean())
        self.centre, own = samples.mean(0), sample_encoders.spread(samples, by_column=True)
        if varies.any():
            # Such a feature has no spread of its own, so it is measured by that of the others.
            self.constant = (space.divisor / space.divisor[varies].median()).where(~varies, 0)
            self.spread = own.where(varies, own[varies].median())

    def forward(self, space: FeatureSpace, samples: Tensor) -> dict[str, Tensor]:
        """[N] each, and all of them squared."""
        x = space.centred(samples)
        outside = x - x @ space.projection @ space.inverse
        outside = outside.where(self.constant == 0, x * self.constant)
        found = {
            "residual": 1 + outside.square().sum(1) / self.floor.clamp(min=1e-30),
            "peak": 1 + ((samples - self.centre) / self.spread).square().amax(1),
        }
        if space.spherical:
            before, after = space.lengths(samples)
            found |= {"length": before.square(), "projected_length": after.square()}
        return found


class Vectors(Network):
    kind = "vectors"
    schedule = Schedule(8, 200, 2000, 128, 0.0)
    combination: ClassVar = {"relative": 1.0, "gaussian": 1.0, "softmax": 1.0}
    log_counts: Tensor  # [C], of the training samples; not saved

    def __init__(
        self, scaling: str, features: int, width: int, classes: int, discarded: bool = False
    ) -> None:
        super().__init__()
        self.sizes = {"scaling": scaling, "features": features, "width": width, "classes": classes}
        self.sizes["discarded"] = discarded
        self.shape = (features,)
        self.discarded = Discarded(features) if discarded else None
        self.space = FeatureSpace(scaling, features, width)
        self.encoder = Encoder(width, _LATENT, hidden_size=2 * _WIDTH)
        self.generator = Generator(
            _LATENT, width, width, hidden_size=2 * _WIDTH, activation="identity"
        )
        self.embeddings = nn.Embedding(classes, width)
        self.classifier = nn.Linear(width, classes)
        self.float()

    @classmethod
    def fit(cls, samples: Tensor, labels: Tensor) -> "Vectors":
        """It starts by generating each class's mean, and by classifying by the nearest one."""
        scaling = sample_encoders.usual_scaling(samples)
        space, points = Scatter(samples, labels, scaling).space(_SHRINKAGE, _WIDTH)
        means, counts = class_means(points, labels), torch.bincount(labels).float()
        network = cls(scaling, samples.shape[1], points.shape[1], len(means), discarded=True)
        network.space, scale = space, min(1, _CONFIDENCE * _WIDTH / points.shape[1])
        assert network.discarded is not None
        network.discarded.fit(space, samples, labels)
        init.pass_through(network.generator, points.shape[1])
        network.embeddings.weight.copy_(means)
        network.classifier.weight.copy_(scale * means)
        network.classifier.bias.copy_(-scale / 2 * means.square().sum(1))
        network.register_buffer("log_counts", counts.log(), persistent=False)
        return network

    def parts(self) -> dict[str, tuple[nn.Module, float]]:
        return {
            "encoder": (self.encoder, 1e-3),
            "generator": (self.generator, 2e-4),
            "embeddings": (self.embeddings, 1e-3),
            "classifier": (self.classifier, 1e-3),
        }

    def prepare(self, samples: Tensor) -> Tensor:
        points: Tensor = self.space(samples)
        return points

    def losses(self, x: Tensor, labels: Tensor) -> Terms:
        """L_Z + L_Y of GCM-CF (eq. 6 and 7), and the classifier's cross-entropy."""
        (mean, log_var), logits = self.encoder(x), self.classifier(x)
        noise = torch.randn(mean.shape, dtype=torch.float32).to(x.device)
        z = losses.sample_latent(mean, log_var, noise)
        # The negatives are the classes that the classifier finds likeliest.
        likeliest = logits.topk(min(logits.shape[1], _NEGATIVES)).indices
        distinct, places = torch.cat([labels[:, None], likeliest], 1).unique(return_inverse=True)
        negatives = self.embeddings(distinct), places[:, 0], places[:, 1:]
        generated, growth = self.generator(z, self.embeddings(labels)), x.shape[1] / _WIDTH
        return {
            "reconstruction": (1, losses.gaussian_reconstruction(generated, x, 1)),
            "kl": (1, losses.kl_to_standard_normal(mean, log_var)),
            # Logit adjustment (Menon et al., 2021), so that a rare class keeps its own samples.
            "classification": (1, cross_entropy(logits + self.log_counts, labels)),
            "contrastive": (
                _CONTRASTIVE_WEIGHT * growth,
                losses.contrastive(self.generator, x, z, *negatives, _SCALE / x.shape[1]),
            ),
        }

    def infer(self, samples: Tensor, labels: Tensor | None = None) -> ModelOutput:
        x, g = self.space(samples), self.generator
        z, logits = self.encoder(x)[0], self.classifier(x)
        nearest = counterfactual_gate(
            x,
            g.sample_hidden(z),
            g.class_hidden(self.embeddings.weight),
            g.fc2.weight,
            g.fc2.bias,
            torch.ones(logits.shape[1], dtype=torch.bool).to(x.device),
            k=1,
            candidates=None if labels is None else labels[:, None],
            activation=g.activation,
        )
        error = (g(z, self.embeddings(logits.argmax(1))) - x).square().sum(1)
        least = -nearest.seen_logits[:, 0]
        discarded = {} if self.discarded is None else self.discarded(self.space, samples)
        return ModelOutput(
            logits, x, x, error, least, nearest.label, torch.ones_like(least), discarded
        )

    def counterfactuals(self, samples: Tensor, classes: Tensor) -> Tensor:
        z = self.encoder(self.space(samples))[0]
        return self.space.restore(self.generator(z[:, None], self.embeddings(classes)), samples)
