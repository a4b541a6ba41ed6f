"""The tables behind a zero-shot model's scores. Accuracies and shares are in percent."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from pyzsl.metrics.gzsl import Outcome, curve, harmonic_mean
from pyzsl.nn import outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._predictor import Predictor

_BINS = 15


def _samples(
    predictor: Predictor, out: GateOutput, truth: Tensor, names: Sequence[str | int]
) -> pd.DataFrame:
    titles = np.array([*predictor.titles, None], object)
    return pd.DataFrame(
        {
            "sample": names,
            "truth": titles[truth.numpy()],
            "label": titles[out.label.numpy()],
            "probability": predictor.listed_top(out, 1)[1][:, 0].double().numpy(),
            "right": (out.label == truth).numpy(),
            "truth_is_seen": predictor.classes.seen[truth].numpy(),
            "is_seen": out.is_seen.numpy(),
            "log_odds": out.log_odds.double().numpy(),
        }
    ).infer_objects()


def _classes(samples: pd.DataFrame) -> pd.DataFrame:
    """The worst come first and, among equals, those with more samples."""
    classes = samples.groupby("truth", sort=False).agg(
        is_seen=("truth_is_seen", "first"), samples=("right", "size"), accuracy=("right", "mean")
    )
    classes["accuracy"] *= 100
    classes = classes.sort_values(["accuracy", "samples"], ascending=[True, False], kind="stable")
    return classes.rename_axis("class").reset_index()


def _confusions(samples: pd.DataFrame) -> pd.DataFrame:
    """The commonest come first. `share` is of the true class's samples."""
    counts = samples[~samples["right"]].groupby(["truth", "label"], sort=False).size()
    found = counts.sort_values(ascending=False, kind="stable").rename("samples").reset_index()
    sizes = samples["truth"].value_counts().reindex(found["truth"]).to_numpy()
    return found.assign(share=100 * found["samples"] / sizes)


def _curve(outcome: Outcome) -> pd.DataFrame:
    """Empty without samples of both sides."""
    margins, seen, unseen = curve(outcome) if outcome.two_sided else np.empty((3, 0))
    scores = {"unseen": unseen, "seen": seen, "harmonic": harmonic_mean(seen, unseen)}
    return pd.DataFrame({"margin": margins} | {name: 100 * own for name, own in scores.items()})


def _calibration(samples: pd.DataFrame) -> pd.DataFrame:
    """Bins of equal width. `error` sums to the expected calibration error (Guo et al., 2017)."""
    place = (samples["probability"] * _BINS).clip(upper=_BINS - 1) // 1
    bins = samples.groupby(place.rename("bin")).agg(
        samples=("right", "size"), probability=("probability", "mean"), accuracy=("right", "mean")
    )
    bins["accuracy"] *= 100
    gaps = (bins["accuracy"] - 100 * bins["probability"]).abs()
    bins["error"] = gaps * bins["samples"] / bins["samples"].sum()
    bins.insert(0, "low", bins.index / _BINS)
    bins.insert(1, "high", (bins.index + 1) / _BINS)
    return bins.reset_index(drop=True)


def _risk_coverage(samples: pd.DataFrame) -> pd.DataFrame:
    """If only labels of at least this probability are kept: their share, and the wrong ones'."""
    levels = (~samples["right"]).groupby(samples["probability"]).agg(["size", "sum"])
    kept, wrong = (levels[name][::-1].cumsum() for name in ("size", "sum"))
    found = pd.DataFrame({"coverage": 100 * kept / len(samples), "risk": 100 * wrong / kept})
    return found.reset_index()


def tables_of(
    predictor: Predictor, out: GateOutput, truth: Tensor, names: Sequence[str | int]
) -> dict[str, pd.DataFrame]:
    samples = _samples(predictor, out, truth, names)
    return {
        "samples": samples,
        "classes": _classes(samples),
        "confusions": _confusions(samples),
        "curve": _curve(outcome_of(out, truth, predictor.classes.seen)),
        "calibration": _calibration(samples),
        "risk_coverage": _risk_coverage(samples),
    }
