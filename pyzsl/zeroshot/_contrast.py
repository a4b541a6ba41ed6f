"""Why one class and not another: each attribute's share of the gap in counterfactual distance."""

from collections import defaultdict
from dataclasses import dataclass
from math import nan

import torch
from torch import Tensor

from pyzsl._core import ClassEmbedding, Classes, Name, plain_torch
from pyzsl.zeroshot._model import BATCH, GenerativeModel
from pyzsl.zeroshot._predictor import Predictor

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
        parts: those of `attributes` that are parts of a class. Their differences are counts.
    """

    label: Name
    rival: Name
    attributes: tuple[str, ...]
    weights: tuple[float, ...]
    differences: tuple[float, ...]
    gap: float
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        reasons: dict[str, list[str]] = {"because": [], "although": []}
        for name, weight, change in zip(
            self.attributes, self.weights, self.differences, strict=True
        ):
            how = "is higher" if change > 0 else "is lower" if change < 0 else "differs"
            if name in self.parts:
                how = "is there" if change > 0 else "is absent" if change < 0 else "is placed so"
            reasons["because" if weight > 0 else "although"].append(f"{name} {how} ({weight:+.3g})")
        clauses = [f"{word} {', '.join(own)}" for word, own in reasons.items() if own]
        return ", ".join([f"{self.label}, not {self.rival}", *clauses])


def distances(
    model: GenerativeModel,
    points: Tensor,
    z: Tensor,
    scaled: Tensor,
    residuals: Tensor | None = None,
    offsets: Tensor | float = 0,
) -> Tensor:
    """[N], from each point to its counterfactual in a class of its own."""
    classes = model.encode_scaled(scaled, residuals) + offsets
    return (model.counterfactuals(z, classes) - points).square().sum(-1)


def attribute_weights(
    model: GenerativeModel,
    x: Tensor,
    own: Tensor,
    rival: Tensor,
    *,
    by_unit: bool = False,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """[N, A] integrated gradients of the distance from attributes `own` to `rival`, and the gap.

    Each is a mean gradient times the way. With `by_unit` it is only that gradient.

    The way is straight in the scaled attributes, since the scaling has no gradient at 0. The
    classes' residuals, and their `offsets` [2, N, width], blend along it, so each attribute answers
    for its share of the way.
    """
    with plain_torch(model.device):
        points, z = model.encode(x.clone())
        start, end = (model.embedding.scaled(a.to(model.device)) for a in (own, rival))
        first, last = map(model.embedding.residuals_of, (start, end))
        near, far = (torch.zeros(2, 1, 1) if offsets is None else offsets).to(points)
        way, total, blend = end - start, torch.zeros_like(start), None
        toward = way / way.square().sum(1, keepdim=True).clamp(min=1e-300)
        for step in range(_STEPS):
            with torch.enable_grad():
                between = start.lerp(end, (step + 0.5) / _STEPS).requires_grad_()
                done = ((between - start) * toward).sum(1)[:, None].float()
                if first is not None and last is not None:
                    blend = first.lerp(last, done)
                distance = distances(model, points, z, between, blend, near.lerp(far, done)).sum()
                total += torch.autograd.grad(distance, between)[0]
        gap = distances(model, points, z, end, None, far)
        gap -= distances(model, points, z, start, None, near)
        if by_unit and isinstance(model.embedding, ClassEmbedding):  # whose scaling is then plain
            way = 1 / model.embedding.divisor
        elif by_unit:
            way = torch.ones_like(way)
        return (total * way / _STEPS).float().cpu(), gap.cpu()


def _of_parts(
    model: GenerativeModel,
    classes: Classes,
    gradient: Tensor,
    gap: Tensor,
    own: int,
    rival: int,
    n: int,
) -> Contrast:
    """An embedding is a sum over a class's parts and attributes, so the gap is one too."""
    assert model.learned is not None
    assert classes.parts is not None
    columns = classes.columns or [f"attribute {i}" for i in range(classes.described.shape[1])]
    weights, changes = defaultdict[str, float](float), defaultdict[str, float](float)
    for row, sign in [(own, -1), (rival, 1)]:
        attributes = classes.described[row]
        names, terms = model.learned.terms(attributes, classes.parts[row])
        values = [*attributes.tolist(), *[1] * len(names)]
        for name, term, value in zip([*columns, *names], terms @ gradient, values, strict=True):
            weights[name] += sign * float(term)
            changes[name] -= sign * value
    best = sorted(filter(weights.get, weights), key=lambda name: -abs(weights[name]))[:n]
    label, other = classes.labels(torch.tensor([own, rival])).tolist()
    return Contrast(
        label=label,
        rival=other,
        attributes=tuple(best),
        weights=tuple(weights[name] for name in best),
        differences=tuple(nan if columns.count(name) > 1 else changes[name] for name in best),
        gap=float(gap),
        parts=tuple(name for name in best if name not in columns),
    )


def contrasts(
    predictor: Predictor, classes: Classes, x: Tensor, own: Tensor, rival: Tensor, n: int
) -> list[Contrast]:
    """`own` and `rival` are rows, and `classes` names them. Attributes of one name count as one."""
    model = predictor.labeller

    def weighed(rows: slice) -> tuple[Tensor, Tensor]:
        pair = torch.stack([own[rows], rival[rows]])
        offsets = predictor.adaptation.offsets(model, pair.flatten())
        return attribute_weights(
            model,
            x[rows],
            *classes.attributes[pair],
            by_unit=classes.parts is not None,
            offsets=None if offsets is None else offsets.unflatten(0, pair.shape),
        )

    if classes.parts is not None:
        parts = zip(*weighed(slice(None)), own.tolist(), rival.tolist(), strict=True)
        return [_of_parts(model, classes, *row, n) for row in parts]
    columns = classes.columns or [f"attribute {i}" for i in range(classes.attributes.shape[1])]
    places = {name: place for place, name in enumerate(dict.fromkeys(columns))}
    names, groups = list(places), torch.tensor([places[name] for name in columns])
    labels, found = classes.labels(torch.stack([own, rival], dim=1)).tolist(), []

    def grouped(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), len(names)).index_add_(1, groups, values)

    for start in range(0, len(x), BATCH):
        rows = slice(start, start + BATCH)
        pair = classes.attributes[own[rows]], classes.attributes[rival[rows]]
        weights, gaps = weighed(rows)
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
