"""The estimator that users hold."""

import os
import warnings
from copy import copy
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import choice, integer, number
from pyzsl._core import storage
from pyzsl._core.checkpoint import Checkpoint
from pyzsl._core.estimator import Learned, Saved, as_tensor, digest, on_host, plain_torch
from pyzsl._core.loop import Context, run
from pyzsl._core.random import seeded
from pyzsl._io import convert
from pyzsl._io.columns import columns_of
from pyzsl._io.labelled import Labelled
from pyzsl._io.leaks import fingerprints, known_by, rows_to_score
from pyzsl._runtime.device import Device, resolve
from pyzsl._runtime.progress import track
from pyzsl.metrics import openset as metrics
from pyzsl.metrics.gzsl import Array
from pyzsl.openset import _rules
from pyzsl.openset._ladder import Ladder
from pyzsl.openset._network import Network
from pyzsl.openset._rules import RULES, Evidence, Memory, in_batches
from pyzsl.openset._training import Trainer
from pyzsl.openset._vectors import Vectors

METHOD = "open-set"
_HELD_SHARE, _MOST_HELD = 0.15, 4096
_LEAST_SIDE, _MOST_SIDE, _MOST_CHANNELS = 4, 512, 4


class _Fitted(NamedTuple):
    network: Network
    memory: Memory
    held_out: Evidence
    classes: Array

    @property
    def device(self) -> torch.device:
        return self.memory.means.device

    def examine(self, samples: Tensor, progress: bool = False) -> tuple[Tensor, Evidence]:
        """Each sample's likeliest class, and the evidence against it."""
        best, parts = [], []
        with plain_torch(self.device):
            for rows in track(in_batches(samples), "Scoring", show=progress):
                reading = self.network.read(rows.to(self.device))
                best.append(reading.logits.argmax(1).cpu())
                parts.append(self.memory.evidence(reading))
        return torch.cat(best), {name: torch.cat([p[name] for p in parts]) for name in parts[0]}


def _as_samples(values: Any, first_row: int = 0) -> Tensor:
    return as_tensor(convert.as_samples("samples", on_host(values), first_row=first_row))


def _check_images(shape: torch.Size) -> None:
    if (
        shape[1] > _MOST_CHANNELS
        or not _LEAST_SIDE <= min(shape[2:]) <= max(shape[2:]) <= _MOST_SIDE
    ):
        raise ValueError(
            f"images must be [N, channels, height, width], with at most {_MOST_CHANNELS} channels "
            f"and sides from {_LEAST_SIDE} to {_MOST_SIDE}, got {list(shape)}"
        )


