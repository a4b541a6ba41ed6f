"""Zero-shot tasks made from the training set alone, on which every setting is chosen."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from pyzsl.metrics.gzsl import Array

# One class in this many plays an unseen one.
_PARTS = 4
# Classes vary far more than samples do, so folds are added until this many have been held out.
_ENOUGH_CLASSES = 80
_SEEN_SHARE = 0.15
_MOST_SAMPLES = 4096  # for each side of a fold


@dataclass(frozen=True, eq=False)
class Task:
    """Training samples, and the attributes of all classes, seen or not."""

    x: Tensor
    labels: Tensor
    attributes: Tensor
    unlabeled: Tensor | None = None  # samples of unseen classes, for transductive training
    without_samples: int = 0  # the last classes, of which `unlabeled` holds nothing

    @property
    def seen(self) -> Tensor:
        return torch.bincount(self.labels, minlength=len(self.attributes)) > 0

    @property
    def seen_labels(self) -> Tensor:
        """The labels, numbered among the seen classes."""
        return (self.seen.cumsum(0) - 1)[self.labels]


@dataclass(frozen=True, eq=False)
class Fold:
    """A smaller task, and labelled samples of its seen and unseen classes that it lacks."""

    task: Task
    x: Tensor
    labels: Tensor


def _spare(rows: Array, labels: Array) -> Array:
    """These rows but each class's first, so that it keeps at least one sample."""
    return np.delete(rows, np.unique(labels[rows], return_index=True)[1])


def sample_folds(task: Task) -> list[Fold]:
    """One that hides no class, but half of the samples that can be spared. Empty if none can."""
    labels = task.labels.numpy()
    spare = _spare(np.random.default_rng(0).permutation(len(labels)), labels)
    test = spare[::2][:_MOST_SAMPLES]
    train = np.setdiff1d(np.arange(len(labels)), test)
    smaller = Task(task.x[train], task.labels[train], task.attributes)
    return [Fold(smaller, task.x[test], task.labels[test])] if len(test) else []


def make_folds(task: Task, seed: int) -> list[Fold]:
    """Empty if there are too few classes or samples to spare any."""
    rng = np.random.default_rng(seed)
    seen, labels = task.seen.numpy(), task.labels.numpy()
    classes, unseen = rng.permutation(np.flatnonzero(seen)), np.flatnonzero(~seen)
    if len(classes) < _PARTS:
        return []
    folds = []
    for part in range(min(_PARTS, ceil(_ENOUGH_CLASSES * _PARTS / len(classes)))):
        held = classes[part::_PARTS]
        is_held = np.isin(labels, held)
        order = rng.permutation(np.flatnonzero(~is_held))
        spare = _spare(order, labels)
        if len(spare) == 0:
            continue
        spared = spare[: min(ceil(_SEEN_SHARE * len(order)), _MOST_SAMPLES)]
        train = np.setdiff1d(order, spared)
        hidden = rng.permutation(np.flatnonzero(is_held))[:_MOST_SAMPLES]
        test = np.concatenate([spared, hidden])

        # The best margin depends on the sizes of the sides, so truly unseen classes make up the
        # unseen side to its real proportion. They bring attributes only.
        wanted = round(len(unseen) * (1 - len(held) / len(classes))) - len(held)
        rows = np.concatenate([classes, rng.permutation(unseen)[: max(wanted, 0)]])
        number = torch.full((len(seen),), -1)
        number[rows] = torch.arange(len(rows))
        smaller = Task(
            task.x[train],
            number[labels[train]],
            task.attributes[rows],
            None if task.unlabeled is None else task.x[hidden],
            len(rows) - len(classes),
        )
        folds.append(Fold(smaller, task.x[test], number[labels[test]]))
    return folds
