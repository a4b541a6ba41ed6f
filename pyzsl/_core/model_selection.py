"""The one hold-out split, on which `fit` makes its choices, and its scikit-learn form."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import BaseCrossValidator
from sklearn.pipeline import Pipeline

from pyzsl._checks import integer, number
from pyzsl._core.inputs import on_host
from pyzsl._core.random import as_seed
from pyzsl._io.convert import as_complete
from pyzsl.metrics.gzsl import Array, class_weights, harmonic_mean

# More held-out samples would only take longer to score.
_SHARE, _MOST = 0.15, 4096


def hold_out(
    labels: Array,
    rng: np.random.Generator,
    *,
    share: float = _SHARE,
    most: int | None = _MOST,
    keys: Array | None = None,
) -> tuple[Array, Array]:
    """Rows to train on, and rows to test on. Each class keeps a sample to train on.

    Samples with equal `keys` are copies. They count once, and none of a test sample is trained on.
    """
    original = np.arange(len(labels))
    if keys is not None:
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        original = firsts[inverse]
    order = rng.permutation(len(labels))
    kept = original[order[np.unique(labels[order], return_index=True)[1]]]
    distinct = order[original[order] == order]
    test = distinct[~np.isin(distinct, kept)][: ceil(share * len(distinct))][:most]
    return np.flatnonzero(~np.isin(original, test)), test


class ClassFold(NamedTuple):
    """Rows of the samples."""

    train: Array
    seen_test: Array
    unseen_test: Array  # of the classes that this fold hides


def class_folds(
    labels: Array,
    classes: Array,
    count: int,
    rng: np.random.Generator,
    *,
    share: float = _SHARE,
    most: int | None = _MOST,
) -> Iterator[ClassFold]:
    """Fold `i` hides `classes[i::count]`, and holds out a share of the other classes' samples."""
    for first in range(count):
        hidden = np.isin(labels, classes[first::count])
        others = np.flatnonzero(~hidden)
        train, test = hold_out(labels[others], rng, share=share, most=most)
        yield ClassFold(others[train], others[test], rng.permutation(np.flatnonzero(hidden))[:most])


@dataclass(eq=False, repr=False)
class ClassKFold(BaseCrossValidator):
    """A scikit-learn splitter that holds out whole classes. `KFold` would leave none unseen.

    Each class is unseen in one fold. A fold tests on all samples of its unseen classes, and on some
    of its seen ones.

    Args:
        n_splits: the number of folds.
        seen_share: the share of the seen classes' samples that a fold tests on, by default 0.15.
            With 0, every sample is tested just once, which `cross_val_predict` needs.
        seed: fixes the folds.
    """

    n_splits: int = 4
    seen_share: float = _SHARE
    seed: int = 0

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of folds."""
        return integer("n_splits", self.n_splits, 2, 10**9)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Yields each fold's training rows and test rows. `y` holds the labels."""
        if y is None:
            raise ValueError("ClassKFold needs y, the samples' labels")
        count, rng = self.get_n_splits(), np.random.default_rng(as_seed(self.seed))
        share = number("seen_share", self.seen_share, 0, 1, "from 0 to 1")
        classes, labels = np.unique(as_complete("y", on_host(y)), return_inverse=True)
        if len(classes) < count or len(classes) - ceil(len(classes) / count) < 2:
            raise ValueError(
                f"{len(classes)} classes are too few for {count} folds: each hides at least one, "
                "and needs two more to train on"
            )
        order = rng.permutation(len(classes))
        for train, *tests in class_folds(labels, order, count, rng, share=share, most=None):
            yield train, np.sort(np.concatenate(tests))


def harmonic_score(model: Any, X: Any, y: Any) -> float:
    """A scikit-learn scorer: H, the harmonic mean of seen and unseen accuracy, from 0 to 1.

    Each accuracy is a mean over classes, so H does not depend on how many samples a side has.
    `model` is a zero-shot model, or a pipeline or a fitted search that ends in one.
    """
    last = model
    while isinstance(last, Pipeline) or hasattr(last, "best_estimator_"):
        last = last[-1] if isinstance(last, Pipeline) else last.best_estimator_
    if not hasattr(type(last), "seen_"):
        raise TypeError(f"harmonic_score needs a zero-shot model, not {type(last).__name__}")
    classes = last.state_.fitted.classes
    answers = model.predict(X)
    rows = classes.rows("labels", y, len(answers))
    hit, is_seen = answers == classes.labels(rows), classes.seen[rows].numpy()
    if is_seen.all() or not is_seen.any():
        raise ValueError("H needs samples of seen and of unseen classes, as ClassKFold gives them")
    seen, unseen = (float(class_weights(rows.numpy(), side) @ hit) for side in (is_seen, ~is_seen))
    return float(harmonic_mean(seen, unseen))
