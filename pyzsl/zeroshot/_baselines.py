"""Two classic methods without a generator, tuned on the same held-out classes as the model."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyzsl._learning.space import class_means
from pyzsl._progress import track
from pyzsl.metrics._gzsl import Outcome, ausuc, best_margin, scores
from pyzsl.nn._outputs import concatenate, outcome_of
from pyzsl.ops import topk_gate
from pyzsl.zeroshot._holdout import Fold, Task, make_folds
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._preprocessing import Prepared, Preparer, Settings, search

Method = Callable[[Prepared, Tensor, Tensor], Outcome]
Scores = dict[str, float | None]

# ESZSL's two penalties, as multiples of the mean eigenvalue of the matrix that each is added to.
_PENALTIES = (0.01, 0.1, 1.0, 10.0)


def _ridge_solve(inputs: Tensor, right: Tensor, penalty: float) -> Tensor:
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(penalty * gram.diagonal().mean() + 1e-12)
    solution: Tensor = torch.linalg.solve(gram, right.double())
    return solution.float()


def eszsl(
    prepared: Prepared, x: Tensor, labels: Tensor, penalties: Sequence[float] = (1, 1)
) -> Outcome:
    """Romera-Paredes and Torr (2015): logit = x V a, V = (XᵀX + pI)⁻¹ XᵀY A (AᵀA + qI)⁻¹."""
    task, points, seen = prepared.task, prepared.points, prepared.task.seen
    attributes = prepared.embedding.scaled(task.attributes).float()
    attributes = normalize(attributes - attributes[seen].mean(0))
    sums = class_means(points, task.seen_labels) * torch.bincount(task.seen_labels)[:, None]
    bilinear = _ridge_solve(points, sums.T @ attributes[seen], penalties[0])
    weights = attributes @ _ridge_solve(attributes[seen], bilinear.T, penalties[1])
    parts = [topk_gate(prepared.space(rows) @ weights.T, seen, k=1) for rows in x.split(BATCH)]
    return outcome_of(concatenate(parts), labels, seen)


def _pooled(method: Method, trials: Sequence[tuple[Prepared, Fold]]) -> Outcome:
    """One outcome for all folds, in which each fold's classes have numbers of their own."""
    parts = []
    for number, (prepared, fold) in enumerate(trials):
        outcome = method(prepared, fold.x, fold.labels)
        parts.append(outcome._replace(labels=outcome.labels * len(trials) + number))
    return Outcome(*map(np.concatenate, zip(*parts, strict=True)))


class Baselines:
    """`held_out` is their scores on the folds that tune them."""

    def __init__(self, task: Task, seed: int, *, progress: bool) -> None:
        methods: dict[str, Method] = {"eszsl": eszsl, "kernel_ridge": Prepared.nearest_prototype}
        self._task, self._methods, self._settings = task, methods, Settings()
        self._margins, self.held_out = dict.fromkeys(methods, 0.0), dict[str, Scores]()
        if not (folds := make_folds(task, seed)):
            return
        first = Preparer(folds[0].task)
        self._settings = search(first, folds[0], progress=progress)
        trials = [
            ((first if fold is folds[0] else Preparer(fold.task))(self._settings), fold)
            for fold in track(folds, "Tuning the baselines", show=progress)
        ]
        grid: list[Method] = [partial(eszsl, penalties=p) for p in product(_PENALTIES, repeat=2)]
        methods["eszsl"] = max(grid, key=lambda method: ausuc(_pooled(method, trials)))
        for name, method in methods.items():
            outcome = _pooled(method, trials)
            self._margins[name] = best_margin(outcome)
            self.held_out[name] = scores(outcome, self._margins[name])

    def scores(self, x: Tensor, labels: Tensor) -> dict[str, Scores]:
        prepared = Preparer(self._task)(self._settings)
        return {
            name: scores(method(prepared, x, labels), self._margins[name])
            for name, method in self._methods.items()
        }
