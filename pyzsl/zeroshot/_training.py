"""The training loop. A method is a recipe: which networks are updated, on which losses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from pyzsl._progress import track
from pyzsl.zeroshot import _losses
from pyzsl.zeroshot._batches import BATCH_SIZE, Draw, batches
from pyzsl.zeroshot._losses import Batch
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._peers import Peers
from pyzsl.zeroshot._preprocessing import Prepared

_WIDTH = 128


@dataclass(frozen=True)
class Recipe:
    name: str
    epochs: int
    least_steps: int  # so that a small training set is still learned
    most_steps: int | None  # a large one needs fewer epochs, though it gets at least three
    encoder_rate: float
    generator_rate: float
    weight_decay: float
    kl_weight: float  # β
    contrastive_weight: float  # of L_Y; this and its scale are for a space of _WIDTH dimensions
    scale: float
    negatives: int
    whitened: bool  # whether it keeps the whitening that suits prototypes
    # Whether classes are taken to be made of parts. The generator then reads the attributes too,
    # prototypes are nearly linear in them, and the seen classes are drawn to resemble all.
    compositional: bool


class Update(NamedTuple):
    """One optimiser's turn in each step. Adversarial methods take several turns."""

    optimizer: Optimizer
    loss: Callable[[Batch], Tensor]


def _faithfulness(model: GenerativeModel, recipe: Recipe, batch: Batch) -> Tensor:
    """L_Z + L_Y."""
    mean, log_var = model.encoder(batch.x)
    z = _losses.sample_latent(mean, log_var, batch.noise)
    # Distances and the reconstruction term grow with the width, and L_Y keeps in step.
    growth = batch.x.shape[1] / _WIDTH
    contrastive = _losses.contrastive(model.generator, batch, z, recipe.scale / growth)
    return (
        _losses.reconstruction(model.generator, batch, z)
        + recipe.kl_weight * _losses.kl_to_standard_normal(mean, log_var)
        + recipe.contrastive_weight * growth * contrastive
    )


def _updates(model: GenerativeModel, recipe: Recipe) -> list[Update]:
    groups = [
        {"params": model.encoder.parameters(), "lr": recipe.encoder_rate},
        {"params": model.generator.parameters(), "lr": recipe.generator_rate},
    ]
    optimizer = AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
    return [Update(optimizer, partial(_faithfulness, model, recipe))]


def step_count(recipe: Recipe, samples: int) -> int:
    epoch = ceil(samples / BATCH_SIZE)
    steps = max(recipe.epochs * epoch, recipe.least_steps)
    return steps if recipe.most_steps is None else min(steps, max(recipe.most_steps, 3 * epoch))


def train(
    prepared: Prepared,
    recipe: Recipe,
    latent_size: int,
    description: str,
    device: torch.device,
    peers: Peers,
    *,
    progress: bool,
) -> GenerativeModel:
    """Raises FloatingPointError if the loss stops being finite."""
    start = partial(GenerativeModel.starting_from, prepared, latent_size, recipe.compositional)
    model = peers.agree(start).to(device)
    classes = model.describe(prepared.task.attributes[prepared.task.seen])
    draw = Draw(recipe.negatives, recipe.compositional, latent_size)
    steps = step_count(recipe, len(prepared.points))
    updates = _updates(model, recipe)
    schedules = [
        OneCycleLR(
            optimizer,
            [group["lr"] for group in optimizer.param_groups],
            total_steps=max(steps, 20),  # its warm-up needs two steps
            pct_start=0.1,
            cycle_momentum=False,
        )
        for optimizer, _ in updates
    ]
    parts = islice(batches(prepared, classes, draw, peers), steps)
    for step, (batch, weight) in enumerate(track(parts, description, total=steps, show=progress)):
        for (optimizer, loss_of), schedule in zip(updates, schedules, strict=True):
            with torch.enable_grad():
                loss = weight * loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            loss = peers.add_up(
                loss, (p for group in optimizer.param_groups for p in group["params"])
            )
            if not loss.isfinite():
                raise FloatingPointError(f"training diverged: the loss is {loss:f} at step {step}")
            optimizer.step()
            schedule.step()
    model.zero_grad()
    return model.requires_grad_(False)
