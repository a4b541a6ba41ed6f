"""How far each class stands from where its attributes put it, since samples were added to it.

A class's mean is believed to lie near its redrawing, as firmly as `prior_samples` samples of its
own would show. New samples move it by their share of all the evidence (a normal-normal update).
"""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pyzsl._core import class_means
from pyzsl.zeroshot._model import BATCH, GenerativeModel, Prototypes

# Of one class, the samples on which its offset is solved for; and the classes solved together.
_SAMPLES, _CLASSES, _STEPS = 16, 256, 20
# Keeps an offset small in the directions that the generator ignores.
_PENALTY = 1e-4


def _kind(model: GenerativeModel) -> str:
    return "prototypes" if isinstance(model, Prototypes) else "generator"


@dataclass(frozen=True, eq=False)
class Adaptation:
    """Of the M classes that have moved. All is on the CPU."""

    rows: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))  # rising
    added: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.int64))  # samples
    # 1 for an unseen class, 0 for one that was trained on, and between for one of few samples.
    novelty: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.float32))
    # What such a class keeps of the margin, which no longer favours it, as a gate's prior.
    bonus: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.float32))
    # [M, width] each, to add to the classes as the generator, and the prototypes, read them.
    generator: Tensor | None = None
    prototypes: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def of(self, values: Tensor, rows: Tensor) -> Tensor:
        """The entries of a field for any classes: 0 for one that has not moved."""
        found = values.new_zeros(len(rows), *values.shape[1:])
        moved = torch.isin(rows, self.rows)
        found[moved] = values[torch.searchsorted(self.rows, rows[moved])]
        return found

    def offsets(self, model: GenerativeModel, rows: Tensor) -> Tensor | None:
        own = getattr(self, _kind(model))
        return None if own is None else self.of(own, rows).to(model.device)

    def encoded(self, model: GenerativeModel, attributes: Tensor, rows: Tensor) -> Tensor:
        """These rows of `attributes`, as `model` reads them."""
        classes, offsets = model.encode_classes(attributes[rows]), self.offsets(model, rows)
        return classes if offsets is None else classes + offsets

    def changed(self, rows: Tensor, **values: Tensor) -> Self:
        """With these entries, by field, for some classes."""
        every = torch.cat([self.rows, rows]).unique()
        places, fields = torch.searchsorted(every, rows), {"rows": every}
        for name, own in vars(self).items():
            new = values[name].cpu() if name in values else None
            if own is None and new is not None:
                own = new.new_zeros(len(self), new.shape[1])
            if name != "rows" and own is not None:
                own = self.of(own, every)
                fields[name] = own if new is None else own.index_copy(0, places, new.to(own.dtype))
        return replace(self, **fields)

    def only(self, kept: Tensor) -> Self:
        """For the classes of a mask."""
        fields = {name: own[kept[self.rows]] for name, own in self.saved().items()}
        return replace(self, **fields | {"rows": (kept.cumsum(0) - 1)[self.rows[kept[self.rows]]]})

    def saved(self) -> dict[str, Tensor]:
        return {name: own for name, own in vars(self).items() if own is not None and len(self)}


def labellers(model: GenerativeModel) -> dict[str, GenerativeModel]:
    """By their field in `Adaptation`. Both move, since `set_gate` can switch between them."""
    both = [model] if model.architecture.min_max else [model, Prototypes(model)]
    return {_kind(own): own for own in both}


def _solve(model: GenerativeModel, classes: Tensor, z: Tensor, shifts: Tensor) -> Tensor:
    """The change of `classes` [M, width] that shifts their redrawings of `z` [M, K, L] so."""
    wanted = model.counterfactuals(z, classes[:, None]) + shifts[:, None]
    change = torch.zeros_like(classes).requires_grad_()
    optimizer = torch.optim.LBFGS([change], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        missed = model.counterfactuals(z, (classes + change)[:, None]) - wanted
        value = missed.square().mean(1).sum() + _PENALTY * change.square().sum()
        value.backward(inputs=[change])
        return value.detach()

    optimizer.step(loss)
    return change.detach()


def moves(
    model: GenerativeModel, classes: Tensor, points: Tensor, labels: Tensor, shares: Tensor
) -> Tensor:
    """What brings each of `classes` by its share toward its samples. `labels` are their places."""
    z, own = model.latent(points), labels.to(model.device)
    parts = zip(points.split(BATCH), z.split(BATCH), own.split(BATCH), strict=True)
    missed = torch.cat([p - model.counterfactuals(s, classes[rows]) for p, s, rows in parts])
    shifts = (class_means(missed.cpu(), labels) * shares[:, None]).to(model.device)
    if isinstance(model, Prototypes):
        return shifts
    counts = torch.bincount(labels)
    turns = torch.arange(min(_SAMPLES, int(counts.max()))) % counts[:, None]
    z = z[labels.argsort(stable=True)[(counts.cumsum(0) - counts)[:, None] + turns].to(z.device)]
    blocks = zip(*(own.split(_CLASSES) for own in (classes, z, shifts)), strict=True)
    return torch.cat([_solve(model, *block) for block in blocks])


def scatter_of(missed: Tensor, labels: Tensor) -> Tensor:
    """Sums for `fit_prior_samples`, from what the redrawings miss of unseen classes' samples."""
    _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    means = class_means(missed, labels)
    within, between = (missed - means[labels]).square().sum(), means.square().sum()
    sums = within, len(labels) - len(counts), between, counts.reciprocal().sum(), len(counts)
    return torch.tensor(sums, dtype=torch.float64)


def fit_prior_samples(sums: Tensor, usual: float) -> float:
    """The variance of samples about their class, over that of classes about their redrawings."""
    within, freedom, between, reciprocals, classes = sums.tolist()
    if not (freedom and within):
        return usual
    of_samples = within / freedom
    of_classes = (between - of_samples * reciprocals) / classes
    return float(min(max(of_samples / max(of_classes, 1e-30), 0.01), 20.0))
