"""What each network's turn minimises, for any recipe."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyzsl._core import losses
from pyzsl._core.loop import Terms
from pyzsl.nn import Critic
from pyzsl.zeroshot import _softmax
from pyzsl.zeroshot._batches import Batch, Batches
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._preprocessing import Prepared
from pyzsl.zeroshot._recipe import Recipe

# Outside the papers' space, the weight of L_Y is given for this many dimensions. The
# reconstruction term grows with the width, and L_Y keeps in step.
_WIDTH = 128


class Phase(NamedTuple):
    """The settings that change during a run."""

    strength: float  # of the feedback
    kl_weight: float


class Objective:
    """Holds the critics, which only training needs. They are named like their losses."""

    def __init__(
        self, model: GenerativeModel, prepared: Prepared, recipe: Recipe, batches: Batches
    ) -> None:
        self.model, self.recipe, self.batches = model, recipe, batches
        task, device = prepared.task, model.device
        self.critics = nn.ModuleDict()
        self._weights = {
            "critic": recipe.critic_weight,
            "unlabeled_critic": unlabeled_weight(recipe),
        }
        if recipe.critic_weight:
            size = model.architecture.description_size
            self.critics["critic"] = model.critic or model.new_critic(size).to(device)
        if task.unlabeled is not None:
            self.critics["unlabeled_critic"] = model.new_critic(0).to(device)
            self._unlabeled = prepared.space(task.unlabeled).to(device)
            unseen = task.attributes[~task.seen]
            self._unseen = model.describe(unseen[: len(unseen) - task.without_samples])
        self.penalty_weights = dict.fromkeys(self.critics, recipe.penalty_weight)
        if recipe.decoder_weight:
            self._semantics = model.semantics(task.attributes[task.seen])
        if recipe.classification_weight:
            real = prepared.points.to(device), task.seen_labels.to(device)
            self._classifier = _softmax.fit(*real, len(batches.classes), recipe)

    def _latent(self, batch: Batch, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_var = self.model.posterior(batch.x, classes)
        return losses.sample_latent(mean, log_var, self._prior(batch)), mean, log_var

    def _prior(self, batch: Batch) -> Tensor:
        return batch.share.normal(self.model.architecture.latent_size)

    def _observed(self, batch: Batch, output: Tensor) -> Tensor:
        """A sample of the model, whose mean the generator gave."""
        fake, noise = self.model.activate(output), self.recipe.noise
        return fake + noise * batch.share.normal(fake.shape[1]) if noise else fake

    def _fake(self, batch: Batch, classes: Tensor, z: Tensor | None, phase: Phase) -> Tensor:
        """For the batch's classes. `z` is its latents, if they have been drawn."""
        if self.recipe.fakes == "prior":
            z = self._prior(batch)
        elif z is None:
            z = self._latent(batch, classes)[0]
        if self.recipe.fakes == "counterfactuals":
            z = z.roll(1, 0)
        return self._observed(batch, self.model.output(z, classes, phase.strength))

    def _unseen_fake(self, batch: Batch, phase: Phase) -> Tensor:
        z, classes = self._prior(batch), batch.share.choose(self._unseen)
        return self._observed(batch, self.model.output(z, classes, phase.strength))

    def _cycle(self, batch: Batch, x: Tensor) -> tuple[float, Tensor]:
        assert self.model.decoder is not None
        pair = self.model.decoder(x)[0], self._semantics[batch.labels]
        return self.recipe.decoder_weight, losses.cycle(*pair, weighted=self.recipe.weighted_l1)

    def of_decoder(self, batch: Batch, phase: Phase) -> Terms:
        return {"cycle_real": self._cycle(batch, batch.x)}

    def of_critics(self, batch: Batch, phase: Phase) -> Terms:
        terms = {}
        for name, critic in self.critics.items():
            assert isinstance(critic, Critic)
            with torch.no_grad():
                classes: Tensor | None
                if name == "critic":
                    real, classes = batch.x, self.batches.classes[batch.labels]
                    fake = self._fake(batch, classes, None, phase)
                else:
                    real, classes = batch.share.choose(self._unlabeled), None
                    fake = self._unseen_fake(batch, phase)
            gap, penalty = losses.wasserstein(critic, real, fake, classes, batch.share.uniform())
            terms[name] = self._weights[name], gap
            terms[f"{name}_penalty"] = self._weights[name] * self.penalty_weights[name], penalty
        return terms

    def adapt_penalties(self, means: dict[str, float]) -> None:
        """The authors' rule, on a round's mean unweighted penalties."""
        for name in self.penalty_weights:
            if means[f"{name}_penalty"] > 1.05:
                self.penalty_weights[name] *= 1.1
            elif means[f"{name}_penalty"] < 1.001:
                self.penalty_weights[name] /= 1.1

    def of_generator(self, batch: Batch, phase: Phase) -> Terms:
        recipe, model, terms = self.recipe, self.model, {}
        classes = self.batches.classes[batch.labels]
        z, mean, log_var = self._latent(batch, classes)
        output = None
        if recipe.vae_weight:
            output = model.output(z, classes, phase.strength)
            divergence = losses.kl_to_standard_normal(mean, log_var)
            terms["reconstruction"] = recipe.vae_weight, self._reconstruction(batch, output)
            terms["kl"] = recipe.vae_weight * phase.kl_weight, divergence
        if recipe.contrastive_weight:
            growth = 1 if model.architecture.min_max else batch.x.shape[1] / _WIDTH
            loss = self._contrastive(batch, z, phase)
            terms["contrastive"] = recipe.contrastive_weight * growth, loss
        if recipe.critic_weight or recipe.decoder_weight or recipe.classification_weight:
            if output is not None and recipe.fakes == "reconstructions":
                fake = self._observed(batch, output)
            else:
                fake = self._fake(batch, classes, z, phase)
            terms |= self._of_fakes(batch, fake, classes)
        if "unlabeled_critic" in self.critics:
            scores = self.critics["unlabeled_critic"](self._unseen_fake(batch, phase))
            terms["unlabeled_adversarial"] = unlabeled_weight(recipe), -scores.float().mean()
        return terms

    def _reconstruction(self, batch: Batch, output: Tensor) -> Tensor:
        target, recipe = batch.x, self.recipe
        if recipe.target_noise:
            target = target + recipe.target_noise * batch.share.normal(target.shape[1])
        if self.model.architecture.min_max:
            return losses.bernoulli_reconstruction(output, target)
        return losses.gaussian_reconstruction(output, target, recipe.noise)

    def _contrastive(self, batch: Batch, z: Tensor, phase: Phase) -> Tensor:
        model, scale = self.model, self.recipe.scale / batch.x.shape[1]
        rivals = classes, labels, negatives = self.batches.rivals(batch)
        if not phase.strength:
            return losses.contrastive(model.generator, batch.x, z, *rivals, scale)
        if negatives is None:
            negatives = torch.arange(len(classes), device=z.device).expand(len(z), -1)
        listed = torch.cat([labels[:, None], negatives], dim=1)
        generated = model.activate(model.output(z[:, None], classes[listed], phase.strength))
        return losses.contrastive_of(generated, batch.x, listed, scale)

    def _of_fakes(self, batch: Batch, fake: Tensor, classes: Tensor) -> Terms:
        recipe, terms = self.recipe, {}
        if recipe.critic_weight:
            scores = self.critics["critic"](fake, classes)
            terms["adversarial"] = recipe.critic_weight, -scores.float().mean()
        if recipe.decoder_weight:
            terms["cycle_fake"] = self._cycle(batch, fake)
        if recipe.classification_weight:
            loss = cross_entropy(self._classifier(fake).float(), batch.labels)
            terms["classification"] = recipe.classification_weight, loss
        return terms


def unlabeled_weight(recipe: Recipe) -> float:
    return recipe.critic_weight if recipe.unlabeled_weight is None else recipe.unlabeled_weight
