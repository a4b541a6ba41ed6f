"""Inference in two stages: a gate picks the side, and a classifier the class.

In GCM-CF's own gate each sample gets a classifier, which learns the seen classes from real features
and the unseen ones from that sample's counterfactuals. Both of its forms give [N, C] logits.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from pyzsl._core import Classes, Encoders, Sizes, class_means, plain_torch, seeded, storage
from pyzsl._runtime.lazy import lazy
from pyzsl.metrics.sides import fit_separation
from pyzsl.nn import concatenate
from pyzsl.ops import GateOutput, pick_side, topk_gate
from pyzsl.zeroshot import _classifiers
from pyzsl.zeroshot._adaptation import Adaptation
from pyzsl.zeroshot._calibration import Anchor, Calibration
from pyzsl.zeroshot._classifiers import Encoded, Layers, Real, fit_softmax, synthesise
from pyzsl.zeroshot._config import Inference
from pyzsl.zeroshot._evidence import Evidence
from pyzsl.zeroshot._model import Architecture, GenerativeModel
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor

# The lists give the probabilities, so they stay this long when the gate's K is 1.
LEAST_LISTED = 10
# Of the covariance, toward a multiple of the identity.
_SHRINKAGE = 0.5
# Samples whose counterfactuals show how far those scatter, and the most that are drawn for each.
_PROBES, _PROBE_DRAWS = 16, 512
# Counterfactuals that exist at once.
_PAIRS = 4096


class SoftmaxGate:
    """As published: a softmax classifier is trained from scratch for every sample."""

    def __init__(
        self,
        model: GenerativeModel,
        real: Real,
        encoded: Encoded,
        seen: Tensor,
        inference: Inference,
    ) -> None:
        unseen = (~seen).nonzero()[:, 0]
        self._model, self._how = model, replace(inference, classifier_epochs=inference.gate_epochs)
        self._classes, self._count = encoded(unseen), len(seen)
        self._points = real.points.to(model.device)
        labels = torch.cat([real.labels, unseen.repeat_interleave(inference.synthetic)])
        self._labels = labels.to(model.device)

    def __call__(self, points: Tensor) -> Tensor:
        logits = torch.empty(len(points), self._count, dtype=torch.float32)
        for row, point in enumerate(points):
            # The same draws for every sample, so that its answer does not depend on the others.
            with seeded("gate"):
                fake = synthesise(self._model, self._classes, self._how.synthetic, point)
                inputs = torch.cat([self._points, fake])
                layer = fit_softmax(inputs, self._labels, self._count, self._how)
            logits[row] = layer(point).cpu()
        return logits


class DiscriminantGate:
    """Linear discriminant analysis of the same training set, which needs no iteration.

    An unseen class's mean is the sample's likeliest counterfactual. The scatter about it is taken
    to be the same for all samples, so the pooled covariance is factorised once.
    """

    def __init__(
        self,
        model: GenerativeModel,
        real: Real,
        encoded: Encoded,
        seen: Tensor,
        inference: Inference,
    ) -> None:
        self._model, self._seen, self._classes = (
            model,
            seen,
            encoded((~seen).nonzero()[:, 0]),
        )
        labels = (seen.cumsum(0) - 1)[real.labels]
        means = class_means(real.points, labels)
        residual, fakes = real.points - means[labels], inference.synthetic * len(self._classes)
        scatter = (residual.T @ residual).double() + fakes * self._scatter(real.points)
        covariance = scatter / (len(labels) + fakes)
        identity = torch.eye(len(covariance), dtype=torch.float64)
        covariance = covariance.lerp(identity * (covariance.diagonal().mean() + 1e-12), _SHRINKAGE)
        root = torch.linalg.cholesky(covariance)
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).T.float()
        self._whitening = whitening.to(model.device)
        self._means = (means @ whitening).to(model.device)
        counts = torch.bincount(real.labels, minlength=len(seen)).where(seen, inference.synthetic)
        self._log_prior = counts.float().log()

    def _scatter(self, points: Tensor) -> Tensor:
        """The covariance of one sample's counterfactuals in one class."""
        model, residuals = self._model, []
        with seeded("scatter"):
            for point in points[torch.randperm(len(points))[:_PROBES]].to(model.device):
                chosen = torch.randperm(len(self._classes))[: _PROBE_DRAWS // 2]
                classes = self._classes[chosen.to(model.device)]
                count = _PROBE_DRAWS // len(classes)
                drawn = synthesise(model, classes, count, point).unflatten(0, (-1, count))
                centred = (drawn - drawn.mean(1, keepdim=True)) * (count / (count - 1)) ** 0.5
                residuals.append(centred.flatten(0, 1).cpu())
        residual = torch.cat(residuals).double()
        return residual.T @ residual / len(residual)

    def _logits(self, points: Tensor) -> Tensor:
        model, classes, each = self._model, self._classes, points[:, None]
        generated = model.generate(model.posterior(each, classes)[0], classes)
        distances = torch.empty(len(points), len(self._seen), dtype=torch.float32)
        distances[:, ~self._seen] = ((generated - each) @ self._whitening).square().sum(2).cpu()
        distances[:, self._seen] = torch.cdist(points @ self._whitening, self._means).square().cpu()
        return self._log_prior - distances / 2

    def __call__(self, points: Tensor) -> Tensor:
        step = max(1, _PAIRS // len(self._classes))
        return torch.cat([self._logits(rows) for rows in points.split(step)])


@dataclass(frozen=True, eq=False)
class TwoStagePredictor(Predictor):
    """It keeps the training set, from which new classes and the per-sample gates learn."""

    real: Real
    layers: Layers

    @property
    def listed(self) -> int:
        own = self.inference
        return own.k if own.gate == own.classifier == "distance" else max(own.k, LEAST_LISTED)

    @property
    def _lesson(self) -> tuple[GenerativeModel, Real, Encoded, Tensor, Inference]:
        """What the classifiers, and a per-sample gate, learn from."""
        encoded = partial(self.encoded, model=self.model)
        return self.model, self._training_set, encoded, self.classes.seen, self.inference

    def by_epoch(self) -> Iterator["TwoStagePredictor"]:
        """Trains the classifiers afresh, and yields after each of their epochs."""
        _classifiers.check_size(self.classes.seen, self.model.architecture, self.inference)
        if not _classifiers.wanted(self.inference):
            yield replace(self, layers={})
            return
        for layers in _classifiers.epochs(*self._lesson):
            yield replace(self, layers=layers)

    def refitted(self) -> "TwoStagePredictor":
        with plain_torch(self.model.device):
            return deque(self.by_epoch(), maxlen=1).pop()

    @lazy
    def _training_set(self) -> Real:
        """A class of a few added samples gets generated ones, until it has the usual number."""
        real, rows = self.real, self.adaptation.rows[self.adaptation.novelty > 0]
        if not len(rows):
            return real
        counts = torch.bincount(real.labels, minlength=len(self.classes))
        usual = counts[self.classes.seen.index_fill(0, rows, False)].median().clamp(min=0)
        scarce = rows.repeat_interleave((usual - counts[rows]).clamp(min=0))
        with plain_torch(self.device), seeded("scarce"):
            more = synthesise(self.model, self.encoded(scarce, self.model), 1).cpu()
        return Real(torch.cat([real.points, more]), torch.cat([real.labels, scarce]))

    def with_classes(self, classes: Classes) -> "TwoStagePredictor":
        return self.rebuilt(classes=classes, trained=self._trained_among(classes))

    def rebuilt(
        self, *, samples: Real | None = None, kept: Tensor | None = None, **changes: Any
    ) -> "TwoStagePredictor":
        points, labels = self.real
        if samples is not None:
            points, labels = map(torch.cat, zip(self.real, samples, strict=True))
        if kept is not None:
            points, labels = points[kept[labels]], (kept.cumsum(0) - 1)[labels[kept[labels]]]
        return replace(self, real=Real(points, labels), **changes).refitted()

    def with_gate(self, inference: Inference) -> "TwoStagePredictor":
        other = self._regated(inference)
        return (
            other if set(_classifiers.wanted(inference)) <= set(self.layers) else other.refitted()
        )

    @lazy
    def _sample_gate(self) -> DiscriminantGate | SoftmaxGate:
        kind = DiscriminantGate if self.inference.gate == "discriminant" else SoftmaxGate
        return kind(*self._lesson)

    def _logits(self, source: str, points: Tensor) -> Tensor:
        """[N, C], from a gate, a classifier, or the unseen side's classifier alone."""
        if source == "distance":
            return self._distance_logits(points)
        seen = self.classes.seen
        if source in ("discriminant", "classifier"):
            return self._sample_gate(points)
        inputs = _classifiers.transformed(self.model, points, self.inference)
        if source == "joint":
            return _classifiers.logits(self.layers["joint"], inputs)
        logits = torch.full((len(points), len(seen)), -inf, dtype=torch.float32)
        for name, side in [("seen", seen), ("unseen", ~seen)]:
            if source in (name, "two-stage") and side.any():
                logits[:, side] = _classifiers.logits(self.layers[name], inputs)
        return logits

    def _decided(self, points: Tensor) -> tuple[GateOutput, Tensor]:
        inference, seen = self.inference, self.classes.seen
        if inference.gate == "prototypes":
            return super()._decided(points)
        with plain_torch(self.model.device):
            logits = gated = self._logits(inference.classifier, points)
            if inference.gate != inference.classifier and not seen.all():
                gated = self._logits(inference.gate, points)
        out = topk_gate(logits, seen, k=self.listed)
        log_odds = topk_gate(gated, seen, k=inference.k).log_odds
        lists = out.seen_classes, out.unseen_classes
        label, is_seen = pick_side(log_odds, self.calibration.margin, *lists)
        return replace(out, label=label, is_seen=is_seen, log_odds=log_odds), logits

    def check(self, mode: Mode) -> None:
        super().check(mode)
        if not self.inference.by_distance and mode._replace(agreement=None) != EXACT:
            raise ValueError(
                "precision and shortlist apply to a model that labels by counterfactual distance; "
                f"this one has the {self.inference.gate} gate and the "
                f"{self.inference.classifier} classifier"
            )

    def gate_points(self, points: Tensor, mode: Mode = EXACT) -> GateOutput:
        if self.inference.by_distance:
            return super().gate_points(points, mode)
        self.check(mode)
        return concatenate([self._decided(rows)[0] for rows in self._by_classes(points)])

    def best_unseen(self, x: Tensor) -> Tensor:
        by_distance = self.inference.by_distance or self.inference.classifier == "distance"
        source = "distance" if by_distance else "unseen"
        with plain_torch(self.model.device):
            parts = (self._logits(source, self.points(rows)) for rows in self._by_classes(x))
            return torch.cat(
                [topk_gate(p, self.classes.seen, k=1).unseen_classes[:, 0] for p in parts]
            )

    def saved(self) -> storage.Saved:
        tensors, config = super().saved()
        tensors |= storage.prefixed("real", self.real._asdict()) | storage.prefixed(
            "classifiers", self.layers
        )
        return tensors, config


def restore(tensors: dict[str, Tensor], config: dict[str, Any]) -> Predictor:
    """The reverse of `Predictor.saved`."""
    classes = Classes.restore(tensors, config)
    inference = Inference().changed(config.get("inference") or {"k": config["parameters"]["k"]})
    # Built without memory: the file's tensors decide what is allocated, not its metadata.
    with torch.device("meta"):
        model = GenerativeModel(Architecture(**config["architecture"]))
        if "learned" in config:
            model.learned = Encoders(Sizes(**config["learned"])).eval()
    latents = tensors.pop("latents", torch.zeros(1, model.architecture.latent_size))
    real, layers = storage.take("real", tensors), storage.take("classifiers", tensors)
    held_out, saved = storage.take("held_out", tensors), storage.take("anchor", tensors)
    anchor = Anchor(**saved) if saved else None
    evidence = storage.take("evidence", tensors)
    more: dict[str, Any] = {
        "held_out": held_out,
        "anchor": anchor,
        "evidence": Evidence(**evidence) if evidence else None,
        "trained": tensors.pop("trained", None),
        "adaptation": Adaptation(**storage.take("adaptation", tensors)),
    }
    model.load_state_dict(tensors, assign=True)
    calibration = Calibration(**config["calibration"])
    if "separation" not in config["calibration"] and held_out:  # format 1
        hit, seen = held_out["hit"][~held_out["is_seen"]].numpy(), int(classes.seen.sum())
        unseen = max(len(classes) - seen, seen / 3) * 3 / 4
        calibration = replace(calibration, separation=fit_separation(hit, unseen))
    parts = model.requires_grad_(False), classes, calibration, latents, inference
    if real or not inference.by_distance:
        return TwoStagePredictor(*parts, Real(**real), layers, **more)
    return Predictor(*parts, **more)
