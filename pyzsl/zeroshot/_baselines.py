"""Classic methods without a generator, tuned on the same held-out classes as the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyzsl._core import class_means, plain_torch
from pyzsl._runtime.progress import track
from pyzsl.metrics.gzsl import Outcome, ausuc, scores
from pyzsl.nn import CounterfactualGate, concatenate, on_host, outcome_of
from pyzsl.ops import GateOutput, topk_gate
from pyzsl.zeroshot._calibration import USUAL_SCALE, Calibration, Validation, ceiling, ceiling_rows
from pyzsl.zeroshot._model import BATCH, Prototypes
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._preprocessing import Prepared, Preparer, search
from pyzsl.zeroshot._representation import SCALE, Learned
from pyzsl.zeroshot._task import Task, make_folds

# Learns from a prepared task, and gives the function from points to the logits of all classes.
Method = Callable[[Prepared], Callable[[Tensor], Tensor]]
Scores = dict[str, float | None]

# ESZSL's two penalties, as multiples of the mean eigenvalue of the matrix that each is added to.
_PENALTIES = (0.01, 0.1, 1.0, 10.0)
_START = Calibration(1.0, seen_scale=USUAL_SCALE, unseen_scale=USUAL_SCALE)


def _ridge_solve(inputs: Tensor, right: Tensor, penalty: float) -> Tensor:
    gram = (inputs.T @ inputs).double()
    gram.diagonal().add_(penalty * gram.diagonal().mean() + 1e-12)
    solution: Tensor = torch.linalg.solve(gram, right.double())
    return solution.float()


def eszsl(prepared: Prepared, penalties: Sequence[float] = (1, 1)) -> Callable[[Tensor], Tensor]:
    """Romera-Paredes and Torr (2015): logit = x V a, V = (XᵀX + pI)⁻¹ XᵀY A (AᵀA + qI)⁻¹."""
    task, points, seen = prepared.task, prepared.points, prepared.task.seen
    attributes = prepared.embedding.scaled(task.attributes).float()
    attributes = normalize(attributes - attributes[seen].mean(0))
    sums = class_means(points, task.seen_labels) * torch.bincount(task.seen_labels)[:, None]
    bilinear = _ridge_solve(points, sums.T @ attributes[seen], penalties[0])
    weights = attributes @ _ridge_solve(attributes[seen], bilinear.T, penalties[1])
    # No decision depends on their size. At that of the points, logits are as large as distances.
    weights *= 2 * points.square().mean().sqrt() / weights.square().mean().sqrt().clamp(min=1e-30)
    return lambda rows: rows @ weights.T


def kernel_ridge(prepared: Prepared) -> Callable[[Tensor], Tensor]:
    return lambda rows: -torch.cdist(rows, prepared.prototypes).square_()


def _gate(method: Method, prepared: Prepared, x: Tensor) -> GateOutput:
    """Each side's best class decides. The rest of its list gives the temperature."""
    logits, seen = method(prepared), prepared.task.seen
    out = concatenate([topk_gate(logits(prepared.space(rows)), seen) for rows in x.split(BATCH)])
    return replace(out, log_odds=out.seen_logits[:, 0] - out.unseen_logits[:, 0])


