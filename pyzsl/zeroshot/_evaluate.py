"""Scores a model on test samples or, where there are none, gives its held-out scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl._core import BaseModel, Losses, ModelState, Scored, digest, plain_torch
from pyzsl._io.leaks import Known, Overlap, known_by, rows_to_score
from pyzsl._io.reading import some
from pyzsl._io.samples import Samples
from pyzsl._runtime.progress import track
from pyzsl._runtime.warn import warn
from pyzsl.data import Dataset
from pyzsl.metrics.gzsl import Array, area_under_roc, scores
from pyzsl.nn import concatenate, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._baselines import Baselines, learned_scores
from pyzsl.zeroshot._catalogue import training_samples
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor
from pyzsl.zeroshot._rejection import unknown_scores, unknown_threshold
from pyzsl.zeroshot._task import Task
from pyzsl.zeroshot._two_stage import TwoStagePredictor

State = ModelState[Predictor]
_OF_GZSL = ("unseen", "seen", "harmonic")


class Split(NamedTuple):
    """Labelled samples, in a model's terms."""

    x: Tensor
    labels: Tensor
    names: Sequence[str | int]
    pictures: Array | None
    remarks: Mapping[str, int | None] = {}  # for the result, on samples that training has met
    # Samples of classes that the model lacks. Until `listed` sets them aside, their label is -1.
    strangers: Tensor | None = None

    @classmethod
    def of(
        cls, state: State, source: Dataset | Samples, rows: Array, absent: str = "removed"
    ) -> "Split | None":
        """`absent` is as in `Classes.rows_by_title`."""
        if not len(rows):
            return None
        classes, x = state.fitted.classes, state.features(source.rows(rows))
        names: Sequence[str | int] | None
        if isinstance(source, Dataset):
            labels, names = classes.rows_in(source, rows, absent=absent), source.sample_names
        else:
            labels = classes.rows_by_title(source.labelled[rows], absent=absent)
            names = source.names
        pictures = None if source.pictures is None else source.pictures[rows]
        return cls(x, labels, [names[row] if names else row for row in rows.tolist()], pictures)

    def listed(self) -> "Split":
        if (is_listed := self.labels >= 0).all():
            return self
        return self.only(is_listed.numpy())._replace(strangers=self.x[~is_listed])

    def known(self) -> Known:
        return known_by(*self.scored)

    @property
    def scored(self) -> Scored:
        return self.x.numpy(), self.labels.numpy(), self.pictures

    def among(self, other: "Split") -> Array:
        return Overlap.of(other.known(), self.x.numpy(), self.pictures).met

    def only(self, kept: Array) -> "Split":
        if kept.all():
            return self
        rows = np.flatnonzero(kept).tolist()
        pictures = None if self.pictures is None else self.pictures[rows]
        names = [self.names[row] for row in rows]
        return self._replace(
            x=self.x[rows], labels=self.labels[rows], names=names, pictures=pictures
        )


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    out: GateOutput | None  # of the test samples


def scores_of(predictor: Predictor, out: GateOutput, x: Tensor, labels: Tensor) -> dict[str, Any]:
    outcome = outcome_of(out, labels, predictor.classes.seen)
    found = scores(outcome, predictor.calibration.margin)
    if (
        predictor.inference.classifier == "joint" and not predictor.inference.by_distance
    ):  # unseen classes alone have another classifier
        alone = outcome._replace(hit=(predictor.best_unseen(x) == labels).numpy())
        found["zsl_top1"] = scores(alone, 0)["zsl_top1"]
    return found


def check_unseen(predictor: Predictor, train: Split | None, test: Split | None) -> None:
    if train is None or test is None:
        return
    hidden = test.labels[~torch.isin(test.labels, train.labels) & (test.labels >= 0)].unique()
    if leaked := hidden[training_samples(predictor)[hidden] > 0].tolist():
        raise ValueError(
            f"the model was trained on {len(leaked)} of this split's unseen classes "
            f"({some(predictor.titles[row] for row in leaked)}); "
            "evaluate it on the split that it was trained with"
        )


