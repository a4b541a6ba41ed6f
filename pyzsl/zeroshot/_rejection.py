"""None of these: how badly a sample's best classes redraw it."""

from math import inf, nan

import torch
from torch import Tensor

from pyzsl._core import FeatureSpace, as_rate, plain_torch
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._evidence import checked
from pyzsl.zeroshot._model import BATCH, GenerativeModel, Prototypes
from pyzsl.zeroshot._predictor import Predictor

# The best classes of each side that redraw a sample.
_REDRAWN = 3
_LEAST_DISTANCE = 1e-6


def by_prototypes(predictor: Predictor) -> bool:
    """Whether they redraw the samples: as they did the held-out ones, whatever the gate now is."""
    if predictor.evidence is None:
        return predictor.inference.gate == "prototypes"
    return bool(predictor.evidence.by_prototypes)


def _log_distance(missed: Tensor) -> Tensor:
    return missed.square().sum(-1).clamp(min=_LEAST_DISTANCE).log()


def _log_outside(model: GenerativeModel, features: Tensor) -> Tensor:
    """[N]: the part of each sample that the feature space leaves out, and so no class redraws.

    A blank image lies near the middle of that space, where some class is always near.
    """
    space = model.space
    if not isinstance(space, FeatureSpace) or len(space.inverse) == len(space.mean):
        return torch.zeros(len(features), dtype=torch.float32)
    centred = space.centred(features)
    return _log_distance(centred - centred @ space.projection @ space.inverse).cpu()


def _redrawn(predictor: Predictor, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """What each sample's redrawings as its `rows` [N, M] miss of it, and `_log_outside`."""
    model = Prototypes(predictor.model) if by_prototypes(predictor) else predictor.model
    distinct, places = rows.unique(return_inverse=True)
    with plain_torch(model.device):
        features, classes = model.features(x), predictor.encoded(distinct, model)
        points = model.space.for_inference(features)
        drawn = model.counterfactuals(
            model.latent(points)[:, None], classes[places.to(model.device)]
        )
        return (points[:, None] - drawn).cpu(), _log_outside(model, features)


def examined(predictor: Predictor, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """What their own classes' redrawings miss of samples [N, d], and the columns of `Evidence`."""
    blocks = zip(x.split(BATCH), labels[:, None].split(BATCH), strict=True)
    missed, outside = map(torch.cat, zip(*(_redrawn(predictor, *b) for b in blocks), strict=True))
    return missed[:, 0], torch.stack([_log_distance(missed[:, 0]), outside], 1)


def unknown_threshold(predictor: Predictor, false_rejection: float) -> float:
    return checked(predictor.evidence, predictor.classes.seen).threshold(as_rate(false_rejection))


def unknown_scores(predictor: Predictor, x: Tensor, out: GateOutput) -> Tensor:
    """[N], for samples that were gated as `out`, in any mode. NaN for one with NaN."""
    seen, adaptation = predictor.classes.seen, predictor.adaptation
    evidence = checked(predictor.evidence, seen)

    def scores(x: Tensor, lists: Tensor) -> Tensor:
        missed, outside = _redrawn(predictor, x, rows := lists.clamp(min=0))
        novelty = adaptation.of(adaptation.novelty, rows.flatten()).view_as(rows)
        distances = _log_distance(missed).masked_fill(lists < 0, inf)
        return evidence.score(distances, novelty.where(seen[rows], 1), outside)

    lists = torch.cat([out.seen_classes[:, :_REDRAWN], out.unseen_classes[:, :_REDRAWN]], 1)
    found = torch.cat([*map(scores, x.split(BATCH), lists.split(BATCH))])
    # Any other sample without a number is so large that the arithmetic overflowed.
    return found.nan_to_num(inf, inf).masked_fill(x.isnan().any(1), nan)
