"""The estimator that users hold."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import choice, integer
from pyzsl._core import (
    BaseModel,
    ModelState,
    Provenance,
    as_rate,
    as_seed,
    as_tensor,
    digest,
    hold_out,
    on_host,
    plain_torch,
    seeded,
    storage,
    threshold,
    training_columns,
    warn_if_few,
)
from pyzsl._io import convert
from pyzsl._io.dataset import Dataset
from pyzsl._io.leaks import fingerprints, known_by, rows_to_score
from pyzsl._io.samples import Samples
from pyzsl._runtime.device import Device, resolve
from pyzsl._runtime.progress import track
from pyzsl.metrics import openset as metrics
from pyzsl.metrics.gzsl import Array
from pyzsl.openset import _scoring
from pyzsl.openset._ladder import Ladder
from pyzsl.openset._network import Network
from pyzsl.openset._scoring import RULES, Evidence, FeatureBank, in_batches
from pyzsl.openset._vectors import Vectors

_LEAST_SIDE, _MOST_SIDE, _MOST_CHANNELS = 4, 512, 4


class _Fitted(NamedTuple):
    network: Network
    bank: FeatureBank
    held_out: Evidence
    classes: Array

    @property
    def device(self) -> torch.device:
        return self.bank.means.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.network.shape

    @property
    def labels(self) -> Array:
        return self.classes.copy()

    def to(self, device: torch.device) -> "_Fitted":
        return self._replace(network=self.network.to(device), bank=self.bank.to(device))

    def examine(self, samples: Tensor, progress: bool = False) -> tuple[Tensor, Evidence]:
        """Each sample's likeliest class, and the evidence against it."""
        best, parts = [], []
        with plain_torch(self.device):
            for rows in track(in_batches(samples), "Scoring", show=progress):
                output = self.network.infer(rows.to(self.device))
                best.append(output.logits.argmax(1).cpu())
                parts.append(self.bank.evidence(output))
        return torch.cat(best), {name: torch.cat([p[name] for p in parts]) for name in parts[0]}

    def rows(self, name: str, labels: Any, count: int | None = None) -> Array:
        """Rows of `classes`, and -1 for other labels."""
        given, classes = convert.as_labels(name, on_host(labels), count, least=-1), self.classes
        if given.dtype.kind != classes.dtype.kind:
            raise ValueError(
                f"{name} must be like the model's {classes[0].item()!r}, got {given[0].item()!r}"
            )
        places = np.searchsorted(classes, given).clip(max=len(classes) - 1)
        return np.where(classes[places] == given, places, -1)

    def answers(self, rows: Array) -> Array:
        """The labels of these rows. -1 stays, among names too."""
        labels = self.classes[rows].astype(np.int64 if self.classes.dtype.kind == "i" else object)
        labels[rows < 0] = -1
        return labels

    def saved(self) -> storage.Saved:
        tensors = {
            **storage.prefixed("network", self.network.state_dict()),
            **storage.prefixed("memory", self.bank._asdict()),
            **storage.prefixed("held_out", self.held_out),
        }
        sizes = {"network": self.network.kind, "architecture": self.network.sizes}
        return tensors, sizes | {"classes": self.classes.tolist()}

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "_Fitted":
        kind = {kind.kind: kind for kind in (Ladder, Vectors)}[config["network"]]
        with torch.device("meta"):
            network = kind(**config["architecture"])
        network.load_state_dict(storage.take("network", tensors), assign=True)
        return cls(
            network.eval().requires_grad_(False),
            FeatureBank(**storage.take("memory", tensors)),
            storage.take("held_out", tensors),
            np.array(config["classes"]),
        )


State = ModelState[_Fitted]


def _as_samples(values: Any, first_row: int = 0) -> Tensor:
    return as_tensor(convert.as_samples("samples", on_host(values), first_row=first_row))


def _samples_for(state: State, values: Any, first_row: int = 0) -> Tensor:
    if (photos := state.photos(values)) is not None:
        values = state.read(photos, strict=True, first_row=first_row)[0]
        values = values.reshape(-1, *state.fitted.input_shape)
    shape, values = state.fitted.input_shape, state.provenance.in_order("samples", values)
    if tuple(getattr(values, "shape", ())) == (0, *shape):
        return torch.empty(0, *shape, dtype=torch.float32)
    x = _as_samples(values, first_row)
    if x.shape[1:] != shape:
        raise ValueError(
            f"a sample has shape {list(x.shape[1:])} but the model was trained on {list(shape)}"
        )
    return x


def _check_images(shape: torch.Size) -> None:
    if (
        shape[1] > _MOST_CHANNELS
        or not _LEAST_SIDE <= min(shape[2:]) <= max(shape[2:]) <= _MOST_SIDE
    ):
        raise ValueError(
            f"images must be [N, channels, height, width], with at most {_MOST_CHANNELS} channels "
            f"and sides from {_LEAST_SIDE} to {_MOST_SIDE}, got {list(shape)}"
        )


