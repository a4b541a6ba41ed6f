"""A change to a model is all or nothing, whether it fails or races with another call."""

import copy
import os
import pickle
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

import pyzsl
from pyzsl._core import ModelState
from pyzsl.zeroshot import _answers
from tests.explain.birds import ATTRIBUTES, SMALL, birds
from tests.tiers import every

TRAIN, TEST, OTHER = birds(132, without=[4]), birds(24, seed=1), birds(96, seed=2, without=[0])
PICKLES = Path(__file__).parent / "fixtures" / "pickles-v1"
NEW = np.array([[1, 1, 0, 0, 0, 1, 1]])


def fit(model, data):
    if isinstance(model, pyzsl.OpenSetRecognizer):
        return model.fit(data.x, data.labels)
    if isinstance(model, pyzsl.Explainer):
        return model.fit(*data[:3], attributes=ATTRIBUTES, classifier=trained("gcm-cf"))
    return model.fit(data.x, data.labels, ATTRIBUTES)


QUICK = {"epochs": 1, "settings": {"calibrated": False}}
MODELS = {
    "gcm-cf": pyzsl.GCMCF(**QUICK),
    "tf-vaegan": pyzsl.TFVAEGAN(**QUICK),
    "open-set": pyzsl.OpenSetRecognizer(epochs=1, false_rejection=0.2),
    "explainer": pyzsl.Explainer(variant="explanation-label", settings=SMALL | {"least_steps": 1}),
}


def trained(kind):
    if not hasattr(MODELS[kind], "classes_"):
        fit(MODELS[kind], TRAIN)
    return copy.copy(MODELS[kind])


def answers(model):
    found = [model.classes_, model.predict(TEST.x), *model.history_.values()]
    if isinstance(model, pyzsl.Explainer):
        return [[a.tolist() for a in found], model.explain(TEST.x), answers(model.classifier_)]
    if isinstance(model, pyzsl.OpenSetRecognizer):
        return [a.tolist() for a in [*found, model.unknown_score(TEST.x)]]
    lists = model.gate(TEST.x).seen_classes
    return [a.tolist() for a in [*found, lists, model.predict_proba(TEST.x)]]


class Meanwhile:
    """An array whose reading takes as long as `act` does."""

    def __init__(self, values, act):
        self.values, self.act = values, act

    def __array__(self, dtype=None, copy=None):
        act, self.act = self.act, lambda: None
        act()
        return self.values


CHANGES = {
    "gcm-cf add_classes": lambda model: model.add_classes(NEW),
    "gcm-cf calibrate": lambda model: model.calibrate(*TEST[:2]),
    "gcm-cf add_samples": lambda model: model.add_samples(*TEST[:2]),
    "gcm-cf update_classes": lambda model: model.update_classes(NEW[:1], [4]),
    "gcm-cf remove_classes": lambda model: model.remove_classes([1, 4]),
    "tf-vaegan add_samples": lambda model: model.add_samples(*TEST[:2]),
    "gcm-cf set_gate": lambda model: model.set_gate("distance", k=3),
    "tf-vaegan set_gate": lambda model: model.set_gate("distance"),
    "explainer add_classes": lambda model: model.add_classes(NEW),
    "explainer calibrate": lambda model: model.classifier_.calibrate(*TEST[:2]),
    **{f"{kind} fit": lambda model: fit(model, OTHER) for kind in MODELS},
}


