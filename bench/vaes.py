"""Trains conditional VAEs on Hangul, whose decoders `bench/gates.py` and `generators.py` time.

    python bench/vaes.py OUT

OUT gets `hangul.npz`, as from `pyzsl demo --task hangul`, and the weights. What it holds
already is used again.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import pyzsl
from pyzsl._io.scripts import FONT_FOLDER, hangul

LATENTS, PARTS, PIXELS = 16, 67, 32 * 32
BATCH = 128
# The encoder is not told the class, and the KL term keeps it from passing that on. At 8, only two
# latents are used.
KL_WEIGHT = 2


class Decoder(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def logits(self, z, attributes):
        return self.layers(torch.cat([z, attributes], dim=1))

    def forward(self, z, attributes):
        return self.logits(z, attributes).sigmoid()


def wide():
    return Decoder(nn.Linear(LATENTS + PARTS, 1024), nn.LeakyReLU(0.2), nn.Linear(1024, PIXELS))


def three_layers():
    return Decoder(
        nn.Linear(LATENTS + PARTS, 512), nn.GELU(),
        nn.Linear(512, 512), nn.GELU(),
        nn.Linear(512, PIXELS),
    )  # fmt: skip


def convolutional():
    """It enlarges by a pixel shuffle, as transposed convolutions are slow on a CPU."""
    return Decoder(
        nn.Linear(LATENTS + PARTS, 32 * 8 * 8), nn.Unflatten(1, (32, 8, 8)), nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Conv2d(32, 16, 3, padding=1), nn.PixelShuffle(4), nn.Flatten(),
    )  # fmt: skip


# Each decoder, and its epochs.
MODELS = {"wide": (wide, 8), "layers": (three_layers, 12), "convolutional": (convolutional, 6)}


class VAE(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, 256), nn.GELU(), nn.Linear(256, 2 * LATENTS))
        self.decoder = decoder

    def encode(self, x):
        """The mean and the log variance of q(z|x)."""
        return self.encoder(x).chunk(2, dim=1)

    def loss(self, x, attributes):
        mean, log_var = self.encode(x)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        logits = self.decoder.logits(z, attributes)
        error = binary_cross_entropy_with_logits(logits, x, reduction="sum")
        kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum()
        return (error + KL_WEIGHT * kl) / len(x)


def train(model, data, epochs):
    x, labels = torch.from_numpy(data.train_features), torch.from_numpy(data.train_labels)
    attributes = torch.from_numpy(data.attributes)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, len(batches), pct_start=0.1)
    for rows in batches:
        optimizer.zero_grad()
        model.loss(x[rows], attributes[labels[rows]]).backward()
        optimizer.step()
        schedule.step()


class Task(NamedTuple):
    """A trained generator, its classes, and the test samples in a random but fixed order."""

    generator: nn.Module
    attributes: Tensor
    seen: Tensor
    x: Tensor
    z: Tensor
    labels: Tensor


def trained(name, out, fonts=FONT_FOLDER):
    """The task of one of `MODELS`, which is trained unless `out` has its weights."""
    if not (out / "hangul.npz").exists():
        out.mkdir(parents=True, exist_ok=True)
        hangul(fonts).training_fonts.save(out / "hangul.npz")
    data, path = pyzsl.load_dataset(out / "hangul.npz"), out / f"{name}.pt"
    decoder, epochs = MODELS[name]
    torch.manual_seed(0)
    model = VAE(decoder())
    if not path.exists():
        with torch.enable_grad():
            train(model, data, epochs)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    model.eval().requires_grad_(False)
    order = torch.randperm(len(data.test), generator=torch.Generator().manual_seed(0))
    rows = data.test[order.numpy()]
    x, labels = torch.from_numpy(data.features[rows]), torch.from_numpy(data.labels[rows])
    classes = torch.from_numpy(data.attributes), torch.from_numpy(data.seen)
    return Task(model.decoder, *classes, x, model.encode(x)[0].contiguous(), labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fonts", type=Path, default=FONT_FOLDER)
    arguments = parser.parse_args()
    for name in MODELS:
        trained(name, arguments.out, arguments.fonts)
