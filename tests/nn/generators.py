"""Small generators as people write them. `case(name)` and `random_stack(seed)` make one."""

import copy
import random
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

LATENTS, ATTRIBUTES, HIDDEN, FEATURES = 6, 9, 40, 36
# The rows of the `Embedding` generator's table, and so the most classes that it tells apart.
VOCABULARY = 2000


class Case(NamedTuple):
    module: nn.Module  # in eval mode
    latent_size: int = LATENTS
    attribute_size: int | None = ATTRIBUTES  # None if a class is an index

    def latents(self, count, seed=0):
        return torch.randn(count, self.latent_size, generator=torch.Generator().manual_seed(seed))

    def attributes(self, count, seed=1):
        generator = torch.Generator().manual_seed(seed)
        if self.attribute_size is None:
            return torch.randperm(VOCABULARY, generator=generator)[:count]
        return torch.randn(count, self.attribute_size, generator=generator)

    def generated(self, z, attributes):
        """[N, C, D] in float64: the module's output for each latent with each class."""
        module = copy.deepcopy(self.module).double()
        attributes = attributes.double() if attributes.is_floating_point() else attributes
        with torch.no_grad():
            rows = [module(row.expand(len(attributes), -1), attributes) for row in z.double()]
        return torch.stack(rows).flatten(2)


class CLSWGAN(nn.Module):
    """f-CLSWGAN: Xian, Lorenz, Schiele and Akata, "Feature Generating Networks for Zero-Shot
    Learning", CVPR 2018. One hidden layer, and a ReLU at the end, as pooled features have."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(LATENTS + ATTRIBUTES, HIDDEN)
        self.output = nn.Linear(HIDDEN, FEATURES)

    def forward(self, z, a):
        hidden = functional.leaky_relu(self.hidden(torch.cat([z, a], 1)), 0.2, inplace=True)
        return self.output(hidden).relu_()


class VAEGAN(nn.Sequential):
    """f-VAEGAN-D2: Xian, Sharma, Schiele and Akata, "f-VAEGAN-D2: A Feature Generating Framework
    for Any-Shot Learning", CVPR 2019. As many latents as attributes, and a sigmoid at the end."""

    def __init__(self):
        first, last = nn.Linear(2 * ATTRIBUTES, HIDDEN), nn.Linear(HIDDEN, FEATURES)
        super().__init__(first, nn.LeakyReLU(0.2), last, nn.Sigmoid())

    def forward(self, z, a):
        return super().forward(torch.cat([z, a], -1))


class TFVAEGAN(nn.Module):
    """TF-VAEGAN: Narayan, Gupta, Khan, Snoek and Shao, "Latent Embedding Feedback and
    Discriminative Features for Zero-Shot Classification", ECCV 2020. Feedback is optional."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(2 * ATTRIBUTES, HIDDEN), nn.LeakyReLU(0.2, True))
        self.output = nn.Linear(HIDDEN, FEATURES)

    def forward(self, z, a, feedback=None, delta=1.0):
        hidden = self.hidden(torch.cat([z, a], -1))
        if feedback is not None:
            hidden = hidden + delta * feedback
        return torch.sigmoid(self.output(hidden))


class CEGZSL(nn.Module):
    """CE-GZSL: Han, Fu, Chen and Yang, "Contrastive Embedding for Generalized Zero-Shot Learning",
    CVPR 2021. f-CLSWGAN's generator, here with the embedding in which the paper classifies."""

    def __init__(self):
        super().__init__()
        self.generator = CLSWGAN()
        self.embedding = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.ReLU(True))

    def forward(self, z, a):
        return self.embedding(self.generator(z, a))


class FREE(TFVAEGAN):
    """FREE: Chen et al., "FREE: Feature Refinement for Generalized Zero-Shot Learning", ICCV 2021.
    f-VAEGAN-D2's generator. Like the authors' code, this leaves its hidden layer on itself."""

    def forward(self, z, a):
        self.last_hidden = self.hidden(torch.cat([z, a], -1))
        return self.output(self.last_hidden).sigmoid()


class CADAVAE(nn.Module):
    """CADA-VAE: Schönfeld, Ebrahimi, Sinha, Darrell and Akata, "Generalized Zero- and Few-Shot
    Learning via Aligned Variational Autoencoders", CVPR 2019. The decoder of image features reads
    a latent from the class's own Gaussian, for which `z` is the noise."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(ATTRIBUTES, HIDDEN), nn.ReLU())
        self.mean, self.log_var = nn.Linear(HIDDEN, LATENTS), nn.Linear(HIDDEN, LATENTS)
        self.decoder = nn.Sequential(
            nn.Linear(LATENTS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, FEATURES)
        )

    def forward(self, z, a):
        hidden = self.encoder(a)
        return self.decoder(self.mean(hidden) + z * torch.exp(0.5 * self.log_var(hidden)))


class FiLM(nn.Module):
    """Perez et al., "FiLM: Visual Reasoning with a General Conditioning Layer", AAAI 2018."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(LATENTS, HIDDEN), nn.Linear(HIDDEN, HIDDEN)])
        self.films = nn.ModuleList(nn.Linear(ATTRIBUTES, 2 * HIDDEN) for _ in self.layers)
        self.output = nn.Linear(HIDDEN, FEATURES)

    def forward(self, z, a):
        hidden = z
        for layer, film in zip(self.layers, self.films, strict=True):
            gain, shift = film(a).chunk(2, -1)
            hidden = functional.silu(layer(hidden) * (1 + gain) + shift)
        return self.output(hidden)


