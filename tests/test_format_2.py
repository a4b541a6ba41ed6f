"""Models and gates of format 2 open whole."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import pyzsl
from pyzsl.nn import CounterfactualGate

SAVED = Path(__file__).parent / "fixtures" / "format-2"
THEN = np.load(SAVED / "answers.npz")
# In another order than in training.
SAMPLES = pd.DataFrame(THEN["samples"], columns=list("abcd"))[list("dbca")]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("gcm_cf", "predict_proba"),
        ("tf_vaegan", "predict_proba"),
        ("open_set", "unknown_score"),
        ("explainer", "predict"),
    ],
)
def test_a_model_gives_its_answers(name, call):
    found = getattr(pyzsl.load(SAVED / name), call)(SAMPLES)
    np.testing.assert_allclose(found, THEN[name], atol=1e-3)


def test_a_model_of_images_and_parts_reads_and_draws_as_it_did():
    then = np.load(SAVED / "images" / "answers.npz")
    model = pyzsl.load(SAVED / "images").add_classes(then["parts"].tolist())
    x = then["images"]
    np.testing.assert_allclose(model.predict_proba(x), then["probabilities"], atol=1e-2)
    np.testing.assert_allclose(model.gate(x).log_odds, then["log_odds"], rtol=1e-2, atol=1e-2)
    np.testing.assert_allclose(model.counterfactuals(x[:1], [0, 7]), then["redrawn"], atol=1e-2)


def test_a_changed_model_answers_rejects_and_goes_on_learning_as_it_did():
    then, model = np.load(SAVED / "changed" / "answers.npz"), pyzsl.load(SAVED / "changed")
    np.testing.assert_array_equal(model.predict(x := then["x"]), then["labels"])
    np.testing.assert_allclose(model.predict_proba(x), then["probabilities"], atol=1e-3)
    np.testing.assert_allclose(model.unknown_score(x), then["scores"], atol=1e-3)
    assert model.unknown_threshold(0.2) == pytest.approx(then["threshold"], abs=1e-3)
    model.add_samples(then["more"], then["more_labels"])
    np.testing.assert_allclose(model.predict_proba(x), then["later"], atol=1e-2)


def test_an_explainer_searches_and_contrasts_as_it_did():
    then, model = np.load(SAVED / "grounded" / "answers.npz"), pyzsl.load(SAVED / "grounded")
    assert model.explain(then["x"]) == then["sentences"].tolist()
    assert model.contrast(then["x"], rivals=then["rivals"]) == then["contrasts"].tolist()


def test_a_models_margin_goes_on_following():
    model = pyzsl.load(SAVED / "gcm_cf").add_classes(THEN["new_attributes"])
    assert model.margin_ == pytest.approx(THEN["margin"], abs=1e-2)


def test_a_model_still_knows_its_training_samples():
    x = np.vstack([THEN["trained_on"], THEN["samples"]])
    labels = np.r_[THEN["trained_labels"], np.arange(14)]
    with pytest.warns(UserWarning, match="3 of"):
        assert pyzsl.load(SAVED / "open_set").evaluate(x, labels)["left_out"] == 3


def test_a_gate_gives_its_answers_and_its_margin_follows():
    loaded = CounterfactualGate(nn.Linear(4, 6), nn.Linear(6, 4), torch.ones(1, 2), True)
    loaded.load_state_dict(safetensors.torch.load_file(SAVED / "gate.safetensors"))
    for gate in loaded, pickle.loads((SAVED / "gate.pickle").read_bytes()):
        gate.add_classes(torch.tensor(THEN["new_attributes"]), False)
        found = gate(torch.tensor(THEN["samples"]) / 8).log_odds
        np.testing.assert_allclose(found, THEN["gate"], atol=1e-4)
        assert gate.margin == pytest.approx(THEN["gate_margin"])
