"""A calibration that was fitted on folds, and what it becomes for the whole training set."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

from pyzsl.metrics.gzsl import Outcome, scores
from pyzsl.nn import concatenate
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._calibration import Calibration, fit_calibration
from pyzsl.zeroshot._holdout import Fold, Task


class Validation(NamedTuple):
    best: Calibration  # for the folds themselves
    outcome: Outcome
    seen: float  # the mean number of classes on each side of a fold
    unseen: float

    @classmethod
    def of(
        cls, folds: Sequence[Fold], outs: Sequence[GateOutput], start: Calibration, *, rescale: bool
    ) -> "Validation":
        """Pools the folds as one task, in which each fold's classes have numbers of their own."""
        shifted, labels, offset = [], [], 0
        for fold, out in zip(folds, outs, strict=True):
            seen_classes, unseen_classes = (
                classes.where(classes < 0, classes + offset)
                for classes in (out.seen_classes, out.unseen_classes)
            )
            shifted.append(replace(out, seen_classes=seen_classes, unseen_classes=unseen_classes))
            labels.append(fold.labels + offset)
            offset += len(fold.task.attributes)
        pooled = concatenate(shifted), torch.cat(labels), torch.cat([f.task.seen for f in folds])
        seen = fmean(int(fold.task.seen.sum()) for fold in folds)
        unseen = offset / len(folds) - seen
        fitted = fit_calibration(start, *pooled, unseen=unseen, balance=True, rescale=rescale)
        return cls(*fitted, seen, unseen)

    @property
    def margin(self) -> float:
        """At which the folds are scored."""
        return self.best.shrunk(self.outcome.unseen_classes).margin

    @property
    def scores(self) -> dict[str, float | None]:
        # A choice among one class is always right.
        return scores(self.outcome, self.margin) | ({"zsl_top1": None} if self.unseen <= 1 else {})

    def calibration_for(self, task: Task) -> Calibration:
        """A fold hides a quarter of its classes, even if the task has fewer unseen ones."""
        in_proportion = self.seen * int((~task.seen).sum()) / int(task.seen.sum())
        margin = self.best.margin + self.best.shift(self.unseen, in_proportion)
        return self.best.with_margin(margin).shrunk(self.outcome.unseen_classes)
