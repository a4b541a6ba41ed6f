"""A vector that is far from the data in any direction is unknown."""

import numpy as np
import pytest
import torch

import pyzsl
from pyzsl._core import threshold
from pyzsl.openset import _scoring
from tests.tiers import every

BY_DISTANCE = [rule for rule in _scoring.RULES if rule not in ("softmax", "max-logit")]


def trained(x, labels):
    model = pyzsl.OpenSetRecognizer(epochs=1).fit(x[:-200], labels[:-200])
    assert (model.predict(x[-200:]) == labels[-200:]).mean() > 0.85
    return model, x[-200:]


def unknown(model, x):
    return (model.predict(x) == -1).mean()


@pytest.mark.parametrize("samples", every(2, [400, 2000]))
def test_novelty_outside_the_components_is_unknown_by_every_distance(samples, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(samples) % 4
    axes = np.linalg.qr(rng.normal(size=(300, 300)))[0]
    x = (3 * rng.normal(size=(4, 200))[labels] + rng.normal(size=(samples, 200))) @ axes[:200]
    model, known = trained(x, labels)
    model.save(tmp_path)
    model = pyzsl.load(tmp_path)
    for model.rule in BY_DISTANCE:
        assert unknown(model, known + 20 * axes[200:].repeat(2, 0)) == 1


@pytest.mark.parametrize("factor", [0, 0.2, 5, 1e6])
def test_a_networks_features_at_another_length_are_unknown(factor):
    rng, labels = np.random.default_rng(0), np.arange(800) % 4
    model, known = trained(rng.random((4, 100))[labels] + 0.2 * rng.random((800, 100)), labels)
    assert unknown(model, factor * known) == 1


def test_rounding_is_no_novelty_where_all_lengths_are_one():
    rng, labels = np.random.default_rng(0), np.arange(800) % 4
    x = rng.random((4, 100))[labels] + 0.2 * rng.random((800, 100))
    model, known = trained(x / x.sum(1, keepdims=True), labels)
    assert unknown(model, known.astype(np.float16)) < 0.15


@pytest.mark.parametrize("features", [6, 200])
def test_a_change_in_a_feature_that_never_varied_is_unknown(features):
    rng, labels = np.random.default_rng(0), np.arange(1000) % 4
    x = 3 * rng.normal(size=(4, features))[labels] + rng.normal(size=(1000, features))
    x[:, 0], x[:, 1] = -7, x[:, 1] + 2000
    model, known = trained(x, labels)
    known[:, 0] += 100
    assert unknown(model, known) == 1


@pytest.mark.parametrize("count", [2, 3, 8])
def test_too_few_scores_for_the_rate_still_keep_to_it(count):
    draws = torch.randn(4000, count + 1, generator=torch.Generator().manual_seed(0))
    spread, mean = torch.std_mean(draws[:, 1:], 1, correction=0, keepdim=True)
    rejected = [row[0] > threshold(row[1:], 0.05) for row in (draws - mean) / spread]
    assert np.mean(rejected) == pytest.approx(0.05, abs=0.012)


def test_one_far_feature_among_a_networks_many_is_unknown():
    rng, labels = np.random.default_rng(0), np.arange(800) % 4
    x = (rng.normal(size=(4, 500))[labels] + rng.normal(size=(800, 500))).clip(0)
    model, known = trained(x, labels)
    assert unknown(model, known + 30 * np.eye(200, 500)) == 1


@pytest.mark.filterwarnings("ignore:only 2 samples")
def test_two_held_out_samples_keep_known_vectors_and_reject_far_ones():
    for seed in range(12):
        rng, labels = np.random.default_rng(seed), np.arange(210) % 2
        features = [3, 16, 200][seed % 3]
        x = 5 * np.eye(features)[labels] + 0.5 * rng.normal(size=(210, features))
        model = pyzsl.OpenSetRecognizer(epochs=1).fit(x[:10], labels[:10])
        assert unknown(model, x[10:]) < 0.1
        assert unknown(model, x[10:] + 30) == 1


@pytest.mark.slow
def test_rare_classes_keep_their_samples():
    rng = np.random.default_rng(0)
    means = np.stack(np.divmod(np.arange(16.0), 4), 1)
    labels, new = (
        np.arange(16).repeat(np.tile([100, 4, 4, 100, 4, 100, 100, 4], 2)),
        np.arange(800) % 16,
    )
    x, new_x = (means[own] + 0.17 * rng.normal(size=(len(own), 2)) for own in (labels, new))
    nearest = np.square(new_x[:, None] - means).sum(2).argmin(1)
    model = pyzsl.OpenSetRecognizer(false_rejection=0.01).fit(x, labels)
    assert (model.predict(new_x) == new).mean() > (nearest == new).mean() - 0.05