def interrupted(change, model, line):
    """Raises at this line among those that the estimators' own files run. Gives their number."""
    files, count = (
        ("_core/base.py", "_estimator.py", "_changes.py", "_recognizer.py", "_explainer.py"),
        0,
    )

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        if count == line:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.endswith(files) else None)
    try:
        change(model)
    except KeyboardInterrupt:
        assert count == line
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("name", every(4, CHANGES))
def test_interrupted_change_is_whole_or_absent_and_spares_copies(name):
    kind = name.split()[0]
    before, whole = answers(trained(kind)), trained(kind)
    lines = interrupted(CHANGES[name], whole, None)
    after = answers(whole)
    assert answers(trained(kind)) == before != after
    for line in (1, lines // 2, lines - 6, lines - 2):
        model = trained(kind)
        interrupted(CHANGES[name], model, line)
        assert answers(model) in ([before] if line <= lines // 2 else [before, after])


def test_warning_that_is_an_error_leaves_the_earlier_model():
    model = trained("open-set").set_params(false_rejection=0.05)
    before = answers(model)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="held out"):
        model.fit(OTHER.x[:30], OTHER.labels[:30])
    assert answers(model) == before


@pytest.mark.parametrize(
    ("kind", "call"),
    every(
        2,
        [
            *(
                ("gcm-cf", name)
                for name in ("predict", "predict_unseen", "predict_proba", "contrast")
            ),
            *(("open-set", name) for name in ("predict", "unknown_score", "counterfactuals")),
            ("explainer", "explain"),
        ],
    ),
)
def test_call_keeps_the_state_that_it_began_with(kind, call):
    model = trained(kind)

    def change():
        fit(model, OTHER)
        if kind == "open-set":
            model.set_params(rule="softmax", false_rejection=0.5)

    expected = getattr(model, call)(TEST.x)
    np.testing.assert_array_equal(getattr(model, call)(Meanwhile(TEST.x, change)), expected)


def test_all_blocks_of_a_long_input_meet_one_state(monkeypatch):
    model, x = trained("gcm-cf"), np.tile(TEST.x, (100, 1))
    expected, read = model.predict_proba(x), ModelState.features
    monkeypatch.setattr(_answers, "_BLOCK", 1)
    monkeypatch.setattr(
        ModelState, "features", lambda *a, **k: (model.add_classes(NEW), read(*a, **k))[1]
    )
    np.testing.assert_array_equal(model.predict_proba(x), expected)
    assert len(model.classes_) == 15


@pytest.mark.parametrize("kind", ["gcm-cf", "explainer"])
def test_two_writers_lose_no_change(kind):
    model, serial = trained(kind), trained(kind)

    def calibrate(own):
        return getattr(own, "classifier_", own).calibrate(*TEST[:2])

    with ThreadPoolExecutor(1) as pool:

        def race():
            with pytest.raises(TimeoutError):
                pool.submit(calibrate, model).result(timeout=0.3)

        model.add_classes(Meanwhile(NEW, race))
    expected = calibrate(serial.add_classes(NEW)).predict_proba(TEST.x)
    found = getattr(model, "classifier_", model).predict_proba(TEST.x)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_copies_and_forks_do_not_wait_for_a_writer():
    model, inside, done = trained("gcm-cf"), Event(), Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.add_classes, Meanwhile(NEW, lambda: (inside.set(), done.wait(60))))
        inside.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                os._exit(len(model.set_gate("distance", k=1).classes_))
            finally:
                os._exit(1)
        others = [copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        sizes = [len(other.add_classes(np.tile(NEW, (2, 1))).classes_) for other in others]
        done.set()
    assert (sizes, len(model.classes_)) == ([14] * 3, 13)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 12


def test_explainers_classifier_keeps_the_explainers_classes():
    model = trained("explainer")
    before, classifier = answers(model), model.classifier_
    with pytest.raises(ValueError, match="use the explainer's add_classes"):
        classifier.add_classes(NEW)
    assert len(copy.copy(classifier).add_classes(NEW).classes_) == 13
    assert answers(model) == before
    refitted = answers(fit(model, OTHER))
    assert len(classifier.add_classes(NEW).classes_) == 13
    assert answers(model) == refitted


@pytest.mark.parametrize("kind", every(2, MODELS))
def test_inputs_and_results_share_no_memory_with_the_model(kind):
    data = TRAIN._replace(x=TRAIN.x.astype(np.float32), labels=TRAIN.labels.copy())
    model, new = fit(copy.copy(MODELS[kind]), data), NEW.astype(np.float32)
    if kind != "open-set":
        model.add_classes(new)
    before = answers(copy.deepcopy(model))
    results = [model.classes_, model.predict(TEST.x), *model.history_.values()]
    for array in [*data[:2], new, *results, getattr(model, "seen_", new)]:
        array[...] = 0
    assert answers(model) == before


@pytest.mark.parametrize("name", ["gcmcf", "tfvaegan", "open_set", "explainer"])
def test_pickles_of_the_first_release_load(name, tmp_path):
    model = pickle.loads((PICKLES / f"{name}.pickle").read_bytes())
    then = np.load(PICKLES / "answers.npz")
    model.save(tmp_path)
    for own in (model, pyzsl.load(tmp_path)):
        assert own.predict(then["x"]).tolist() == then[name].tolist()
        assert own.history_
    if name != "open_set":
        assert len(model.add_classes(np.ones((1, 3))).classes_) == 6
