"""A trained model with its classes and calibration: everything that inference needs."""

from dataclasses import asdict, dataclass, field, replace
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl._learning.estimator import full_precision
from pyzsl._learning.storage import prefixed
from pyzsl.nn import CounterfactualGate
from pyzsl.nn._outputs import concatenate
from pyzsl.ops import GateOutput, topk_gate
from pyzsl.zeroshot._calibration import Calibration, fit_calibration
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._model import BATCH, GenerativeModel
from pyzsl.zeroshot._recipe import Inference

# Numbers in the dense results of one batch.
_DENSE = 1 << 24


class Mode(NamedTuple):
    """How the gate searches."""

    precision: str = "float32"
    shortlist: int | None = None


EXACT = Mode()


@dataclass(frozen=True, eq=False)
class Predictor:
    """Immutable, so a change of classes or calibration is all or nothing.

    Labels are rows. Arguments and results are on the CPU, wherever the model is.
    """

    model: GenerativeModel
    classes: Classes
    calibration: Calibration
    latents: Tensor  # typical ones, for shortlists
    how: Inference
    # The fields of the held-out samples' `Outcome`, and the margin that they gave.
    held_out: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    # The exact gate and the latest other one, once they have been used.
    _gates: dict[Mode, CounterfactualGate] = field(default_factory=dict, init=False)

    @property
    def listed(self) -> int:
        """The length of the gate's lists."""
        return self.how.k

    @property
    def pace(self) -> int:
        """Samples between two updates of a progress bar."""
        return 4 if self.how.gate == "classifier" else BATCH

    def check(self, mode: Mode) -> None:
        if mode.precision == "int8" and not self.how.staged and not self.model.fused:
            raise ValueError("int8 cannot run a generator with feedback or a conditional encoder")

    def _gate(self, mode: Mode = EXACT) -> CounterfactualGate:
        gate = self._gates.get(mode)
        if gate is None:
            self.check(mode)
            classes, device = self.classes, self.model.device
            with full_precision(device):
                gate = self.model.build_gate(
                    classes.attributes, classes.seen, self.how.k, mode.precision
                )
            if mode.shortlist is not None:
                gate.fit_shortlist(self.latents.to(device), mode.shortlist)
            for other in list(self._gates) if mode != EXACT else []:
                if other != EXACT:
                    self._gates.pop(other, None)
            self._gates[mode] = gate
        gate.scale, gate.margin = self.calibration.scale, self.calibration.margin
        return gate

    def _succeeded_by(self, other: "Predictor") -> "Predictor":
        """Hands the gates on, so that a change costs only what it touches."""
        added = other.classes.attributes[len(self.classes) :]
        while self._gates:
            mode, gate = self._gates.popitem()
            with full_precision(self.model.device):
                gate.add_classes(self.model.describe(added), seen=False)
            other._gates[mode] = gate
        return other

    def gate(self, x: Tensor, mode: Mode = EXACT) -> GateOutput:
        with full_precision(self.model.device):
            return self.model.run(self._gate(mode), x)

    def best_unseen(self, x: Tensor) -> Tensor:
        return self.gate(x).unseen_classes[:, 0]

    def agreement(self, x: Tensor, mode: Mode) -> float:
        return float((self.gate(x, mode).label == self.gate(x).label).double().mean())

    def extended(self, classes: Classes) -> "Predictor":
        return self._succeeded_by(replace(self, classes=classes))

    def calibrated(self, x: Tensor, labels: Tensor) -> "Predictor":
        given = self.calibration, self.gate(x), labels, self.classes.seen
        fitted = fit_calibration(*given, balance=False, rescale=not self.how.staged)[0]
        return self._succeeded_by(replace(self, calibration=fitted))

    def _distance_logits(self, x: Tensor) -> Tensor:
        gate = self._gate()
        with full_precision(self.model.device):
            return -gate.scale * self.model.distances(*self.model.encode(x), gate.attributes).cpu()

    def _decided(self, x: Tensor) -> tuple[GateOutput, Tensor]:
        """The gate's answer, and the logit of every class."""
        logits, seen = self._distance_logits(x), self.classes.seen
        return topk_gate(logits, seen, k=self.how.k, margin=self.calibration.margin), logits

    def _dense(self, x: Tensor) -> tuple[GateOutput, Tensor]:
        """The gate's answer, and the probability of every class."""
        (out, logits), seen = self._decided(x), self.classes.seen
        sides = logits.where(seen, -inf), logits.where(~seen, -inf)
        return out, torch.add(*self.calibration.probabilities(out.log_odds, *sides))

    def _dense_batches(self, x: Tensor, width: int) -> tuple[Tensor, ...]:
        return torch.split(x, max(1, min(BATCH, _DENSE // max(width, 1))))

    def _by_classes(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._dense_batches(x, len(self.classes))

    def probabilities(self, x: Tensor) -> Tensor:
        return torch.cat([self._dense(rows)[1] for rows in self._by_classes(x)])

    def top(self, x: Tensor, n: int, mode: Mode = EXACT) -> tuple[Tensor, Tensor]:
        """[N, n] classes and their probabilities: the gate's label, then the most probable."""
        return self.ranked(x, n, mode)[1:]

    def ranked(self, x: Tensor, n: int, mode: Mode = EXACT) -> tuple[GateOutput, Tensor, Tensor]:
        """The gate's answer, and that of `top`."""
        if n <= self.listed:
            out = self.gate(x, mode)
            sides = self.calibration.probabilities(out.log_odds, out.seen_logits, out.unseen_logits)
            classes = torch.cat([out.seen_classes, out.unseen_classes], dim=1)
            return out, *_best(out.label, classes, torch.cat(sides, dim=1), n)
        everything = torch.arange(len(self.classes))
        parts = [
            (out, *_best(out.label, everything.expand_as(dense), dense, n))
            for out, dense in map(self._dense, self._by_classes(x))
        ]
        outs, rows, probabilities = zip(*parts, strict=True)
        return concatenate(outs), torch.cat(rows), torch.cat(probabilities)

    def counterfactuals(self, x: Tensor, classes: Tensor) -> Tensor:
        model, sizes = self.model, self.model.architecture
        with full_precision(model.device):
            embedded = model.describe(self.classes.attributes[classes])
        width = len(classes) * max(sizes.feature_size, sizes.hidden_size)

        @full_precision(model.device)
        def redraw(rows: Tensor) -> Tensor:
            points = model.counterfactuals(model.encode(rows)[1][:, None], embedded)
            return model.space.restore(points, rows).cpu()

        return torch.cat([redraw(rows.to(model.device)) for rows in self._dense_batches(x, width)])

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, config = self.classes.state()
        tensors |= prefixed("held_out", self.held_out)
        return tensors | self.model.state_dict() | {"latents": self.latents}, config | {
            "architecture": asdict(self.model.architecture),
            "inference": asdict(self.how),
            "calibration": asdict(self.calibration),
        }


def _best(label: Tensor, classes: Tensor, probability: Tensor, n: int) -> tuple[Tensor, Tensor]:
    priority = probability.masked_fill(classes == label[:, None], inf).masked_fill(classes < 0, -1)
    places = priority.argsort(dim=1, descending=True, stable=True)[:, :n]
    failed = label[:, None] < 0
    return (
        classes.gather(1, places).masked_fill(failed, -1),
        probability.gather(1, places).masked_fill(failed, nan),
    )
