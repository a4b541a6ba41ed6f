import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import pyzsl
from pyzsl import Dataset, evaluate
from pyzsl._core.sample_encoders import SCALINGS, Scatter
from pyzsl.nn import CounterfactualGate, _tune
from pyzsl.zeroshot import _tuner

# 0.9 is tuned on WANTED samples, once DUE have come.
WANTED, DUE = 500, 1000


@pytest.fixture(autouse=True)
def tunings(monkeypatch):
    """The points of each call of `tune`. A shortlist always counts as the fastest search."""
    calls, tune = [], CounterfactualGate.tune

    def recorded(gate, x, *given, **options):
        calls.append(x)
        return tune(gate, x, *given, **options)

    def seconds(snapshots, *_):
        return [0.01 if len(snapshot.centres) else 1.0 for snapshot in snapshots]

    monkeypatch.setattr(_tuner, "_LEAST_PAIRS", 0)
    monkeypatch.setattr(_tune, "_seconds", seconds)
    monkeypatch.setattr(CounterfactualGate, "tune", recorded)
    return calls


@pytest.fixture(scope="module")
def crowded(trained):
    return copy.deepcopy(trained).add_classes(np.random.default_rng(1).normal(size=(300, 5)))


@pytest.fixture
def model(crowded):
    return copy.deepcopy(crowded)


@pytest.fixture(scope="module")
def many(data):
    """Test samples, sorted by class."""
    rows = np.sort(np.random.default_rng(2).integers(len(data.test), size=3000))
    rows = data.test[rows[data.test_labels[rows].argsort()]]
    x = data.features[rows] + 0.3 * np.random.default_rng(3).normal(size=(len(rows), 20))
    return SimpleNamespace(features=x.astype(np.float32), labels=data.labels[rows])


def as_test_set(data, features, labels):
    return Dataset(
        features=np.vstack([features, data.train_features]),
        labels=np.concatenate([labels, data.train_labels]),
        attributes=data.attributes,
        test=np.arange(len(features)),
    )


@pytest.mark.slow
def test_a_large_call_tunes_on_samples_from_all_over_it(model, many, tunings):
    x = many.features
    labels = model.predict(x, agreement=0.9)
    assert model.tuning_[0.9].mode == "shortlist"
    assert model.agreement(x, agreement=0.9) == np.mean(labels == model.predict(x)) >= 0.9
    np.testing.assert_array_equal(model.predict_top(x, 2, agreement=0.9)[:, 0], labels)

    (points,) = tunings
    rows = torch.cdist(points, model.state_.fitted.points(torch.from_numpy(x))).argmin(1).numpy()
    assert len(set(rows)) == WANTED
    assert np.bincount(rows // 500, minlength=6).min() > 50


def test_small_calls_are_exact_until_tuning_pays(model, many, tunings):
    x = np.random.default_rng(0).permutation(many.features)
    for row in x[:20, None]:
        assert model.gate(row, agreement=0.9).log_odds == model.gate(row).log_odds
    model.predict(pd.DataFrame(x[20:800]), agreement=0.9)
    assert (model.tuning_, tunings) == ({}, [])
    for rows in np.split(x[800:1200], 40):
        model.predict(rows, agreement=0.9)
    assert ([*model.tuning_], [*map(len, tunings)]) == ([0.9], [WANTED])


@pytest.mark.slow
def test_repeated_and_missing_samples_are_no_evidence(model, many, tunings):
    model.predict(np.tile(many.features[:100], (12, 1)), agreement=0.9)
    assert not tunings
    x = many.features[::2].copy()
    x[::2, 3] = np.nan
    labels = model.predict(x, agreement=0.9)
    assert [*map(len, tunings)] == [WANTED]
    np.testing.assert_array_equal(labels < 0, np.isnan(x[:, 3]))


def test_a_small_catalogue_needs_more_samples_to_repay_tuning(trained, many, monkeypatch):
    monkeypatch.undo()
    model = copy.deepcopy(trained)
    model.predict(many.features, agreement=0.9)
    assert model.tuning_ == {}


def test_a_change_ends_the_choice_but_not_in_a_copy(model, many):
    x, untuned = many.features, copy.copy(model)
    model.tune(x, 0.9)
    assert untuned.tuning_ == {}
    for changed in (
        copy.copy(model).add_classes(np.ones((2, 5))),
        copy.copy(model).calibrate(x[::10], many.labels[::10]),
    ):
        assert changed.tuning_ == {}
        found, exact = changed.gate(x[:100], agreement=0.9), changed.gate(x[:100])
        np.testing.assert_array_equal(found.unseen_logits, exact.unseen_logits)
    assert model.tuning_[0.9].mode == "shortlist"
    assert model.tune(x[:10], 0.9).tuning_[0.9].mode == "exact"


def test_no_sample_reaches_a_pickle_or_a_file(model, many, tmp_path):
    def saved():
        model.save(tmp_path)
        return pickle.dumps(model), (tmp_path / "model.safetensors").stat().st_size

    model.predict(many.features[:1])
    before = saved()
    model.predict(many.features[:600], agreement=0.9)
    assert [len(saved()[0]), saved()[1]] == [len(before[0]), before[1]]
    loaded = pyzsl.load(tmp_path)
    with torch.inference_mode(), torch.autocast("cpu"):
        loaded.predict(many.features, agreement=0.9)
    assert loaded.tuning_[0.9].mode == "shortlist"
    assert pickle.loads(pickle.dumps(loaded)).tuning_ == {}


def test_threads_tune_once_and_a_small_call_does_not_wait(model, many, tunings, monkeypatch):
    x, began, go_on, tune = many.features, Event(), Event(), CounterfactualGate.tune

    def held(*given, **options):
        began.set()
        assert go_on.wait(60)
        return tune(*given, **options)

    monkeypatch.setattr(CounterfactualGate, "tune", held)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(model.predict, x, agreement=0.9) for _ in range(2)]
        assert began.wait(60)
        meanwhile = model.predict(x[:50], agreement=0.9)
        go_on.set()
    np.testing.assert_array_equal(meanwhile, model.predict(x[:50]))
    np.testing.assert_array_equal(*(call.result() for call in calls))
    assert len(tunings) == 1


