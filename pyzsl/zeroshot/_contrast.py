"""Why one class and not another: each attribute's share of the gap in counterfactual distance."""

from dataclasses import dataclass
from math import nan

import torch
from torch import Tensor

from pyzsl._core import Classes, Name, plain_torch
from pyzsl.zeroshot._model import BATCH, GenerativeModel

# Points on the way between two classes.
_STEPS = 32


@dataclass(frozen=True, kw_only=True)
class Contrast:
    """Why a sample is `label` and not `rival`. `str` puts it in words.

    Attributes:
        attributes: the names of those that matter most, strongest first.
        weights: their shares of `gap`. A positive one speaks for `label`.
        differences: their values in `label`, less those in `rival`. NaN for a description.
        gap: how much nearer the sample lies to its counterfactual in `label`. The weights of all
            attributes add up to it, but for a few percent.
    """

    label: Name
    rival: Name
    attributes: tuple[str, ...]
    weights: tuple[float, ...]
    differences: tuple[float, ...]
    gap: float

    def __str__(self) -> str:
        reasons: dict[str, list[str]] = {"because": [], "although": []}
        for name, weight, change in zip(
            self.attributes, self.weights, self.differences, strict=True
        ):
            how = "is higher" if change > 0 else "is lower" if change < 0 else "differs"
            reasons["because" if weight > 0 else "although"].append(f"{name} {how} ({weight:+.3g})")
        clauses = [f"{word} {', '.join(own)}" for word, own in reasons.items() if own]
        return ", ".join([f"{self.label}, not {self.rival}", *clauses])


def distances(
    model: GenerativeModel,
    points: Tensor,
    z: Tensor,
    scaled: Tensor,
    residuals: Tensor | None = None,
) -> Tensor:
    """[N], from each point to its counterfactual in a class of its own."""
    classes = model.encode_scaled(scaled, residuals)
    return (model.counterfactuals(z, classes) - points).square().sum(-1)


def attribute_weights(
    model: GenerativeModel, x: Tensor, own: Tensor, rival: Tensor
) -> tuple[Tensor, Tensor]:
    """[N, A] integrated gradients of the distance from attributes `own` to `rival`, and the gap.

    The way is straight in the scaled attributes, since the scaling has no gradient at 0. The
    classes' residuals blend along it, so each attribute answers for its share of the way.
    """
    with plain_torch(model.device):
        points, z = model.encode(x.clone())
        start, end = (model.embedding.scaled(a.to(model.device)) for a in (own, rival))
        first, last = map(model.embedding.residuals_of, (start, end))
        way, total, blend = end - start, torch.zeros_like(start), None
        toward = way / way.square().sum(1, keepdim=True).clamp(min=1e-300)
        for step in range(_STEPS):
            with torch.enable_grad():
                between = start.lerp(end, (step + 0.5) / _STEPS).requires_grad_()
                if first is not None and last is not None:
                    blend = first.lerp(last, ((between - start) * toward).sum(1)[:, None].float())
                distance = distances(model, points, z, between, blend).sum()
                total += torch.autograd.grad(distance, between)[0]
        gap = distances(model, points, z, end) - distances(model, points, z, start)
        return (total * way / _STEPS).float().cpu(), gap.cpu()


def contrasts(
    model: GenerativeModel, classes: Classes, x: Tensor, own: Tensor, rival: Tensor, n: int
) -> list[Contrast]:
    """`own` and `rival` are rows. Attributes of one name count as one."""
    columns = classes.columns or [f"attribute {i}" for i in range(classes.attributes.shape[1])]
    places = {name: place for place, name in enumerate(dict.fromkeys(columns))}
    names, groups = list(places), torch.tensor([places[name] for name in columns])
    labels, found = classes.labels(torch.stack([own, rival], dim=1)).tolist(), []

    def grouped(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), len(names)).index_add_(1, groups, values)

    for start in range(0, len(x), BATCH):
        rows = slice(start, start + BATCH)
        pair = classes.attributes[own[rows]], classes.attributes[rival[rows]]
        weights, gaps = attribute_weights(model, x[rows], *pair)
        changes = grouped(pair[0] - pair[1]).masked_fill(groups.bincount() > 1, nan)
        weights = grouped(weights)
        best = weights.abs().argsort(dim=1, descending=True, stable=True)[:, :n]
        for (label, other), order, weight, change, gap in zip(
            labels[rows], best, weights, changes, gaps.tolist(), strict=True
        ):
            order = order[weight[order] != 0]
            found.append(
                Contrast(
                    label=label,
                    rival=other,
                    attributes=tuple(names[place] for place in order.tolist()),
                    weights=tuple(weight[order].tolist()),
                    differences=tuple(change[order].tolist()),
                    gap=gap,
                )
            )
    return found
