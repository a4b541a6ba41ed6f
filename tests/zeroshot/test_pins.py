import json

import numpy as np
import pytest

import pyzsl
from pyzsl.zeroshot import _preprocessing, _selection
from tests.zeroshot.world import PINS, dataset, trained

DATA = dataset()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pyzsl.GCMCF, pyzsl.TFVAEGAN])
@pytest.mark.parametrize("winner", ["generator", "prototypes"])
def test_a_configuration_chooses_nothing_and_gives_the_same_model(
    kind, winner, monkeypatch, tmp_path
):
    rate = {"generator": {"fallback": False}, "prototypes": {"generator_rate": 0.3}}[winner]
    model = kind(epochs=1, seed=3, settings=rate | {"synthetic": 40}).fit(DATA)
    assert (model.choice_ or {"name": "generator"})["name"] == winner
    model.save(tmp_path)
    monkeypatch.setattr(_preprocessing, "ausuc", None)
    monkeypatch.setattr(_selection, "ausuc", None)
    again = kind(**json.loads(json.dumps(pyzsl.load(tmp_path).config_))).fit(DATA)
    for call in "predict_proba", "predict", "unknown_score":
        found, expected = (getattr(own, call)(DATA.test_features) for own in (again, model))
        np.testing.assert_array_equal(found, expected)
    assert again.config_ == model.config_


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gentle", "free"])
def test_what_is_pinned_is_used_and_the_rest_is_chosen(recipe):
    pins = {"recipe": recipe, "width": 7, "ridge": 0.123, "margin": -1.5, "gate_scale": 0.2}
    model = pyzsl.GCMCF(epochs=1, settings=pins | {"fallback": False}).fit(DATA)
    settings, fitted = model.config_["settings"], model.state_.fitted
    assert pins.items() <= settings.items()
    assert settings["feature_scaling"] != "auto"
    assert (fitted.model.architecture.width, fitted.calibration.scale, model.margin_) == (
        7,
        0.2,
        -1.5,
    )
    assert fitted.model.architecture.reads_attributes == (recipe == "free")


def test_the_configuration_has_every_setting():
    settings = trained().config_["settings"]
    assert settings.keys() == next(iter(trained().configs()[0].values())).flat().keys()
    assert (PINS | {"epochs": 2, "recipe": "gentle"}).items() <= settings.items()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (pyzsl.TFVAEGAN(settings={"recipe": "free"}), "recipe applies to GCM-CF"),
        (pyzsl.GCMCF(preset="cub", settings={"width": 8}), "width does not apply"),
        (pyzsl.TFVAEGAN(settings={"gate_scale": 1}), "by distance alone"),
        (pyzsl.GCMCF(settings={"shrinkage": 2}), "from 0 to 1"),
    ],
)
def test_a_pin_without_effect_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(DATA)
