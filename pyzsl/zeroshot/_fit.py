"""Chooses a recipe and a calibration on held-out classes, then trains on all of them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from pyzsl._learning.checkpoint import State
from pyzsl._learning.loop import Context, Losses
from pyzsl._learning.random import seeded
from pyzsl.metrics._gzsl import Outcome, ausuc, scores
from pyzsl.nn._index import k_means
from pyzsl.nn._outputs import concatenate, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot import _classifiers
from pyzsl.zeroshot._calibration import Calibration, fit_calibration
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._classifiers import Real
from pyzsl.zeroshot._holdout import Fold, Task, make_folds
from pyzsl.zeroshot._model import Architecture, GenerativeModel
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._preprocessing import Prepared, Preparer, Settings, clearly_beats, search
from pyzsl.zeroshot._recipe import Recipe
from pyzsl.zeroshot._staged import StagedPredictor
from pyzsl.zeroshot._training import Monitor, train

# The typical latents that a model keeps for its shortlists, and the samples they are found among.
_LATENT_CENTRES, _LATENT_EXAMPLES = 16, 4096
# Of a fold, for a gate that trains a classifier on each.
_COSTLY_SAMPLES = 256

# Is given the model after each epoch of the last run, before any classifier is trained.
Watch = Callable[[Predictor], dict[str, float]]


class Fitted(NamedTuple):
    predictor: Predictor
    record: dict[str, Any]  # what was chosen, and how it did on the held-out classes
    history: Losses


class Study:
    """A training set with its folds and preprocessing, on which any recipe can be fitted."""

    def __init__(self, task: Task, classes: Classes, context: Context) -> None:
        self._task, self._classes, self._context = task, classes, context
        self._preparers: dict[Task, Preparer] = {}

    @cached_property
    def _folds(self) -> list[Fold]:
        return make_folds(self._task, self._context.seed)

    def _preparer(self, task: Task) -> Preparer:
        return self._preparers.setdefault(task, Preparer(task))

    @cached_property
    def _settings(self) -> Settings:
        context, first = self._context, self._folds[0]

        def choose() -> State:
            prepare = self._preparer(first.task)
            found = context.peers.agree(lambda: search(prepare, first, progress=context.progress))
            return State({}, asdict(found))

        return Settings(**context.checkpoint.stage("Preprocessing", choose).notes)

    def _suited(self, recipe: Recipe) -> Settings | None:
        if recipe.space == "min-max":
            return None
        settings = self._settings if self._folds else Settings()
        if recipe.space == "components":
            settings = replace(settings, shrinkage=1.0, width=Settings.width)
        if recipe.compositional:
            settings = replace(settings, sharpness=0.01, ridge=Settings.ridge)
        return settings

    def _train(
        self, name: str, prepared: Prepared, recipe: Recipe, monitor: Monitor | None
    ) -> tuple[GenerativeModel, Losses]:
        return train(name, prepared, recipe, self._context, monitor)

    def _run(
        self, name: str, task: Task, classes: Classes, recipe: Recipe, watch: Watch | None = None
    ) -> tuple[Predictor, Losses]:
        peers, settings, how = self._context.peers, self._suited(recipe), recipe.inference
        prepared = Prepared(task, *peers.agree(lambda: self._preparer(task)(settings)[1:]))
        # The last run's classes too, so that a task that is too large is refused at the first.
        for seen in (task.seen, self._task.seen):
            _classifiers.check_size(seen, Architecture.of(prepared, recipe), how)

        def around(model: GenerativeModel) -> Predictor:
            with seeded("latents"):
                examples = task.x[torch.randperm(len(task.x))[:_LATENT_EXAMPLES]]
                latents = k_means(model.encode(examples)[1].cpu(), _LATENT_CENTRES)
            parts = model, classes, Calibration(), latents, how
            if how.staged:
                return StagedPredictor(*parts, Real(prepared.points, task.labels), {})
            return Predictor(*parts)

        monitor = None if watch is None else lambda model: watch(around(model))
        model, history = self._train(name, prepared, recipe, monitor)
        predictor = around(model)
        if isinstance(predictor, StagedPredictor):
            untrained = predictor
            predictor = replace(predictor, layers=peers.agree(lambda: untrained.refitted().layers))
        return predictor, history

    def _trial(self, name: str, fold: Fold, recipe: Recipe) -> GateOutput:
        """Gates a fold's samples at the default scale."""
        # Only a large training set meets this limit, and there a trial need not run as long.
        recipe = replace(recipe, most_steps=recipe.most_steps and recipe.most_steps // 2)

        def run() -> State:
            classes = Classes(fold.task.attributes, fold.task.seen, None, None, False)
            predictor = self._run(name, fold.task, classes, recipe)[0]
            out = self._context.peers.agree(lambda: predictor.gate(fold.x))
            return State({name: t.clone() for name, t in vars(out).items() if t is not None}, {})

        return GateOutput(**self._context.checkpoint.stage(name, run).tensors)

    def _select(self, recipes: Mapping[str, Recipe]) -> tuple[str, Calibration, Outcome]:
        """Chooses on the first fold, and calibrates on all."""
        default, folds = next(iter(recipes)), self._folds
        if recipes[default].gate == "classifier":
            strides = (max(1, len(fold.x) // _COSTLY_SAMPLES) for fold in folds)
            folds = [
                Fold(fold.task, fold.x[::stride], fold.labels[::stride])
                for fold, stride in zip(folds, strides, strict=True)
            ]
        first = folds[0]
        outs = {n: self._trial(f"Trying the {n} recipe", first, r) for n, r in recipes.items()}
        merit = {
            n: ausuc(outcome_of(out, first.labels, first.task.seen)) for n, out in outs.items()
        }
        best = max(merit, key=merit.__getitem__)
        if not clearly_beats(merit[best], merit[default]):
            best = default
        others = [
            self._trial(f"Calibrating, fold {number} of {len(folds)}", fold, recipes[best])
            for number, fold in enumerate(folds[1:], start=2)
        ]
        return best, *_calibrate(folds, [outs[best], *others], recipes[best])

    def fit(self, recipes: Mapping[str, Recipe], watch: Watch | None = None) -> Fitted:
        name, calibration, held_out = next(iter(recipes)), Calibration(), None
        if recipes[name].calibrated and self._folds:
            name, calibration, held_out = self._select(recipes)
        elif recipes[name].calibrated:
            warnings.warn(
                "too few classes or samples to hold some out: the model has default settings, no "
                "margin and uncalibrated probabilities. `calibrate` can fit the last two.",
                stacklevel=4,
            )
        recipe = recipes[name]
        predictor, history = self._run("Training", self._task, self._classes, recipe, watch)
        settings = self._suited(recipe)
        record = {
            "preprocessing": settings and asdict(settings),
            "recipe": {"name": name, **asdict(recipe)},
            "held_out": held_out and scores(held_out, calibration.margin),
        }
        if held_out is not None:
            kept = held_out._asdict() | {"margin": np.array(calibration.margin)}
            predictor = replace(predictor, held_out={n: torch.tensor(a) for n, a in kept.items()})
        return Fitted(replace(predictor, calibration=calibration), record, history)


def _calibrate(
    folds: list[Fold], outs: list[GateOutput], recipe: Recipe
) -> tuple[Calibration, Outcome]:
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
    return fit_calibration(Calibration(), *pooled, balance=True, rescale=not recipe.staged)
