"""Learns the features, and the classes' embeddings, on which the rest of a model is then fitted.

An encoder does better on the classes that trained it, so each fold gets one that has not met its
hidden classes. The model's own goes on from the first fold's, with all classes.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, normalize

from pyzsl._core import (
    Classes,
    Context,
    Encoders,
    Losses,
    Stage,
    StageResult,
    Terms,
    Trainer,
    one_cycle,
    seeded,
    step_count,
)
from pyzsl._io.parts import Parts
from pyzsl._runtime.device import has_bfloat16
from pyzsl.zeroshot._batches import balancing_weights
from pyzsl.zeroshot._config import Representation
from pyzsl.zeroshot._task import Fold, Task, make_folds

SCALE = 16.0  # of the cosines
_BATCH, _NEGATIVES, _WEIGHT_DECAY = 128, 1024, 0.05
# Of a batch, the samples from which the decoder learns.
_REDRAWN = 32
# The share of the steps that a fold's encoder gets, and how much of many classes a fold holds out.
_FOLD_SHARE, _MOST_HIDDEN, _MOST_HELD_OUT = 0.6, 256, 1536
# Rare attributes are drawn more often, if there are so many seen classes to each attribute.
_CLASSES_TO_BALANCE = 4


class _Problem(NamedTuple):
    task: Task
    parts: Parts | None


class EncoderTrainer(Trainer):
    def __init__(
        self,
        stage: Stage,
        encoders: Encoders,
        problem: _Problem,
        settings: Representation,
        context: Context,
        *,
        steps: int,
        redraws: bool,
    ) -> None:
        (task, parts), seen = problem, problem.task.seen
        self._encoders, self._x, self._labels = encoders, task.x, task.seen_labels
        self._classes = encoders.described(task.attributes, parts).rows(seen)
        self._augmentation, self._redraws = settings.augmentation, redraws
        chances = torch.ones(int(seen.sum()), dtype=torch.float64)
        if 0 < _CLASSES_TO_BALANCE * task.attributes.shape[1] <= len(chances):
            attributes = task.attributes.double()
            chances = context.group.broadcast(lambda: balancing_weights(attributes, seen))
        self._ends = chances[self._labels].cumsum(0)
        networks = {
            "feature encoder": (encoders.samples, settings.feature_rate),
            "class encoder": (encoders.classes, 2 * settings.feature_rate),
        }
        super().__init__(
            stage,
            networks,
            None,
            context,
            steps=steps,
            epoch=ceil(len(task.x) / _BATCH),
            weight_decay=_WEIGHT_DECAY,
            mixed=context.group.broadcast(lambda: has_bfloat16(context.device)),
        )

    def _terms(self, inputs: Tensor, labels: Tensor) -> Terms:
        """A softmax over cosines to the classes' embeddings (CLIP, Radford et al. 2021, fig. 3)."""
        encoders, others = self._encoders, torch.randperm(len(self._classes.attributes))
        rows, places = torch.cat([labels, others[:_NEGATIVES]]).unique(return_inverse=True)
        features = normalize(encoders.samples(inputs))
        cosines = features @ normalize(encoders.classes(self._classes.rows(rows))).T
        loss = cross_entropy(SCALE * cosines.float(), places[: len(labels)].to(inputs.device))
        if not self._redraws:
            return {"features": (1, loss)}
        drawn = encoders.samples.redrawn(features[:_REDRAWN, None].detach(), inputs[:_REDRAWN])
        return {"features": (1, loss), "redrawing": (1, mse_loss(drawn[:, 0], inputs[:_REDRAWN]))}

    def _step(self, losses: Losses) -> None:
        self._set_rates(one_cycle((self.done + 0.5) / self.steps))
        context = self._context
        with seeded(context.seed, self._stage.key, self.done):
            draws = torch.rand(_BATCH, dtype=torch.float64) * self._ends[-1]
            rows = context.group.shard(torch.searchsorted(self._ends[:-1], draws))
        with seeded(context.seed, self._stage.key, self.done, context.group.rank):
            x = self._x[rows].to(context.device)
            inputs = self._encoders.samples.prepared(x, self._augmentation)
            self._optimizer_step(
                [*self._parameters],
                lambda: self._terms(inputs, self._labels[rows]),
                losses,
                len(rows) / _BATCH,
            )


