import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pandas as pd
import pytest

import pyzsl
from pyzsl import GCMCF, evaluate
from pyzsl._core import ModelState
from pyzsl.zeroshot import _answers, _predictor


@pytest.fixture(scope="module")
def frame(data):
    names = [f"kind {row}" for row in range(len(data.attributes))]
    return pd.DataFrame(data.attributes, index=names, columns=list("abcde"))


@pytest.fixture(scope="module")
def trained_on_names(data, frame):
    return GCMCF(epochs=1).fit(data.train_features, frame.index[data.train_labels], frame)


@pytest.fixture
def named(trained_on_names):
    return copy.copy(trained_on_names)


def test_predict_follows_the_gate(model, data):
    out = model.gate(data.features)
    np.testing.assert_array_equal(out.is_seen, out.log_odds > model.margin_)
    best = np.where(out.is_seen, out.seen_classes[:, 0], out.unseen_classes[:, 0])
    np.testing.assert_array_equal(model.predict(data.features), best)
    np.testing.assert_array_equal(model.seen_, data.seen)


@pytest.mark.parametrize("n", [1, 3, 4, 24])
def test_top_starts_with_the_label_and_then_falls(model, data, n):
    labels, probability = model.predict_top(data.features, n, return_probability=True)
    np.testing.assert_array_equal(labels[:, 0], model.predict(data.features))
    np.testing.assert_array_equal(labels, model.predict_top(data.features, n))
    assert all(len(set(row)) == n for row in labels.tolist())
    assert (np.diff(probability[:, 1:]) <= 0).all()
    dense = model.predict_proba(data.features)
    if n > model.k:
        np.testing.assert_array_equal(probability, np.take_along_axis(dense, labels, 1))


def test_probability_is_the_sides_times_the_share_of_its_list(model, data):
    out, dense = model.gate(data.features), model.predict_proba(data.features)
    np.testing.assert_allclose(dense.sum(1), 1, rtol=1e-5)
    side = np.where(out.is_seen, dense[:, data.seen].sum(1), dense[:, ~data.seen].sum(1))
    lists = np.where(out.is_seen[:, None], out.seen_classes, out.unseen_classes)
    listed = np.take_along_axis(dense, lists, 1)
    probability = model.predict_top(data.features, 1, return_probability=True)[1][:, 0]
    np.testing.assert_allclose(probability, side * listed[:, 0] / listed.sum(1), rtol=1e-3)


def test_calibrate_follows_the_users_samples(model, data):
    noisy = data.features + 1.5 * np.random.default_rng(0).normal(size=data.features.shape)
    before = model.predict_top(noisy, 1, return_probability=True)
    after = model.calibrate(noisy, data.labels).predict_top(noisy, 1, return_probability=True)
    error_before, error_after = (
        abs(probability.mean() - (labels[:, 0] == data.labels).mean())
        for labels, probability in (before, after)
    )
    assert error_after < 0.06 < error_before
    share = model.predict_proba(noisy)[:, data.seen].sum(1).mean()
    assert share == pytest.approx(data.seen[data.labels].mean(), abs=0.01)


def test_calibrate_needs_both_sides(model, data):
    with pytest.raises(ValueError, match="both seen and unseen"):
        model.calibrate(data.train_features + 0.01, data.train_labels)


def test_counterfactuals_change_the_class_in_the_inputs_space(model, data):
    x, classes = data.test_features[:40], np.array([0, 1, 2, 5])
    redrawn = model.counterfactuals(x, classes)
    assert redrawn.shape == (40, 4, x.shape[1])
    relabelled = model.predict(redrawn.reshape(160, -1)).reshape(40, 4)
    assert (relabelled == classes).mean() > 0.9


def test_a_nan_sample_gets_no_label_and_leaves_the_rest(model, named, data):
    x = data.features[:5].copy()
    clean = model.predict(x)
    x[1, 0] = np.nan
    np.testing.assert_array_equal(model.predict(x), np.where(np.arange(5) == 1, -1, clean))
    assert np.isnan(model.predict_proba(x)).all(1).tolist() == [False, True, False, False, False]
    assert model.predict_top(x, 2)[1].tolist() == [-1, -1]
    assert named.predict(x)[1] is None


def test_no_samples_give_empty_results(model, data):
    x = data.features[:0]
    assert model.predict(x).shape == (0,)
    assert model.predict_proba(x).shape == (0, 24)
    assert model.predict_top(x, 5).shape == (0, 5)
    assert model.counterfactuals(x, [1, 2]).shape == (0, 2, 20)


@pytest.mark.slow
def test_names_go_in_and_come_out(named, data, frame):
    by_row = GCMCF(epochs=1).fit(data.train_features, data.train_labels, frame)
    assert named.classes_.tolist() == frame.index.tolist()
    assert (
        named.predict(data.features).tolist() == frame.index[by_row.predict(data.features)].tolist()
    )
    np.testing.assert_array_equal(
        named.counterfactuals(data.features, ["kind 3"]), by_row.counterfactuals(data.features, [3])
    )
    with pytest.raises(ValueError, match="'kind 99', which is not the name of a class"):
        named.counterfactuals(data.features, ["kind 99"])


@pytest.mark.slow
def test_an_integer_index_gives_names_and_not_rows(data):
    frame = pd.DataFrame(data.attributes, index=1000 - np.arange(24))
    model = GCMCF(epochs=1).fit(data.train_features, 1000 - data.train_labels, frame)
    assert (model.predict(data.test_features) == 1000 - data.test_labels).mean() > 0.8


