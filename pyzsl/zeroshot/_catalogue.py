"""Changes to a trained model's classes. Each gives a new predictor, whose margin has followed."""

from dataclasses import replace

import torch
from torch import Tensor

from pyzsl._core import Classes, plain_torch, seeded
from pyzsl.zeroshot._adaptation import labellers, moves
from pyzsl.zeroshot._calibration import Anchor, fit_calibration
from pyzsl.zeroshot._classifiers import Real
from pyzsl.zeroshot._evidence import Evidence
from pyzsl.zeroshot._model import BATCH, GenerativeModel
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._rejection import by_prototypes, examined

# Taken for each seen class of a model that was saved without its numbers of samples.
_USUAL_SAMPLES = 20


def _anchor(predictor: Predictor) -> Anchor:
    """Its samples are generated, so that a saved model holds none of the user's."""
    model, classes, latents = predictor.labeller, predictor.classes, predictor.latents
    if predictor.anchor is not None:
        return predictor.anchor.completed(classes.seen)
    seen, turns = classes.seen.nonzero()[:, 0], torch.arange(predictor.probes)
    with plain_torch(model.device), seeded("probes"):
        rows = seen[torch.randperm(len(seen))[turns % len(seen)]]
        z = latents[torch.randint(len(latents), turns.shape)].to(model.device)
        points = model.counterfactuals(z, predictor.encoded(rows))
        noise = torch.randn(points.shape, dtype=torch.float32).to(model.device)
        points += model.architecture.noise * noise
    margin = torch.tensor(predictor.calibration.margin, dtype=torch.float64)
    sides = torch.tensor([len(seen), len(classes) - len(seen)])
    log_odds = predictor.gate_points(points).log_odds
    return Anchor(margin, torch.tensor(len(classes)), points.cpu(), log_odds, sides, rows)


def _followed(predictor: Predictor, anchor: Anchor) -> Predictor:
    """The margin depends on the classes that there now are, however many calls brought them."""
    out = predictor.gate_points(anchor.points[: predictor.probes].to(predictor.device))
    calibration = predictor.calibration
    margin = anchor.margin_after(out, predictor.classes.seen, calibration.shift)
    return predictor.with_calibration(calibration.with_margin(margin), anchor)


def training_samples(predictor: Predictor) -> Tensor:
    """[C]"""
    if predictor.trained is not None:
        return predictor.trained
    return _USUAL_SAMPLES * predictor.classes.seen


def _weight(predictor: Predictor, rows: Tensor) -> Tensor:
    """Of what places these classes, in samples: their attributes' worth, and their own number."""
    own = predictor.adaptation
    samples = training_samples(predictor)[rows] + own.of(own.added, rows)
    return (predictor.calibration.prior_samples + samples).float()


def extended(predictor: Predictor, classes: Classes) -> Predictor:
    anchor = _anchor(predictor)
    return _followed(predictor.with_classes(classes), anchor)


def with_samples(predictor: Predictor, x: Tensor, labels: Tensor) -> Predictor:
    """Their classes move toward them, and become seen."""
    anchor, own, classes = _anchor(predictor), predictor.adaptation, predictor.classes
    rows, places, counts = labels.unique(return_inverse=True, return_counts=True)
    total, trained = _weight(predictor, rows) + counts, training_samples(predictor)
    with plain_torch(predictor.device):
        points = torch.cat([*map(predictor.points, x.split(BATCH))])
        offsets = {}
        for kind, model in labellers(predictor.model).items():
            change = moves(model, predictor.encoded(rows, model), points, places, counts / total)
            earlier = own.offsets(model, rows)
            offsets[kind] = change if earlier is None else earlier + change
    if not all(offset.isfinite().all() for offset in offsets.values()):
        raise ValueError("features holds numbers that are far larger than those of training")
    novelty = (predictor.calibration.prior_samples / total).where(trained[rows] == 0, 0)
    margin = predictor.calibration.margin if predictor.inference.by_distance else 0
    added = own.of(own.added, rows) + counts
    other = predictor.rebuilt(
        samples=Real(points.cpu(), labels),
        classes=replace(classes, seen=classes.seen.index_fill(0, rows, True)),
        trained=trained,
        adaptation=own.changed(
            rows, added=added, novelty=novelty, bonus=margin * novelty, **offsets
        ),
    )
    return _followed(other, anchor)


def _by_attributes(model: GenerativeModel, attributes: Tensor) -> Tensor:
    """Classes as `model` would read them, had they no samples."""
    scaled = model.embedding.scaled(attributes.to(model.device))
    return model.encode_scaled(scaled, scaled.new_zeros((), dtype=torch.float32))


def updated(predictor: Predictor, classes: Classes) -> Predictor:
    """A class follows its new attributes as far as they, and not its samples, had placed it."""
    old, own = predictor.classes, predictor.adaptation
    anchor, is_changed = _anchor(predictor), (classes.attributes != old.attributes).any(1)
    if len(rows := (is_changed & old.seen).nonzero()[:, 0]):
        shares = predictor.calibration.prior_samples / _weight(predictor, rows)
        offsets, new = {}, classes.attributes[rows]
        with plain_torch(predictor.device):
            for kind, model in labellers(predictor.model).items():
                way = _by_attributes(model, new) - _by_attributes(model, old.attributes[rows])
                place = predictor.encoded(rows, model) + shares[:, None].to(way.device) * way
                offsets[kind] = place - model.encode_classes(new)
        own = own.changed(rows, **offsets)
    return _followed(predictor.rebuilt(classes=classes, adaptation=own), anchor)


def without(predictor: Predictor, rows: Tensor) -> Predictor:
    classes = predictor.classes
    kept = torch.ones_like(classes.seen).index_fill(0, rows, False)
    if kept.sum() < 2 or not classes.seen[kept].any():
        raise ValueError("a model must keep two classes, of which at least one is seen")
    anchor = _anchor(predictor).only(kept)
    other = predictor.rebuilt(
        kept=kept,
        classes=classes.only(kept),
        trained=training_samples(predictor)[kept],
        adaptation=predictor.adaptation.only(kept),
    )
    return _followed(other, anchor)


def calibrated(predictor: Predictor, x: Tensor, labels: Tensor) -> Predictor:
    seen, start, out = predictor.classes.seen, predictor.calibration, predictor.gate(x)
    rescale, own = predictor.inference.by_distance, predictor.adaptation
    fitted, _ = fit_calibration(
        start, out, labels, seen, unseen=int((~seen).sum()), rescale=rescale
    )
    evidence = Evidence.of(
        examined(predictor, x, labels)[1], seen[labels], by_prototypes(predictor)
    )
    evidence = evidence.over(predictor.evidence)
    if not own.bonus.any():
        return predictor.with_calibration(fitted, evidence=evidence)
    own = replace(own, bonus=own.bonus * fitted.scale / start.scale)
    return replace(predictor, calibration=fitted, anchor=None, evidence=evidence, adaptation=own)