class Baselines:
    """`held_out` is their scores on the folds that tune them."""

    def __init__(
        self, task: Task, seed: int, *, progress: bool, searched: Mapping[str, Any] = {}
    ) -> None:
        """`searched` is the result of the search for their preprocessing, if that is known."""
        methods: dict[str, Method] = {"eszsl": eszsl, "kernel_ridge": kernel_ridge}
        folds, prepare = make_folds(task, seed), cache(Preparer)
        self._task, self._methods = task, methods
        self._settings = search(task, folds, prepare, searched, progress=progress)
        self._margins, self.held_out = dict.fromkeys(methods, 0.0), dict[str, Scores]()
        if not folds:
            return
        trials = [
            (prepare(fold.task)(self._settings), fold)
            for fold in track(folds, "Tuning the baselines", show=progress)
        ]

        def merit(method: Method) -> float:
            parts = [outcome_of(_gate(method, p, f.x), f.labels, f.task.seen) for p, f in trials]
            return ausuc(Outcome.pooled(parts))

        grid: list[Method] = [partial(eszsl, penalties=p) for p in product(_PENALTIES, repeat=2)]
        methods["eszsl"] = max(grid, key=merit)
        for name, method in methods.items():
            outs = [_gate(method, prepared, fold.x) for prepared, fold in trials]
            validation = Validation.of(folds, outs, _START, rescale=False)
            self._margins[name] = validation.calibration_for(task).margin
            self.held_out[name] = validation.scores

    def scores(self, x: Tensor, labels: Tensor) -> dict[str, Scores]:
        task, found = self._task, {}
        prepared = Preparer(task)(self._settings)
        for name, method in self._methods.items():
            own = _gate(method, prepared, ceiling_rows(task.x)).log_odds
            margin = min(self._margins[name], ceiling(own.numpy(), int(task.seen.sum())))
            found[name] = scores(outcome_of(_gate(method, prepared, x), labels, task.seen), margin)
        return found


# With learned features, folds drawn later would hide classes that the encoder has met. So these
# baselines get their margins during `fit`, and the model keeps them.


def _nearest(table: Tensor, seen: Tensor, points: Tensor, scale: float = 1.0) -> GateOutput:
    out = on_host(CounterfactualGate.from_prototypes(table, seen, scale=scale)(points))
    return replace(out, log_odds=out.seen_logits[:, 0] - out.unseen_logits[:, 0])


def _of_learned(predictor: Predictor, features: Tensor) -> dict[str, GateOutput]:
    """The encoders' own answer, by one embedding for each class, and that of the prototypes."""
    model, classes = Prototypes(predictor.model), predictor.classes
    assert model.learned is not None
    embeddings = classes.attributes
    if classes.parts is None:
        embeddings = model.learned.embeddings(classes.attributes, None)
    found = {"embeddings": _nearest(embeddings, classes.seen, features, SCALE / 2)}
    if not model.architecture.min_max:
        prototypes, points = (
            model.encode_classes(classes.attributes),
            model.space(features.to(model.device)),
        )
        found["kernel_ridge"] = _nearest(prototypes, classes.seen, points)
    return found


def learned_margins(
    predictor: Predictor, learned: Learned, prepared: Sequence[Prepared]
) -> dict[str, Any]:
    """By baseline, as JSON. `prepared` has each fold's prototypes."""
    task, folds, found = learned.task, learned.folds, {}
    outs = {
        "embeddings": [
            _nearest(own, f.task.seen, f.x, SCALE / 2)
            for own, f in zip(learned.embeddings, folds, strict=True)
        ],
        "kernel_ridge": [
            _nearest(p.prototypes, p.task.seen, p.space(f.x))
            for p, f in zip(prepared, folds, strict=True)
        ],
    }
    for name, own in _of_learned(predictor, ceiling_rows(task.x)).items():
        validation = Validation.of(folds, outs[name], _START, rescale=False) if folds else None
        fitted = validation.calibration_for(task) if validation else _START
        most = ceiling(own.log_odds.numpy(), int(task.seen.sum()))
        found[name] = {
            "calibration": asdict(fitted.with_margin(min(fitted.margin, most))),
            "unseen": int((~task.seen).sum()),
            "held_out": validation and validation.scores,
        }
    return found


def learned_scores(
    predictor: Predictor, stored: dict[str, Any], test: tuple[Tensor, Tensor] | None
) -> dict[str, Scores]:
    if test is None:
        return {name: dict(own["held_out"]) for name, own in stored.items()}
    found, seen = {}, predictor.classes.seen
    with plain_torch(predictor.model.device):
        outs = _of_learned(predictor, predictor.model.features(test[0]).cpu())
    for name, out in outs.items():
        fitted = Calibration(**stored[name]["calibration"])
        margin = fitted.margin + fitted.shift(stored[name]["unseen"], int((~seen).sum()))
        found[name] = scores(outcome_of(out, test[1], seen), margin)
    return found
