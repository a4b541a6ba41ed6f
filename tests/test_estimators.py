"""What holds for every kind of model: scikit-learn's habits, threads, forks and failed writes."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.base import clone

import pyzsl
from pyzsl._core import seeded
from tests.explain.birds import ATTRIBUTES, SMALL, birds
from tests.tiers import every

BIRDS = birds(120, without=[4])
ESTIMATORS = [
    pyzsl.GCMCF(seed=1, epochs=1, settings={"calibrated": False}),
    pyzsl.TFVAEGAN(
        epochs=1, method="f-vaegan-d2", settings={"calibrated": False, "gate": "discriminant"}
    ),
    pyzsl.OpenSetRecognizer(epochs=1, false_rejection=0.2),
    pyzsl.Explainer(variant="explanation-dis", settings=SMALL | {"least_steps": 1}),
]


def fitted(estimator):
    third = {pyzsl.OpenSetRecognizer: [], pyzsl.Explainer: [BIRDS.captions]}
    return clone(estimator).fit(BIRDS.x, BIRDS.labels, *third.get(type(estimator), [ATTRIBUTES]))


def answers(model):
    if isinstance(model, pyzsl.Explainer):
        return model.explain(BIRDS.x, decoding="sample")
    if isinstance(model, pyzsl.OpenSetRecognizer):
        return model.unknown_score(BIRDS.x).tolist()
    return [model.predict_proba(BIRDS.x).tolist(), [c.weights for c in model.contrast(BIRDS.x[:4])]]


@pytest.fixture(scope="module", params=every(2, ESTIMATORS), ids=lambda own: type(own).__name__)
def model(request):
    return fitted(request.param)


def test_clone_has_the_parameters_and_is_not_trained(model):
    copy = clone(model)
    assert copy.get_params() == model.get_params()
    assert (hasattr(model, "classes_"), hasattr(copy, "classes_")) == (True, False)
    assert copy.set_params(seed=5).get_params()["seed"] == 5
    with pytest.raises(ValueError, match="Invalid parameter 'sed'"):
        copy.set_params(sed=5)


@pytest.mark.slow
def test_threads_that_train_and_predict_at_once_get_what_one_gets(model):
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(fitted, [model] * 3))
        found = list(pool.map(answers, copies + copies[:1] * 3))
    assert found == [answers(model)] * 6


def test_state_of_the_callers_torch_changes_nothing(model, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            fitted(model).save(tmp_path)
            found = pyzsl.load(tmp_path)
            answers(found)
    finally:
        torch.set_default_dtype(torch.float32)
    assert answers(found) == answers(model)


class Asking(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __getitem__(self, _):
        return self.model.predict(BIRDS.x).tolist()


@pytest.mark.slow
def test_forked_workers_predict_even_while_another_thread_trains(model):
    fresh = fitted(model)
    loader = torch.utils.data.DataLoader(
        Asking(fresh),
        None,
        sampler=range(2),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    with seeded("as a training thread would"), ThreadPoolExecutor(1) as pool:
        found = pool.submit(list, loader).result()
    assert found == [fresh.predict(BIRDS.x).tolist()] * 2


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
def test_failed_save_leaves_the_earlier_model(model, tmp_path, killed):
    model.save(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
        try:
            model.save(tmp_path)
        except OSError as error:
            os._exit(3 if "model.safetensors" in error.filename else 4)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-signal.SIGXFSZ if killed else 3)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    np.testing.assert_array_equal(pyzsl.load(tmp_path).predict(BIRDS.x), model.predict(BIRDS.x))
