"""Small images of two marks, side by side or one above the other. Their order is the class."""

from itertools import permutations

import numpy as np

from pyzsl import Dataset

MARKS = dict(zip("木口日月山水", np.random.default_rng(5).random((6, 3, 3)) < 0.5, strict=True))
PARTS = [[layout, *pair] for layout in "⿰⿱" for pair in permutations(MARKS, 2)]
NAMES = ["".join(own) for own in PARTS]
# Both orders of a pair are among them, and so are classes whose reverse is seen.
UNSEEN = sorted({*range(3, len(PARTS), 6), NAMES.index("⿱木口"), NAMES.index("⿱口木")})
SMALL = {"feature_width": 8, "feature_batch_size": 32, "augmentation": 0.3, "least_steps": 10}
QUICK = SMALL | {"feature_epochs": 1, "feature_least_steps": 6, "epochs": 1, "calibrated": False}


def draw(parts, rng, ink=1.0):
    """[1, 12, 12]"""
    layout, *marks = parts
    is_row = layout == "⿰"
    cell = np.ones((4, 2) if is_row else (2, 4))
    image = np.concatenate([np.kron(MARKS[mark], cell) for mark in marks], axis=int(is_row))
    return (ink * image + rng.normal(0, 0.05, image.shape)).clip(0, 1)[None].astype(np.float32)


def attributes():
    """The layout, and the mark in each place."""
    places = [[own[place] == mark for place in (1, 2) for mark in MARKS] for own in PARTS]
    layouts = np.array([[own[0] == "⿰", own[0] == "⿱"] for own in PARTS])
    return (layouts[:, :, None] & np.array(places)[:, None]).reshape(len(PARTS), -1)


def signs(described=PARTS):
    rng, labels = np.random.default_rng(0), np.arange(8 * len(PARTS)) % len(PARTS)
    return Dataset(
        features=np.stack([draw(PARTS[label], rng, rng.uniform(0.5, 1)) for label in labels]),
        labels=labels,
        attributes=described,
        test=np.isin(labels, UNSEEN) | (np.arange(len(labels)) < len(PARTS)),
        class_names=NAMES,
    )


def images(features):
    return features.reshape(-1, 1, 12, 12)
