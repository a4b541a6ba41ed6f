"""Zero-shot tasks made from the training set alone, on which every setting is chosen."""

from dataclasses import dataclass
from itertools import islice
from math import ceil

import numpy as np
import torch
from torch import Tensor

from pyzsl._core import class_folds, hold_out

# One class in this many plays an unseen one.
_PARTS = 4
# Classes vary far more than samples do, so folds are added until this many have been held out.
_ENOUGH_CLASSES = 80
_MOST_SAMPLES = 4096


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


def sample_folds(task: Task) -> list[Fold]:
    """One that hides no class, but half of the samples that can be spared. Empty if none can."""
    spare = 1 - int(task.seen.sum()) / len(task.labels)
    train, test = hold_out(task.labels.numpy(), np.random.default_rng(0), share=spare / 2)
    smaller = Task(task.x[train], task.labels[train], task.attributes)
    return [Fold(smaller, task.x[test], task.labels[test])] if len(test) else []


def make_folds(
    task: Task, seed: int, most_classes: int | None = None, most_samples: int = _MOST_SAMPLES
) -> list[Fold]:
    """Empty if there are too few classes or samples to spare any. The limits are for each side."""
    rng = np.random.default_rng(seed)
    seen, labels = task.seen.numpy(), task.labels.numpy()
    classes, unseen = rng.permutation(np.flatnonzero(seen)), np.flatnonzero(~seen)
    if len(classes) < _PARTS:
        return []
    parts = max(_PARTS, len(classes) // (most_classes or len(classes)))
    folds, count = [], ceil(_ENOUGH_CLASSES * parts / len(classes))
    splits = class_folds(labels, classes, parts, rng, most=most_samples)
    for train, seen_test, unseen_test in islice(splits, count):
        if len(seen_test) == 0:
            continue
        # The best margin depends on the sizes of the sides, so truly unseen classes make up the
        # unseen side to its real proportion. They bring attributes only.
        hidden = len(classes) - len(np.unique(labels[train]))
        wanted = round(len(unseen) * (1 - hidden / len(classes))) - hidden
        rows = np.concatenate([classes, rng.permutation(unseen)[: max(wanted, 0)]])
        number = torch.full((len(seen),), -1)
        number[rows] = torch.arange(len(rows))
        smaller = Task(
            task.x[train],
            number[labels[train]],
            task.attributes[rows],
            unlabeled=None if task.unlabeled is None else task.x[unseen_test],
            without_samples=len(rows) - len(classes),
        )
        test = np.concatenate([seen_test, unseen_test])
        folds.append(Fold(smaller, task.x[test], number[labels[test]]))
    return folds
