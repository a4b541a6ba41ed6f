"""Inference in two stages: a gate picks the side, and a classifier the class."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from pyzsl._core.estimator import plain_torch
from pyzsl._core.lazy import lazy
from pyzsl._core.storage import prefixed, take
from pyzsl.metrics.sides import fit_separation
from pyzsl.nn import concatenate
from pyzsl.ops import GateOutput, pick_side, topk_gate
from pyzsl.zeroshot import _classifiers
from pyzsl.zeroshot._calibration import Calibration
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._classifiers import Layers, Real
from pyzsl.zeroshot._margin import Anchor
from pyzsl.zeroshot._model import Architecture, GenerativeModel
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor
from pyzsl.zeroshot._recipe import Inference
from pyzsl.zeroshot._sample_gates import DiscriminantGate, SoftmaxGate

# The lists give the probabilities, so they stay this long when the gate's K is 1.
_LEAST_LISTED = 10


@dataclass(frozen=True, eq=False)
class StagedPredictor(Predictor):
    """It keeps the training set, from which new classes and the per-sample gates learn."""

    real: Real
    layers: Layers

    @property
    def listed(self) -> int:
        return max(self.how.k, _LEAST_LISTED) if self.how.staged else self.how.k

    def by_epoch(self) -> Iterator["StagedPredictor"]:
        """Trains the classifiers afresh, and yields after each of their epochs."""
        classes = self.classes
        parts = self.model, self.real, classes.attributes, classes.seen, self.how
        _classifiers.check_size(classes.seen, self.model.architecture, self.how)
        if not _classifiers.wanted(self.how):
            yield replace(self, layers={})
            return
        for layers in _classifiers.epochs(*parts):
            yield replace(self, layers=layers)

    def refitted(self) -> "StagedPredictor":
        with plain_torch(self.model.device):
            return deque(self.by_epoch(), maxlen=1).pop()

    def _with_classes(self, classes: Classes) -> "StagedPredictor":
        return replace(self, classes=classes).refitted()

    def with_gate(self, how: Inference) -> "StagedPredictor":
        other = replace(self, how=how, calibration=self.calibration.ungated(), anchor=None)
        return other if set(_classifiers.wanted(how)) <= set(self.layers) else other.refitted()

    @lazy
    def _sample_gate(self) -> DiscriminantGate | SoftmaxGate:
        kind = DiscriminantGate if self.how.gate == "discriminant" else SoftmaxGate
        return kind(self.model, self.real, self.classes.attributes, self.classes.seen, self.how)

    def _logits(self, source: str, points: Tensor) -> Tensor:
        """[N, C], from a gate, a classifier, or the unseen side's classifier alone."""
        if source == "distance":
            return self._distance_logits(points)
        seen = self.classes.seen
        if source in ("discriminant", "classifier"):
            return self._sample_gate(points)
        inputs = _classifiers.transformed(self.model, points, self.how)
        if source == "joint":
            return _classifiers.logits(self.layers["joint"], inputs)
        logits = torch.full((len(points), len(seen)), -inf, dtype=torch.float32)
        for name, side in [("seen", seen), ("unseen", ~seen)]:
            if source in (name, "two-stage") and side.any():
                logits[:, side] = _classifiers.logits(self.layers[name], inputs)
        return logits

    def _decided(self, points: Tensor) -> tuple[GateOutput, Tensor]:
        how, seen = self.how, self.classes.seen
        with plain_torch(self.model.device):
            logits = gated = self._logits(how.classifier, points)
            if how.gate != how.classifier and not seen.all():
                gated = self._logits(how.gate, points)
        out, log_odds = (
            topk_gate(logits, seen, k=self.listed),
            topk_gate(gated, seen, k=how.k).log_odds,
        )
        lists = out.seen_classes, out.unseen_classes
        label, is_seen = pick_side(log_odds, self.calibration.margin, *lists)
        return replace(out, label=label, is_seen=is_seen, log_odds=log_odds), logits

    def check(self, mode: Mode) -> None:
        super().check(mode)
        if self.how.staged and mode._replace(agreement=None) != EXACT:
            raise ValueError(
                "precision and shortlist apply to a model that labels by counterfactual distance; "
                f"this one has the {self.how.gate} gate and the {self.how.classifier} classifier"
            )

    def _gate_points(self, points: Tensor, mode: Mode = EXACT) -> GateOutput:
        if not self.how.staged:
            return super()._gate_points(points, mode)
        self.check(mode)
        return concatenate([self._decided(rows)[0] for rows in self._by_classes(points)])

    def best_unseen(self, x: Tensor) -> Tensor:
        source = "distance" if self.how.classifier == "distance" else "unseen"
        with plain_torch(self.model.device):
            parts = (self._logits(source, self._points(rows)) for rows in self._by_classes(x))
            return torch.cat(
                [topk_gate(p, self.classes.seen, k=1).unseen_classes[:, 0] for p in parts]
            )

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, config = super().state()
        tensors |= prefixed("real", self.real._asdict()) | prefixed("classifiers", self.layers)
        return tensors, config


def from_state(tensors: dict[str, Tensor], config: dict[str, Any]) -> Predictor:
    """The reverse of `Predictor.state`."""
    classes = Classes.from_state(tensors, config)
    how = Inference().changed(config.get("inference") or {"k": config["parameters"]["k"]})
    # Built without memory: the file's tensors decide what is allocated, not its metadata.
    with torch.device("meta"):
        model = GenerativeModel(Architecture(**config["architecture"]))
    latents = tensors.pop("latents", torch.zeros(1, model.architecture.latent_size))
    real, layers = take("real", tensors), take("classifiers", tensors)
    held_out, saved = take("held_out", tensors), take("anchor", tensors)
    anchor = Anchor(**saved) if saved else None
    model.load_state_dict(tensors, assign=True)
    calibration = Calibration(**config["calibration"])
    if "separation" not in config["calibration"] and held_out:  # format 1
        hit, seen = held_out["hit"][~held_out["is_seen"]].numpy(), int(classes.seen.sum())
        unseen = max(len(classes) - seen, seen / 3) * 3 / 4
        calibration = replace(calibration, separation=fit_separation(hit, unseen))
    parts = model.requires_grad_(False), classes, calibration, latents, how
    if real or how.staged:
        return StagedPredictor(*parts, Real(**real), layers, held_out=held_out, anchor=anchor)
    return Predictor(*parts, held_out=held_out, anchor=anchor)