class Learned(NamedTuple):
    """Tasks whose samples are features. Classes that are parts have embeddings as attributes."""

    encoders: Encoders
    task: Task
    folds: list[Fold]
    embeddings: list[Tensor]  # of each fold's classes
    history: Losses


def _encoded(encoders: Encoders, problem: _Problem) -> tuple[Task, Tensor]:
    (task, parts), features = problem, encoders.features
    embeddings = encoders.embeddings(task.attributes, parts)
    return replace(
        task,
        x=features(task.x),
        attributes=task.attributes if parts is None else embeddings,
        unlabeled=None if task.unlabeled is None else features(task.unlabeled),
    ), embeddings


def learn(
    task: Task,
    classes: Classes,
    kind: str,
    shape: Sequence[int],
    settings: Representation,
    context: Context,
    *,
    validated: bool,
) -> Learned:
    least, most = settings.feature_least_steps, settings.feature_most_steps
    steps = step_count(settings.feature_epochs, ceil(len(task.x) / _BATCH), least, most)

    def trained(
        stage: Stage, problem: _Problem, start: Encoders | None, steps: int
    ) -> tuple[Encoders, Losses]:
        own, parts = problem

        def initial() -> Encoders:
            seen = parts and tuple(parts[row] for row in own.seen.nonzero()[:, 0].tolist())
            with seeded(context.seed, stage.key):
                if start is not None:
                    return start.with_parts_of(seen)
                return Encoders.initial(
                    kind,
                    shape,
                    settings.feature_width,
                    own.x,
                    own.seen_labels,
                    own.attributes,
                    seen,
                )

        encoders = context.group.broadcast(initial).to(context.device).requires_grad_().train()

        def run() -> StageResult:
            history = EncoderTrainer(
                stage, encoders, problem, settings, context, steps=steps, redraws=own is task
            ).run()
            # Each process has normalised its own batches.
            tensors = context.group.broadcast(
                lambda: {n: t.cpu().contiguous() for n, t in encoders.state_dict().items()}
            )
            return StageResult(tensors, history)

        tensors, history = context.checkpoint.stage(stage.key, run)
        encoders.load_state_dict(tensors)
        return encoders.requires_grad_(False).eval(), history

    # A fold of the classes' numbers shows which of them it has.
    numbered = replace(task, attributes=torch.arange(len(task.attributes))[:, None])
    raw = make_folds(numbered, context.seed, _MOST_HIDDEN, _MOST_HELD_OUT) if validated else []
    folds, embeddings, first = [], [], None
    early = max(1, min(round(_FOLD_SHARE * steps), (most or steps * len(raw)) // max(len(raw), 1)))
    for number, fold in enumerate(raw):
        rows = fold.task.attributes[:, 0]
        parts = classes.parts and tuple(classes.parts[row] for row in rows.tolist())
        problem = _Problem(replace(fold.task, attributes=task.attributes[rows]), parts)
        stage = Stage(f"features-{number}", f"Learning features, fold {number + 1} of {len(raw)}")
        encoders = trained(stage, problem, None, early)[0]
        (smaller, own), x = context.group.broadcast(
            lambda e=encoders, p=problem, x=fold.x: (_encoded(e, p), e.features(x))  # type: ignore[misc]
        )
        folds.append(Fold(smaller, x, fold.labels))
        embeddings.append(own)
        first = first or encoders
    problem, late = _Problem(task, classes.parts), max(1, steps - early * bool(raw))
    encoders, history = trained(Stage("features", "Learning features"), problem, first, late)
    whole = context.group.broadcast(lambda: _encoded(encoders, problem)[0])
    return Learned(encoders, whole, folds, embeddings, history)
