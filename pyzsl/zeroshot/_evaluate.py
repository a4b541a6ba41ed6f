"""Scores a model on a dataset's test samples."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyzsl._learning.estimator import plain_torch
from pyzsl._progress import track
from pyzsl.data import Dataset
from pyzsl.metrics._gzsl import scores
from pyzsl.nn._outputs import concatenate, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._baselines import baseline_scores
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._holdout import Task
from pyzsl.zeroshot._predictor import Predictor


def _model_rows(classes: Classes, data: Dataset) -> Tensor:
    """The model's class for each sample: by name if both have names, or else by row."""
    if data.class_names is None or classes.names is None:
        if data.labels.max() >= len(classes):
            raise ValueError(
                f"the dataset has {len(data.attributes)} classes but the model has {len(classes)}"
            )
        return torch.tensor(data.labels)
    row_of = {str(name): row for row, name in enumerate(classes.names)}
    rows = np.array([row_of.get(name, -1) for name in data.class_names])[data.labels]
    if rows.min() < 0:
        name = data.class_names[data.labels[rows.argmin()]]
        raise ValueError(f"the dataset has the class {name!r}, and the model does not")
    return torch.from_numpy(rows)


def scores_of(predictor: Predictor, out: GateOutput, x: Tensor, labels: Tensor) -> dict[str, Any]:
    outcome = outcome_of(out, labels, predictor.classes.seen)
    found = scores(outcome, predictor.calibration.margin)
    if predictor.how.classifier == "joint":  # unseen classes alone have another classifier
        alone = outcome._replace(hit=(predictor.best_unseen(x) == labels).numpy())
        found["zsl_top1"] = scores(alone, 0)["zsl_top1"]
    return found


def evaluate(model: Estimator, data: Dataset, *, baselines: bool, progress: bool) -> dict[str, Any]:
    predictor, x = model._predictor, model._samples(data.test_features)
    classes = predictor.classes
    rows = _model_rows(classes, data)
    labels = rows[data.test]
    task = Task(torch.from_numpy(data.train_features), rows[data.train], classes.attributes)
    if leaked := len(labels[classes.seen[labels] & ~task.seen[labels]].unique()):
        raise ValueError(
            f"the model was trained on {leaked} of this split's unseen classes; evaluate it on the "
            "split that it was trained with"
        )
    parts = track(x.split(predictor.pace), "Evaluating", show=progress)
    result = scores_of(predictor, concatenate([*map(predictor.gate, parts)]), x, labels)
    if baselines:
        with plain_torch(predictor.model.device):
            result["baselines"] = baseline_scores(task, x, labels, model.seed, progress=progress)
    return result
