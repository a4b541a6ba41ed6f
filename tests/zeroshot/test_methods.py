"""Each method learns a task that a broken one fails, and its model works as an estimator."""

import copy
from typing import get_args

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import pyzsl
from pyzsl import GCMCF, TFVAEGAN, Dataset, evaluate
from pyzsl.cli._commands import _KINDS
from pyzsl.cli._options import PresetOption
from pyzsl.zeroshot import _classifiers, _two_stage
from pyzsl.zeroshot._presets import PRESETS, RELATIVES
from tests.tiers import every

# The published networks start from noise, so all that they know has been learned.
SMALL = {
    "hidden_size": 64,
    "synthetic": 21,
    "classifier_rate": 0.05,
    "classifier_epochs": 10,
    "critic_steps": 2,
    "critic_weight": 1.0,
    "encoder_rate": 3e-3,
    "generator_rate": 3e-3,
    "critic_rate": 5e-3,
    "decoder_rate": 3e-3,
}


@pytest.fixture(scope="module")
def corners():
    """Classes are corners of a cube, and each attribute switches two features on."""
    rng = np.random.default_rng(0)
    bits = (np.arange(16)[:, None] >> np.arange(4)) & 1
    labels = np.arange(16 * 26) % 16
    x = np.repeat(bits[labels], 2, axis=1) + 0.1 * rng.normal(size=(len(labels), 8))
    test = np.isin(labels, [1, 6, 11, 12]) | (np.arange(len(x)) >= 16 * 21)
    return Dataset(features=x, labels=labels, attributes=2 * bits - 1, test=test)


def fit(model, data, **options):
    return model.fit(data.train_features, data.train_labels, data.attributes, **options)


def scores(model, data):
    return evaluate(model, data, baselines=False)


@pytest.fixture(scope="module")
def published(corners):
    settings = SMALL | {"scale": 8.0, "kl_ramp_epochs": 10, "classifier_epochs": 20}
    return fit(GCMCF(preset="cub", epochs=30, settings=settings), corners)


@pytest.fixture(scope="module")
def fast(data):
    return fit(TFVAEGAN(epochs=1), data)


@pytest.mark.slow
@pytest.mark.parametrize("method", RELATIVES)
def test_each_relative_learns_from_the_papers_start(corners, method):
    epochs = 30 if RELATIVES[method].get("feedback") != "none" else 60
    model = fit(TFVAEGAN(method=method, preset="cub", epochs=epochs, settings=SMALL), corners)
    found = scores(model, corners)
    assert found["zsl_top1"] > 90
    assert found["harmonic"] > (50 if method == "f-clswgan" else 80)  # a GAN alone is slower


@pytest.mark.slow
def test_a_generator_that_does_not_learn_fails_that_task(corners):
    settings = SMALL | {"generator_rate": 0, "feedback_rate": 0}
    found = scores(fit(TFVAEGAN(preset="cub", epochs=10, settings=settings), corners), corners)
    assert found["harmonic"] < 30


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["distance", "joint", "discriminant"])
def test_published_gcm_cf_learns_behind_each_gate(published, corners, gate):
    assert scores(copy.deepcopy(published).set_gate(gate), corners)["harmonic"] > 80


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"fakes": "counterfactuals"}, {"conditional_encoder": True}])
def test_gcm_cfs_other_forms_learn(corners, settings):
    settings = SMALL | settings | {"scale": 8.0, "gate": "distance", "classifier": "distance"}
    model = fit(GCMCF(preset="cub", epochs=30, settings=settings | {"kl_ramp_epochs": 5}), corners)
    assert scores(model, corners)["harmonic"] > 80
    # The tiled gate and the dense pass agree.
    x = corners.test_features
    assert (model.predict_top(x, 2)[:, 0] == model.predict(x)).all()
    with pytest.raises(ValueError, match="int8 cannot run a generator with feedback"):
        model.predict(x, precision="int8")


@pytest.mark.slow
def test_the_classifier_gate_tells_the_sides_one_sample_at_a_time(published, corners):
    x, is_seen = corners.test_features[-16:], corners.seen[corners.test_labels[-16:]]
    out = published.gate(x)
    assert out.log_odds[is_seen].min() > out.log_odds[~is_seen].max()
    np.testing.assert_allclose(published.gate(x[5:7]).log_odds, out.log_odds[5:7], atol=1e-3)
    quick = copy.deepcopy(published).set_gate("discriminant").gate(x)
    assert spearmanr(quick.log_odds, out.log_odds).statistic > 0.5


