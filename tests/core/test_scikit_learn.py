"""The models under scikit-learn's pipelines, searches and estimator checks."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

import pyzsl
from pyzsl import ClassKFold, harmonic_score
from tests.explain.birds import ATTRIBUTES, NAMES
from tests.models import COLUMNS, KINDS, TABLE, TEST, TRAIN, fit, trained, untrained
from tests.synthetic import make_dataset
from tests.tiers import every

DATA = make_dataset()
X, Y, WITH_ATTRIBUTES = DATA.features, DATA.labels, {"attributes": DATA.attributes}


@pytest.mark.parametrize("kind", every(2, KINDS))
def test_a_pipeline_gives_what_its_steps_give(kind):
    extra = {"explainer": {"captions": TRAIN.captions}, "open-set": {}}.get(
        kind, {"attributes": ATTRIBUTES}
    )
    pipeline = make_pipeline(StandardScaler(), untrained(kind))
    with pytest.raises(NotFittedError):
        check_is_fitted(pipeline[-1])
    step = pipeline.steps[-1][0]
    pipeline.fit(TRAIN.x, TRAIN.labels, **{f"{step}__{n}": own for n, own in extra.items()})
    scaled = pipeline[0].transform
    expected = fit(kind, scaled(TRAIN.x)).predict(scaled(TEST.x))
    assert pipeline.predict(TEST.x).tolist() == expected.tolist()
    assert is_classifier(pipeline)


@pytest.mark.parametrize("kind", every(2, KINDS))
def test_a_model_knows_its_features_after_loading_too(kind, tmp_path):
    assert not hasattr(untrained(kind), "n_features_in_")
    fit(kind, pd.DataFrame(TRAIN.x, columns=COLUMNS)).save(tmp_path)
    model = pyzsl.load(tmp_path)
    assert (model.n_features_in_, model.feature_names_in_.tolist()) == (12, COLUMNS)


@pytest.mark.parametrize(
    "x", every(2, [TRAIN.x, pd.DataFrame(TRAIN.x)]), ids=["array", "numbered frame"]
)
def test_features_without_names_have_none(x):
    assert not hasattr(fit("gcm-cf", x), "feature_names_in_")


def test_score_is_the_weighted_accuracy_for_rows_and_for_names():
    model, names = fit("gcm-cf", attributes=TABLE), np.array(NAMES)
    labels = np.where(np.arange(36) < 9, (TEST.labels + 1) % 12, TEST.labels)
    hit, weights = model.predict(TEST.x) == labels, np.arange(36.0)
    assert 0 < hit.mean() <= 0.75
    assert model.score(TEST.x, labels) == model.score(TEST.x, names[labels]) == hit.mean()
    assert model.score(TEST.x, labels, weights) == pytest.approx(weights @ hit / weights.sum())
    with pytest.raises(ValueError, match="one entry for each of the 36 samples, got 1"):
        model.score(TEST.x, labels[:1])


def test_open_set_score_takes_unknown_as_the_right_answer_for_a_new_class():
    model = fit("open-set", labels=np.array(NAMES)[TRAIN.labels])
    far = TEST.x + 1000
    assert model.score(far, ["a new class"] * 36) == 1
    assert model.score(far, [NAMES[0]] * 36) == 0


def test_each_class_is_unseen_in_one_fold_and_no_sample_is_on_both_sides():
    hidden = []
    for train, test in ClassKFold(5, seen_share=0.25).split(X, Y):
        assert sorted([*train, *test]) == list(range(len(Y)))
        hidden += sorted(set(Y) - set(Y[train]))
        seen_test = np.isin(Y[test], Y[train]).sum()
        assert seen_test == (len(train) + seen_test) / 4
    assert sorted(hidden) == list(range(24))


def test_a_seed_fixes_the_folds_whatever_the_labels_are_called():
    def tests(labels, **options):
        return [test.tolist() for _, test in ClassKFold(**options).split(X, labels)]

    assert tests(Y) == tests(pd.Series(Y).map("class {:02}".format)) != tests(Y, seed=1)


def test_a_class_keeps_a_sample_to_train_on():
    labels = np.arange(16) // 2
    for train, _ in ClassKFold(seen_share=1).split(labels, labels):
        assert np.bincount(labels[train]).max() == 1
        assert len(train) == 6


@pytest.mark.parametrize(
    ("splitter", "labels", "message"),
    [
        (ClassKFold(), None, "needs y"),
        (ClassKFold(5), Y % 4, "4 classes are too few for 5 folds"),
        (ClassKFold(2), Y % 3, "3 classes are too few for 2 folds"),
        (ClassKFold(1), Y, "n_splits must be from 2"),
        (ClassKFold(seen_share=2), Y, "seen_share must be from 0 to 1"),
    ],
)
def test_a_split_that_cannot_be_made_names_the_cause(splitter, labels, message):
    with pytest.raises(ValueError, match=message):
        next(splitter.split(X, labels))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_harmonic_score_is_the_harmonic_mean_of_each_sides_balanced_accuracy():
    pipeline = make_pipeline(StandardScaler(), untrained("gcm-cf"))
    pipeline.fit(DATA.train_features, DATA.train_labels, gcmcf__attributes=DATA.attributes)
    noise = np.random.default_rng(0).normal(size=(150, 20))
    x, y = DATA.test_features[:150] + 2 * noise, DATA.test_labels[:150]
    answers, is_seen = pipeline.predict(x), DATA.seen[y]
    seen, unseen = (balanced_accuracy_score(y[s], answers[s]) for s in (is_seen, ~is_seen))
    assert seen != unseen
    assert harmonic_score(pipeline, x, y) == pytest.approx(2 / (1 / seen + 1 / unseen))
    with pytest.raises(ValueError, match="seen and of unseen"):
        harmonic_score(pipeline, x[is_seen], y[is_seen])
    with pytest.raises(TypeError, match="not OpenSetRecognizer"):
        harmonic_score(untrained("open-set"), x, y)


@pytest.mark.slow
def test_cross_validation_scores_classes_that_no_fold_trained_on():
    options = {"cv": ClassKFold(3), "params": WITH_ATTRIBUTES, "scoring": harmonic_score}
    found = cross_validate(untrained("gcm-cf"), X, Y, return_estimator=True, **options)
    assert [model.seen_.sum() for model in found["estimator"]] == [16] * 3
    assert found["test_score"].min() > 0.5
    whole = ClassKFold(3, seen_share=0)
    answers = cross_val_predict(untrained("gcm-cf"), X, Y, cv=whole, params=WITH_ATTRIBUTES)
    assert (answers == Y).mean() > 0.4


@pytest.mark.slow
def test_a_search_finds_the_better_settings():
    wild = {"calibrated": False, "generator_rate": 10.0}
    grid = {"settings": [wild, {"calibrated": False}]}
    search = GridSearchCV(pyzsl.GCMCF(epochs=2), grid, cv=ClassKFold(2), scoring=harmonic_score)
    search.fit(DATA.train_features, DATA.train_labels, **WITH_ATTRIBUTES)
    assert search.best_index_ == 1
    assert harmonic_score(search, DATA.test_features, DATA.test_labels) > 0.5


@pytest.mark.slow
def test_attributes_may_be_routed_as_metadata():
    options = {"cv": ClassKFold(2), "params": WITH_ATTRIBUTES}
    expected = cross_val_score(untrained("gcm-cf"), X, Y, **options)
    with sklearn.config_context(enable_metadata_routing=True):
        model = untrained("gcm-cf").set_fit_request(attributes=True)
        assert cross_val_score(model, X, Y, **options).tolist() == expected.tolist()


@pytest.mark.slow
def test_folds_in_other_processes_give_the_same_scores():
    options = {"cv": ClassKFold(2), "params": WITH_ATTRIBUTES, "return_estimator": True}
    one, two = (cross_validate(untrained("gcm-cf"), X, Y, n_jobs=n, **options) for n in (1, 2))
    assert two["test_score"] == pytest.approx(one["test_score"], abs=0.01)
    assert two["estimator"][0].seen_.tolist() == one["estimator"][0].seen_.tolist()


class Supplied:
    """The checks call `fit(X, y)`, and a model needs more. This describes each label's class."""

    def fit(self, X, y):
        names = np.array([0, 1] if y is None else np.unique(np.asarray(y)).tolist())
        names = np.unique(names.astype(int)) if names.dtype.kind == "f" else names
        described = {"attributes": np.eye(len(names)), "class_names": names}
        if isinstance(self, pyzsl.Explainer):
            captions = [[f"class {label}"] for label in np.ravel(np.asarray(y))]
            return super().fit(X, y, captions)
        return super().fit(X, y, **described)


