"""The tables behind the scores, another margin, and the protocol."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

import pyzsl
from tests.zeroshot.world import EVERY_KIND, LISTED, NAMES, SEEN, dataset, trained, untrained

DATA = dataset()
X, TRUTH = DATA.test_features, DATA.test_labels


def evaluate(model, data=DATA, **options):
    return pyzsl.evaluate(model, data, baselines=False, **options)


@pytest.fixture(scope="module")
def result():
    return evaluate(trained(), tables=True)


def test_samples_are_those_of_predict_top(result):
    labels, chances = trained().predict_top(X, 1, return_probability=True)
    samples = result["tables"]["samples"]
    assert samples["sample"].tolist() == DATA.test.tolist()
    assert samples["truth"].tolist() == [NAMES[row] for row in TRUTH]
    assert samples["label"].tolist() == [NAMES[row] for row in labels[:, 0]]
    np.testing.assert_allclose(samples["probability"], chances[:, 0], atol=1e-6)


def test_classes_and_confusions_are_scikit_learns(result):
    matrix, tables = confusion_matrix(TRUTH, trained().predict(X)), result["tables"]
    classes = tables["classes"].set_index("class")
    np.testing.assert_allclose(classes["accuracy"][NAMES[:LISTED]], 100 * matrix.diagonal() / 6)
    means = classes.groupby("is_seen")["accuracy"].mean()
    assert means.tolist() == pytest.approx([result["unseen"], result["seen"]])
    found = {(NAMES.index(a), NAMES.index(b)): n for a, b, n, _ in tables["confusions"].to_numpy()}
    assert found == {(a, b): n for (a, b), n in np.ndenumerate(matrix) if n and a != b}
    assert tables["confusions"]["samples"].is_monotonic_decreasing


def test_calibration_and_risk_are_as_defined(result):
    tables = result["tables"]
    right, chances = (tables["samples"][name].to_numpy() for name in ("right", "probability"))
    hits, means = calibration_curve(right, chances, n_bins=15)
    np.testing.assert_allclose(tables["calibration"]["accuracy"], 100 * hits)
    expected = 100 * np.average(abs(hits - means), weights=tables["calibration"]["samples"])
    assert result["calibration_error"] == pytest.approx(expected)
    for level, coverage, risk in tables["risk_coverage"].to_numpy()[::20]:
        kept = chances >= level
        assert (coverage, risk) == pytest.approx((100 * kept.mean(), 100 * (~right[kept]).mean()))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_each_margin_of_the_curve_gives_its_point(kind):
    model = trained(kind)
    result = evaluate(model, tables=True)
    curve, labels, chances = result["tables"]["curve"], model.predict(X), model.predict_proba(X)
    area = np.diff(curve["unseen"]) @ curve["seen"].rolling(2).mean()[1:] / 100
    assert area == pytest.approx(result["ausuc"])
    for margin, unseen, seen, _ in curve.iloc[[0, 40, 120, -1]].to_numpy():
        hit = model.predict(X, margin=margin) == TRUTH
        assert 100 * hit[TRUTH < SEEN].mean() == pytest.approx(seen)
        assert evaluate(model, margin=margin)["unseen"] == pytest.approx(unseen)
    np.testing.assert_array_equal(model.predict(X), labels)
    assert not model.set_margin(margin).gate(X).is_seen.any()
    np.testing.assert_array_equal(model.predict_proba(X), chances)


def test_tables_hold_a_perfect_model_and_a_single_side():
    right = DATA.test[(trained().predict(X) == TRUTH) & (TRUTH < SEEN)]
    tables = evaluate(trained(), replace(DATA, test=right), tables=True)["tables"]
    assert tables["confusions"].empty
    assert tables["curve"].empty
    assert tables["risk_coverage"]["risk"].max() == 0


def test_the_digest_tells_splits_apart_whatever_their_order(result):
    def digest(**changes):
        return evaluate(trained(), replace(DATA, **changes))["protocol"]["split"]

    relabelled = DATA.labels.copy()
    relabelled[-1] = 0
    assert digest(test=DATA.test[::-1]) == digest(class_names=None) == result["protocol"]["split"]
    assert len({digest(), digest(test=DATA.test[1:]), digest(labels=relabelled)}) == 3


def test_the_protocol_says_what_the_samples_were_used_for(result):
    protocol = json.loads(json.dumps(result["protocol"]))
    assert [protocol[name] for name in ("method", "seed", "transductive")] == ["gcm-cf", 0, False]
    assert (protocol["test_samples_used_for"], protocol["settings"]["epochs"]) == ([], 2)
    with pytest.warns(UserWarning, match="optimistic"):
        protocol = evaluate(trained().calibrate(X, TRUTH))["protocol"]
    assert (protocol["test_samples_used_for"], protocol["changed_by"]) == (
        ["calibration"],
        ["calibrate"],
    )
    found = evaluate(trained(), replace(DATA, test=[]), include_training=True)
    assert found["protocol"]["test_samples_used_for"] == ["training"]


@pytest.mark.slow
def test_the_protocol_tells_whose_unlabelled_samples_training_read():
    unlabeled = X[TRUTH >= SEEN]
    for given, uses in [(unlabeled, ["unlabeled training"]), (unlabeled + 0.01, [])]:
        protocol = evaluate(untrained("generator").fit(DATA, unlabeled=given))["protocol"]
        assert (protocol["transductive"], protocol["test_samples_used_for"]) == (True, uses)