def recognise(state: State, train: Split | None, test: Split | None, classes: int) -> State:
    """Gives a model without fingerprints those of a part, if its provenance has that part's digest.

    `classes` is the number that it may have had before `add_classes`.
    """
    provenance, own = state.provenance, state.fitted.classes
    transductive = provenance.details.get("transductive")
    unlabeled = test.x[~own.seen[test.labels]] if test and transductive else None
    for part in filter(None, (train, test)):
        whole = (
            digest(part.x, part.labels, own.attributes[:n], unlabeled) for n in {classes, len(own)}
        )
        if (
            provenance.trained_on.sha256 == digest(part.x)
            or provenance.training_data_sha256 in whole
        ):
            state = state.with_fingerprints(part.known())
    return state


def without_leaks(
    state: State, train: Split | None, test: Split, include_training: bool
) -> tuple[Split | None, Split]:
    """The test samples that the model has not met, and the others that baselines may learn from."""
    check_unseen(state.fitted, train, test)
    overlap = state.overlap(test.x, test.pictures)
    kept, remarks = rows_to_score(overlap, include_training, test.names)
    test = test.only(kept)._replace(remarks=remarks).listed()
    train = train.listed() if train and (train.labels >= 0).any() else None
    if not len(test.x):
        raise ValueError("no test sample is of a class that the model has")
    if train is not None and not include_training and test.among(train).any():
        spared = ~train.among(test)
        train = train.only(spared) if spared.any() else None
    return train, test


def _gated(predictor: Predictor, x: Tensor, mode: Mode, title: str, progress: bool) -> GateOutput:
    parts = track(x.split(predictor.pace), title, show=progress)
    return concatenate([predictor.gate(rows, mode) for rows in parts])


