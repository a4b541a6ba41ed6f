"""A trained model with its classes and calibration: everything that inference needs."""

from dataclasses import asdict, dataclass, field, replace
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl.nn import CounterfactualGate
from pyzsl.ops import GateOutput, counterfactual_distance, topk_gate
from pyzsl.zeroshot._calibration import Calibration, fit_calibration
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._model import BATCH, Architecture, GenerativeModel, full_precision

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
    k: int
    # The exact gate and the latest other one, once they have been used.
    _gates: dict[Mode, CounterfactualGate] = field(default_factory=dict, init=False)

    def _gate(self, mode: Mode = EXACT) -> CounterfactualGate:
        gate = self._gates.get(mode)
        if gate is None:
            classes, device = self.classes, self.model.device
            with full_precision(device):
                gate = self.model.build_gate(
                    classes.attributes, classes.seen, self.k, mode.precision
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

    def agreement(self, x: Tensor, mode: Mode) -> float:
        return float((self.gate(x, mode).label == self.gate(x).label).double().mean())

    def extended(self, classes: Classes) -> "Predictor":
        return self._succeeded_by(replace(self, classes=classes))

    def calibrated(self, x: Tensor, labels: Tensor) -> "Predictor":
        seen = self.classes.seen
        fitted = fit_calibration(self.calibration, self.gate(x), labels, seen, balance=False)
        return self._succeeded_by(replace(self, calibration=fitted))

    def _dense(self, x: Tensor) -> tuple[GateOutput, Tensor]:
        """The gate's answer, and the probability of every class."""
        gate, generator, seen = self._gate(), self.model.generator, self.classes.seen
        with full_precision(self.model.device):
            points, z = self.model.encode(x)
            distances = counterfactual_distance(
                points,
                generator.sample_hidden(z),
                generator.class_hidden(gate.attributes),
                generator.fc2.weight,
                generator.fc2.bias,
                activation=generator.activation,
                negative_slope=generator.negative_slope,
            )
        logits = -gate.scale * distances.cpu()
        out = topk_gate(logits, seen, k=gate.k, margin=gate.margin)
        sides = logits.where(seen, -inf), logits.where(~seen, -inf)
        return out, torch.add(*self.calibration.probabilities(out.log_odds, *sides))

    def _dense_batches(self, x: Tensor, width: int) -> tuple[Tensor, ...]:
        return torch.split(x, max(1, min(BATCH, _DENSE // max(width, 1))))

    def probabilities(self, x: Tensor) -> Tensor:
        return torch.cat(
            [self._dense(rows)[1] for rows in self._dense_batches(x, len(self.classes))]
        )

    def top(self, x: Tensor, n: int, mode: Mode = EXACT) -> tuple[Tensor, Tensor]:
        """[N, n] classes and their probabilities: the gate's label, then the most probable."""
        if n <= self.k:
            out = self.gate(x, mode)
            sides = self.calibration.probabilities(out.log_odds, out.seen_logits, out.unseen_logits)
            classes = torch.cat([out.seen_classes, out.unseen_classes], dim=1)
            return _best(out.label, classes, torch.cat(sides, dim=1), n)
        everything = torch.arange(len(self.classes))
        parts = [
            _best(out.label, everything.expand_as(dense), dense, n)
            for out, dense in map(self._dense, self._dense_batches(x, len(self.classes)))
        ]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    def counterfactuals(self, x: Tensor, classes: Tensor) -> Tensor:
        model, embedded = self.model, self._gate().attributes[classes]
        sizes = model.architecture
        width = len(classes) * max(sizes.feature_size, sizes.hidden_size)

        @full_precision(model.device)
        def redraw(rows: Tensor) -> Tensor:
            points = model.generator(model.encode(rows)[1][:, None], embedded)
            return model.space.restore(points, rows).cpu()

        return torch.cat([redraw(rows.to(model.device)) for rows in self._dense_batches(x, width)])

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        classes = self.classes
        tensors = {
            **{name: tensor.cpu() for name, tensor in self.model.state_dict().items()},
            "attributes": classes.attributes,
            "seen": classes.seen,
            "latents": self.latents,
        }
        return tensors, {
            "architecture": asdict(self.model.architecture),
            "calibration": asdict(self.calibration),
            "classes": {
                "by_name": classes.by_name,
                "columns": classes.columns,
                "names": classes.names,
            },
        }

    @classmethod
    def from_state(cls, tensors: dict[str, Tensor], config: dict[str, Any], k: int) -> "Predictor":
        names, columns = (config["classes"][key] for key in ("names", "columns"))
        classes = Classes(
            tensors.pop("attributes"),
            tensors.pop("seen"),
            names and tuple(names),
            columns and tuple(columns),
            config["classes"]["by_name"],
        )
        # Built without memory: the file's tensors decide what is allocated, not its metadata.
        with torch.device("meta"):
            model = GenerativeModel(Architecture(**config["architecture"]))
        latents = tensors.pop("latents", torch.zeros(1, model.architecture.latent_size))
        model.load_state_dict(tensors, assign=True)
        calibration = Calibration(**config["calibration"])
        return cls(model.requires_grad_(False), classes, calibration, latents, k)


def _best(label: Tensor, classes: Tensor, probability: Tensor, n: int) -> tuple[Tensor, Tensor]:
    priority = probability.masked_fill(classes == label[:, None], inf).masked_fill(classes < 0, -1)
    places = priority.argsort(dim=1, descending=True, stable=True)[:, :n]
    failed = label[:, None] < 0
    return (
        classes.gather(1, places).masked_fill(failed, -1),
        probability.gather(1, places).masked_fill(failed, nan),
    )
