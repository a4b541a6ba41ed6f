"""Training batches, with hard negatives."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl.zeroshot._losses import Batch
from pyzsl.zeroshot._peers import Peers
from pyzsl.zeroshot._preprocessing import Prepared

BATCH_SIZE = 128
# Half of a sample's negatives are drawn from this many classes nearest to its own.
_NEIGHBOURS = 30
# Neighbours are sought within groups of at most this many classes, so the cost is not quadratic.
_GROUP = 4096
_LEAST_WEIGHT = 0.5


def neighbours(points: Tensor, count: int) -> Tensor:
    """[N, count]: near points, nearest first, which begins with the point itself."""
    if len(points) <= _GROUP:
        blocks = (torch.cdist(rows, points) for rows in points.split(256))
        return torch.cat([block.topk(count, largest=False).indices for block in blocks])
    found = torch.empty(len(points), count, dtype=torch.int64)
    for half in points[:, points.var(0).argmax()].argsort().chunk(2):
        found[half] = half[neighbours(points[half], count)]
    return found


def balancing_weights(attributes: Tensor, seen: Tensor) -> Tensor:
    """Weights near 1 under which the seen classes' mean attributes approach those of all classes.

    A class weighs much if it has an attribute that is rare among the seen and common elsewhere.
    """
    centred = attributes[seen] - attributes[seen].mean(0)
    covariance = centred.T @ centred / len(centred)
    covariance.diagonal().add_(0.01 * covariance.diagonal().mean() + 1e-12)
    shift: Tensor = torch.linalg.solve(covariance, attributes.mean(0) - attributes[seen].mean(0))
    return (1 + centred @ shift).clamp(min=_LEAST_WEIGHT)


class Draw(NamedTuple):
    negatives: int
    balanced: bool
    latent_size: int


def batches(
    prepared: Prepared, classes: Tensor, how: Draw, peers: Peers
) -> Iterator[tuple[Batch, float]]:
    """This process's part of each batch, and that part's weight. All processes draw alike.

    `classes` are the seen ones as the generator reads them, on its device.
    """
    task, device, (negatives, balanced, latent_size) = prepared.task, classes.device, how
    labels, nearest = task.seen_labels, min(_NEIGHBOURS + 1, len(classes))
    near = peers.agree(lambda: neighbours(prepared.prototypes[task.seen], nearest))
    chances = torch.ones(len(classes), dtype=torch.float64)
    if balanced:
        chances = peers.agree(
            lambda: balancing_weights(prepared.embedding.scaled(task.attributes), task.seen)
        )
    ends = chances[labels].cumsum(0)

    def epoch() -> Tensor:
        order = torch.randperm(len(labels))
        if not balanced:
            return order
        # Evenly spaced draws: each sample comes up as often as its chance says, to within one.
        draws = (order + torch.rand(1, dtype=torch.float64)) * (ends[-1] / len(order))
        return torch.searchsorted(ends[:-1], draws)

    def draw(own: Tensor) -> Tensor:
        """Each sample's own class, then its negatives."""
        shape = len(own), negatives // 2
        hard = near[own[:, None], torch.randint(1, nearest, shape)]
        return torch.cat([own[:, None], hard, torch.randint(len(classes), shape)], dim=1)

    def part(rows: Tensor) -> tuple[Batch, float]:
        own = labels[rows]
        drawn = draw(own) if len(classes) > negatives else None
        noise = torch.randn(len(rows), latent_size, dtype=torch.float32)
        mine = peers.part(torch.arange(len(rows)))
        weight = len(mine) / len(rows)
        if not weight:
            mine = torch.zeros(1, dtype=torch.int64)  # a mean needs a sample
        x, noise = prepared.points[rows[mine]].to(device), noise[mine].to(device)
        if drawn is None:
            return Batch(x, own[mine].to(device), classes, None, noise), weight
        # Only the classes that occur go through the generator's first layer.
        distinct, places = (t.to(device) for t in drawn[mine].unique(return_inverse=True))
        return Batch(x, places[:, 0], classes[distinct], places[:, 1:], noise), weight

    while True:
        yield from map(part, epoch().tensor_split(ceil(len(labels) / BATCH_SIZE)))