def test_the_discriminant_gate_is_lda_of_real_features_and_counterfactuals(fast, data, monkeypatch):
    monkeypatch.setattr(_two_stage, "_SHRINKAGE", 0.0)
    p = fast.state_.fitted
    model, seen, how = p.model, p.classes.seen, p.inference.changed({"synthetic": 4000})
    point = model.space(torch.tensor(data.test_features[:1]))
    torch.manual_seed(0)
    fake = _classifiers.synthesise(
        model, model.encode_classes(p.classes.attributes[~seen]), 4000, point[0]
    )
    labels = np.concatenate([p.real.labels, np.flatnonzero(~seen).repeat(4000)])
    lda = LinearDiscriminantAnalysis().fit(torch.cat([p.real.points, fake]).numpy(), labels)
    expected = lda.decision_function(point.numpy())[0]
    found = _two_stage.DiscriminantGate(model, p.real, p.encoded, seen, how)(point)[0]
    assert np.polyfit(expected, found, 1)[0] == pytest.approx(1, abs=0.05)
    assert np.corrcoef(expected, found)[0, 1] > 0.998


def test_any_zsl_classifier_can_stand_behind_the_gate(model, fast, data):
    x, asked = data.test_features, []
    is_seen = model.gate(x).is_seen
    found = model.predict(x, zsl_classifier=lambda rows: (asked.append(rows), [5] * len(rows))[1])
    np.testing.assert_array_equal(asked[0], x[~is_seen])
    np.testing.assert_array_equal(found, np.where(is_seen, model.predict(x), 5))
    assert (model.predict(x, zsl_classifier=fast.predict_unseen) == data.test_labels).mean() > 0.9
    with pytest.raises(ValueError, match="zsl_classifier's answer must have one entry"):
        model.predict(x, zsl_classifier=lambda rows: [5])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GCMCF, TFVAEGAN])
def test_unlabeled_samples_move_unseen_classes_to_where_they_are(kind):
    rng = np.random.default_rng(0)
    attributes, labels = rng.normal(size=(12, 4)), np.arange(600) % 12
    means = 2 * attributes @ rng.normal(size=(4, 10))
    means[8:] += 2.5 * rng.normal(size=(4, 10))  # what the attributes do not say
    x, unseen = means[labels] + 2 * rng.normal(size=(600, 10)), labels >= 8

    def error(unlabeled):
        settings = {"calibrated": False, "least_steps": 0, "epochs": 25}
        model = kind(settings=settings)
        model.fit(x[~unseen], labels[~unseen], attributes, unlabeled=unlabeled)
        return np.square(model.counterfactuals(x[unseen], range(8, 12)).mean(0) - means[8:]).sum()

    assert error(x[unseen]) < 0.85 * error(None)


def test_tf_vaegan_is_calibrated_and_its_answers_agree(fast, data):
    x, found = data.test_features, scores(fast, data)
    assert found["harmonic"] > 85
    assert fast.margin_ != 0
    out, probabilities = fast.gate(x), fast.predict_proba(x)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(out.log_odds, out.seen_logits[:, 0] - out.unseen_logits[:, 0])
    for n in (3, 12):
        np.testing.assert_array_equal(fast.predict_top(x, n)[:, 0], fast.predict(x))
    unseen = ~data.seen[data.test_labels]
    hits = fast.predict_unseen(x[unseen]) == data.test_labels[unseen]
    assert found["zsl_top1"] == pytest.approx(100 * hits.mean())
    with pytest.raises(ValueError, match="precision and shortlist apply to a model that labels by"):
        fast.predict(x, shortlist=4)
    tuned = copy.copy(fast).tune(x, 0.9)
    np.testing.assert_array_equal(tuned.predict(x, agreement=0.9), fast.predict(x))
    search = evaluate(fast, data, baselines=False, agreement=0.9)["search"]
    assert (tuned.tuning_, search["tuning"], search["agreement"]) == ({}, None, 1)


