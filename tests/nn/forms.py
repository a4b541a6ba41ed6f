"""A gate of each form, with the logits that it should give, in float64."""

import copy

import torch
from torch import nn
from torch.nn.functional import cosine_similarity, gelu

from pyzsl.nn import CounterfactualGate

Z, A, H, D = 3, 6, 40, 48


class Joined(nn.Sequential):
    def forward(self, z, a):
        return super().forward(torch.cat([z, a], 1))


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.film = nn.Linear(Z, H), nn.Linear(A, 2 * H)
        self.rest = nn.Sequential(
            nn.SiLU(), nn.Linear(H, H + 7), nn.LayerNorm(H + 7), nn.ELU(), nn.Linear(H + 7, D)
        )

    def forward(self, z, a):
        gain, shift = self.film(a).chunk(2, 1)
        return self.rest(self.first(z) * (1 + gain) + shift)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(Z + A, H), nn.Linear(H, H), nn.Linear(H, D)

    def forward(self, z, a):
        hidden = self.first(torch.cat([z, a], 1)).relu()
        return self.last(hidden + gelu(self.block(hidden))).tanh()


class Table(nn.Module):
    def forward(self, z, a):
        return a


def _two_layers(between):
    return Joined(nn.Linear(Z + A, H), between, nn.Linear(H, D))


def _convolutional():
    layers = nn.Linear(Z + A, 32), nn.Unflatten(1, (8, 2, 2)), nn.ReLU()
    return Joined(*layers, nn.ConvTranspose2d(8, 3, 2, 2), nn.Flatten())


MODULES = {
    "layers": lambda: _two_layers(nn.LeakyReLU(0.2)),
    "two layers": lambda: _two_layers(nn.ReLU()),
    "gelu": lambda: _two_layers(nn.GELU()).append(nn.Sigmoid()),
    "one layer": lambda: Joined(nn.Linear(Z + A, D), nn.Tanh()),
    "deep": Modulated,
    "residual": Residual,
    "convolutional": _convolutional,
    "function": Residual,
    "prototypes": Table,
}
FORMS = list(MODULES)
# Every form and precision that go together.
MODES = [
    (form, precision)
    for form in FORMS
    for precision in ("float32", "bfloat16", "int8")
    if precision != "int8" or form not in ("convolutional", "function")
]


class Form:
    """Samples lie near the counterfactuals of their `labels`. `given` is `z` and `attributes`."""

    @torch.no_grad()
    def __init__(self, name, classes=300, samples=9, seed=0, module=None, given=None):
        torch.manual_seed(seed)
        self.name, self.module = name, (module or MODULES[name])().eval()
        width = D if name == "prototypes" else A
        self.z, self.attributes = given or (
            torch.randn(samples, Z),
            2 * torch.randn(classes, width),
        )
        self.seen, self.prior = torch.rand(classes) < 0.4, torch.randn(classes) / 4
        self.labels = torch.randint(classes, (samples,))
        self.x = self.module(self.z, self.attributes[self.labels])
        self.x += 0.1 * self.x.std(0).mean() * torch.randn_like(self.x)

    def gate(self, classes=slice(None), k=3, **options):
        given, options = (self.attributes[classes], self.seen[classes]), options | {"k": k}
        if self.name == "layers":
            layers = self.module[0], self.module[2]
            return CounterfactualGate(*layers, *given, activation="identity", **options)
        if self.name == "function":
            return CounterfactualGate.from_generator(self.module, *given, latent_size=Z, **options)
        if self.name == "prototypes":
            return CounterfactualGate.from_prototypes(*given, **options)
        return CounterfactualGate.from_module(self.module, *given, self.z, **options)

    @torch.no_grad()
    def logits(self, metric="sqeuclidean", z=None):
        wide, attributes = copy.deepcopy(self.module).double(), self.attributes
        attributes = attributes.double() if attributes.is_floating_point() else attributes
        rows = (self.z if z is None else z).double()
        generated = torch.stack([wide(z.expand(len(attributes), -1), attributes) for z in rows])
        generated, x = generated.flatten(2), self.x.double().flatten(1)[:, None]
        if metric == "sqeuclidean":
            return -(generated - x).square().sum(2)
        return cosine_similarity(generated, x, 2) if metric == "cosine" else (generated * x).sum(2)


def labelled(work):
    """For a `DataLoader` to call in a worker."""
    form, gate = work
    return gate(form.x, form.z).label.tolist()
