"""A trained model with its classes and calibration: everything that inference needs."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from math import inf, nan, prod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyzsl._checks import MAX_K, choice, integer, number
from pyzsl._core import Classes, Name, full_precision, storage
from pyzsl._runtime.lazy import lazy
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import PRECISIONS, CounterfactualGate, Tuning, concatenate, fingerprints, on_host
from pyzsl.ops import GateOutput, topk_gate
from pyzsl.zeroshot._adaptation import Adaptation
from pyzsl.zeroshot._calibration import Anchor, Calibration
from pyzsl.zeroshot._classifiers import Real
from pyzsl.zeroshot._config import Inference
from pyzsl.zeroshot._evidence import Evidence
from pyzsl.zeroshot._model import BATCH, GenerativeModel, Prototypes
from pyzsl.zeroshot._tuner import Read, Tuner

# Numbers in the dense results of one batch.
_DENSE = 1 << 24
# A learned decoder's layers are about so many times as large as its output.
_DECODER = 8
# Generated samples that show what new classes do to the seen ones, and their pairs with classes.
_LEAST_PROBES, _MOST_PROBES, _PROBE_PAIRS = 16, 256, 1 << 20
# The agreements whose tuned gates a model keeps.
_MOST_TUNERS = 4


class Mode(NamedTuple):
    """How the gate searches."""

    precision: str = "float32"
    shortlist: int | None = None
    agreement: float | None = None  # in place of those two


EXACT = Mode()


def as_mode(
    precision: str = "float32", shortlist: int | None = None, agreement: float | None = None
) -> Mode:
    choice("precision", precision, PRECISIONS)
    mode = Mode(precision, None if shortlist is None else integer("shortlist", shortlist, 2, MAX_K))
    if agreement is None:
        return mode
    if mode != EXACT:
        raise ValueError(
            "agreement chooses the precision and the shortlist, so give it without them; got "
            + (f"precision {precision}" if shortlist is None else f"shortlist {shortlist}")
        )
    return Mode(agreement=number("agreement", agreement, 0.5, 1, "from 0.5 to 1"))


def as_margin(margin: float) -> float:
    return number("margin", margin, -1e30, 1e30, "a finite number")


@dataclass(frozen=True, eq=False)
class Predictor:
    """Immutable, so a change of classes or calibration is all or nothing.

    Labels are rows. Arguments and results are on the CPU, wherever the model is.
    """

    model: GenerativeModel
    classes: Classes
    calibration: Calibration
    latents: Tensor  # typical ones, for shortlists
    inference: Inference
    # The fields of the held-out samples' `Outcome`, and the margin that they gave.
    held_out: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    anchor: Anchor | None = field(default=None, kw_only=True)  # once the classes have changed
    evidence: Evidence | None = field(default=None, kw_only=True)
    # [C], each class's training samples. None if the model was saved without them.
    trained: Tensor | None = field(default=None, kw_only=True)
    adaptation: Adaptation = field(default=Adaptation(), kw_only=True)
    # The exact gate and the latest other one, once they have been used.
    _gates: dict[Mode, CounterfactualGate] = field(default_factory=dict, init=False)
    # By agreement. No change of the model hands them on: other labels need another proof.
    _tuners: dict[float, Tuner] = field(default_factory=dict, init=False)
    # The latest one with another margin, for calls that give their own.
    _at: dict[float, Self] = field(default_factory=dict, init=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For format 1's pickles, which name one field otherwise."""
        vars(self).update({"inference": state.get("how")} | state, _gates={}, _tuners={}, _at={})

    @property
    def input_shape(self) -> tuple[int, ...]:
        learned = self.model.learned
        return (prod(learned.sizes.shape) if learned else self.model.architecture.feature_size,)

    @lazy
    def labeller(self) -> GenerativeModel:
        """Whose counterfactuals the gate measures distances to."""
        return Prototypes(self.model) if self.inference.gate == "prototypes" else self.model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def titles(self) -> Sequence[Name]:
        return self.classes.titles

    @property
    def labels(self) -> Array:
        return self.classes.labels()

    def to(self, device: torch.device) -> Self:
        self.model.to(device)
        return self

    @lazy
    def _originals(self) -> Tensor:
        """[C], the first class that has each class's attributes.

        A copy takes its results from that one, since rounding must not break their tie.
        """
        prints = fingerprints(self.classes.attributes)
        moved = self.adaptation.rows.numpy()
        prints[moved] = 2 * moved + 1  # these are no copies, and any other print is even
        _, firsts, inverse = np.unique(prints, return_index=True, return_inverse=True)
        return torch.from_numpy(firsts[inverse])

    def encoded(self, rows: Tensor, model: GenerativeModel | None = None) -> Tensor:
        """These classes as `model` reads them, by default the labeller."""
        with full_precision(self.device):
            return self.adaptation.encoded(model or self.labeller, self.classes.attributes, rows)

    @lazy
    def _prior(self) -> Tensor | None:
        own = self.adaptation
        return own.of(own.bonus, torch.arange(len(self.classes))) if own.bonus.any() else None

    def _encoded_classes(self, earlier: Tensor | None = None) -> Tensor:
        """The classes as the generator reads them, after those that `earlier` has."""
        start = 0 if earlier is None else len(earlier)
        rows = self._originals[start:].to(self.model.device)
        new = self.encoded(torch.arange(start, len(self.classes)))[(rows - start).clamp(min=0)]
        if earlier is None:
            return new
        return new.where(rows[:, None] >= start, earlier[rows.clamp(max=start - 1)])

    @property
    def listed(self) -> int:
        """The length of the gate's lists."""
        return self.inference.k

    @property
    def pace(self) -> int:
        """Samples between two updates of a progress bar."""
        return 4 if self.inference.gate == "classifier" else BATCH

    def check(self, mode: Mode) -> None:
        if mode.precision == "int8" and self.inference.by_distance and not self.labeller.fused:
            raise ValueError("int8 cannot run a generator with feedback or a conditional encoder")

    def _new_tuner(self, mode: Mode) -> Tuner | None:
        """None if there is nothing to tune."""
        if mode.agreement is None or mode.agreement == 1 or not self.inference.by_distance:
            return None
        return Tuner(self.labeller, self._gate(), mode.agreement)

    def _kept(self, agreement: float, tuner: Tuner) -> Tuner:
        """Or the one that another thread has just made."""
        tuner = self._tuners.setdefault(agreement, tuner)
        for oldest in list(self._tuners)[:-_MOST_TUNERS]:
            self._tuners.pop(oldest, None)
        return tuner

    def meet(self, mode: Mode, count: int, read: Read) -> None:
        """Shows a call's samples to the mode's tuner, before they are gated."""
        if mode.agreement is None:
            return
        tuner = self._tuners.get(mode.agreement)
        if tuner is None and (tuner := self._new_tuner(mode)) is not None:
            tuner = self._kept(mode.agreement, tuner)
        if tuner is not None:
            tuner.meet(count, read)

    def tuned(self, mode: Mode, x: Tensor, most: int) -> tuple[Self, Tensor]:
        """A copy that is tuned on at most so many of these samples, and the rows of the others."""
        if mode.agreement is None or (tuner := self._new_tuner(mode)) is None:
            return self, torch.arange(len(x))
        unread = torch.from_numpy(tuner.tune_now(x, most))
        others = [pair for pair in self._tuners.copy().items() if pair[0] != mode.agreement]
        return self._changed(dict([*others, (mode.agreement, tuner)][-_MOST_TUNERS:])), unread

    @property
    def tunings(self) -> dict[float, Tuning]:
        tuners = self._tuners.copy().items()
        return {agreement: tuner.tuned.tuning for agreement, tuner in tuners if tuner.tuned}

    def choice(self, agreement: float) -> str:
        """The search that serves this agreement, in words."""
        if not self.inference.by_distance:
            return "exact search: a model that labels by classifiers has nothing to tune"
        if (tuner := self._tuners.get(agreement)) is None:
            return "exact search"
        if tuner.tuned is None:
            return f"exact search: tuning pays from {tuner.due:,} distinct samples"
        return str(tuner.tuned.tuning)

    def _gate(self, mode: Mode = EXACT) -> CounterfactualGate:
        if mode.agreement is not None:
            tuner = self._tuners.get(mode.agreement)
            return tuner.tuned.gate if tuner and tuner.tuned else self._gate()
        gate = self._gates.get(mode)
        if gate is None:
            self.check(mode)
            seen, device = self.classes.seen, self.model.device
            with full_precision(device):
                gate = self.labeller.build_gate(
                    self._encoded_classes(), seen, self.listed, mode.precision
                )
            if self._prior is not None:
                gate.prior = self._prior.to(device)
            if mode.shortlist is not None:
                gate.fit_shortlist(self.latents.to(device), mode.shortlist)
            gate.scale, gate.margin = self.calibration.scale, self.calibration.margin
            for other in list(self._gates) if mode != EXACT else []:
                if other != EXACT:
                    self._gates.pop(other, None)
            self._gates[mode] = gate
        return gate

    def _changed(self, tuners: Mapping[float, Tuner] = {}, **changes: Any) -> Self:
        """Hands copies of the gates on, so that a change costs only what it touches."""
        other = replace(self, **changes)
        other.inherit(self._gates.copy(), tuners)
        return other

    def inherit(
        self, gates: Mapping[Mode, CounterfactualGate], tuners: Mapping[float, Tuner]
    ) -> None:
        """Brings an earlier predictor's gates up to date. Only a new predictor may do so."""
        self._tuners.update(tuners)
        for mode, gate in gates.items():
            gate = self._gates[mode] = copy(gate)
            gate.scale, gate.margin = self.calibration.scale, self.calibration.margin
            if len(self.classes) > len(gate.seen):
                gate.add_classes(self._encoded_classes(gate.attributes), seen=False)

    def points(self, x: Tensor) -> Tensor:
        """In the feature space, and on the model's device."""
        with full_precision(self.model.device):
            return self.model.space.for_inference(self.model.features(x))

    def gate_points(self, points: Tensor, mode: Mode = EXACT) -> GateOutput:
        with full_precision(self.model.device):
            return on_host(self._gate(mode)(points, self.labeller.latent(points)))

    def gate(self, x: Tensor, mode: Mode = EXACT) -> GateOutput:
        return concatenate([self.gate_points(self.points(rows), mode) for rows in x.split(BATCH)])

    def best_unseen(self, x: Tensor) -> Tensor:
        return self.gate(x).unseen_classes[:, 0]

    def agreement(self, x: Tensor, mode: Mode) -> float:
        return float((self.gate(x, mode).label == self.gate(x).label).double().mean())

    @property
    def probes(self) -> int:
        """How many samples are gated to check a margin."""
        affordable = min(_PROBE_PAIRS // len(self.classes), 4 * self.pace, _MOST_PROBES)
        return max(affordable, _LEAST_PROBES)

    def with_classes(self, classes: Classes) -> "Predictor":
        """With more of them at the end, and the margin as it is."""
        return self._changed(classes=classes, trained=self._trained_among(classes))

    def _trained_among(self, more: Classes) -> Tensor | None:
        return (
            None if self.trained is None else pad(self.trained, (0, len(more) - len(self.classes)))
        )

    def rebuilt(
        self, *, samples: Real | None = None, kept: Tensor | None = None, **changes: Any
    ) -> "Predictor":
        """With new fields, after any other change of the classes.

        One that has classifiers also needs the new `samples`, or the mask of the `kept` classes.
        """
        return replace(self, **changes)

    def with_calibration(
        self, calibration: Calibration, anchor: Anchor | None = None, **changes: Any
    ) -> Self:
        return self._changed(calibration=calibration, anchor=anchor, **changes)

    def with_margin(self, margin: float) -> Self:
        """Another point on the curve of seen against unseen accuracy. Probabilities stay."""
        return self.with_calibration(replace(self.calibration, margin=margin))

    def at_margin(self, margin: float) -> Self:
        """As `with_margin`, for a call. The next one with that margin finds it prepared."""
        if (margin := as_margin(margin)) == self.calibration.margin:
            return self
        if (other := self._at.get(margin)) is None:
            if self.inference.by_distance:
                self._gate()  # so that every margin shares it
            other = self.with_margin(margin)
            self._at.clear()
            self._at[margin] = other
        return other

    def with_gate(self, inference: Inference) -> "Predictor":
        if not inference.by_distance:
            raise ValueError(
                "this model keeps no training samples for another gate to learn from; train it "
                "with the setting gate or classifier"
            )
        return self._regated(inference)

    def _regated(self, inference: Inference) -> Self:
        """Temperatures stay if they belong to the same kind of logit."""
        if inference.gate == "prototypes" and self.model.architecture.min_max:
            raise ValueError("the min-max space has no prototypes")
        calibration = self.calibration
        if "prototypes" in (inference.gate, self.inference.gate) and (
            inference.by_distance != self.inference.by_distance
        ):
            calibration = Calibration.usual(inference.by_distance)
        return replace(
            self,
            inference=inference,
            calibration=calibration.ungated(),
            anchor=None,
            adaptation=replace(self.adaptation, bonus=torch.zeros_like(self.adaptation.bonus)),
        )

    def _distance_logits(self, points: Tensor) -> Tensor:
        gate, model = self._gate(), self.labeller
        with full_precision(model.device):
            distances = model.distances(points, model.latent(points), gate.attributes)
        logits = -gate.scale * distances.cpu()[:, self._originals]
        return logits if self._prior is None else logits + self._prior

    def _decided(self, points: Tensor) -> tuple[GateOutput, Tensor]:
        """The gate's answer, and the logit of every class."""
        logits, seen = self._distance_logits(points), self.classes.seen
        return topk_gate(logits, seen, k=self.listed, margin=self.calibration.margin), logits

    def _dense(self, x: Tensor) -> tuple[GateOutput, Tensor]:
        """The gate's answer, and the probability of every class."""
        (out, logits), seen = self._decided(self.points(x)), self.classes.seen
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

    def listed_top(self, out: GateOutput, n: int) -> tuple[Tensor, Tensor]:
        """As `top`, among the classes of the gate's lists."""
        sides = self.calibration.probabilities(out.log_odds, out.seen_logits, out.unseen_logits)
        classes = torch.cat([out.seen_classes, out.unseen_classes], dim=1)
        return _best(out.label, classes, torch.cat(sides, dim=1), n)

    def ranked(self, x: Tensor, n: int, mode: Mode = EXACT) -> tuple[GateOutput, Tensor, Tensor]:
        """The gate's answer, and that of `top`."""
        if n <= self.listed:
            return (out := self.gate(x, mode)), *self.listed_top(out, n)
        everything = torch.arange(len(self.classes))
        parts = [
            (out, *_best(out.label, everything.expand_as(dense), dense, n))
            for out, dense in map(self._dense, self._by_classes(x))
        ]
        outs, rows, probabilities = zip(*parts, strict=True)
        return concatenate(outs), torch.cat(rows), torch.cat(probabilities)

    def counterfactuals(self, x: Tensor, classes: Tensor) -> Tensor:
        model, sizes = self.model, self.model.architecture
        embedded = self.encoded(classes, model)
        width = (
            len(classes)
            * max(*self.input_shape, sizes.hidden_size)
            * (1 if model.learned is None else _DECODER)
        )

        @full_precision(model.device)
        def redraw(rows: Tensor) -> Tensor:
            points = model.counterfactuals(model.encode(rows)[1][:, None], embedded)
            return model.restore(points, rows).cpu()

        return torch.cat([redraw(rows.to(model.device)) for rows in self._dense_batches(x, width)])

    def saved(self) -> storage.Saved:
        tensors, config = self.classes.saved()
        tensors |= storage.prefixed("held_out", self.held_out)
        anchor = self.anchor._asdict() if self.anchor else {}
        tensors |= storage.prefixed("anchor", {n: t for n, t in anchor.items() if t is not None})
        tensors |= storage.prefixed("evidence", self.evidence._asdict() if self.evidence else {})
        tensors |= storage.prefixed("adaptation", self.adaptation.saved())
        tensors |= {} if self.trained is None else {"trained": self.trained}
        if self.model.learned is not None:
            config["learned"] = self.model.learned.sizes._asdict()
        return tensors | self.model.state_dict() | {"latents": self.latents}, config | {
            "architecture": asdict(self.model.architecture),
            "inference": asdict(self.inference),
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