class Embedded(nn.Module):
    """A class is an index, and a sample a small image."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, ATTRIBUTES)
        self.layers = nn.Sequential(
            nn.Linear(ATTRIBUTES + LATENTS, HIDDEN),
            nn.LeakyReLU(0.2),
            nn.Linear(HIDDEN, HIDDEN),
            nn.BatchNorm1d(HIDDEN),
            nn.LeakyReLU(0.2),
            nn.Linear(HIDDEN, FEATURES),
            nn.Tanh(),
        )

    def forward(self, z, labels):
        return self.layers(torch.cat([self.table(labels), z], -1)).view(len(z), 1, 6, 6)


class Convolutional(nn.Module):
    """No kernel fuses this one. A sample is [1, 8, 8]."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(LATENTS + ATTRIBUTES, 8 * 2 * 2)
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(8, 4, 4, stride=2, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(True),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(4, 1, 3, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, z, a):
        return self.decoder(self.project(torch.cat([z, a], 1)).relu().view(z.size(0), 8, 2, 2))


class _Block(nn.Module):
    """A linear layer and what follows it."""

    def __init__(self, draw, inputs, outputs, rejoin):
        super().__init__()
        self.rejoin = rejoin
        layer = nn.Linear(inputs + ATTRIBUTES * rejoin, outputs, bias=draw.random() < 0.8)
        self.layer = _normalised(layer) if draw.random() < 0.25 else layer
        self.norm = draw.choice([nn.Identity, nn.Identity, nn.LayerNorm, nn.BatchNorm1d])(outputs)
        self.film = nn.Linear(ATTRIBUTES, 2 * outputs) if draw.random() < 0.3 else None
        activations = [nn.ReLU(), nn.LeakyReLU(0.1), nn.GELU(), nn.GELU("tanh"), nn.SiLU()]
        activation = draw.choice([*activations, nn.ELU(0.7), nn.Tanh(), nn.Sigmoid()])
        after = draw.choice([nn.Identity(), nn.Dropout(0.3), nn.BatchNorm1d(outputs)])
        self.rest = nn.Sequential(activation, after)

    def forward(self, hidden, a):
        hidden = self.norm(self.layer(torch.cat([hidden, a], 1) if self.rejoin else hidden))
        if self.film is not None:
            gain, shift = self.film(a).chunk(2, 1)
            hidden = hidden * (1 + gain) + shift
        return self.rest(hidden)


def _normalised(layer):
    layer = weight_norm(layer)
    layer.parametrizations.weight.original0.data.uniform_(0.5, 1.5)
    return layer


class _Stack(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.attributes_first = draw.random() < 0.5
        projection = nn.Sequential(nn.Linear(ATTRIBUTES, ATTRIBUTES), nn.Softplus())
        self.project = draw.choice([nn.Identity(), nn.Identity(), projection])
        widths = [LATENTS + ATTRIBUTES, *(draw.randint(5, 70) for _ in range(draw.randint(0, 3)))]
        self.blocks = nn.ModuleList(
            _Block(draw, widths[depth], width, rejoin=depth > 0 and draw.random() < 0.3)
            for depth, width in enumerate(widths[1:])
        )
        ending = draw.choice([nn.Identity, nn.Sigmoid, nn.ReLU, nn.Tanh])
        self.output = nn.Sequential(nn.Linear(widths[-1], draw.randint(33, 70)), ending())

    def forward(self, z, a):
        a = self.project(a)
        hidden = torch.cat([a, z] if self.attributes_first else [z, a], 1)
        for block in self.blocks:
            hidden = block(hidden, a)
        return self.output(hidden)


@contextmanager
def seeded(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        yield


@torch.no_grad()
def trained(module):
    """In eval mode, and with normalisation layers that are not the identity, as after training."""
    for layer in module.modules():
        if isinstance(layer, (nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d)):
            for name in ("weight", "running_var"):
                if getattr(layer, name, None) is not None:
                    getattr(layer, name).uniform_(0.5, 1.5)
            for name in ("bias", "running_mean"):
                if getattr(layer, name, None) is not None:
                    getattr(layer, name).normal_(0, 0.3)
    return module.eval()


_CASES = {
    "f-CLSWGAN": lambda: Case(CLSWGAN()),
    "f-VAEGAN-D2": lambda: Case(VAEGAN(), ATTRIBUTES),
    "TF-VAEGAN": lambda: Case(TFVAEGAN(), ATTRIBUTES),
    "CE-GZSL": lambda: Case(CEGZSL()),
    "FREE": lambda: Case(FREE(), ATTRIBUTES),
    "CADA-VAE": lambda: Case(CADAVAE()),
    "FiLM": lambda: Case(FiLM()),
    "Embedding": lambda: Case(Embedded(), attribute_size=None),
    "convolutional": lambda: Case(Convolutional()),
}
NAMES = tuple(_CASES)
FUSED = NAMES[:-1]


def case(name, seed=0):
    with seeded(seed):
        made = _CASES[name]()
        trained(made.module)
    return made


def random_stack(seed):
    """One to four joint layers, with any of the things that fuse or fold between them."""
    with seeded(seed):
        return Case(trained(_Stack(random.Random(seed))))
