"""TF-VAEGAN's training step in plain PyTorch, at CUB's published settings: the rival of `step.py`.

It wastes nothing that is easy to save: fakes for the critic are made without a graph, and the
critic gets no gradient in the generator's turn.
"""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, leaky_relu, normalize

BATCH, CRITIC_STEPS, GAMMA, CYCLE = 64, 5, 10.0, 0.01


def layers(*sizes):
    modules = []
    for inputs, outputs in pairwise(sizes):
        layer = nn.Linear(inputs, outputs)
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
        modules += [layer, nn.LeakyReLU(0.2)]
    return nn.Sequential(*modules[:-1])


def weighted_l1(decoded, attributes):
    error = decoded - attributes
    return (error.square() / error.norm(dim=1, keepdim=True) * error.abs()).sum(1).mean()


class PlainTFVAEGAN:
    def __init__(self, x, attributes, hidden=4096, **adam):
        """`attributes` has a row for each sample."""
        self.x, self.attributes, self.penalty_weight = x, attributes, 10.0
        d, a = x.shape[1], attributes.shape[1]
        self.encoder, self.generator = layers(d + a, hidden, 2 * a, 2 * a), layers(2 * a, hidden, d)
        self.critic, self.decoder = layers(d + a, hidden, 1), layers(d, hidden, a)
        self.feedback = layers(hidden, hidden, hidden)
        self.optimizers = {
            network: torch.optim.Adam(network.parameters(), rate, (beta, 0.999), **adam)
            for network, rate, beta in [
                (self.encoder, 1e-4, 0.9),
                (self.generator, 1e-4, 0.5),
                (self.critic, 1e-4, 0.5),
                (self.decoder, 1e-4, 0.5),
                (self.feedback, 1e-5, 0.5),
            ]
        }

    def update(self, loss, *networks):
        for network in networks:
            self.optimizers[network].zero_grad()
        loss.backward()
        for network in networks:
            self.optimizers[network].step()

    def reconstruct(self, x, a, feeds_back):
        mean, log_var = self.encoder(torch.cat([x, a], 1)).chunk(2, 1)
        z = mean + (log_var / 2).exp() * torch.randn_like(mean)
        hidden = self.generator[:2](torch.cat([z, a], 1))
        if feeds_back:
            with torch.no_grad():
                h = self.decoder[:2](self.generator[2](hidden).sigmoid())
            hidden = hidden + leaky_relu(self.feedback(h), 0.2)
        return self.generator[2](hidden).sigmoid(), mean, log_var

    def score(self, x, a):
        return self.critic(torch.cat([x, a], 1))

    def step(self, feeds_back):
        self.critic.requires_grad_(True)
        penalties = 0.0
        for _ in range(CRITIC_STEPS):
            rows = torch.randperm(len(self.x))[:BATCH]
            x, a = self.x[rows], self.attributes[rows]
            self.update(CYCLE * weighted_l1(normalize(self.decoder(x)), a), self.decoder)
            with torch.no_grad():
                fake = self.reconstruct(x, a, feeds_back)[0]
            between = fake.lerp(x, torch.rand(len(x), 1)).requires_grad_()
            (gradient,) = torch.autograd.grad(
                self.score(between, a).sum(), between, create_graph=True
            )
            penalty = (gradient.norm(dim=1) - 1).square().mean()
            gap = self.score(fake, a).mean() - self.score(x, a).mean()
            self.update(GAMMA * (gap + self.penalty_weight * penalty), self.critic)
            penalties += penalty.item() / CRITIC_STEPS
        self.penalty_weight *= 1.1 if penalties > 1.05 else 1 / 1.1 if penalties < 1.001 else 1

        self.critic.requires_grad_(False)
        fake, mean, log_var = self.reconstruct(x, a, feeds_back)
        kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum()
        vae = (binary_cross_entropy(fake, x, reduction="sum") + kl) / len(x)
        cycle = weighted_l1(normalize(self.decoder(fake)), a)
        loss = vae - GAMMA * self.score(fake, a).mean() + CYCLE * cycle
        self.update(loss, self.encoder, self.generator, self.decoder, *[self.feedback] * feeds_back)
