"""Chooses a recipe and a calibration on held-out classes, then trains on all of them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from pyzsl._core.checkpoint import State
from pyzsl._core.lazy import lazy
from pyzsl._core.loop import Context, Losses
from pyzsl._core.random import seeded
from pyzsl.metrics.gzsl import Outcome, ausuc
from pyzsl.nn import k_means, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot import _classifiers
from pyzsl.zeroshot._calibration import SAFE_GATE_SCALE, USUAL_SCALE, Calibration
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._classifiers import Real
from pyzsl.zeroshot._holdout import Fold, Task, make_folds
from pyzsl.zeroshot._margin import ceiling, ceiling_rows
from pyzsl.zeroshot._model import Architecture, GenerativeModel
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._preprocessing import (
    Prepared,
    Preparer,
    Settings,
    clearly_beats,
    deciding_folds,
    search,
)
from pyzsl.zeroshot._recipe import Recipe
from pyzsl.zeroshot._staged import StagedPredictor
from pyzsl.zeroshot._training import Monitor, train
from pyzsl.zeroshot._validation import Validation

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
        self._preparer = cache(Preparer)

    @lazy
    def _folds(self) -> list[Fold]:
        return make_folds(self._task, self._context.seed)

    @lazy
    def _settings(self) -> Settings:
        context, given = self._context, (self._task, self._folds, self._preparer)

        def choose() -> State:
            found = context.peers.agree(lambda: search(*given, progress=context.progress))
            return State({}, asdict(found))

        return Settings(**context.checkpoint.stage("Preprocessing", choose).notes)

    def _suited(self, recipe: Recipe) -> Settings | None:
        if recipe.space == "min-max":
            return None
        settings = self._settings
        if recipe.space == "components":
            settings = replace(settings, shrinkage=1.0, width=Settings.width)
        if recipe.compositional:
            settings = replace(settings, sharpness=0.01, ridge=Settings.ridge, residuals=False)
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

    def _select(self, recipes: Mapping[str, Recipe]) -> tuple[str, Validation]:
        """Chooses on the first fold, and calibrates on all. A win on few classes must repeat."""
        default, folds = next(iter(recipes)), self._folds
        if recipes[default].gate == "classifier":
            strides = (max(1, len(fold.x) // _COSTLY_SAMPLES) for fold in folds)
            folds = [
                Fold(fold.task, fold.x[::stride], fold.labels[::stride])
                for fold, stride in zip(folds, strides, strict=True)
            ]

        @cache
        def trial(name: str, number: int) -> GateOutput:
            title = f"Trying the {name} recipe"
            title += f", fold {number + 1} of {len(folds)}" if number else ""
            return self._trial(title, folds[number], recipes[name])

        def outcome(name: str, count: int) -> Outcome:
            some = enumerate(folds[:count])
            return Outcome.pooled(
                [outcome_of(trial(name, n), f.labels, f.task.seen) for n, f in some]
            )

        best = max(recipes, key=lambda name: ausuc(outcome(name, 1)))
        counts = 1, len(deciding_folds(folds))
        if not all(clearly_beats(outcome(best, n), outcome(default, n)) for n in counts):
            best = default
        outs, recipe = [trial(best, number) for number in range(len(folds))], recipes[best]
        start = replace(_usual(recipe), scale=Calibration.scale)
        return best, Validation.of(folds, outs, start, rescale=not recipe.staged)

    def _sparing(self, predictor: Predictor) -> Predictor:
        """With a margin that leaves the training samples on their own side."""
        x = ceiling_rows(self._task.x, 4 * predictor.probes)
        out = self._context.peers.agree(lambda: predictor.gate(x))
        most = ceiling(out.log_odds.numpy(), int(self._task.seen.sum()))
        fitted = predictor.calibration
        return replace(predictor, calibration=fitted.with_margin(min(fitted.margin, most)))

    def fit(self, recipes: Mapping[str, Recipe], watch: Watch | None = None) -> Fitted:
        name, calibration, validation = next(iter(recipes)), Calibration(), None
        if recipes[name].calibrated and self._folds:
            name, validation = self._select(recipes)
            calibration = validation.calibration_for(self._task)
        elif recipes[name].calibrated:
            calibration = _usual(recipes[name])
            warnings.warn(
                "too few classes or samples to hold some out: the model has default settings, and "
                "its margin and probabilities are not fitted. `calibrate` can fit those two.",
                stacklevel=4,
            )
        recipe = recipes[name]
        predictor, history = self._run("Training", self._task, self._classes, recipe, watch)
        settings = self._suited(recipe)
        record = {
            "preprocessing": settings and asdict(settings),
            "recipe": {"name": name, **asdict(recipe)},
            "held_out": validation and validation.scores,
        }
        if validation is not None:
            kept = validation.outcome._asdict() | {"margin": np.array(validation.margin)}
            predictor = replace(predictor, held_out={n: torch.tensor(a) for n, a in kept.items()})
        predictor = replace(predictor, calibration=calibration)
        return Fitted(self._sparing(predictor) if recipe.calibrated else predictor, record, history)


def _usual(recipe: Recipe) -> Calibration:
    """Before any evidence. A classifier's logits need no other temperature."""
    if recipe.staged:
        return Calibration()
    return Calibration(
        SAFE_GATE_SCALE,
        slope=USUAL_SCALE / SAFE_GATE_SCALE,
        seen_scale=USUAL_SCALE,
        unseen_scale=USUAL_SCALE,
    )