def _score(state: State, rule: str, evidence: Evidence) -> Tensor:
    weights = state.provenance.details["combination"]
    return _scoring.score(rule, evidence, state.fitted.held_out, weights)


def _threshold(state: State, rule: str, false_rejection: float) -> float:
    scores = _score(state, rule, state.fitted.held_out)
    warn_if_few(len(scores), false_rejection)
    return threshold(scores, false_rejection)


def nearest_classes(
    state: State, rule: str, samples: Any, first_row: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's likeliest row of `classes_`, its score, and that class's probability."""
    best, evidence = state.fitted.examine(_samples_for(state, samples, first_row))
    return best, _score(state, rule, evidence), torch.sigmoid(-evidence["softmax"])


def _recognised(state: State, samples: Any, labels: Any, pictures: Array | None) -> State:
    """Gives a model without fingerprints those of these samples, if it has their digest."""
    if state.has_fingerprints:
        return state
    x = _samples_for(state, samples)
    rows = state.fitted.rows("labels", labels, len(x))
    x = x[torch.from_numpy(own := rows >= 0)]
    if digest(x, torch.from_numpy(rows[own])) != state.provenance.training_data_sha256:
        return state
    pictures = None if pictures is None else pictures[own]
    return state.with_fingerprints(known_by(x.numpy(), rows[own], pictures))


@dataclass(kw_only=True, eq=False, repr=False)
class OpenSetRecognizer(BaseModel[_Fitted]):
    """A classifier that answers -1 for a sample of no class that it was taught.

    Samples are images `[N, channels, height, width]` or `[N, height, width]`, or vectors `[N, D]`.

    Args:
        seed: fixes the result, for one machine and number of threads.
        rule: "combined", GCM-CF's "counterfactual", or a baseline: "softmax", "max-logit",
            "nearest-neighbour" or "cgdl".
        false_rejection: the share of known samples that may be called unknown. This and `rule`
            can be changed after `fit`.
        epochs: by default, the number suits the kind and number of samples.
        progress: whether `fit` draws progress bars on standard error.
        device: where the network trains and predicts. By default, a GPU if there is one.
    """

    methods = ("open-set",)

    seed: int = 0
    rule: str = "combined"
    false_rejection: float = 0.05
    epochs: int | None = None
    progress: bool = False
    device: Device = None

    def decision(self) -> tuple[str, float]:
        # The rule and the rate, after their checks.
        rule, rate = self.rule, self.false_rejection
        choice("rule", rule, RULES)
        return rule, as_rate(rate)

    def fit(
        self,
        samples: Any,
        labels: Any,
        *,
        dataset: Dataset | Samples | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Learns the classes of `labels`. The last two arguments are as in `GCMCF.fit`.

        Args:
            samples: images or vectors.
            labels: [N], non-negative integers or names.
            dataset: the one that the samples come from. The model then notes its backbone, and so
                can be given photos.
        """
        decision, seed, device = self.decision(), as_seed(self.seed), resolve(self.device)
        epochs = None if self.epochs is None else integer("epochs", self.epochs, 1, 10**6)
        with plain_torch(device):
            x = _as_samples(samples)
            if x.ndim == 4:
                _check_images(x.shape)
            given = convert.as_labels("labels", on_host(labels), len(x))
            classes, inverse = np.unique(given, return_inverse=True)
            if len(classes) < 2:
                raise ValueError("labels must cover at least two classes, got one class")
            rows, columns = torch.from_numpy(inverse), training_columns(samples, x, dataset)
            parameters = {"seed": seed, "epochs": epochs}
            provenance = Provenance.of_fit("open-set", parameters, columns, x, rows)
            context = self._context(provenance, checkpoint, resume)

            rng = np.random.default_rng(seed)
            train, held = hold_out(inverse, rng, keys=fingerprints(x.numpy()))
            if not len(held):
                raise ValueError(
                    "every class has one distinct sample, so none can be held out to set the "
                    "threshold"
                )
            own = x[train], rows[train]
            with seeded(seed, "start"):
                network = Ladder.fit(*own) if x.ndim == 4 else Vectors.fit(*own)
            history = network.trainer(*own, epochs, context).run()
            with seeded(seed, "memory"):
                bank = FeatureBank.of(network.eval().requires_grad_(False), *own, device)
            fitted = _Fitted(network, bank.to(device), {}, classes)
            best, evidence = fitted.examine(x[held])
        accuracy = 100 * float((best.numpy() == inverse[held]).mean())
        provenance = provenance.changed(
            combination=network.combination, held_out={"samples": len(held), "accuracy": accuracy}
        )
        fitted = fitted._replace(held_out=evidence)
        state = ModelState.of_fit(fitted, provenance, history, (x, rows, dataset))
        _threshold(state, *decision)  # its warning may be an error, so it comes before the swap
        return self._swap(state)

    @property
    def threshold_(self) -> float:
        """A sample is unknown when its score exceeds this."""
        return _threshold(self.state_, *self.decision())

    def unknown_score(self, samples: Any) -> Array:
        """[N], larger for a sample that is more unknown."""
        return nearest_classes(self.state_, self.decision()[0], samples)[1].numpy()

    def predict(self, samples: Any) -> Array:
        """[N] labels, and -1 for unknown, among names too."""
        state, (rule, rate) = self.state_, self.decision()
        best, scores, _ = nearest_classes(state, rule, samples)
        is_unknown = scores.numpy() > _threshold(state, rule, rate)
        return state.fitted.answers(np.where(is_unknown, -1, best.numpy()))

    def _right_answers(self, labels: Any) -> Array:
        fitted = self.state_.fitted
        return fitted.answers(fitted.rows("labels", labels))

    def counterfactuals(self, samples: Any, classes: Any = None) -> Array:
        """[N, len(classes), ...]: each sample as it would be in each class, by default in all."""
        state = self.state_
        fitted, x = state.fitted, _samples_for(state, samples)
        rows = fitted.rows("classes", fitted.classes if classes is None else classes)
        if (rows < 0).any():
            stranger = np.ravel(on_host(classes)).tolist()[rows.argmin()]
            raise ValueError(f"classes holds {stranger!r}, which is not a known class")
        wanted = torch.from_numpy(rows).to(fitted.device)
        with plain_torch(fitted.device):
            parts = x.split(max(1, len(in_batches(x)[0]) * 16 // len(rows)))
            redrawn = [
                fitted.network.counterfactuals(p.to(fitted.device), wanted).cpu() for p in parts
            ]
        is_last = state.provenance.backbone is None and convert.has_channels_last(np.shape(samples))
        return torch.cat(redrawn).movedim(2, -1 if is_last else 2).numpy()

    def evaluate(
        self,
        samples: Any,
        labels: Any,
        *,
        baselines: bool = True,
        include_training: bool = False,
        progress: bool = False,
        pictures: Array | None = None,
    ) -> dict[str, Any]:
        """Scores in percent. A label that is not in `classes_` marks an unknown sample.

        Samples that `fit` was given are left out, as in `pyzsl.evaluate`. A `Dataset`'s
        `pictures` of them tell a photo that was extracted again.

        Returns:
            `macro_f1`, `auroc`, `oscr`, `fpr_at_95_tpr`, `accuracy` and `false_rejection`, each
            None if it needs samples that are absent; `openness`, a list of [openness, macro-F1];
            and `baselines`, the same for the other rules.
        """
        (own, rate), state = self.decision(), _recognised(self.state_, samples, labels, pictures)
        x = _samples_for(state, samples)
        groups = convert.as_labels("labels", on_host(labels), len(x), least=-1)
        kept, remarks = rows_to_score(state.overlap(x, pictures), include_training)
        x, groups = x[torch.from_numpy(kept)], groups[kept]
        truth = state.fitted.rows("labels", groups)
        best, evidence = state.fitted.examine(x, progress)

        def scores(rule: str) -> dict[str, Any]:
            found = metrics.Outcome(truth, best.numpy(), _score(state, rule, evidence).numpy())
            limit, known = _threshold(state, rule, rate), len(state.fitted.classes)
            curve = metrics.openness_curve(found, limit, groups, known)
            return metrics.scores(found, limit) | {"openness": curve}

        others = {"baselines": {r: scores(r) for r in RULES if r != own}} if baselines else {}
        scored = x.numpy(), groups, None if pictures is None else pictures[kept]
        return scores(own) | remarks | others | {"protocol": self.protocol(state, scored)}

    def evaluate_on(self, data: Dataset | Samples, rows: Array, **options: Any) -> dict[str, Any]:
        for name in ("agreement", "margin", "false_rejection", "tables"):
            if (given := options.pop(name, None)) is not None and given is not False:
                hint = "; set its attribute of that name" * (name == "false_rejection")
                raise ValueError(f"{name} does not apply to an open-set model{hint}")
        state = self.state_
        labels, train = (
            (data.labels, data.train)
            if isinstance(data, Dataset)
            else (data.labelled, data.sides[0])
        )
        if isinstance(data, Dataset) and state.fitted.classes.dtype.kind != "i":
            labels = convert.named(labels, data.class_names)
        pictures = [None if data.pictures is None else data.pictures[own] for own in (train, rows)]
        if len(train) and not state.has_fingerprints:
            state = _recognised(state, data.rows(train), labels[train], pictures[0])
        model = self.with_state(state)
        return model.evaluate(data.rows(rows), labels[rows], pictures=pictures[1], **options)

    def _saved_parameters(self, state: State) -> dict[str, Any]:
        rule, rate = self.decision()
        return {**state.provenance.parameters, "rule": rule, "false_rejection": rate}

    _restore = staticmethod(_Fitted.restore)
