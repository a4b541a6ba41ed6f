"""What each method minimises: a sum of the losses below, with the `Weights` of its preset.

    GCM-CF      L_Z + contrastive_weight L_Y + critic_weight L_F    arxiv.org/abs/2103.00887
    TF-VAEGAN   L_V + critic_weight L_W + decoder_weight L_R        arxiv.org/abs/2003.07833
    f-VAEGAN    L_V + critic_weight L_W                             arxiv.org/abs/1903.10132
    f-CLSWGAN   L_W + classification_weight L_CLS                   arxiv.org/abs/1712.00981

L_Z is L_V with a weight on its KL term, and L_F is L_W. Unlabelled samples add a second L_W.
A new loss is one function here, and one field of `Weights`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyzsl._core import Terms, losses
from pyzsl._runtime.lazy import lazy
from pyzsl.nn import Critic
from pyzsl.zeroshot._batches import Batch, Batches
from pyzsl.zeroshot._classifiers import fit_softmax
from pyzsl.zeroshot._config import Config, LossOptions
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._preprocessing import Prepared

# Outside the papers' space, the weight of L_Y is given for this many dimensions. The
# reconstruction term grows with the width, and L_Y keeps in step.
_WIDTH = 128

# The networks take turns to learn. The encoder and the feedback learn in the generator's.
Turn = Literal["decoder", "critic", "generator"]
Loss = Callable[["Step"], Terms]
_LOSSES: dict[Turn, list[tuple[str, Loss]]] = defaultdict(list)


def loss(turn: Turn, weight: str) -> Callable[[Loss], Loss]:
    """Adds a function's terms to one turn's sum, times the setting that is named `weight`."""

    def add(function: Loss) -> Loss:
        _LOSSES[turn].append((weight, function))
        return function

    return add


@loss("generator", "vae_weight")
def vae(step: "Step") -> Terms:
    """L_Z = -log p(x | z, a) + β KL (GCM-CF, eq. 6). With β = 1 it is L_V (TF-VAEGAN, eq. 1)."""
    output, target, sizes = step.reconstruction, step.x, step.model.architecture
    if noise := step.options.target_noise:
        target = target + noise * step.batch.shard.normal(target.shape[1])
    if sizes.min_max:
        error = losses.bernoulli_reconstruction(output, target)
    else:
        error = losses.gaussian_reconstruction(output, target, sizes.noise)
    divergence = losses.kl_to_standard_normal(*step.posterior)
    return {"reconstruction": (1, error), "kl": (step.phase.kl_weight, divergence)}


@loss("generator", "contrastive_weight")
def contrastive(step: "Step") -> Terms:
    """L_Y: x should be nearer its reconstruction than its counterfactuals (GCM-CF, eq. 7)."""
    model, x, z, strength = step.model, step.x, step.z, step.phase.strength
    classes, labels, negatives = step.objective.batches.negatives(step.batch)
    scale = step.options.scale / x.shape[1]
    if strength:  # feedback is beyond the fused kernel
        if negatives is None:
            negatives = torch.arange(len(classes), device=z.device).expand(len(z), -1)
        listed = torch.cat([labels[:, None], negatives], dim=1)
        generated = model.activate(model.output(z[:, None], classes[listed], strength))
        value = losses.contrastive_unfused(generated, x, listed, scale)
    else:
        value = losses.contrastive(model.generator, x, z, classes, labels, negatives, scale)
    return {"contrastive": (1 if model.architecture.min_max else x.shape[1] / _WIDTH, value)}


@loss("critic", "critic_weight")
def critic(step: "Step") -> Terms:
    """-L_W = D(x̂, a) - D(x, a) + λ (‖∇D‖ - 1)² (TF-VAEGAN, eq. 2; L_F of GCM-CF, eq. 8)."""
    with torch.no_grad():
        fake = step.fake
    return step.wasserstein("critic", step.x, fake, step.classes)


@loss("generator", "critic_weight")
def adversarial(step: "Step") -> Terms:
    """-D(x̂, a): the part of L_W that the generator can change (TF-VAEGAN, eq. 2)."""
    scores = step.objective.critics["critic"](step.fake, step.classes)
    return {"adversarial": (1, -scores.float().mean())}


@loss("decoder", "decoder_weight")
def cycle_real(step: "Step") -> Terms:
    """‖Dec(x) - a‖₁: the first term of L_R (TF-VAEGAN, eq. 4)."""
    return {"cycle_real": (1, step.cycle_consistency(step.x))}


@loss("generator", "decoder_weight")
def cycle_fake(step: "Step") -> Terms:
    """‖Dec(x̂) - a‖₁: the second term of L_R (TF-VAEGAN, eq. 4)."""
    return {"cycle_fake": (1, step.cycle_consistency(step.fake))}


@loss("generator", "classification_weight")
def classification(step: "Step") -> Terms:
    """L_CLS = -log P(y | x̂), under a frozen classifier of the seen classes (f-CLSWGAN, eq. 3)."""
    logits = step.objective.classifier(step.fake).float()
    return {"classification": (1, cross_entropy(logits, step.batch.labels))}


@loss("critic", "unlabeled_weight")
def unlabeled_critic(step: "Step") -> Terms:
    """-L_W of D2, which sees no class: unlabelled samples against fakes (f-VAEGAN-D2, eq. 4)."""
    with torch.no_grad():
        real, fake = step.batch.shard.choose(step.objective.unlabeled), step.unseen_fake()
    return step.wasserstein("unlabeled_critic", real, fake, None)


@loss("generator", "unlabeled_weight")
def unlabeled_adversarial(step: "Step") -> Terms:
    """-D2(x̂), for fakes of the unseen classes (f-VAEGAN-D2, eq. 4)."""
    scores = step.objective.critics["unlabeled_critic"](step.unseen_fake())
    return {"unlabeled_adversarial": (1, -scores.float().mean())}


class Phase(NamedTuple):
    """The settings that change during a run."""

    strength: float  # δ, of the feedback
    kl_weight: float  # β


class Objective:
    """A run's losses, and what only they need. The critics are named like their losses."""

    def __init__(
        self, model: GenerativeModel, prepared: Prepared, config: Config, batches: Batches
    ) -> None:
        task, device, weights = prepared.task, model.device, config.weights
        self.model, self.options, self.batches = model, config.losses, batches
        self.critics, self._weights = nn.ModuleDict(), weights.flat() | {"unlabeled_weight": 0}
        if weights.critic_weight:
            size = model.architecture.description_size
            self.critics["critic"] = model.critic or model.new_critic(size).to(device)
        if task.unlabeled is not None:
            self._weights["unlabeled_weight"] = weights.of_unlabeled
            self.critics["unlabeled_critic"] = model.new_critic(0).to(device)
            self.unlabeled = prepared.space(task.unlabeled).to(device)
            unseen = task.attributes[~task.seen]
            self.unseen = model.encode_classes(unseen[: len(unseen) - task.without_samples])
        self.penalty_weights = dict.fromkeys(self.critics, config.losses.penalty_weight)
        if weights.decoder_weight:
            self.semantics = model.semantics(task.attributes[task.seen])
        if weights.classification_weight:
            real = prepared.points.to(device), task.seen_labels.to(device)
            self.classifier = fit_softmax(*real, len(batches.classes), config.inference)

    def __call__(self, turn: Turn, batch: Batch, phase: Phase) -> Terms:
        step = Step(self, self.model, self.options, batch, phase)
        return {
            name: (weight * factor, value)
            for setting, function in _LOSSES[turn]
            if (weight := self._weights[setting])
            for name, (factor, value) in function(step).items()
        }

    def adapt_penalties(self, means: dict[str, float]) -> None:
        """The rule of TF-VAEGAN's code for λ, on a round's mean unweighted penalties."""
        for name in self.penalty_weights:
            if means[f"{name}_penalty"] > 1.05:
                self.penalty_weights[name] *= 1.1
            elif means[f"{name}_penalty"] < 1.001:
                self.penalty_weights[name] /= 1.1