@pytest.mark.slow
def test_added_classes_match_columns_by_name(data, frame):
    known, labels = frame[data.seen], frame.index[data.train_labels]
    model = GCMCF(epochs=1).fit(data.train_features, labels, known)
    model.add_classes(frame[~data.seen].iloc[:, ::-1])
    assert model.classes_.tolist() == [*known.index, *frame.index[~data.seen]]
    assert (model.predict(data.test_features) == frame.index[data.test_labels]).mean() > 0.8


def test_adding_a_distant_class_changes_no_score(model, data):
    before = evaluate(model, data, baselines=False)["zsl_top1"]
    model.add_classes(np.full((1, 5), 3.0))
    assert model.classes_.tolist() == list(range(25))
    assert evaluate(model, data, baselines=False)["zsl_top1"] == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((1, 5)),), "names must be given"),
        ((np.ones((1, 5)), ["kind 2"]), "names must be distinct, got 'kind 2'"),
        ((np.ones((2, 5)), ["new"]), "names must have one entry for each"),
        ((np.ones((1, 5)), [7]), "names must be like the model's 'kind 0'"),
        ((np.ones((1, 4)), ["new"]), "attributes has 4 columns"),
        ((pd.DataFrame(np.ones((1, 5)), ["new"], list("abcdx")),), "model's columns"),
    ],
)
def test_a_bad_addition_changes_nothing(named, arguments, message):
    with pytest.raises(ValueError, match=message):
        named.add_classes(*arguments)
    assert len(named.classes_) == 24


def test_mistakes_in_prediction_are_named(model, data):
    with pytest.raises(ValueError, match="19 columns but the model was trained on 20"):
        model.predict(data.features[:, 1:])
    with pytest.raises(ValueError, match="n must be from 1 to 24"):
        model.predict_top(data.features, 25)
    with pytest.raises(ValueError, match="not trained yet"):
        GCMCF().predict(data.features)


@pytest.mark.parametrize(
    "mode", [{"precision": "int8"}, {"precision": "bfloat16"}, {"shortlist": 8}], ids=str
)
def test_faster_modes_agree_and_survive_saving(model, data, mode, tmp_path):
    x = data.test_features
    labels = model.predict(x, **mode)
    assert model.agreement(x, **mode) == np.mean(labels == model.predict(x)) > 0.98
    assert (model.predict_top(x, 2, **mode)[:, 0] == labels).all()
    model.save(tmp_path)
    np.testing.assert_array_equal(
        pyzsl.load(tmp_path).gate(x, **mode).seen_logits, model.gate(x, **mode).seen_logits
    )


def test_modes_are_really_used(model, data):
    x = data.test_features
    assert (model.gate(x, shortlist=2).seen_classes[:, 1:] == -1).all()
    assert (model.gate(x, precision="bfloat16").seen_logits != model.gate(x).seen_logits).any()
    with pytest.raises(ValueError, match="shortlist must be from 2"):
        model.predict(x, shortlist=0)
    with pytest.raises(ValueError, match="precision must be one of"):
        model.predict(x, precision="half")


def test_added_classes_reach_the_gates_that_are_already_built(model, data, monkeypatch):
    x, untouched = data.test_features, copy.copy(model)
    before = model.predict(x), model.predict(x, shortlist=8)
    with monkeypatch.context() as patch:
        patch.delattr(type(model.state_.fitted.model), "build_gate")
        model.add_classes(data.attributes[:4] + 0.01).predict(x, shortlist=8)
    fresh = copy.copy(untouched).add_classes(data.attributes[:4] + 0.01)
    for mode in ({}, {"shortlist": 28}):
        assert (model.predict(x, **mode) == fresh.predict(x)).all()
    assert (model.gate(x, shortlist=8).unseen_classes >= 24).any()
    assert (untouched.predict(x) == before[0]).all()


def test_an_array_on_disk_is_read_in_blocks(model, data, tmp_path, monkeypatch):
    x = np.tile(data.test_features.astype(np.float64), (15, 1))
    expected = model.predict(x)
    np.save(tmp_path / "x.npy", x)
    mapped, sizes, convert = np.load(tmp_path / "x.npy", mmap_mode="r+"), [], ModelState.features
    monkeypatch.setattr(_answers, "_BLOCK", 1)
    monkeypatch.setattr(
        ModelState, "features", lambda s, v, **o: (sizes.append(len(v)), convert(s, v, **o))[1]
    )
    assert (model.predict(mapped) == expected).all()
    assert (model.predict_top(mapped, 2)[:, 0] == expected).all()
    assert model.predict_proba(mapped).shape == (len(x), 24)
    assert max(sizes) == 1024 < len(x)
    mapped[2500, 1] = np.inf
    with pytest.raises(ValueError, match="at row 2500, column 1"):
        model.gate(mapped)


def test_a_first_prediction_does_not_wait_for_that_of_another_model(
    trained, data, tmp_path, monkeypatch
):
    trained.save(tmp_path)
    slow, quick, entered, done = pyzsl.load(tmp_path), pyzsl.load(tmp_path), Event(), Event()
    fingerprints, overtaken = _predictor.fingerprints, []

    def stalling(attributes):
        if not entered.is_set():
            entered.set()
            overtaken.append(done.wait(20))
        return fingerprints(attributes)

    monkeypatch.setattr(_predictor, "fingerprints", stalling)
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(slow.predict, data.features)
        assert entered.wait(20)
        ours = quick.predict(data.features)
        done.set()
    assert overtaken == [True]
    np.testing.assert_array_equal(ours, theirs.result())
