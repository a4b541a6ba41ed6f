"""Learns the features, and the classes' embeddings, on which the rest of a model is then fitted.

An encoder does better on the classes that trained it, so each fold gets one that has not met its
hidden classes. The model's own goes on from the first fold's, with all classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from pyzsl._core import (
    BackboneEncoder,
    Classes,
    Context,
    Encoders,
    Losses,
    ProcessGroup,
    Sizes,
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
from pyzsl._runtime.progress import track
from pyzsl.zeroshot._batches import balancing_weights
from pyzsl.zeroshot._config import Representation
from pyzsl.zeroshot._model import BATCH, GenerativeModel
from pyzsl.zeroshot._task import Fold, Task, make_folds

SCALE = 16.0  # of the cosines
_NEGATIVES, _CLASS_RATE, _WEIGHT_DECAY = 1024, 8e-3, 0.05
_DECODER_BATCH, _DECODER_RATE, _DECODER_STEPS, _DECODER_SAMPLES = 64, 5e-3, 2400, 16_384
# The share of the steps that a fold's encoder gets, and how much of many classes a fold holds out.
_FOLD_SHARE, _MOST_HIDDEN, _MOST_HELD_OUT = 0.6, 256, 1536
# Rare attributes are drawn more often, if there are so many seen classes to each attribute.
_CLASSES_TO_BALANCE = 4
_PHOTOS = 32  # between two updates of a progress bar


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
    ) -> None:
        (task, parts), seen = problem, problem.task.seen
        self._encoders, self._x, self._labels = encoders, task.x, task.seen_labels
        self._classes = encoders.described(task.attributes, parts).rows(seen)
        self._augmentation, self._batch = settings.augmentation, settings.feature_batch_size
        chances = torch.ones(int(seen.sum()), dtype=torch.float64)
        if 0 < _CLASSES_TO_BALANCE * task.attributes.shape[1] <= len(chances):
            attributes = task.attributes.double()
            chances = context.group.broadcast(lambda: balancing_weights(attributes, seen))
        self._ends = chances[self._labels].cumsum(0)
        networks = {
            "feature encoder": (encoders.samples, settings.feature_rate),
            "class encoder": (encoders.classes, _CLASS_RATE),
        }
        super().__init__(
            stage,
            networks,
            None,
            context,
            steps=steps,
            epoch=ceil(len(task.x) / self._batch),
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
        return {"features": (1, loss)}

    def _step(self, losses: Losses) -> None:
        self._set_rates(one_cycle((self.done + 0.5) / self.steps))
        context = self._context
        with seeded(context.seed, self._stage.key, self.done):
            draws = torch.rand(self._batch, dtype=torch.float64) * self._ends[-1]
            rows = context.group.shard(torch.searchsorted(self._ends[:-1], draws))
        with seeded(context.seed, self._stage.key, self.done, context.group.rank):
            x = self._x[rows].to(context.device)
            inputs = self._encoders.samples.prepared(x, self._augmentation)
            self._optimizer_step(
                [*self._parameters],
                lambda: self._terms(inputs, self._labels[rows]),
                losses,
                len(rows) / self._batch,
            )


class Learned(NamedTuple):
    """Tasks whose samples are features. Classes that are parts have embeddings as attributes."""

    encoders: Encoders
    task: Task
    folds: list[Fold]
    embeddings: list[Tensor]  # of each fold's classes
    history: Losses
    samples: Tensor  # those of `task`, as they were given
    steps: int  # of the encoders' training


def _encoded(encoders: Encoders, problem: _Problem) -> tuple[Task, Tensor]:
    (task, parts), features = problem, partial(encoders.features, is_frozen=True)
    embeddings = encoders.embeddings(task.attributes, parts)
    return replace(
        task,
        x=features(task.x),
        attributes=task.attributes if parts is None else embeddings,
        unlabeled=None if task.unlabeled is None else features(task.unlabeled),
    ), embeddings


def _encoded_fold(encoders: Encoders, problem: _Problem, fold: Fold) -> tuple[Fold, Tensor]:
    task, embeddings = _encoded(encoders, problem)
    return Fold(task, encoders.features(fold.x, is_frozen=True), fold.labels), embeddings


def _train(
    stage: Stage, network: nn.Module, trainer: Callable[[], Trainer], context: Context
) -> Losses:
    """Or takes the weights from the checkpoint, if it has passed this stage."""

    def run() -> StageResult:
        network.requires_grad_().train()
        history = trainer().run()
        # Each process has normalised its own batches.
        tensors = context.group.broadcast(
            lambda: {name: t.cpu().contiguous().clone() for name, t in network.state_dict().items()}
        )
        return StageResult(tensors, history)

    tensors, history = context.checkpoint.stage(stage.key, run)
    network.load_state_dict(tensors)
    network.requires_grad_(False).eval()
    return history


def _frozen(task: Task, sizes: Sizes, context: Context) -> Task:
    if sizes.kind != "backbone":
        return task
    network = sizes.sample_network().to(context.device)

    def through(x: Tensor) -> Tensor:
        blocks = track(x.split(_PHOTOS), "Running the frozen blocks", show=context.progress)
        return torch.cat([*map(network.frozen, blocks)])

    unlabeled = None if task.unlabeled is None else through(task.unlabeled)
    return replace(task, x=through(task.x), unlabeled=unlabeled)


def learn(
    given: Task,
    classes: Classes,
    kind: str,
    shape: Sequence[int],
    settings: Representation,
    context: Context,
    *,
    validated: bool,
) -> Learned:
    least, most = settings.feature_least_steps, settings.feature_most_steps
    epoch, broadcast = ceil(len(given.x) / settings.feature_batch_size), context.group.broadcast
    steps = step_count(settings.feature_epochs, epoch, least, most)
    details: dict[str, Any] = {"width": settings.feature_width}
    if kind == "backbone":
        details = BackboneEncoder.details(given.x, shape, settings.backbone, settings.tuned_blocks)
    sizes = broadcast(lambda: Sizes(kind, [*shape], details, settings.feature_width))
    task = _frozen(given, sizes, context)

    def trained(
        stage: Stage, problem: _Problem, start: Encoders | None, steps: int
    ) -> tuple[Encoders, Losses]:
        own, parts = problem

        def initial() -> Encoders:
            seen = parts and tuple(parts[row] for row in own.seen.nonzero()[:, 0].tolist())
            with seeded(context.seed, stage.key):
                if start is not None:
                    return start.with_parts_of(seen)
                return Encoders.initial(sizes, own.x, own.seen_labels, own.attributes, seen)

        encoders = broadcast(initial).to(context.device)
        trainer = partial(EncoderTrainer, stage, encoders, problem, settings, context, steps=steps)
        return encoders, _train(stage, encoders, trainer, context)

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
        encoded, own = broadcast(partial(_encoded_fold, encoders, problem, fold))
        folds.append(encoded)
        embeddings.append(own)
        first = first or encoders
    problem, late = _Problem(task, classes.parts), max(1, steps - early * bool(raw))
    encoders, history = trained(Stage("features", "Learning features"), problem, first, late)
    whole = broadcast(lambda: _encoded(encoders, problem)[0])
    return Learned(encoders, whole, folds, embeddings, history, given.x, steps)


def learn_decoder(learned: Learned, model: GenerativeModel, context: Context) -> Losses:
    """From each sample's counterfactual in its own class, as those are what it will be given."""
    (encoders, task, *_), stage = learned, Stage("decoder", "Learning to draw")
    with seeded(context.seed, stage.key):
        rows = torch.randperm(len(task.x))[:_DECODER_SAMPLES]
    classes, decoder = model.encode_classes(task.attributes), encoders.decoder

    def redrawn(block: Tensor) -> Tensor:
        features = task.x[block].to(model.device)
        z = model.latent(model.space(features))
        points = model.counterfactuals(z, classes[task.labels[block].to(model.device)])
        return model.space.restore(points[:, None], features)[:, 0].cpu()

    features = torch.cat([*map(redrawn, rows.split(BATCH))])

    def terms(step: int) -> Terms:
        drawn = torch.randint(len(rows), (_DECODER_BATCH,))
        # A share of the sample's own features shows it more than the seen classes.
        mixed = features[drawn].lerp(task.x[rows[drawn]], torch.rand(len(drawn), 1) ** 2)
        batch = mixed.float(), learned.samples[rows[drawn]]
        return {"redrawing": (1, decoder.loss(*(own.to(context.device) for own in batch)))}

    trainer = partial(
        Trainer,
        stage,
        {"decoder": (decoder, _DECODER_RATE)},
        terms,
        context._replace(group=ProcessGroup()),  # it is too small to be worth sharing
        steps=min(2 * learned.steps, _DECODER_STEPS),
        epoch=ceil(len(rows) / _DECODER_BATCH),
        weight_decay=_WEIGHT_DECAY,
        mixed=False,
    )
    decoder.fit_scale(learned.samples)
    return _train(stage, decoder, trainer, context)
