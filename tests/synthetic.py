"""A small zero-shot task that a broken model fails."""

import numpy as np

from pyzsl import Dataset

CLASSES, UNSEEN, PER_CLASS = 24, 6, 20


def make_dataset(seed=0, *, features=20, names=False):
    """Class means are linear in the attributes, under a nuisance far larger than their spread."""
    rng = np.random.default_rng(seed)
    attributes = rng.normal(size=(CLASSES, 5))
    labels = np.arange(CLASSES * PER_CLASS) % CLASSES
    x = attributes[labels] @ rng.normal(size=(5, features))
    x += 4 * rng.normal(size=(len(x), 2)) @ rng.normal(size=(2, features))
    x += 0.3 * rng.normal(size=x.shape)
    is_unseen = labels % (CLASSES // UNSEEN) == 1
    return Dataset(
        features=x,
        labels=labels,
        attributes=attributes,
        test=is_unseen | (np.arange(len(x)) >= 0.75 * len(x)),
        class_names=[f"class {row}" for row in range(CLASSES)] if names else None,
    )
