import copy

import numpy as np
import pandas as pd
import pytest

import pyzsl
from pyzsl import Contrast
from tests.tiers import every


@pytest.fixture(scope="module")
def task():
    """Of 30 attributes, only the first four show in the samples."""
    rng = np.random.default_rng(0)
    attributes, labels = rng.normal(size=(120, 30)), np.arange(1100) % 110
    x = attributes[labels, :4] @ rng.normal(size=(4, 16)) + 0.2 * rng.normal(size=(1100, 16))
    table = pd.DataFrame(attributes, columns=[f"a{i}" for i in range(30)])
    return pyzsl.GCMCF(epochs=2).fit(x, labels, table), x[:150], attributes


def test_swapping_the_named_attributes_flips_the_decision_and_random_ones_do_not(task):
    model, x, attributes = task
    rng, flips = np.random.default_rng(1), {"named": [], "random": []}
    contrasts = model.contrast(x, n=3)
    assert [[own.label, own.rival] for own in contrasts] == model.predict_top(x, 2).tolist()
    for kind, found in flips.items():
        pairs = np.array([attributes[[own.label, own.rival]] for own in contrasts])
        for pair, own in zip(pairs, contrasts, strict=True):
            named = [int(name[1:]) for name in own.attributes]
            columns = named if kind == "named" else rng.choice(30, 3, replace=False)
            pair[:, columns] = pair[::-1, columns]
        swapped = copy.deepcopy(model)
        chances = swapped.add_classes(pairs.reshape(-1, 30)).predict_proba(x)[:, 120:]
        own = chances.reshape(len(x), -1, 2)[range(len(x)), range(len(x))]
        found += (own[:, 1] > own[:, 0]).tolist()
    assert np.mean(flips["named"]) > 0.7 > 0.2 > np.mean(flips["random"])


@pytest.mark.parametrize(
    "estimator",
    every(
        4,
        [
            pyzsl.GCMCF(epochs=1),
            pyzsl.GCMCF(epochs=1, settings={"compositional": True, "calibrated": False}),
            pyzsl.TFVAEGAN(epochs=4, settings={"calibrated": False, "feedback_rate": 0.01}),
            pyzsl.TFVAEGAN(
                preset="cub", epochs=3, settings={"hidden_size": 32, "generator_rate": 0.02}
            ),
        ],
    ),
    ids=repr,
)
def test_weights_add_up_to_the_gap_in_distance(estimator, data):
    attributes = data.attributes * (data.attributes > -0.3)  # exact zeros have no gradient
    model = estimator.fit(data.train_features, data.train_labels, attributes)
    x, own, rival = data.test_features[:20], data.test_labels[:20], np.arange(20)[::-1]
    contrasts, predictor = model.contrast(x, own, rival), model.state_.fitted
    far = (
        -predictor._distance_logits(predictor.points(model.state_.features(x))).numpy()
        / predictor.calibration.scale
    )
    gaps = far[range(20), rival] - far[range(20), own]
    np.testing.assert_allclose([c.gap for c in contrasts], gaps, rtol=1e-3, atol=1e-3 * gaps.max())
    np.testing.assert_allclose([sum(c.weights) for c in contrasts], gaps, atol=0.02 * np.ptp(gaps))


def test_given_label_is_set_against_the_predicted_one(task):
    model, x, attributes = task
    first = model.contrast(x[:1])[0]
    turned = model.contrast(x[:1], [first.rival])[0]
    assert (turned.rival, turned.attributes) == (first.label, first.attributes)
    np.testing.assert_allclose(turned.weights, np.negative(first.weights), rtol=1e-3)
    column = int(first.attributes[0][1:])
    change = attributes[first.label, column] - attributes[first.rival, column]
    assert first.differences[0] == pytest.approx(change)
    assert model.contrast(x[:1], [3], [3])[0].attributes == ()
    assert model.contrast(x[:0]) == []


def test_contrast_reads_as_a_sentence():
    parts = {"attributes": ("stripes", "size", "mane"), "differences": (1, -2, 1), "gap": 3}
    assert str(Contrast(label="zebra", rival="horse", weights=(3.21, -1, 0.5), **parts)) == (
        "zebra, not horse, because stripes is higher (+3.21), mane is higher (+0.5), "
        "although size is lower (-1)"
    )


@pytest.mark.slow
def test_weights_add_up_where_samples_and_not_attributes_set_the_classes_apart():
    rng, labels = np.random.default_rng(0), np.arange(400) % 20
    x = 10 * rng.normal(size=(20, 6))[labels] + rng.normal(size=(400, 6))
    model = pyzsl.GCMCF(epochs=1).fit(x, labels, rng.normal(size=(20, 2)))
    assert model.state_.fitted.model.architecture.residuals
    for contrast in model.contrast(x[:20]):
        assert sum(contrast.weights) == pytest.approx(contrast.gap, rel=0.05)
