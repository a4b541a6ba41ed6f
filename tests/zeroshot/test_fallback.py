"""The closed-form prototypes are a candidate in every fit."""

import numpy as np
import pytest

import pyzsl
from pyzsl import GCMCF, TFVAEGAN
from pyzsl._core import init
from pyzsl.zeroshot._model import GenerativeModel


def fit(model, data):
    return model.fit(data.train_features, data.train_labels, data.attributes)


@pytest.fixture
def _ruined_generator(monkeypatch):
    monkeypatch.setattr(GenerativeModel, "_init_at_prototypes", init.normal)


@pytest.mark.usefixtures("_ruined_generator")
@pytest.mark.parametrize("kind", [GCMCF, pytest.param(TFVAEGAN, marks=pytest.mark.slow)])
def test_a_poor_generator_gives_way_to_the_prototypes(data, kind, tmp_path):
    fit(kind(epochs=1), data).save(tmp_path)
    model = pyzsl.load(tmp_path)
    assert model.choice_["name"] == "prototypes"
    assert model.choice_["ausuc"]["prototypes"] > model.choice_["ausuc"]["generator"] + 20
    scores = pyzsl.evaluate(model, data, baselines=False)
    assert scores["labelled_by"] == "prototypes"
    assert scores["harmonic"] > 85

    new = data.attributes[:1] + 3
    assert model.add_classes(new).predict_proba(data.test_features).shape[1] == 25


@pytest.mark.slow
@pytest.mark.usefixtures("_ruined_generator")
def test_without_the_fallback_the_generator_labels(data):
    model = fit(GCMCF(epochs=1, settings={"fallback": False}), data)
    assert model.choice_ is None
    assert pyzsl.evaluate(model, data, baselines=False)["harmonic"] < 60


@pytest.mark.slow
def test_a_better_generator_is_kept():
    """A class's look turns with the sample's style, so its mean sample says nothing."""
    rng = np.random.default_rng(0)
    attributes, labels = rng.normal(size=(60, 3)), rng.integers(50, size=2500)
    style = rng.choice([-1, 1], size=(len(labels), 1))
    x = np.hstack([style * attributes[labels], 0.15 * attributes[labels], 3 * style])
    model = GCMCF().fit(x + 0.1 * rng.normal(size=x.shape), labels, attributes)
    assert model.choice_["name"] == "generator"
    assert model.choice_["ausuc"]["generator"] > model.choice_["ausuc"]["prototypes"] + 10