def _held_out(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows for the threshold, which have no copy among the first.

    Each class keeps at least one sample to train on.
    """
    firsts: dict[int, int] = {}
    keys = fingerprints(x.numpy()).tolist()
    original = np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)])
    order = torch.randperm(len(labels)).numpy()
    kept = original[order[np.unique(labels.numpy()[order], return_index=True)[1]]]
    spare = order[(original[order] == order) & ~np.isin(order, kept)]
    if len(spare) == 0:
        raise ValueError(
            "every class has one distinct sample, so none can be held out to set the threshold"
        )
    held = spare[: min(ceil(_HELD_SHARE * len(spare)), _MOST_HELD)]
    return torch.from_numpy(np.flatnonzero(~np.isin(original, held))), torch.from_numpy(held)


@dataclass(kw_only=True, eq=False, repr=False)
class OpenSetRecognizer(Saved[_Fitted]):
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

    seed: int = 0
    rule: str = "combined"
    false_rejection: float = 0.05
    epochs: int | None = None
    progress: bool = False
    device: Device = None

    def _decision(self) -> dict[str, Any]:
        choice("rule", self.rule, RULES)
        rate = number("false_rejection", self.false_rejection, 1e-9, 1 - 1e-9, "between 0 and 1")
        return {"rule": self.rule, "false_rejection": rate}

    def fit(
        self,
        samples: Any,
        labels: Any,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """`labels` are non-negative integers or names. The last two are as in `GCMCF.fit`."""
        model = copy(self)
        model._decision()
        seed, device = integer("seed", model.seed, 0, 2**63 - 1), resolve(model.device)
        epochs = None if model.epochs is None else integer("epochs", model.epochs, 1, 10**6)
        with plain_torch(device):
            x = _as_samples(samples)
            if x.ndim == 4:
                _check_images(x.shape)
            given = convert.as_labels("labels", on_host(labels), len(x))
            classes, inverse = np.unique(given, return_inverse=True)
            if len(classes) < 2:
                raise ValueError("labels must cover at least two classes, got one")
            rows = torch.from_numpy(inverse)
            parameters = {"seed": seed, "epochs": epochs}
            record = self._new_record(METHOD, parameters, digest(x, rows), columns_of(samples))
            kept = Checkpoint.of(checkpoint, record, resume=resume)
            context = Context(seed, device, checkpoint=kept, progress=bool(model.progress))

            with seeded(seed, "start"):
                train, held = _held_out(x, rows)
                own, rows = x[train], rows[train]
                network = (
                    Ladder.suiting(own, len(classes)) if x.ndim == 4 else Vectors.suiting(own, rows)
                )
            prepared = network.prepare(own)
            history = run("Training", Trainer(network.to(device), prepared, rows, epochs, context))
            with seeded(seed, "memory"):
                memory = Memory.of(network.eval().requires_grad_(False), own, rows, device)
            fitted = _Fitted(network, memory.to(device), {}, classes)
            best, evidence = fitted.examine(x[held])
        accuracy = 100 * float((best.numpy() == inverse[held.numpy()]).mean())
        record["combination"] = network.combination
        record["held_out"] = {"samples": len(held), "accuracy": accuracy}
        known = known_by(x.numpy(), inverse, None)
        model._change(lambda _: Learned(fitted._replace(held_out=evidence), record, history, known))
        model._threshold(model.rule)  # its warning may be an error, so it comes before the swap
        return self._change(lambda _: model._current)

    @property
    def classes_(self) -> Array:
        """The known labels, sorted."""
        return self._trained.classes.copy()

    @property
    def threshold_(self) -> float:
        """A sample is unknown when its score exceeds this."""
        model = copy(self)
        return model._threshold(model.rule)

    def _threshold(self, rule: str) -> float:
        rate = self._decision()["false_rejection"]
        scores = self._score(rule, self._trained.held_out)
        if (len(scores) + 1) * rate < 1 - 1e-9:
            warnings.warn(
                f"only {len(scores)} samples were held out, too few to measure a rate of {rate:g}; "
                "the threshold is estimated, and more unknown samples will pass it",
                stacklevel=3,
            )
        return _rules.threshold(scores, rate)

    def _score(self, rule: str, evidence: Evidence) -> Tensor:
        return _rules.score(rule, evidence, self._trained.held_out, self._record["combination"])

    def _samples(self, values: Any, first_row: int = 0) -> Tensor:
        shape, values = self._trained.network.shape, self._in_order("samples", values)
        if tuple(getattr(values, "shape", ())) == (0, *shape):
            return torch.empty(0, *shape, dtype=torch.float32)
        x = _as_samples(values, first_row)
        if x.shape[1:] != shape:
            raise ValueError(
                f"a sample has shape {list(x.shape[1:])} but the model was trained on {list(shape)}"
            )
        return x

    def _answers(self, samples: Any, first_row: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's likeliest row of `classes_`, its score, and that class's probability."""
        best, evidence = self._trained.examine(self._samples(samples, first_row))
        scores = self._score(self._decision()["rule"], evidence)
        return best, scores, torch.sigmoid(-evidence["softmax"])

    def unknown_score(self, samples: Any) -> Array:
        """[N], larger for a sample that is more unknown."""
        return copy(self)._answers(samples)[1].numpy()

    def predict(self, samples: Any) -> Array:
        """[N] labels, and -1 for unknown, among names too."""
        model = copy(self)
        (best, scores, _), classes = model._answers(samples), model._trained.classes
        labels: Array = classes[best.numpy()].astype(
            np.int64 if classes.dtype.kind == "i" else object
        )
        labels[scores.numpy() > model._threshold(model.rule)] = -1
        return labels

    def _rows(self, name: str, labels: Any, count: int | None = None) -> Array:
        """Rows of `classes_`, and -1 for other labels."""
        given, classes = (
            convert.as_labels(name, on_host(labels), count, least=-1),
            self._trained.classes,
        )
        if given.dtype.kind != classes.dtype.kind:
            raise ValueError(
                f"{name} must be like the model's {classes[0].item()!r}, got {given[0].item()!r}"
            )
        places = np.searchsorted(classes, given).clip(max=len(classes) - 1)
        return np.where(classes[places] == given, places, -1)

    def counterfactuals(self, samples: Any, classes: Any = None) -> Array:
        """[N, len(classes), ...]: each sample as it would be in each class, by default in all."""
        model = copy(self)
        fitted, x = model._trained, model._samples(samples)
        rows = model._rows("classes", fitted.classes if classes is None else classes)
        if (rows < 0).any():
            stranger = np.ravel(on_host(classes)).tolist()[rows.argmin()]
            raise ValueError(f"classes holds {stranger!r}, which is not a known class")
        wanted = torch.from_numpy(rows).to(fitted.device)
        with plain_torch(fitted.device):
            parts = x.split(max(1, len(in_batches(x)[0]) * 16 // len(rows)))
            redrawn = [
                fitted.network.counterfactuals(p.to(fitted.device), wanted).cpu() for p in parts
            ]
        return torch.cat(redrawn).numpy()

    def evaluate(
        self,
        samples: Any,
        labels: Any,
        *,
        baselines: bool = True,
        include_training: bool = False,
        progress: bool = False,
    ) -> dict[str, Any]:
        """Scores in percent. A label that is not in `classes_` marks an unknown sample.

        Samples that `fit` was given are left out, as in `pyzsl.evaluate`.

        Returns:
            `macro_f1`, `auroc`, `oscr`, `fpr_at_95_tpr`, `accuracy` and `false_rejection`, each
            None if it needs samples that are absent; `openness`, a list of [openness, macro-F1];
            and `baselines`, the same for the other rules.
        """
        return copy(self)._evaluate(samples, labels, None, baselines, include_training, progress)

    def _test_of(self, data: Labelled) -> tuple[Array, Array, Array | None]:
        """The test samples, labels and pictures. The training side may give it fingerprints."""
        if not self._knows_samples and len(data.train):
            self._recognise(
                self._samples(data.rows(data.train)),
                data.labels[data.train],
                data.pictures_of(data.train),
            )
        return data.rows(data.test), data.labels[data.test], data.pictures_of(data.test)

    def _recognise(self, x: Tensor, labels: Any, pictures: Array | None) -> None:
        """Takes the fingerprints of these samples, if the record has their digest."""
        rows = self._rows("labels", labels, len(x))
        x = x[torch.from_numpy(own := rows >= 0)]
        if digest(x, torch.from_numpy(rows[own])) == self._record["training_data_sha256"]:
            self._know(known_by(x.numpy(), rows[own], None if pictures is None else pictures[own]))

    def _evaluate(
        self,
        samples: Any,
        labels: Any,
        pictures: Array | None,
        baselines: bool,
        include_training: bool,
        progress: bool,
    ) -> dict[str, Any]:
        x, own = self._samples(samples), self._decision()["rule"]
        groups = convert.as_labels("labels", on_host(labels), len(x), least=-1)
        if not self._knows_samples:
            self._recognise(x, groups, pictures)
        kept, remarks = rows_to_score(self._overlap(x, pictures), include_training)
        x, groups = x[torch.from_numpy(kept)], groups[kept]
        truth = self._rows("labels", groups)
        best, evidence = self._trained.examine(x, progress)

        def scores(rule: str) -> dict[str, Any]:
            found = metrics.Outcome(truth, best.numpy(), self._score(rule, evidence).numpy())
            threshold, known = self._threshold(rule), len(self._trained.classes)
            curve = metrics.openness_curve(found, threshold, groups, known)
            return metrics.scores(found, threshold) | {"openness": curve}

        others = {"baselines": {r: scores(r) for r in RULES if r != own}} if baselines else {}
        return scores(own) | remarks | others

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        network, memory, held_out, classes = self._trained
        tensors = {
            **storage.prefixed("network", network.state_dict()),
            **storage.prefixed("memory", memory._asdict()),
            **storage.prefixed("held_out", held_out),
        }
        return tensors, {
            "parameters": self._record["parameters"] | self._decision(),
            "network": network.kind,
            "architecture": network.sizes,
            "classes": classes.tolist(),
        }

    def _restore(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> _Fitted:
        kind = {kind.kind: kind for kind in (Ladder, Vectors)}[config["network"]]
        with torch.device("meta"):
            network = kind(**config["architecture"])
        network.load_state_dict(storage.take("network", tensors), assign=True)
        return _Fitted(
            network.eval().requires_grad_(False),
            Memory(**storage.take("memory", tensors)),
            storage.take("held_out", tensors),
            np.array(config["classes"]),
        )

    def _move(self, device: torch.device) -> None:
        network, memory, *_ = fitted = self._trained
        moved = fitted._replace(network=network.to(device), memory=memory.to(device))
        self._change(lambda model: model._with(fitted=moved))