@dataclass
class Step:
    """What the losses of one turn share. Each value is computed when a loss first reads it."""

    objective: Objective
    model: GenerativeModel
    options: LossOptions
    batch: Batch
    phase: Phase

    @property
    def x(self) -> Tensor:
        return self.batch.x

    @lazy
    def classes(self) -> Tensor:
        """a, for each sample."""
        return self.objective.batches.classes[self.batch.labels]

    @lazy
    def posterior(self) -> tuple[Tensor, Tensor]:
        return self.model.posterior(self.x, self.classes)

    @lazy
    def z(self) -> Tensor:
        mean, log_var = self.posterior
        return losses.sample_latent(mean, log_var, self._prior())

    @lazy
    def reconstruction(self) -> Tensor:
        """G(z, a), before its activation."""
        return self.model.output(self.z, self.classes, self.phase.strength)

    @lazy
    def fake(self) -> Tensor:
        """x̂, in each sample's class."""
        if self.options.fakes == "reconstructions":
            return self._observed(self.reconstruction)
        z = self._prior() if self.options.fakes == "prior" else self.z.roll(1, 0)
        return self._observed(self.model.output(z, self.classes, self.phase.strength))

    def unseen_fake(self) -> Tensor:
        z, classes = self._prior(), self.batch.shard.choose(self.objective.unseen)
        return self._observed(self.model.output(z, classes, self.phase.strength))

    def _prior(self) -> Tensor:
        return self.batch.shard.normal(self.model.architecture.latent_size)

    def _observed(self, output: Tensor) -> Tensor:
        """A sample of the model, whose mean the generator gave."""
        fake, noise = self.model.activate(output), self.model.architecture.noise
        return fake + noise * self.batch.shard.normal(fake.shape[1]) if noise else fake

    def cycle_consistency(self, x: Tensor) -> Tensor:
        assert self.model.decoder is not None
        decoded, wanted = self.model.decoder(x)[0], self.objective.semantics[self.batch.labels]
        return losses.cycle_consistency(decoded, wanted, weighted=self.options.weighted_l1)

    def wasserstein(self, name: str, real: Tensor, fake: Tensor, classes: Tensor | None) -> Terms:
        network, between = self.objective.critics[name], self.batch.shard.uniform()
        assert isinstance(network, Critic)
        gap, penalty = losses.wasserstein(network, real, fake, classes, between)
        return {name: (1, gap), f"{name}_penalty": (self.objective.penalty_weights[name], penalty)}
