"""Chooses a recipe and a calibration on held-out classes, then trains on all of them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl.metrics._gzsl import ausuc, scores
from pyzsl.nn._index import k_means
from pyzsl.nn._outputs import concatenate, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._calibration import Calibration, fit_calibration, rescaled
from pyzsl.zeroshot._holdout import Fold, Task, make_folds
from pyzsl.zeroshot._model import GenerativeModel, full_precision
from pyzsl.zeroshot._peers import Peers
from pyzsl.zeroshot._preprocessing import Prepared, Preparer, Settings, clearly_beats, search
from pyzsl.zeroshot._training import Recipe, train

# Features of a pretrained network have had most nuisance removed, and few classes are there to
# learn from: the generator does best when it stays near the prototypes.
_GENTLE = Recipe(
    name="gentle",
    epochs=8,
    least_steps=100,
    most_steps=2000,
    encoder_rate=1e-3,
    generator_rate=2e-4,
    weight_decay=0.0,
    kl_weight=1.0,
    contrastive_weight=300.0,
    scale=0.02,
    negatives=64,
    whitened=True,
    compositional=False,
)
# In pixels, style changes how a class looks. The latent models it, so it is not whitened away.
_FREE = Recipe(
    name="free",
    epochs=30,
    least_steps=400,
    most_steps=5000,
    encoder_rate=5e-3,
    generator_rate=5e-3,
    weight_decay=0.1,
    kl_weight=0.25,
    contrastive_weight=100.0,
    scale=0.1,
    negatives=32,
    whitened=False,
    compositional=True,
)

# The typical latents that a model keeps for its shortlists, and the samples they are found among.
_LATENT_CENTRES, _LATENT_EXAMPLES = 16, 4096


class Options(NamedTuple):
    seed: int
    epochs: int | None
    latent_size: int
    k: int
    progress: bool
    device: torch.device
    peers: Peers

    def train(
        self, prepare: Preparer, settings: Settings, recipe: Recipe, description: str
    ) -> GenerativeModel:
        prepared = Prepared(prepare.task, *self.peers.agree(lambda: prepare(settings)[1:]))
        return train(
            prepared,
            recipe,
            self.latent_size,
            description,
            self.device,
            self.peers,
            progress=self.progress,
        )


class Fitted(NamedTuple):
    model: GenerativeModel
    calibration: Calibration
    latents: Tensor
    record: dict[str, Any]  # what was chosen, and how it did on the held-out classes


@contextmanager
def plain_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch and sets aside the caller's random state, autocast and gradient mode.

    Every random number is drawn on the CPU, whatever the device.
    """
    with (
        torch.random.fork_rng(devices=[]),
        full_precision(device),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(seed)
        yield


def fit(task: Task, options: Options) -> Fitted:
    recipes = [
        recipe
        if options.epochs is None
        else replace(recipe, epochs=options.epochs, least_steps=0, most_steps=None)
        for recipe in (_GENTLE, _FREE)
    ]
    if folds := make_folds(task, options.seed):
        settings, recipe, outs = _select(folds, recipes, options)
        calibration, held_out = _calibrate(folds, outs)
    else:
        warnings.warn(
            "too few classes or samples to hold some out: the model has default settings, no "
            "margin and uncalibrated probabilities. `calibrate` can fit the last two.",
            stacklevel=3,
        )
        settings, recipe, calibration, held_out = Settings(), recipes[0], Calibration(), None
    settings = _suited(settings, recipe)
    model = options.train(Preparer(task), settings, recipe, "Training")
    record = {"preprocessing": asdict(settings), "recipe": asdict(recipe), "held_out": held_out}
    examples = task.x[torch.randperm(len(task.x))[:_LATENT_EXAMPLES]]
    latents = k_means(model.encode(examples)[1].cpu(), _LATENT_CENTRES)
    return Fitted(model, calibration, latents, record)


def _suited(settings: Settings, recipe: Recipe) -> Settings:
    if not recipe.whitened:
        settings = replace(settings, shrinkage=1.0, width=Settings.width)
    if recipe.compositional:
        settings = replace(settings, sharpness=0.01, ridge=Settings.ridge)
    return settings


def _select(
    folds: list[Fold], recipes: list[Recipe], options: Options
) -> tuple[Settings, Recipe, list[GateOutput]]:
    """Chooses on the first fold, and gates every fold's samples at the default scale."""
    first, prepare = folds[0], Preparer(folds[0].task)
    settings = options.peers.agree(lambda: search(prepare, first, progress=options.progress))

    def trial(prepare: Preparer, fold: Fold, recipe: Recipe, description: str) -> GateOutput:
        # Only a large training set meets this limit, and there a trial need not run as long.
        recipe = replace(recipe, most_steps=recipe.most_steps and recipe.most_steps // 2)
        model = options.train(prepare, _suited(settings, recipe), recipe, description)
        gate = model.build_gate(fold.task.attributes, fold.task.seen, options.k)
        gate.scale = Calibration.scale
        return options.peers.agree(lambda: model.run(gate, fold.x))

    def merit(recipe: Recipe) -> float:
        return ausuc(outcome_of(outs[recipe], first.labels, first.task.seen))

    outs = {r: trial(prepare, first, r, f"Trying the {r.name} recipe") for r in recipes}
    best = max(recipes, key=merit)
    if not clearly_beats(merit(best), merit(recipes[0])):
        best = recipes[0]
    others = [
        trial(Preparer(fold.task), fold, best, f"Calibrating, fold {number} of {len(folds)}")
        for number, fold in enumerate(folds[1:], start=2)
    ]
    return settings, best, [outs[best], *others]


def _calibrate(folds: list[Fold], outs: list[GateOutput]) -> tuple[Calibration, dict[str, Any]]:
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
    out, truth, seen = (
        concatenate(shifted),
        torch.cat(labels),
        torch.cat([f.task.seen for f in folds]),
    )
    fitted = fit_calibration(Calibration(), out, truth, seen, balance=True)
    outcome = outcome_of(rescaled(out, fitted.scale / Calibration.scale), truth, seen)
    return fitted, scores(outcome, fitted.margin)
