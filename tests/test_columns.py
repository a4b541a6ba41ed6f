"""Named columns, and a given classifier's classes, match by name."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import pyzsl
from tests.explain.birds import ATTRIBUTES, NAMES
from tests.models import COLUMNS, KINDS, TABLE, TEST, TRAIN, answers, fit
from tests.tiers import every

X, NEW = (pd.DataFrame(own.x, columns=COLUMNS) for own in (TRAIN, TEST))
# Not its own inverse.
ORDER = np.roll(np.arange(12), 5)
NAMED = np.array(NAMES)[TRAIN.labels]


@pytest.fixture(
    scope="module",
    params=[pytest.param(k, marks=[pytest.mark.slow] * (k == "tf-vaegan")) for k in KINDS],
)
def model(request, tmp_path_factory):
    fit(request.param, X).save(folder := tmp_path_factory.mktemp("model"))
    return pyzsl.load(folder)


class OtherFrame:
    """As polars' is: no index, and a list of names."""

    def __init__(self, frame):
        self._frame, self.columns = frame, list(frame.columns)

    def __array__(self, dtype=None, copy=None):
        return self._frame.to_numpy()

    def __getitem__(self, name):
        return self._frame[name].to_numpy()


def test_order_and_other_columns_change_nothing(model):
    expected, moved = answers(model, TEST.x), NEW.iloc[:, ORDER]
    assert answers(model, TEST.x[:, ORDER]) != expected
    rows = [row[::-1] if n % 2 else row for n, row in moved.assign(label="a bird").iterrows()]
    for frame in (moved, OtherFrame(moved.assign(label="a bird")), pd.DataFrame(TEST.x), rows):
        assert answers(model, frame) == expected
    assert len(model.predict(moved.assign(label="a bird")[:0])) == 0


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (NEW.drop(columns="c"), "has no column 'c'$"),
        (NEW.rename(columns={"c": "see"}), "no column 'c' but the unknown column 'see'"),
        (NEW.add_prefix("x"), "no column 'a', 'b'"),
        (pd.concat([NEW, NEW.a + 1], axis=1), "more than one column is named 'a'"),
    ],
)
def test_columns_that_do_not_match_are_named(model, frame, message):
    with pytest.raises(ValueError, match=message):
        model.predict(frame)


@pytest.mark.usefixtures("quick_judge")
def test_scores_and_calibration_match_columns(model):
    if isinstance(model, pyzsl.Explainer):
        rest = TEST.labels.clip(5), TEST.captions
        assert model.evaluate(NEW.iloc[:, ORDER], *rest) == model.evaluate(TEST.x, *rest)
        return
    x, labels = pd.concat([X, NEW]), np.r_[TRAIN.labels, TEST.labels]
    data = pyzsl.Dataset(
        features=x.values,
        labels=labels,
        attributes=ATTRIBUTES,
        train=range(132),
        test=range(132, 168),
    )
    moved = replace(data, features=x.iloc[:, ORDER])
    assert pyzsl.evaluate(model, moved, baselines=False) == pyzsl.evaluate(
        model, data, baselines=False
    )
    if hasattr(model, "calibrate"):
        one, other = (
            copy.copy(model).calibrate(x, TEST.labels) for x in (NEW.iloc[:, ORDER], TEST.x)
        )
        assert answers(one, TEST.x) == answers(other, TEST.x)


def test_numbers_are_names_too_and_alike_names_are_not_confused():
    model = fit("open-set", pd.DataFrame(TRAIN.x))
    assert (
        answers(model, pd.DataFrame(TEST.x)[ORDER]) == answers(model, TEST.x) == answers(model, NEW)
    )
    model = fit("open-set", X.rename(columns={"b": "A"}))
    with pytest.raises(ValueError, match="no column 'A'"):
        model.predict(NEW)


@pytest.mark.slow
def test_unlabeled_samples_and_new_attributes_match_columns():
    one, other = (
        fit("gcm-cf", X, attributes=TABLE, unlabeled=x) for x in (NEW.iloc[:, ORDER], TEST.x)
    )
    new = pd.DataFrame([range(7)], columns=TABLE.columns)
    one.add_classes(new[[*"vwxyztu"]].rename(columns=str.upper))
    assert answers(one, TEST.x) == answers(other.add_classes(new.values), TEST.x)
    with pytest.raises(ValueError, match="'more' is in only one"):
        one.add_classes(new.assign(more=1))


