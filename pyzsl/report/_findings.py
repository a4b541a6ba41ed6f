"""What a report shows of classes and samples. Its size does not grow with their number."""

from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss

from pyzsl._core import (
    Context,
    Stage,
    Terms,
    Trainer,
    plain_torch,
    seeded,
    step_count,
)
from pyzsl.explain import Reason, Reasoner
from pyzsl.metrics.gzsl import Array
from pyzsl.zeroshot import BATCH, Predictor, Split, synthesise

_WORST, _CONFUSIONS = 20, 3
_MAPPED_CLASSES, _MAPPED_POINTS, _GENERATED_POINTS = 8, 40, 15
_CARDS, _COUNTERFACTUALS, _NEIGHBOURS = 16, 3, 3
# Of the pixel decoder.
_SIDE, _MOST_SAMPLES = 32, 20_000
_LEAST_STEPS, _MOST_STEPS, _EPOCHS, _BATCH, _RATE = 100, 1000, 60, 32, 5e-3
# On the inputs, which have unit variance. Generated features are never quite real ones.
_NOISE = 0.5
_CPU = torch.device("cpu")


def worst_classes(tables: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Rows of an evaluation's table `classes`, each with its commonest `confusions`."""
    classes, confusions = tables["classes"], tables["confusions"]
    worst: list[dict[str, Any]] = classes[classes["accuracy"] < 100][:_WORST].to_dict("records")
    for own in worst:
        pairs = confusions[confusions["truth"] == own["class"]][:_CONFUSIONS]
        own["confusions"] = [*zip(pairs["label"], pairs["samples"], strict=True)]
    return worst


def _mixed(groups: Array, count: int) -> Array:
    """`count` places at random, taken from each group in turn."""
    order = np.random.default_rng(0).permutation(len(groups))
    turns = np.empty(len(groups))
    for group in np.unique(groups):
        own = groups[order] == group
        turns[own] = np.arange(own.sum())
    chosen: Array = order[turns.argsort(kind="stable")[:count]]
    return chosen[groups[chosen].argsort(kind="stable")]


def mapped_classes(
    predictor: Predictor, x: Tensor, labels: Tensor
) -> tuple[list[int], list[Array], list[Array]]:
    """Some classes, their real points, and generated ones."""
    model, classes = predictor.model, predictor.classes
    present = torch.bincount(labels, minlength=len(classes)) > 0
    # A side that has no samples here still has generated points.
    sides = [
        side & present if (side & present).any() else side for side in (classes.seen, ~classes.seen)
    ]
    candidates = (sides[0] | sides[1]).nonzero()[:, 0]
    rows = candidates[_mixed(~classes.seen[candidates].numpy(), _MAPPED_CLASSES)].tolist()
    real = [model.encode(x[labels == row][:_MAPPED_POINTS])[0] for row in rows]
    with seeded("map"):
        drawn = synthesise(model, predictor.encoded(torch.tensor(rows), model), _GENERATED_POINTS)
    return (
        rows,
        [t.cpu().numpy() for t in real],
        [t.cpu().numpy() for t in drawn.split(_GENERATED_POINTS)],
    )


class Redrawing(NamedTuple):
    row: int
    distance: float
    picture: Array | None
    neighbours: list[tuple[int, Array]]  # the nearest training photos, with their classes


class Card(NamedTuple):
    name: str | int
    truth: int
    right: bool
    picture: Array | None
    reason: Reason
    redrawings: list[Redrawing]


def _network(inputs: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(inputs, 64 * 4 * 4), nn.Unflatten(1, (64, 4, 4))]
    for channels in [(64, 32), (32, 16), (16, 3)]:
        layers += [nn.LeakyReLU(0.2), nn.ConvTranspose2d(*channels, 4, stride=2, padding=1)]
    return nn.Sequential(*layers, nn.Sigmoid()).float()


class PixelDecoder:
    """Learns `pictures` [N, height, width, 3] from their `points`, as TF-VAEGAN's authors do."""

    def __init__(self, points: Tensor, pictures: Array, *, progress: bool) -> None:
        stride = 1 + len(points) // _MOST_SAMPLES
        self._mean, self._spread = points.mean(0), points.var(0, correction=0).mean().sqrt() + 1e-12
        inputs = (points[::stride] - self._mean) / self._spread
        images = torch.tensor(pictures[::stride]).permute(0, 3, 1, 2).split(1024)
        targets = torch.cat([interpolate(i / 255, _SIDE, mode="area") for i in images])
        with seeded("pixels"):
            self._network = _network(points.shape[1])

        def objective(step: int) -> Terms:
            rows = torch.randint(len(inputs), (_BATCH,))
            noisy = inputs[rows] + _NOISE * torch.randn_like(inputs[rows])
            return {"pixels": (1, l1_loss(self._network(noisy), targets[rows]))}

        steps = step_count(_EPOCHS, ceil(len(points) / _BATCH), _LEAST_STEPS, _MOST_STEPS, 0)
        Trainer(
            Stage("pixels", "Training the pixel decoder"),
            {"decoder": (self._network, _RATE)},
            objective,
            Context(0, _CPU, progress=progress),
            steps=steps,
            epoch=steps,
            weight_decay=0.01,
            mixed=False,
        ).run()

    def draw(self, points: Tensor) -> Array:
        """uint8 [M, 32, 32, 3]."""
        with plain_torch(_CPU):
            images: Tensor = self._network((points - self._mean) / self._spread)
        return (255 * images).round().byte().permute(0, 2, 3, 1).numpy()


class Painter:
    """Shows points as pictures: as they are if the features are pixels, or else through photos."""

    def __init__(self, predictor: Predictor, train: Split | None, shape: list[int] | None) -> None:
        self._model, self._shape = predictor.model, shape
        self._train = None if train is None or train.pictures is None else train
        if self._train is not None and self._train.pictures is not None:
            parts = self._train.x.split(BATCH)
            self._points = torch.cat([self._model.encode(rows)[0].cpu() for rows in parts])
            self._decoder = PixelDecoder(self._points, self._train.pictures, progress=True)

    def of_features(self, x: Tensor) -> Array | None:
        if self._shape is None:
            return None
        learned = self._model.learned
        low, high = getattr(learned and learned.samples, "bounds", torch.tensor([0, 1])).tolist()
        shades = ((x - low) / (high - low or 1)).clamp(0, 1).reshape(-1, *self._shape[-2:])
        # A single channel is drawn as ink on white.
        picture = shades[:3].permute(1, 2, 0) if len(shades) > 2 else 1 - shades[0]
        return np.asarray((255 * picture).byte().cpu())

    def of_point(self, point: Tensor, x: Tensor) -> tuple[Array | None, list[tuple[int, Array]]]:
        """`point` was generated from the sample `x`."""
        train = self._train
        if train is None or train.pictures is None:
            return self.of_features(
                self._model.restore(point[None, None], x[None].to(point.device))
            ), []
        distances = (self._points - point.cpu()).norm(dim=1)
        near = distances.topk(min(_NEIGHBOURS, len(distances)), largest=False).indices.tolist()
        photos = [(int(train.labels[row]), train.pictures[row]) for row in near]
        return self._decoder.draw(point[None].cpu())[0], photos


def cards(
    predictor: Predictor, part: Split, labels: Tensor | None, reasoner: Reasoner, painter: Painter
) -> list[Card]:
    """Right and wrong answers on both sides, if the samples' `labels` are known."""
    model, classes, valid = predictor.labeller, predictor.classes, ~part.x.isnan().any(1)
    wrong = torch.zeros_like(valid) if labels is None else labels != part.labels
    groups = 2 * wrong + ~classes.seen[part.labels]
    rows = valid.nonzero()[:, 0][_mixed(groups[valid].numpy(), _CARDS)]
    x, described, found = part.x[rows], predictor.encoded(torch.arange(len(classes))), []
    points, z = model.encode(x)
    nearest = model.distances(points, z, described).topk(
        min(_COUNTERFACTUALS, len(classes)), largest=False
    )
    drawn = model.counterfactuals(z[:, None], described[nearest.indices])
    titles = classes.titles
    for place, (row, reason) in enumerate(zip(rows.tolist(), reasoner.reasons(x), strict=True)):
        assert reason is not None
        near = zip(
            nearest.indices[place].tolist(),
            nearest.values[place].tolist(),
            drawn[place],
            strict=True,
        )
        redrawings = [Redrawing(own, far, *painter.of_point(p, x[place])) for own, far, p in near]
        picture = painter.of_features(x[place]) if part.pictures is None else part.pictures[row]
        truth = int(part.labels[row])
        found.append(
            Card(part.names[row], truth, titles[truth] == reason.label, picture, reason, redrawings)
        )
    return found
