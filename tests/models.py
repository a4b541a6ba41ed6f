"""Quick models of every kind, and all that they say of some samples."""

from copy import copy
from functools import cache

import numpy as np
import pandas as pd

import pyzsl
from tests.explain.birds import ATTRIBUTES, NAMES, SMALL, birds

KINDS = ["gcm-cf", "tf-vaegan", "open-set", "explainer"]
TRAIN, TEST = birds(132, without=[4]), birds(36, seed=1)
COLUMNS = [*"abcdefghijkl"]
TABLE = pd.DataFrame(ATTRIBUTES, NAMES, [*"tuvwxyz"])


def untrained(kind):
    if kind == "open-set":
        return pyzsl.OpenSetRecognizer(epochs=1, false_rejection=0.2)
    if kind == "explainer":
        return pyzsl.Explainer(variant="explanation-label", settings=SMALL | {"least_steps": 1})
    method = pyzsl.GCMCF if kind == "gcm-cf" else pyzsl.TFVAEGAN
    return method(epochs=1, settings={"calibrated": False})


@cache
def _usual(kind):
    return fit(kind)


def trained(kind):
    """A copy of what `fit(kind)` gives, which is trained only once."""
    return copy(_usual(kind))


def fit(kind, x=TRAIN.x, labels=TRAIN.labels, attributes=ATTRIBUTES, **options):
    if kind == "explainer":
        return untrained(kind).fit(x, labels, options.pop("captions", TRAIN.captions), **options)
    return untrained(kind).fit(x, labels, *[attributes] * (kind != "open-set"), **options)


def answers(model, x):
    found = [model.predict(x)]
    if isinstance(model, pyzsl.Explainer):
        found += [model.explain(x, decoding="sample")]
    elif isinstance(model, pyzsl.OpenSetRecognizer):
        found += [model.unknown_score(x), model.counterfactuals(x)]
    else:
        found += [model.predict_proba(x), model.predict_top(x, 2), model.predict_unseen(x)]
        found += [model.gate(x).log_odds, model.counterfactuals(x, model.classes_[:1])]
        found += [[own.gap for own in model.contrast(x)]]
    return [np.asarray(own).tolist() for own in found]