class GCMCF(Supplied, pyzsl.GCMCF):
    pass


class TFVAEGAN(Supplied, pyzsl.TFVAEGAN):
    pass


class Explainer(Supplied, pyzsl.Explainer):
    pass


BY_ROUNDING = {"check_methods_sample_order_invariance", "check_methods_subset_invariance"}


def documented_failures(name):
    """From the manual's table, whose first two columns are the check and the models."""
    page = (Path(__file__).parents[2] / "docs" / "scikit-learn.md").read_text()
    rows = re.findall(r"^\| `(check_\w+)` \| (.*?) \|", page, re.MULTILINE)
    return {check for check, models in rows if models == "all" or f"`{name}`" in models}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        GCMCF(**untrained("gcm-cf").get_params()),
        TFVAEGAN(**untrained("tf-vaegan").get_params()),
        Explainer(**untrained("explainer").get_params()),
        pyzsl.OpenSetRecognizer(epochs=1, false_rejection=0.01),
    ],
    ids=lambda model: type(model).__name__,
)
def test_estimator_checks_pass_but_for_those_that_the_manual_lists(model):
    results = check_estimator(model, on_fail=None, on_skip=None)
    failed = {own["check_name"] for own in results if own["status"] == "failed"}
    if isinstance(model, Supplied):
        failed.add("check_fit_score_takes_y")  # which only the subclass's names pass
    assert len(results) > 50
    assert failed | BY_ROUNDING == documented_failures(type(model).__name__)


@pytest.mark.parametrize("kind", ["gcm-cf", "tf-vaegan"])
def test_other_samples_and_their_order_change_only_the_rounding(kind):
    model, some = trained(kind), np.random.default_rng(0).permutation(36)[:7]
    expected = model.predict_proba(TEST.x)[some]
    np.testing.assert_allclose(model.predict_proba(TEST.x[some]), expected, rtol=1e-3, atol=1e-9)
