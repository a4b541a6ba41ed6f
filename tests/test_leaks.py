"""Scores leave out the samples that a model was trained on."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pyzsl
from pyzsl._io.leaks import Fingerprints
from pyzsl.zeroshot import _evaluate
from tests.explain.birds import ATTRIBUTES
from tests.models import TEST, TRAIN, fit, trained
from tests.tiers import every

CLEAN = pyzsl.Dataset(
    features=np.vstack([TRAIN.x, TEST.x]),
    labels=np.r_[TRAIN.labels, TEST.labels],
    attributes=ATTRIBUTES,
    test=range(132, 168),
)
LEAKY = replace(CLEAN, train=None, test=range(120, 168))


def scores(model, data=CLEAN, **options):
    return pyzsl.evaluate(model, data, baselines=False, **options)


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="error"):
        return scores(*arguments, **options)


@pytest.fixture(scope="module", params=["gcm-cf", "open-set"])
def model(request, tmp_path_factory):
    trained(request.param).save(folder := tmp_path_factory.mktemp("model"))
    return pyzsl.load(folder)


def test_training_samples_are_left_out_and_counted(model):
    with pytest.warns(UserWarning, match=r"12 of 48 test samples .* are left out") as caught:
        assert scores(model, LEAKY) == quietly(model) | {"left_out": 12}
    assert caught[0].filename == __file__


def test_score_on_training_samples_must_be_asked_for(model):
    with pytest.raises(ValueError, match=r"all 12 test samples, so none is left.*include_training"):
        scores(model, replace(LEAKY, test=range(120, 132)))
    assert quietly(model, LEAKY, include_training=True)["included_training"] == 12
    whole = quietly(model, replace(CLEAN, test=None), include_training=True)
    right = model.predict(TRAIN.x) == TRAIN.labels
    if "seen" in whole:
        assert whole["seen"] == pytest.approx(100 * right.mean())
    assert whole["included_training"] == 132


def test_model_without_fingerprints_uses_the_training_set_or_says_that_it_cannot(model):
    old = model.with_state(replace(model.state_, fingerprints={}))
    copied = replace(CLEAN, features=np.vstack([TRAIN.x, TRAIN.x[:3], TEST.x[3:]]))
    with pytest.warns(UserWarning, match="3 of 36"):
        assert scores(old, copied) == scores(model, copied)
    with pytest.warns(UserWarning, match="cannot be left out"):
        assert scores(old, LEAKY)["left_out"] is None


def test_released_model_says_that_it_cannot_tell():
    folder = Path(__file__).parent / "fixtures" / "open-set-vectors-v1"
    model = pyzsl.load(folder)
    x = np.ones((2, *model.state_.fitted.network.shape))
    with pytest.warns(UserWarning, match="saved without fingerprints"):
        assert model.evaluate(x, model.classes_[:2])["left_out"] is None


def test_calibration_samples_are_left_out_and_unlabeled_ones_are_not():
    model = fit("gcm-cf", unlabeled=TEST.x[TEST.labels == 4])
    assert "left_out" not in quietly(model)
    model.calibrate(TEST.x[:24], TEST.labels[:24]).calibrate(TEST.x[:12], TEST.labels[:12])
    with pytest.warns(UserWarning, match="12 of 36 .* calibration"):
        assert scores(model) == quietly(model, replace(CLEAN, test=range(144, 168))) | {
            "left_out": 12
        }


def test_calibration_samples_are_scored_if_there_are_no_others():
    model = trained("gcm-cf").calibrate(*TEST[:2])
    expected = quietly(model, include_training=True)
    with pytest.warns(UserWarning, match="calibrated on all 36 samples"):
        assert scores(model) == expected
    with pytest.warns(UserWarning, match="calibrated on all 36|12 of 48"):
        assert scores(model, LEAKY) == expected | {"left_out": 12}


def test_baselines_learn_from_no_scored_sample_and_score_the_same_ones(monkeypatch):
    met = []

    class Spy(_evaluate.Baselines):
        def __init__(self, task, seed, *, progress):
            met.append(task.x.numpy())

        def scores(self, x, labels):
            met.append(x.numpy())
            return {}

    monkeypatch.setattr(_evaluate, "Baselines", Spy)
    features = np.vstack([TEST.x[:2], CLEAN.features[2:]])
    with pytest.warns(UserWarning, match="12 of 48"):
        pyzsl.evaluate(trained("gcm-cf"), replace(LEAKY, features=features))
    assert [x.tolist() for x in met] == [
        CLEAN.features[2:120].tolist(),
        CLEAN.test_features.tolist(),
    ]


@pytest.mark.usefixtures("quick_judge")
def test_explainer_leaves_out_its_own_and_its_classifiers_samples():
    keep = TEST.labels != 4
    x, labels, captions = TEST.x[keep], TEST.labels[keep], np.array(TEST.captions)[keep].tolist()
    given = fit("gcm-cf", x[:11], labels[:11] - (labels[:11] > 4), np.delete(ATTRIBUTES, 4, 0))
    model = fit("explainer", labels=TRAIN.labels - (TRAIN.labels > 4), classifier=given)
    labels = labels - (labels > 4)
    mixed = np.vstack([TRAIN.x[:2], x]), np.r_[0, 1, labels], TRAIN.captions[:2] + captions
    with pytest.warns(UserWarning, match="13 of 35"):
        found = model.evaluate(*mixed)
    assert found == model.evaluate(x[11:], labels[11:], captions[11:]) | {"left_out": 13}
    assert (
        json.loads(json.dumps(model.evaluate(*mixed, include_training=True)))["included_training"]
        == 13
    )


def test_photos_are_known_by_their_pictures_and_zero_has_no_sign():
    pictures = np.random.default_rng(0).integers(256, size=(168, 4, 4, 3), dtype=np.uint8)
    data = replace(CLEAN, features=CLEAN.features.clip(0), pictures=pictures)
    model = fit("gcm-cf", data.train_features.astype(np.float64), attributes=data)
    rounded = replace(LEAKY, features=data.features * (1 + 1e-6), pictures=pictures)
    signed = replace(LEAKY, features=np.where(data.features == 0, -0.0, data.features))
    for other in (rounded, signed):
        with pytest.warns(UserWarning, match="12 of 48"):
            scores(model, other)


def bits(rng, count, width, flips):
    labels = np.arange(count) % 8
    patterns = np.random.default_rng(1).random((8, width)) < 0.5
    return (patterns[labels] ^ (rng.random((count, width)) < flips)).astype(np.float32), labels


@pytest.mark.parametrize(
    ("width", "flips"), every(2, [(4, 0.1), (12, 0.1), (30, 0.03), (20, 0), (10, 0.5)])
)
def test_discrete_samples_that_match_by_chance_stay(width, flips):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        (x, labels), (new, _) = (bits(rng, count, width, flips) for count in (400, 200))
        assert (x == new[:, None]).all(2).any()
        known = Fingerprints.of(x, labels)
        assert not known.met(new).any()
        assert known.met(x[::-1]).all()


def test_leak_is_found_in_discrete_and_in_oversampled_data():
    rng = np.random.default_rng(0)
    (x, labels), (new, _) = (bits(rng, count, 16, 0.15) for count in (400, 100))
    assert Fingerprints.of(x, labels).met(np.vstack([x[:100], new]))[:100].all()
    for x in (rng.normal(size=(400, 2)), bits(rng, 400, 64, 0.3)[0]):
        known = Fingerprints.of(x[:200].repeat(3, 0), labels[:200].repeat(3))
        assert np.flatnonzero(known.met(x[199:])).tolist() == [0]


def test_a_loaded_model_still_takes_equal_discrete_samples_for_chance(tmp_path):
    rng = np.random.default_rng(0)
    train, test = (bits(rng, count, 12, 0.1) for count in (400, 200))
    fit("open-set", *train).save(tmp_path)
    assert "left_out" not in pyzsl.load(tmp_path).evaluate(*test, baselines=False)
