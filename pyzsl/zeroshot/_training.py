"""The training loop. A method is a recipe: which networks are updated, on which losses."""

from collections.abc import Callable, Iterator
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
from pyzsl.zeroshot._losses import Batch
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._preprocessing import Prepared

_BATCH_SIZE = 128
# Half of a sample's negatives are drawn from this many classes nearest to its own.
_NEIGHBOURS = 30
_WIDTH = 128


@dataclass(frozen=True)
class Recipe:
    name: str
    epochs: int
    least_steps: int  # so that a small training set is still learned
    encoder_rate: float
    generator_rate: float
    weight_decay: float
    kl_weight: float  # β
    contrastive_weight: float  # of L_Y; this and its scale are for a space of _WIDTH dimensions
    scale: float
    negatives: int
    whitened: bool  # whether it keeps the whitening that suits prototypes


class Update(NamedTuple):
    """One optimiser's turn in each step. Adversarial methods take several turns."""

    optimizer: Optimizer
    loss: Callable[[Batch], Tensor]


def _faithfulness(model: GenerativeModel, recipe: Recipe, batch: Batch) -> Tensor:
    """L_Z + L_Y."""
    mean, log_var = model.encoder(batch.x)
    z = _losses.sample_latent(mean, log_var)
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


def _batches(prepared: Prepared, negatives: int, device: torch.device) -> Iterator[Batch]:
    labels, classes = prepared.task.seen_labels, prepared.prototypes[prepared.task.seen]
    nearest = min(_NEIGHBOURS + 1, len(classes))
    neighbours = torch.cat(
        [torch.cdist(c, classes).topk(nearest, largest=False).indices for c in classes.split(256)]
    )

    def draw(own: Tensor) -> Tensor | None:
        if len(classes) <= negatives:
            return None
        shape = len(own), negatives // 2
        near = neighbours[own[:, None], torch.randint(1, nearest, shape)]
        return torch.cat([near, torch.randint(len(classes), shape)], dim=1).to(device)

    placed = classes.to(device)
    while True:
        for rows in torch.randperm(len(labels)).tensor_split(ceil(len(labels) / _BATCH_SIZE)):
            x, own = prepared.points[rows], labels[rows]
            yield Batch(x.to(device), own.to(device), placed, draw(own))


def train(
    prepared: Prepared,
    recipe: Recipe,
    latent_size: int,
    description: str,
    device: torch.device,
    *,
    progress: bool,
) -> GenerativeModel:
    """Raises FloatingPointError if the loss stops being finite."""
    model = GenerativeModel.starting_from(prepared, latent_size).to(device)
    steps = max(recipe.epochs * ceil(len(prepared.points) / _BATCH_SIZE), recipe.least_steps)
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
    batches = islice(_batches(prepared, recipe.negatives, device), steps)
    for step, batch in enumerate(track(batches, description, total=steps, show=progress)):
        for (optimizer, loss_of), schedule in zip(updates, schedules, strict=True):
            with torch.enable_grad():
                loss = loss_of(batch)
            if not loss.isfinite():
                raise FloatingPointError(f"training diverged: the loss is {loss:f} at step {step}")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return model.requires_grad_(False)
