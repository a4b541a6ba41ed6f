from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import pyzsl
from tests.zeroshot.world import (
    ALL,
    ATTRIBUTES,
    EVERY_KIND,
    LISTED,
    MEANS,
    NAMES,
    SEEN,
    dataset,
    draw,
    trained,
)

X = draw(range(LISTED), 3)[0]
FAR = 4 * np.random.default_rng(0).normal(size=(50, 24))


def rejected(model, x, rate=0.05, **mode):
    return model.predict(x, false_rejection=rate, **mode) == -1


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_rate_holds_on_each_side_and_far_samples_are_rejected(kind):
    # Classes differ more than their samples, so it takes many to measure the rate.
    model = trained(kind).add_classes(ATTRIBUTES[LISTED:])
    for rate in (0.05, 0.3):
        for side in range(SEEN), range(SEEN, ALL):
            assert rejected(model, draw(side, 20)[0], rate).mean() <= rate + 0.02
    assert rejected(model, draw(range(SEEN, ALL), 5)[0], 0.5).mean() > 0.1
    assert rejected(model, FAR).mean() > 0.95


def test_the_others_keep_their_labels_and_probabilities():
    model, x = trained(), np.vstack([X, FAR, X[:1] * np.nan])
    labels, chances = model.predict_top(x, 3, return_probability=True)
    found, theirs = model.predict_top(x, 3, return_probability=True, false_rejection=0.05)
    is_far = model.unknown_score(x) > model.unknown_threshold(0.05)
    assert 50 <= is_far.sum() < 60
    np.testing.assert_array_equal(found, np.where(is_far[:, None], -1, labels))
    np.testing.assert_array_equal(theirs, np.where(is_far[:, None], np.nan, chances))
    np.testing.assert_array_equal(model.predict(x, false_rejection=0.05), found[:, 0])


@pytest.mark.slow
def test_among_names_rejected_is_minus_one_and_nan_is_none():
    model, x = trained(named=True), np.vstack([MEANS[:1], FAR[:1], FAR[:1] * np.nan])
    assert model.predict(x, false_rejection=0.05).tolist() == ["kind 0", -1, None]
    assert model.predict(x[:0], false_rejection=0.05).shape == (0,)


@pytest.mark.parametrize(
    "mode", [{"precision": "int8"}, {"precision": "bfloat16"}, {"shortlist": 4}, {"agreement": 0.9}]
)
def test_every_search_mode_rejects_the_same_samples(mode):
    model, x = trained(), np.vstack([X, FAR])
    assert (rejected(model, x, 0.3, **mode) == rejected(model, x, 0.3)).mean() > 0.95


def test_a_sample_that_differs_only_outside_the_space_is_rejected():
    model = trained()
    space = model.state_.fitted.model.space
    unseen_direction = np.linalg.svd(space.projection.numpy())[0][:, -1] * space.divisor.numpy()
    moved = X + 12 * unseen_direction
    np.testing.assert_array_equal(model.predict(moved), model.predict(X))
    assert rejected(model, moved).all()


def test_the_threshold_outlasts_saving_other_classes_and_another_gate(tmp_path):
    trained().save(tmp_path)
    model = pyzsl.load(tmp_path)
    np.testing.assert_array_equal(model.unknown_score(X), trained().unknown_score(X))
    model.remove_classes([*range(2, 30), *range(34, LISTED)]).set_gate("prototypes")
    assert model.unknown_threshold(0.05) == trained().unknown_threshold(0.05)
    assert rejected(model, draw([0, 1, 30, 31], 100)[0]).mean() < 0.07


def test_calibrate_follows_samples_that_scatter_more_if_there_are_enough():
    x, labels = draw(range(LISTED), 20)
    x += np.random.default_rng(5).normal(size=x.shape)
    assert rejected(trained(), x[1::2]).mean() > 0.2
    assert rejected(trained().calibrate(x[::2], labels[::2]), x[1::2]).mean() < 0.07
    before, after = (
        m.state_.fitted.evidence.seen
        for m in (trained(), trained().calibrate(x[::99], labels[::99]))
    )
    assert before is after


def test_a_released_model_asks_for_calibration_and_then_rejects():
    model = pyzsl.load(Path(__file__).parents[1] / "fixtures" / "model-v1")
    labels = np.arange(len(model.classes_)).repeat(20)
    x = np.random.default_rng(0).random((len(labels), model.n_features_in_))
    with pytest.raises(ValueError, match="calibrate"):
        model.predict(x, false_rejection=0.05)
    model.calibrate(x, model.classes_[labels])
    assert rejected(model, x).mean() <= 0.05
    assert rejected(model, 100 * x).all()


@pytest.mark.parametrize("rate", [0, 1, 5, -0.1, np.nan])
def test_a_rate_is_between_0_and_1(rate):
    with pytest.raises(ValueError, match="false_rejection must be between 0 and 1"):
        trained().predict(X, false_rejection=rate)


def test_evaluate_counts_rejections_by_side_and_takes_unlisted_classes():
    model, data = trained(), dataset(ALL)
    with pytest.raises(ValueError, match="has no class 'kind 100'"):
        pyzsl.evaluate(model, data, baselines=False)
    found = pyzsl.evaluate(model, data, baselines=False, false_rejection=0.3)
    x, sides = data.test_features, np.digitize(data.test_labels, [SEEN, LISTED])
    for number, side in enumerate(["seen", "unseen", "unlisted"]):
        expected = 100 * rejected(model, x[sides == number], 0.3).mean()
        assert found["rejected"][side] == pytest.approx(expected)
    expected = 100 * roc_auc_score(sides == 2, model.unknown_score(x))
    assert found["rejected"]["auroc"] == pytest.approx(expected, abs=0.01)
    kept = data.test_labels < LISTED
    listed = pyzsl.Dataset(
        features=data.features,
        labels=data.labels,
        attributes=ATTRIBUTES,
        train=data.train,
        test=data.test[kept],
        class_names=NAMES,
    )
    assert found["harmonic"] == pyzsl.evaluate(model, listed, baselines=False)["harmonic"]
