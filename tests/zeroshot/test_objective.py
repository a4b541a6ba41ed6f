"""Every term of the objective, against its equation written out with the plain networks."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy, normalize

from pyzsl._core import ProcessGroup
from pyzsl.zeroshot._batches import Batches, Shard
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._objective import Objective, Phase
from pyzsl.zeroshot._preprocessing import Preparer, Preprocessing
from pyzsl.zeroshot._task import Task

SAMPLES, WIDTH, LATENTS, SEEN = 40, 6, 4, 4
EPSILON = torch.randn(SAMPLES, WIDTH, generator=torch.Generator().manual_seed(0))
# No two are alike, so that none can stand in for another.
VAE, CONTRASTIVE, CRITIC, DECODER, CLASSIFICATION, UNLABELED = 2, 3, 5, 7, 11, 13
BETA, PENALTY, SCALE, TARGET_NOISE, BETWEEN = 0.6, 17, 1.9, 0.3, 0.25
CONFIG = Config().changed(
    {
        "vae_weight": VAE,
        "contrastive_weight": CONTRASTIVE,
        "critic_weight": CRITIC,
        "decoder_weight": DECODER,
        "classification_weight": CLASSIFICATION,
        "unlabeled_weight": UNLABELED,
        "penalty_weight": PENALTY,
        "scale": SCALE,
        "target_noise": TARGET_NOISE,
        "hidden_size": 16,
        "latent_size": LATENTS,
        "classifier_steps": 10,
    }
)


class KnownDraws(Shard):
    def normal(self, width):
        return EPSILON[:, :width]

    def uniform(self):
        return torch.full((SAMPLES, 1), BETWEEN)

    def choose(self, table):
        return table[torch.arange(SAMPLES) % len(table)]


def penalty(critic, real, fake, classes=None):
    between = (BETWEEN * real + (1 - BETWEEN) * fake).requires_grad_()
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(critic(between, classes).sum(), between)
    return (slope.norm(dim=1) - 1).square().mean()


@pytest.mark.parametrize("fakes", ["reconstructions", "prior", "counterfactuals"])
@pytest.mark.parametrize(("space", "noise"), [("whitened", 0.7), ("min-max", 0.0)])
@torch.no_grad()
def test_each_weighted_term_is_that_of_its_equation(space, noise, fakes):
    torch.manual_seed(0)
    samples, unlabeled = torch.rand(2, SAMPLES, WIDTH)
    task = Task(samples, torch.arange(SAMPLES) % SEEN, torch.rand(SEEN + 1, 3), unlabeled)
    prepared = Preparer(task)(None if space == "min-max" else Preprocessing("standard"))
    config = CONFIG.changed({"space": space, "noise": noise, "fakes": fakes})
    model = GenerativeModel.initial(prepared, config)
    batches = Batches(prepared, model, config, ProcessGroup(), 0)
    objective, batch = Objective(model, prepared, config, batches), batches[0]
    batch = batch._replace(shard=KnownDraws(*batch.shard))
    generator, (critic, second) = model.generator, objective.critics.values()
    for network in (model.encoder, generator, model.decoder, critic, second):
        for parameter in network.parameters():
            parameter.normal_(std=0.3)

    x, labels, classes = batch.x, batch.labels, model.encode_classes(task.attributes)
    a, prior, target = classes[labels], EPSILON[:, :LATENTS], x + TARGET_NOISE * EPSILON
    mean, log_var = model.encoder(x)
    posterior = Normal(mean, (log_var / 2).exp())
    z = mean + posterior.scale * prior
    redrawn = generator(z, a)
    if space == "min-max":
        error, growth = -target * redrawn.log() - (1 - target) * (1 - redrawn).log(), 1
    else:
        error, growth = (redrawn - target).square() / (2 * noise**2), WIDTH / 128
    distances = (generator(z[:, None], classes[:SEEN]) - x[:, None]).square().mean(2)
    latent = {"reconstructions": z, "prior": prior, "counterfactuals": z.roll(1, 0)}[fakes]
    fake = generator(latent, a) + noise * EPSILON
    unseen_real, unseen_fake = model.space(unlabeled), generator(prior, classes[SEEN])
    unseen_fake += noise * EPSILON
    wanted = normalize(model.embedding.standardised(model.embedding.scaled(task.attributes)))

    def cycle(points):
        return DECODER * (model.decoder(points)[0] - wanted[labels]).abs().sum(1).mean()

    expected = {
        "decoder": {"cycle_real": cycle(x)},
        "critic": {
            "critic": CRITIC * (critic(fake, a) - critic(x, a)).mean(),
            "critic_penalty": CRITIC * PENALTY * penalty(critic, x, fake, a),
            "unlabeled_critic": UNLABELED * (second(unseen_fake) - second(unseen_real)).mean(),
            "unlabeled_critic_penalty": (
                UNLABELED * PENALTY * penalty(second, unseen_real, unseen_fake)
            ),
        },
        "generator": {
            "reconstruction": VAE * error.sum(1).mean(),
            "kl": VAE * BETA * kl_divergence(posterior, Normal(0, 1)).sum(1).mean(),
            "contrastive": CONTRASTIVE * growth * cross_entropy(-SCALE * distances, labels),
            "adversarial": -CRITIC * critic(fake, a).mean(),
            "cycle_fake": cycle(fake),
            "classification": CLASSIFICATION * cross_entropy(objective.classifier(fake), labels),
            "unlabeled_adversarial": -UNLABELED * second(unseen_fake).mean(),
        },
    }
    for turn, terms in expected.items():
        found = objective(turn, batch, Phase(strength=0, kl_weight=BETA))
        weighted = {name: weight * value for name, (weight, value) in found.items()}
        torch.testing.assert_close(weighted, terms, rtol=1e-4, atol=1e-5)