@pytest.mark.slow
def test_evaluate_measures_on_other_samples_and_reads_no_label(model, data, many, tunings):
    found = evaluate(model, as_test_set(data, **vars(many)), baselines=False, agreement=0.9)
    search = found["search"]
    assert (search["samples"], search["tuning"]["mode"]) == (3000 - WANTED, "shortlist")
    assert 0.9 <= search["agreement"] <= 1
    assert model.tuning_ == {}
    relabelled = as_test_set(data, many.features, many.labels[::-1])
    other = evaluate(model, relabelled, baselines=False, agreement=0.9)
    assert other["search"] == search
    assert other["harmonic"] < found["harmonic"]
    assert torch.equal(*tunings)


@pytest.mark.slow
def test_evaluate_scores_the_search_that_was_chosen(model, data, many, monkeypatch):
    def spoilt(gate, *_, **__):
        gate.margin = np.inf
        return _tune.Tuning("shortlist", "float32", 1, 1, 1, 1, 1, 1, 1)

    monkeypatch.setattr(CounterfactualGate, "tune", spoilt)
    unseen = np.mean(~model.gate(many.features).is_seen)
    found = evaluate(model, as_test_set(data, **vars(many)), baselines=False, agreement=0.9)
    assert found["search"]["agreement"] == pytest.approx(unseen, abs=0.02)
    assert unseen < 0.95


@pytest.mark.slow
def test_each_call_takes_the_tuned_gate_only_if_asked(model, many):
    x = many.features
    exact = model.tune(x, 0.9).predict(x)
    model.state_.fitted._tuners[0.9].tuned.gate.margin = np.inf
    assert not model.gate(x, agreement=0.9).is_seen.any()
    for labels in model.predict(x, agreement=0.9), model.predict_top(x, 1, agreement=0.9):
        assert not model.seen_[labels].any()
    assert model.seen_[exact].any()
    for agreement in (None, 1):
        np.testing.assert_array_equal(model.predict(x, agreement=agreement), exact)


def test_mistakes_are_named(model, many):
    x = many.features.copy()
    with pytest.raises(ValueError, match="give it without them; got precision int8"):
        model.predict(x, agreement=0.9, precision="int8")
    with pytest.raises(ValueError, match="give it without them; got shortlist 8"):
        model.gate(x, agreement=0.9, shortlist=8)
    with pytest.raises(ValueError, match=r"agreement must be from 0\.5 to 1, not 99"):
        model.predict_top(x, 2, agreement=99)
    with pytest.raises(ValueError, match="at least one sample"):
        model.tune(x[:0])
    x[2000:, 3] = np.inf
    with pytest.raises(ValueError, match=r"got inf at row 20\d\d, column 3"):
        model.predict(x, agreement=0.9)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("rows", [0, 3, 900])
def test_the_space_for_inference_is_that_of_training(many, scaling, rows):
    x, labels = torch.from_numpy(many.features.copy()), torch.from_numpy(many.labels)
    space = Scatter(x, labels, scaling).space(0.4, 8)[0]
    x[0], x[1, :10], x[2, 0] = 0, 0, np.nan
    found = space.for_inference(x[:rows])
    expected = space.double()(x[:rows].double()).float()
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
