"""Training batches, with hard negatives."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._core import BatchSampler, ProcessGroup
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._preprocessing import Prepared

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


class Shard(NamedTuple):
    """This process's rows of a batch. All processes draw for the whole batch, and so alike."""

    size: int
    rows: Tensor
    weight: float
    device: torch.device

    def of(self, whole: Tensor) -> Tensor:
        return (whole if self.weight == 1 else whole[self.rows]).to(self.device)

    def normal(self, width: int) -> Tensor:
        return self.of(torch.randn(self.size, width, dtype=torch.float32))

    def uniform(self) -> Tensor:
        return self.of(torch.rand(self.size, 1, dtype=torch.float32))

    def choose(self, table: Tensor) -> Tensor:
        return table[self.of(torch.randint(len(table), (self.size,)))]


class Batch(NamedTuple):
    x: Tensor
    labels: Tensor  # among the seen classes
    shard: Shard
    all_labels: Tensor  # of the whole batch, on the CPU


class Negatives(NamedTuple):
    """The classes that L_Y compares for a batch."""

    classes: Tensor
    labels: Tensor  # rows of `classes`
    negatives: Tensor | None  # [B, M], or None for all


class Batches:
    """The batches of a run, by number. `classes` are the seen ones as the generator reads them."""

    def __init__(
        self,
        prepared: Prepared,
        model: GenerativeModel,
        config: Config,
        group: ProcessGroup,
        seed: object,
    ) -> None:
        task = prepared.task
        self._points, self._labels, self._config = prepared.points, task.seen_labels, config
        self._group = group
        self.classes = model.encode_classes(task.attributes[task.seen])
        self._rows = BatchSampler(seed, len(self), lambda: self._order().tensor_split(len(self)))
        self._near = self._ends = None
        if config.weights.contrastive_weight and config.losses.hard_negatives:
            count = min(_NEIGHBOURS + 1, len(self.classes))
            self._near = group.broadcast(lambda: neighbours(prepared.prototypes[task.seen], count))
        if config.networks.compositional:
            scaled = prepared.embedding.scaled(task.attributes).double()
            chances = group.broadcast(lambda: balancing_weights(scaled, task.seen))
            self._ends = chances[self._labels].cumsum(0)

    def __len__(self) -> int:
        """Of one pass over the samples."""
        return ceil(len(self._labels) / self._config.schedule.batch_size)

    def _order(self) -> Tensor:
        order, ends = torch.randperm(len(self._labels)), self._ends
        if ends is None:
            return order
        # Evenly spaced draws: each sample comes up as often as its chance says, to within one.
        draws = (order + torch.rand(1, dtype=torch.float64)) * (ends[-1] / len(order))
        return torch.searchsorted(ends[:-1], draws)

    def __getitem__(self, number: int) -> Batch:
        rows = self._rows[number]
        mine = self._group.shard(torch.arange(len(rows)))
        weight = len(mine) / len(rows)
        if not weight:
            mine = torch.zeros(1, dtype=torch.int64)  # a mean needs a sample
        shard, labels = Shard(len(rows), mine, weight, self.classes.device), self._labels[rows]
        return Batch(self._points[rows[mine]].to(shard.device), shard.of(labels), shard, labels)

    def negatives(self, batch: Batch) -> Negatives:
        count, total, own = (
            self._config.losses.negatives,
            len(self.classes),
            batch.all_labels[:, None],
        )
        if total <= count + 1:
            return Negatives(self.classes, batch.labels, None)
        if self._near is None:
            others = torch.rand(len(own), total).scatter_(1, own, -1).topk(count).indices
        else:
            hard = self._near[own, torch.randint(1, self._near.shape[1], (len(own), count // 2))]
            others = torch.cat([hard, torch.randint(total, (len(own), count - count // 2))], dim=1)
        drawn = torch.cat([own, others], dim=1)[batch.shard.rows]
        # Only the classes that occur go through the generator's first layer.
        distinct, places = (t.to(batch.x.device) for t in drawn.unique(return_inverse=True))
        return Negatives(self.classes[distinct], places[:, 0], places[:, 1:])
