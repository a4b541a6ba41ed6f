"""Classes that their attributes describe only in part, so that samples have something to add."""

from copy import copy
from functools import cache

import numpy as np
import pytest

import pyzsl

SEEN, LISTED, ALL = 32, 44, 144
_RNG = np.random.default_rng(0)
ATTRIBUTES = _RNG.normal(size=(ALL, 6))
MEANS = ATTRIBUTES @ _RNG.normal(size=(6, 24)) / 2 + 0.9 * _RNG.normal(size=(ALL, 24))
NAMES = [f"kind {row}" for row in range(ALL)]
PINS = {"feature_scaling": "standard", "shrinkage": 0.4, "width": 20, "attribute_scaling": "plain"}
PINS |= {"sharpness": 0.01, "ridge": 0.25, "residuals": True}
KINDS = {
    "generator": (pyzsl.GCMCF, {"recipe": "gentle", "fallback": False}),
    "compositional": (pyzsl.GCMCF, {"recipe": "free", "fallback": False}),
    "prototypes": (pyzsl.GCMCF, {"recipe": "gentle", "gate": "prototypes"}),
    "classifiers": (pyzsl.TFVAEGAN, {"fallback": False, "synthetic": 60}),
}


def draw(classes, count, seed=1):
    labels = np.repeat(classes, count)
    return MEANS[labels] + np.random.default_rng(seed).normal(size=(len(labels), 24)), labels


TRAIN = draw(range(SEEN), 15, seed=0)


def untrained(kind):
    method, settings = KINDS[kind]
    return method(epochs=2, settings=PINS | settings)


@cache
def _trained(kind, named):
    x, labels = TRAIN
    labels = np.array(NAMES)[labels] if named else labels
    return untrained(kind).fit(x, labels, ATTRIBUTES[:LISTED], class_names=NAMES[:LISTED])


def trained(kind="generator", named=False):
    return copy(_trained(kind, named))


def dataset(classes=LISTED):
    x, labels = (np.concatenate(own) for own in zip(TRAIN, draw(range(classes), 6), strict=True))
    return pyzsl.Dataset(
        features=x,
        labels=labels,
        attributes=ATTRIBUTES[:classes],
        test=range(len(TRAIN[0]), len(x)),
        class_names=NAMES[:classes],
    )


def accuracy(model, classes, seed=2):
    x, labels = draw(classes, 40, seed)
    return np.mean(model.predict(x) == labels)


EVERY_KIND = [
    pytest.param(kind, marks=pytest.mark.slow if kind != "generator" else ()) for kind in KINDS
]
