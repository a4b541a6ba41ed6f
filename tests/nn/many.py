"""A generator with enough classes to prune, whose samples lie near its own counterfactuals."""

import copy

import torch
from torch import nn
from torch.nn.functional import leaky_relu

from pyzsl.nn import CounterfactualGate
from pyzsl.ops._activations import ACTIVATIONS

Z, A = 3, 6


class World:
    def __init__(
        self, classes=700, hidden=70, outputs=75, activation="identity", samples=19, seed=0
    ):
        torch.manual_seed(seed)
        self.fc1, self.fc2 = nn.Linear(Z + A, hidden), nn.Linear(hidden, outputs)
        self.activation = activation
        self.attributes, self.seen = 3 * torch.randn(classes, A), torch.rand(classes) < 0.3
        self.z, self.labels = torch.randn(samples, Z), torch.randint(classes, (samples,))
        self.x = self.generate(self.z, self.attributes[self.labels])
        self.x += 0.02 * torch.randn_like(self.x)

    @torch.no_grad()
    def generate(self, z, attributes):
        hidden = leaky_relu(self.fc1(torch.cat([z, attributes], -1)), 0.2)
        return ACTIVATIONS[self.activation](self.fc2(hidden))

    def gate(self, classes=slice(None), *, tiled=False, **options):
        catalogue = self.attributes[classes], self.seen[classes]
        if tiled:
            return CounterfactualGate.from_generator(
                self.generate, *catalogue, latent_size=Z, **options
            )
        return CounterfactualGate(
            self.fc1, self.fc2, *catalogue, activation=self.activation, **options
        )

    def logits(self, z):
        """In float64."""
        wide = copy.deepcopy(self)
        wide.fc1.double(), wide.fc2.double()
        attributes = self.attributes.double()
        errors = (  # a sample at a time, which stays in the cache
            wide.generate(latent.expand(len(attributes), -1), attributes) - x
            for latent, x in zip(z.double(), self.x, strict=True)
        )
        return -torch.stack([error.square().sum(-1) for error in errors])


def assert_ranks(out, logits, seen, tolerance=1e-4):
    """Classes are compared by their logits, since near ties may come in either order."""
    k, close = out.seen_logits.shape[1], {"rtol": tolerance, "atol": tolerance}
    for side, classes, values in [
        (seen, out.seen_classes, out.seen_logits),
        (~seen, out.unseen_classes, out.unseen_logits),
    ]:
        own = nn.functional.pad(logits.masked_fill(~side, -torch.inf), (0, k), value=-torch.inf)
        best = own.topk(k).values
        torch.testing.assert_close(values.double(), best, **close)
        torch.testing.assert_close(own.gather(1, classes % own.shape[1]), best, **close)
        assert all(len(set(row) - {-1}) == len(row) - row.count(-1) for row in classes.tolist())


def assert_same(one, other):
    torch.testing.assert_close(vars(one), vars(other), rtol=0, atol=0, equal_nan=True)