@pytest.mark.parametrize("gate", ["distance", "joint", "classifier", "discriminant"])
def test_nan_and_empty_input_behind_each_gate(fast, data, gate):
    model, x = copy.deepcopy(fast).set_gate(gate), data.test_features[:2].copy()
    expected = model.predict(x)[1]
    x[0, 0] = np.nan
    assert model.predict(x).tolist() == [-1, expected]
    assert model.predict_unseen(x)[0] == -1
    assert model.predict_proba(x[:0]).shape == (0, 24)


@pytest.mark.slow
def test_add_classes_refits_the_classifier_of_a_loaded_model(data, tmp_path):
    rows = np.flatnonzero(data.seen)
    labels = np.searchsorted(rows, data.train_labels)
    TFVAEGAN(epochs=4).fit(data.train_features, labels, data.attributes[rows]).save(tmp_path)
    model = pyzsl.load(tmp_path)
    assert model.gate(data.features).is_seen.all()
    model.add_classes(data.attributes[~data.seen])
    order, unseen = np.concatenate([rows, np.flatnonzero(~data.seen)]), ~data.seen[data.labels]
    assert (order[model.predict(data.features[unseen])] == data.labels[unseen]).mean() > 0.8


@pytest.mark.parametrize("name", every(2, ["fast", "published"]))
def test_a_loaded_model_is_the_same(request, tmp_path, name):
    model = request.getfixturevalue(name)
    x = np.random.default_rng(0).random((3, model.state_.fitted.model.architecture.feature_size))
    model.save(tmp_path)
    loaded = pyzsl.load(tmp_path)
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    np.testing.assert_equal(loaded.history_, model.history_)


@pytest.mark.parametrize("kind", [GCMCF, TFVAEGAN])
@pytest.mark.parametrize("preset", every(5, PRESETS[1:]))
def test_a_published_preset_has_all_samples_and_no_margin(corners, kind, preset):
    settings = {"hidden_size": 8, "synthetic": 64, "classifier_epochs": 1}
    model = fit(kind(preset=preset, epochs=1, settings=settings), corners)
    points = model.state_.fitted.real.points
    assert (len(points), points.min(), points.max()) == (len(corners.train), 0, 1)
    assert (model.margin_, model.state_.provenance.details["held_out"]) == (0, None)


def test_the_command_offers_every_method_and_preset():
    assert list(_KINDS) == ["gcm-cf", *RELATIVES, "open-set", "explainer"]
    assert get_args(get_args(PresetOption)[0]) == PRESETS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "vae"}, "method must be one of"),
        ({"preset": "birds"}, "preset must be one of"),
        ({"settings": {"feedback": "yes"}}, "feedback must be one of"),
        ({"settings": {"noise": float("nan")}}, "noise must be from 0"),
        ({"settings": {"decoder_weight": 0}}, "needs decoder_weight above 0"),
        ({"epochs": 1, "settings": {"epochs": 2}}, "epochs is given twice"),
        ({"settings": {"synthetic": 10**8}}, "pass the limit"),
    ],
)
def test_bad_settings_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(TFVAEGAN(**options), data)


def test_bad_unlabeled_samples_are_named(data):
    with pytest.raises(ValueError, match="unlabeled has 3 columns but features has 20"):
        fit(TFVAEGAN(), data, unlabeled=np.ones((4, 3)))


@pytest.mark.slow
def test_a_model_survives_any_order_of_gates_classes_and_saving(data, tmp_path):
    settings, x = {"gate": "joint", "calibrated": False}, data.test_features
    model = fit(GCMCF(epochs=1, k=1, settings=settings), data)
    model.set_gate("discriminant").add_classes(data.attributes[:2] + 1)
    for gate in ("joint", "distance", "discriminant"):
        model.set_gate(gate).save(tmp_path)
        before, model = model, pyzsl.load(tmp_path)
        answers = (m.predict_top(x, 1, return_probability=True) for m in (before, model))
        np.testing.assert_equal(*answers)
    assert model.set_gate("distance").agreement(x, precision="int8") == 1


def test_the_papers_space_brings_no_noise_and_none_is_a_word_or_a_value():
    settings = {"space": "min-max", "feedback": "none", "hidden_size": "none"}
    recipe = TFVAEGAN(settings=settings).configs()[0]["fast"].networks
    assert (recipe.noise, recipe.feedback, recipe.hidden_size) == (0, "none", None)
