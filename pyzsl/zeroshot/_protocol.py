"""The papers' way of reporting: the best score on the test set, over all epochs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from pyzsl._core.loop import Losses
from pyzsl.zeroshot._evaluate import scores_of
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._staged import StagedPredictor

_OF_GZSL = ("unseen", "seen", "harmonic")


def _lists_only(predictor: Predictor) -> Predictor:
    how: Any = predictor.how
    return replace(predictor, how=replace(how, gate=how.classifier))


def best_scores(x: Tensor, labels: Tensor, predictor: Predictor) -> dict[str, float]:
    """With no margin, over the classifiers' epochs. ZSL and H each have their own best one."""
    candidates: Iterable[Predictor] = [predictor]
    if isinstance(predictor, StagedPredictor):
        # The published gate would take hours in each epoch.
        gate = "discriminant" if predictor.how.gate == "classifier" else predictor.how.gate
        candidates = replace(predictor, how=replace(predictor.how, gate=gate)).by_epoch()
    log_odds, history = None, Losses()
    for candidate in candidates:
        if log_odds is None or candidate.how.gate == "joint":  # it alone learns with them
            out = candidate.gate(x)
            log_odds = out.log_odds
        else:
            out = replace(_lists_only(candidate).gate(x), log_odds=log_odds)
        found = scores_of(candidate, out, x, labels)
        for name in ("zsl_top1", *_OF_GZSL):
            history.setdefault(f"test_{name}", []).append(found[name] or 0.0)
    return {f"test_{name}": value for name, value in best_of(history).items()}


def best_of(history: Losses) -> dict[str, float]:
    harmonic = history["test_harmonic"]
    best = harmonic.index(max(harmonic))
    of_gzsl = {name: history[f"test_{name}"][best] for name in _OF_GZSL}
    return {"zsl_top1": max(history["test_zsl_top1"]), **of_gzsl}