def _searched(
    predictor: Predictor, x: Tensor, mode: Mode, progress: bool
) -> tuple[GateOutput, dict[str, Any]]:
    """The gate's answer and, for an agreement, the result's entry on it.

    At most half of the samples tune a copy of the model. The others measure its agreement.
    """
    if mode.agreement is None:
        return _gated(predictor, x, mode, "Evaluating", progress), {}
    predictor, others = predictor.tuned(mode, x, len(x) // 2)
    out, measured = _gated(predictor, x, mode, "Evaluating", progress), 1.0
    others, tuning = others[out.label[others] >= 0], predictor.tunings.get(mode.agreement)
    if tuning is not None and len(others):
        exact = _gated(predictor, x[others], EXACT, "Searching exactly", progress)
        measured = float((exact.label == out.label[others]).double().mean())
    return out, {
        "search": {
            "asked": mode.agreement,
            "agreement": measured,
            "samples": len(others),
            "choice": predictor.choice(mode.agreement),
            "tuning": tuning and asdict(tuning),
        }
    }


def drop_meaningless(seen: Tensor, *results: dict[str, Any]) -> None:
    """A choice among one unseen class is always right."""
    if (~seen).sum() == 1:
        for result in results:
            result["zsl_top1"] = None


def _rejections(
    predictor: Predictor, test: Split, out: GateOutput, mode: Mode, limit: float
) -> dict[str, Any]:
    """In percent of the samples. The AUROC tells unlisted classes from listed ones."""
    own = unknown_scores(predictor, test.x, out).numpy()
    is_seen, others = predictor.classes.seen[test.labels].numpy(), np.empty(0)
    if (x := test.strangers) is not None:
        others = unknown_scores(predictor, x, predictor.gate(x, mode)).numpy()
    groups = {"seen": own[is_seen], "unseen": own[~is_seen], "unlisted": others}
    shares = {n: 100 * float((g > limit).mean()) if len(g) else None for n, g in groups.items()}
    auroc = 100 * area_under_roc(others, own) if len(others) else None
    return {"threshold": limit, **shares, "auroc": auroc}


def _baselines(
    state: State, train: Split | None, test: Split | None, progress: bool
) -> dict[str, Any] | None:
    """They need `train`, unless the model has learned its features."""
    predictor, stored = state.fitted, state.provenance.details.get("baselines")
    if predictor.adaptation.added.any() and test is not None:
        warn("there are no baselines, since they would lack the samples that were added")
        return None
    if stored:
        return learned_scores(predictor, stored, test and (test.x, test.labels))
    if train is None or not len(train.x):
        return None
    with plain_torch(predictor.device):
        task = Task(train.x, train.labels, predictor.classes.attributes)
        tuned = Baselines(task, state.provenance.parameters["seed"], progress=progress)
        return tuned.held_out if test is None else tuned.scores(test.x, test.labels)


def evaluate(
    model: BaseModel[Predictor],
    train: Split | None,
    test: Split | None,
    *,
    baselines: bool,
    progress: bool,
    mode: Mode = EXACT,
    false_rejection: float | None = None,
    tables: bool = False,
) -> Evaluation:
    """The last three arguments count only with `test`."""
    state = model.state_
    predictor, classes = state.fitted, state.fitted.classes
    result: dict[str, Any]
    if test is None:
        if not (held_out := state.provenance.details.get("held_out")):
            raise ValueError("the dataset has no test samples, and training held no classes out")
        if changes := state.provenance.details.get("changed_by"):
            warn(f"these held-out scores are those of training, before {', '.join(changes)}")
        result, out = held_out | {"held_out": True}, None
    else:
        if false_rejection is not None:
            limit = unknown_threshold(predictor, false_rejection)
        elif test.strangers is not None:
            warn(f"{len(test.strangers)} test samples are of removed classes, and are left out")
        out, search = _searched(predictor, test.x, mode, progress)
        result = scores_of(predictor, out, test.x, test.labels) | dict(test.remarks) | search
        if false_rejection is not None:
            result["rejected"] = {"asked": false_rejection} | _rejections(
                predictor, test, out, mode, limit
            )
        if tables:
            from pyzsl.zeroshot._tables import tables_of  # pandas is slow to import

            frames = tables_of(predictor, out, test.labels, test.names)
            result["calibration_error"] = float(frames["calibration"]["error"].sum())
            result["tables"] = frames
    if baselines and (found := _baselines(state, train, test, progress)):
        result["baselines"] = found
    if predictor.inference.gate == "prototypes":
        result["labelled_by"] = "prototypes"
    if test is not None:
        drop_meaningless(classes.seen, result, *result.get("baselines", {}).values())
    result["protocol"] = model.protocol(state, test and test.scored)
    return Evaluation(result, out)


def _with_gate(predictor: Predictor, gate: str) -> Any:
    return replace(predictor, inference=replace(predictor.inference, gate=gate))  # type: ignore[arg-type]


def best_scores(x: Tensor, labels: Tensor, predictor: Predictor) -> dict[str, float]:
    """As the papers report: the best over the classifiers' epochs, with no margin."""
    candidates: Iterable[Predictor] = [predictor]
    if isinstance(predictor, TwoStagePredictor):
        # The published gate would take hours in each epoch.
        gate = (
            "discriminant" if predictor.inference.gate == "classifier" else predictor.inference.gate
        )
        candidates = _with_gate(predictor, gate).by_epoch()
    log_odds, history = None, Losses()
    for candidate in candidates:
        if log_odds is None or candidate.inference.gate == "joint":  # it alone learns with them
            out = candidate.gate(x)
            log_odds = out.log_odds
        else:
            lists = _with_gate(candidate, candidate.inference.classifier).gate(x)
            out = replace(lists, log_odds=log_odds)
        found = scores_of(candidate, out, x, labels)
        for name in ("zsl_top1", *_OF_GZSL):
            history.setdefault(f"test_{name}", []).append(found[name] or 0.0)
    return {f"test_{name}": value for name, value in best_epoch(history).items()}


def best_epoch(history: Losses) -> dict[str, float]:
    """ZSL and H each have their own."""
    harmonic = history["test_harmonic"]
    best = harmonic.index(max(harmonic))
    of_gzsl = {name: history[f"test_{name}"][best] for name in _OF_GZSL}
    return {"zsl_top1": max(history["test_zsl_top1"]), **of_gzsl}
