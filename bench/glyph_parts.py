"""A task with 1,048,576 classes that are composed of parts, and a generator trained on it.

A class is a glyph of five pieces, each one of 16, and its 80 attributes say which. A piece is two
random strokes in its own region, and the regions overlap. A sample is the glyph in a random style
(shift, slant, size and weight), with each piece displaced a little and with noise, cut to 128
principal components. A fifth of the classes are seen, as in Hangul. A conditional VAE, whose
decoder has the default model's shape (H 256, D 128), is trained on 100,000 samples of those.

The glyphs are synthetic, and every combination of pieces is a class, so each has 75 neighbours that
differ from it in one piece.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, one_hot

from pyzsl.nn import CounterfactualGate, Generator

PARTS, CHOICES, SIDE = 5, 16, 24
CLASSES = CHOICES**PARTS
LATENTS, HIDDEN, FEATURES = 16, 256, 128
# The middle of each part's region, in a picture from -1 to 1, and how far its strokes reach.
REGIONS, REACH = [(-0.45, -0.45), (0.45, -0.45), (0, 0), (-0.45, 0.45), (0.45, 0.45)], 0.4
SAMPLES, STEPS, BATCH, KL_WEIGHT = 100_000, 8000, 128, 2


def choices_of(classes):
    return classes[:, None] // CHOICES ** torch.arange(PARTS) % CHOICES


def attributes_of(classes):
    parts = [one_hot(choices_of(some), CHOICES).flatten(1).float() for some in classes.split(8192)]
    return torch.cat(parts)


def pieces():
    """[PARTS, CHOICES, SIDE, SIDE]"""
    ends = REACH * (2 * torch.rand(2, PARTS, CHOICES, 2, 1, 2) - 1)
    start, end = ends + torch.tensor(REGIONS)[:, None, None, None]
    axis = torch.linspace(-1, 1, SIDE)
    offsets, stroke = torch.cartesian_prod(axis, axis) - start, end - start
    along = (offsets * stroke).sum(-1, keepdim=True) / stroke.square().sum(-1, keepdim=True)
    squares = (offsets - along.clamp(0, 1) * stroke).square().sum(-1).amin(2)
    return (-squares / (2 * 0.06**2)).exp().unflatten(-1, (SIDE, SIDE))


def drawn(pieces, classes):
    """[N, SIDE * SIDE], a sample of each class."""
    count = len(classes)
    style = torch.eye(2, 3) + 0.06 * torch.randn(count, 1, 2, 3)
    maps = style.repeat(1, PARTS, 1, 1)
    maps[..., 2] += 0.025 * torch.randn(count, PARTS, 2)
    own = pieces[torch.arange(PARTS), choices_of(classes)].flatten(0, 1)[:, None]
    grid = affine_grid(maps.flatten(0, 1), own.shape, align_corners=True)
    ink = grid_sample(own, grid, align_corners=True).view(count, PARTS, -1).amax(1)
    weight = 1.5 * (0.25 * torch.randn(count, 1)).exp()
    return (weight * ink).tanh() + 0.1 * torch.randn_like(ink)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(FEATURES, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 2 * LATENTS)
        )
        self.generator = Generator(
            LATENTS, PARTS * CHOICES, FEATURES, hidden_size=HIDDEN, activation="identity"
        )

    def encode(self, x):
        """The mean and the log variance of q(z|x). The encoder is not told the class."""
        return self.encoder(x).chunk(2, dim=1)

    def loss(self, x, attributes):
        """With a Gaussian likelihood, whose variance is the batch's own error."""
        mean, log_var = self.encode(x)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        error = (self.generator(z, attributes) - x).square().mean()
        kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(1).mean()
        return 0.5 * FEATURES * error.log() + KL_WEIGHT * kl

    @torch.enable_grad()
    def fit(self, x, attributes):
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, STEPS, pct_start=0.1)
        for rows in torch.randint(len(x), (STEPS, BATCH)):
            optimizer.zero_grad()
            self.loss(x[rows], attributes[rows]).backward()
            optimizer.step()
            schedule.step()


class Task(NamedTuple):
    """Some of the classes, and new samples of them, of which half are of seen ones."""

    generator: Generator
    scale: float
    classes: Tensor
    seen: Tensor
    x: Tensor
    z: Tensor
    labels: Tensor

    def gate(self):
        layers = self.generator.fc1, self.generator.fc2
        options = {"activation": "identity", "scale": self.scale, "memory_budget": 1 << 31}
        return CounterfactualGate(*layers, attributes_of(self.classes), self.seen, **options)


@torch.no_grad()
def _make(path):
    torch.manual_seed(0)
    shapes, seen = pieces(), torch.rand(CLASSES) < 0.2
    labels = seen.nonzero()[torch.randint(int(seen.sum()), (SAMPLES,)), 0]
    pixels = torch.cat([drawn(shapes, some) for some in labels.split(500)])
    mean, basis = pixels.mean(0), torch.linalg.eigh(pixels[:20_000].T.cov())[1][:, -FEATURES:]
    x, attributes, model = (pixels - mean) @ basis, attributes_of(labels), VAE()
    model.fit(x, attributes)
    error = (model.generator(model.encode(x)[0], attributes) - x).square().mean()
    saved = {"pieces": shapes, "seen": seen, "mean": mean, "basis": basis.clone()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved | {"scale": 0.5 / float(error), "model": model.state_dict()}, path)


@torch.no_grad()
def trained(out, count=CLASSES, samples=4096):
    """The task on `count` random classes. The generator is trained unless `out` has it."""
    if not (path := out / "glyph-parts.pt").exists():
        _make(path)
    saved, model = torch.load(path), VAE().requires_grad_(False)
    model.load_state_dict(saved["model"])
    torch.manual_seed(1)
    classes = torch.randperm(CLASSES)[:count].sort().values
    seen = saved["seen"][classes]
    sides = [side.nonzero()[:, 0] for side in (seen, ~seen)]
    labels = torch.stack([side[torch.randint(len(side), (samples // 2,))] for side in sides], 1)
    x = (drawn(saved["pieces"], classes[labels.flatten()]) - saved["mean"]) @ saved["basis"]
    z = model.encode(x)[0].contiguous()
    return Task(model.generator, saved["scale"], classes, seen, x, z, labels.flatten())