def test_dataset_keeps_the_names_of_its_attributes():
    data = pyzsl.Dataset(features=TRAIN.x, labels=TRAIN.labels, attributes=TABLE)
    new = pd.DataFrame([range(7)], columns=TABLE.columns)
    model = fit("gcm-cf", attributes=data).add_classes(new.iloc[:, ::-1])
    assert model.state_.fitted.classes.attributes[-1].tolist() == [*range(7)]


@pytest.mark.parametrize("names", [{"class_names": NAMES}, {"attribute_names": TABLE.columns}])
def test_names_may_not_contradict_the_frames_own(names):
    options = {"labels": TRAIN.labels, "attributes": TABLE.iloc[::-1, ::-1], **names}
    with pytest.raises(ValueError, match="another order"):
        fit("gcm-cf", **options)
    with pytest.raises(ValueError, match="another order"):
        pyzsl.Dataset(features=TRAIN.x, **options)


@pytest.mark.parametrize(
    "names",
    [pd.MultiIndex.from_product([[*"abc"], range(4)]), [*"abcdef", 3, 2, 1, 0.5, (1, 2), None]],
    ids=["levels", "mixed"],
)
def test_any_label_of_pandas_is_a_name(names):
    model = fit("open-set", X.set_axis(names, axis=1))
    moved = NEW.set_axis(names, axis=1).iloc[:, ORDER]
    for frame in (moved, pd.concat([moved, pd.DataFrame({("a", 9): ["a bird"] * 36})], axis=1)):
        assert answers(model, frame) == answers(model, TEST.x)


def test_labels_go_by_position_whatever_their_index():
    labels = pd.Series(TRAIN.labels, index=range(131, -1, -1))
    assert answers(fit("open-set", X, labels), NEW) == answers(fit("open-set"), TEST.x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_zsl_classifier_gets_the_columns_in_its_own_order():
    model, moved = fit("gcm-cf", X), NEW.iloc[:, ORDER]
    unseen = ~model.gate(NEW).is_seen
    assert unseen.any()
    for other in (fit("gcm-cf", moved, TEST.labels), LogisticRegression().fit(moved, TEST.labels)):
        found = model.predict(TEST.x, zsl_classifier=other.predict)
        assert found[unseen].tolist() == other.predict(moved)[unseen].tolist()


@pytest.mark.parametrize("kind", every(3, ["zero-shot", "scikit-learn", "binary"]))
def test_classifiers_classes_and_columns_match_by_name(kind, tmp_path):
    labels = np.where(TRAIN.labels < 6, "warm", "cold") if kind == "binary" else NAMED
    given = LogisticRegression().fit(X.iloc[:, ORDER], labels)
    if kind == "zero-shot":
        given = fit("gcm-cf", X.iloc[:, ORDER], labels, TABLE.drop(NAMES[4]).iloc[::-1])
    with warnings.catch_warnings(action="error"):
        fit("explainer", X, labels, classifier=given).save(tmp_path)
    model, expected = pyzsl.load(tmp_path), given.predict(NEW.iloc[:, ORDER]).tolist()
    assert model.classifier_accuracy_ > 90
    for own in filter(None, (model, model.classifier_)):
        assert own.predict(TEST.x).tolist() == own.predict(NEW.iloc[:, ::-1]).tolist() == expected
    on_array = fit("explainer", TRAIN.x[:, ORDER], labels, classifier=given)
    assert on_array.predict(NEW).tolist() == expected
    with pytest.raises(ValueError, match="'c', 'see' is in only one"):
        fit("explainer", X.rename(columns={"c": "see"}), labels, classifier=given)


@pytest.mark.slow
def test_classifier_without_names_matches_by_attributes_or_is_refused():
    given = fit("gcm-cf", labels=11 - TRAIN.labels, attributes=ATTRIBUTES[::-1])
    model = explainer_with(given, attributes=TABLE)
    assert model.predict(TEST.x).tolist() == np.array(NAMES)[11 - given.predict(TEST.x)].tolist()
    with pytest.raises(ValueError, match="a name does not match a number"):
        explainer_with(given)


def explainer_with(classifier, **options):
    model = pyzsl.Explainer(epochs=1, settings={"hidden_size": 8, "reward_epochs": 1})
    return model.fit(TRAIN.x, NAMED, TRAIN.captions, classifier=classifier, **options)
