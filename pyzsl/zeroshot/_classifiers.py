"""Softmax classifiers, which learn unseen classes from synthetic features."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from pyzsl._core.losses import sample_latent
from pyzsl._core.random import seeded
from pyzsl.zeroshot import _softmax
from pyzsl.zeroshot._model import BATCH, Architecture, GenerativeModel
from pyzsl.zeroshot._recipe import Inference

# Of the synthetic set, which is held in memory.
_MOST_NUMBERS = 1 << 31
# In so few dimensions classes lie behind each other, and only large weights tell them apart. A
# classifier's short training would not reach those from a random start.
_NARROW = 32

# A classifier's weight, with its bias as a last column, by the classes that it knows: "joint" all
# of them, and "seen" and "unseen" a side each.
Layers = dict[str, Tensor]


class Real(NamedTuple):
    """The training set, in the feature space."""

    points: Tensor
    labels: Tensor


def check_size(seen: Tensor, sizes: Architecture, how: Inference) -> None:
    unseen, width = int((~seen).sum()), sizes.width
    if how.transform != "none":
        width += sizes.hidden_size + (how.transform == "both") * sizes.attribute_size
    if how.staged and unseen * how.synthetic * width > _MOST_NUMBERS:
        raise ValueError(
            f"{how.synthetic} synthetic features for each of {unseen} unseen classes pass the "
            f"limit of 2^31 numbers at a width of {width}; lower the setting synthetic, or label "
            "by distance, as GCMCF does by default"
        )


def synthesise(
    model: GenerativeModel, classes: Tensor, count: int, point: Tensor | None = None
) -> Tensor:
    """`count` samples of each class in turn. Latents come from the prior, or from `point`."""
    sizes, device = model.architecture, model.device
    mean = log_var = classes.new_zeros(len(classes), sizes.latent_size)
    if point is not None:
        mean, log_var = (t.expand_as(mean) for t in model.posterior(point[None], classes))

    def normal(rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, dtype=torch.float32).to(device)

    def draw(rows: Tensor) -> Tensor:
        z = sample_latent(mean[rows], log_var[rows], normal(len(rows), sizes.latent_size))
        points = model.generate(z, classes[rows])
        return points + sizes.noise * normal(*points.shape) if sizes.noise else points

    every = torch.arange(len(classes)).repeat_interleave(count).to(device)
    return torch.cat([draw(rows) for rows in every.split(BATCH)])


def transformed(model: GenerativeModel, points: Tensor, how: Inference) -> Tensor:
    """x, or x ⊕ h as in the paper, or x ⊕ h ⊕ Dec(x) as in the authors' code."""
    if how.transform == "none":
        return points
    assert model.decoder is not None
    decoded, hidden = model.decoder(points)
    return torch.cat([points, hidden, decoded][: 3 if how.transform == "both" else 2], dim=1)


def wanted(how: Inference) -> list[str]:
    names = {"distance": [], "joint": ["joint", "unseen"], "two-stage": ["seen", "unseen"]}
    return sorted({*names[how.classifier], *(["joint"] if how.gate == "joint" else [])})


def epochs(
    model: GenerativeModel, real: Real, attributes: Tensor, seen: Tensor, how: Inference
) -> Iterator[Layers]:
    """The classifiers that `how` needs, after each of their epochs."""
    unseen, device = (~seen).nonzero()[:, 0], model.device
    # Beside hundreds of synthetic features, a seen class with a handful would hardly be learned.
    least = min(how.synthetic, how.least_samples // int(seen.sum()))
    lacking = (least - torch.bincount(real.labels, minlength=len(seen))).clamp(min=0)
    scarce = torch.repeat_interleave(lacking * seen)
    with seeded("synthesis"):
        fake = synthesise(model, model.describe(attributes[unseen]), how.synthetic)
        more = synthesise(model, model.describe(attributes[scarce]), 1)
    real = Real(torch.cat([real.points, more.cpu()]), torch.cat([real.labels, scarce]))
    inputs = transformed(model, torch.cat([real.points.to(device), fake]), how)
    labels = torch.cat([real.labels, unseen.repeat_interleave(how.synthetic)])
    parts = {
        "joint": (slice(None), torch.ones_like(seen)),
        "seen": (slice(len(real.labels)), seen),
        "unseen": (slice(len(real.labels), None), ~seen),
    }
    sizes, runs = model.architecture, {}
    whitened = sizes.width if sizes.width <= _NARROW and not sizes.min_max else 0
    for name in wanted(how):
        rows, known = parts[name]
        if known.any():
            own = (known.cumsum(0) - 1)[labels[rows]].to(device)
            runs[name] = _softmax.epochs(inputs[rows], own, int(known.sum()), how, whitened)
    for epoch in range(how.classifier_epochs):
        layers = {}
        for name, run in runs.items():
            with seeded("classifier", name, epoch):
                layer = next(run)
            layers[name] = torch.cat([layer.weight, layer.bias[:, None]], dim=1).detach().cpu()
        yield layers


def logits(layer: Tensor, inputs: Tensor) -> Tensor:
    """On the CPU."""
    layer = layer.to(inputs.device)
    return linear(inputs, layer[:, :-1], layer[:, -1]).cpu()
