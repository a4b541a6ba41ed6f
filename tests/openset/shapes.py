"""Small open-set tasks. The last two of six classes are the unknown ones."""

import numpy as np

KNOWN = 4


def vectors(count=900):
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 6
    nuisance = 3 * rng.normal(size=(count, 1)) * rng.normal(size=12)
    return 3 * rng.normal(size=(6, 12))[labels] + nuisance + rng.normal(size=(count, 12)), labels


def images(count=480, channels=1):
    """Bars, a dot, a frame and diagonals, 11 x 12, at random brightness under noise."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-5:6, -6:6]
    frame = np.maximum(abs(x), abs(y))
    shapes = np.array(
        [abs(x) < 2, abs(y) < 2, frame < 3, frame > 3, abs(x - y) < 2, abs(x + y) < 2]
    )
    labels = np.arange(count) % 6
    ink = rng.uniform(120, 200, (count, channels, 1, 1)) * shapes[labels][:, None]
    return (ink + rng.uniform(0, 40, ink.shape)).astype(np.uint8), labels


def split(samples, labels):
    """Known samples to train on, and samples of all classes to test on."""
    is_test = np.arange(len(labels)) >= 0.6 * len(labels)
    train = ~is_test & (labels < KNOWN)
    return (samples[train], labels[train]), (samples[is_test], labels[is_test])
