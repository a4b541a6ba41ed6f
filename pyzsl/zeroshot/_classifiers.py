"""Softmax classifiers, which learn unseen classes from synthetic features."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad

from pyzsl._core import class_means, init, losses, seeded
from pyzsl.zeroshot._config import Inference
from pyzsl.zeroshot._model import BATCH, Architecture, GenerativeModel

# Of the synthetic set, which is held in memory.
_MOST_NUMBERS = 1 << 31
# In so few dimensions classes lie behind each other, and only large weights tell them apart. A
# classifier's short training would not reach those from a random start.
_NARROW = 32

# A classifier's weight, with its bias as a last column, by the classes that it knows: "joint" all
# of them, and "seen" and "unseen" a side each.
Layers = dict[str, Tensor]
# Gives the classes of some rows, as the generator reads them.
Encoded = Callable[[Tensor], Tensor]


class Real(NamedTuple):
    """The training set, in the feature space."""

    points: Tensor
    labels: Tensor


def check_size(seen: Tensor, sizes: Architecture, inference: Inference) -> None:
    unseen, width = int((~seen).sum()), sizes.width
    if inference.transform != "none":
        width += sizes.hidden_size + (inference.transform == "both") * sizes.attribute_size
    if not inference.by_distance and unseen * inference.synthetic * width > _MOST_NUMBERS:
        raise ValueError(
            f"{inference.synthetic} synthetic features for each of {unseen} unseen classes "
            f"pass the limit of 2^31 numbers at a width of {width}; lower the setting synthetic, "
            "or label by distance, as GCMCF does by default"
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
        z = losses.sample_latent(mean[rows], log_var[rows], normal(len(rows), sizes.latent_size))
        points = model.generate(z, classes[rows])
        return points + sizes.noise * normal(*points.shape) if sizes.noise else points

    every = torch.arange(len(classes)).repeat_interleave(count).to(device)
    return torch.cat([draw(rows) for rows in every.split(BATCH)])


def transformed(model: GenerativeModel, points: Tensor, inference: Inference) -> Tensor:
    """x, or x ⊕ h as in TF-VAEGAN's paper, or x ⊕ h ⊕ Dec(x) as in its code."""
    if inference.transform == "none":
        return points
    assert model.decoder is not None
    decoded, hidden = model.decoder(points)
    return torch.cat([points, hidden, decoded][: 3 if inference.transform == "both" else 2], dim=1)


def wanted(inference: Inference) -> list[str]:
    names = {"distance": [], "joint": ["joint", "unseen"], "two-stage": ["seen", "unseen"]}
    return sorted({*names[inference.classifier], *(["joint"] if inference.gate == "joint" else [])})


def epochs(
    model: GenerativeModel, real: Real, encoded: Encoded, seen: Tensor, inference: Inference
) -> Iterator[Layers]:
    """The classifiers that `inference` needs, after each of their epochs."""
    unseen, device = (~seen).nonzero()[:, 0], model.device
    # Beside hundreds of synthetic features, a seen class with a handful would hardly be learned.
    least = min(inference.synthetic, inference.least_samples // int(seen.sum()))
    lacking = (least - torch.bincount(real.labels, minlength=len(seen))).clamp(min=0)
    scarce = torch.repeat_interleave(lacking * seen)
    with seeded("synthesis"):
        fake = synthesise(model, encoded(unseen), inference.synthetic)
        more = synthesise(model, encoded(scarce), 1)
    real = Real(torch.cat([real.points, more.cpu()]), torch.cat([real.labels, scarce]))
    inputs = transformed(model, torch.cat([real.points.to(device), fake]), inference)
    labels = torch.cat([real.labels, unseen.repeat_interleave(inference.synthetic)])
    parts = {
        "joint": (slice(None), torch.ones_like(seen)),
        "seen": (slice(len(real.labels)), seen),
        "unseen": (slice(len(real.labels), None), ~seen),
    }
    sizes, runs = model.architecture, {}
    whitened = sizes.width if sizes.width <= _NARROW and not sizes.min_max else 0
    for name in wanted(inference):
        rows, known = parts[name]
        if known.any():
            own = (known.cumsum(0) - 1)[labels[rows]].to(device)
            runs[name] = softmax_epochs(inputs[rows], own, int(known.sum()), inference, whitened)
    for epoch in range(inference.classifier_epochs):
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


def softmax_epochs(
    inputs: Tensor, labels: Tensor, classes: int, inference: Inference, whitened: int = 0
) -> Iterator[nn.Linear]:
    """A linear softmax classifier, after each epoch.

    A batch is as large as a synthetic class, as published. It starts as the nearest class mean in
    the first `whitened` inputs, if there are any.
    """
    layer = nn.Linear(inputs.shape[1], classes, dtype=torch.float32)
    init.normal(layer)
    if whitened:
        means = class_means(inputs[:, :whitened].cpu(), labels.cpu())
        layer.weight.data = pad(means, (0, inputs.shape[1] - whitened))
        layer.bias.data = -means.square().sum(1) / 2
    layer.to(inputs.device)
    optimizer = torch.optim.Adam(
        layer.parameters(), inference.classifier_rate, (0.5, 0.999), fused=True
    )
    # A small training set is passed over several times in an epoch.
    steps = inference.classifier_epochs * ceil(len(inputs) / inference.synthetic)
    passes = max(1, round(inference.classifier_steps / steps))
    for _ in range(inference.classifier_epochs):
        order = torch.cat([torch.randperm(len(inputs)) for _ in range(passes)])
        with torch.enable_grad():
            for rows in order.to(inputs.device).split(min(inference.synthetic, len(inputs))):
                optimizer.zero_grad()
                cross_entropy(layer(inputs[rows]), labels[rows]).backward()
                optimizer.step()
        yield layer


def fit_softmax(inputs: Tensor, labels: Tensor, classes: int, inference: Inference) -> nn.Linear:
    *_, layer = softmax_epochs(inputs, labels, classes, inference)
    return layer.requires_grad_(False)
