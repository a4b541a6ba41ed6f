import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from pyzsl.zeroshot import _baselines
from pyzsl.zeroshot._preprocessing import Preparer, Preprocessing
from pyzsl.zeroshot._task import Task


def ridge(inputs, targets, penalty):
    """The penalty is a multiple of the Gram matrix's mean eigenvalue."""
    alpha = penalty * np.square(inputs).sum(0).mean()
    return Ridge(alpha, fit_intercept=False).fit(inputs, targets)


def test_eszsl_is_a_ridge_regression_on_each_side(data):
    task = Task(*map(torch.tensor, (data.train_features, data.train_labels, data.attributes)))
    prepared = Preparer(task)(Preprocessing("standard"))
    x, attributes = prepared.points.numpy(), prepared.embedding.scaled(task.attributes).numpy()
    attributes = normalize(attributes - attributes[data.seen].mean(0))
    of_seen = ridge(x, np.eye(data.seen.sum())[task.seen_labels], 0.1).predict(x)
    expected = ridge(attributes[data.seen], of_seen.T, 3).predict(attributes).T
    found = _baselines.eszsl(prepared, (0.1, 3))(prepared.points).numpy()
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=1e-3)


def test_tuning_finds_the_useful_penalties_and_the_margin_that_undoes_a_bias(data, monkeypatch):
    def biased(prepared, penalties):
        logits, bias = _baselines.kernel_ridge(prepared), 30 * prepared.task.seen
        return lambda x: logits(x) * (1 if penalties == (0.1, 10) else -1) + bias

    monkeypatch.setattr(_baselines, "eszsl", biased)
    monkeypatch.setattr(_baselines, "_PENALTIES", (0.1, 10))
    monkeypatch.setattr(_baselines, "search", lambda *_, **__: Preprocessing("standard"))
    task = Task(*map(torch.tensor, (data.train_features, data.train_labels, data.attributes)))
    tuned = _baselines.Baselines(task, 0, progress=False)
    found = tuned.scores(torch.tensor(data.test_features), torch.tensor(data.test_labels))
    assert found["eszsl"]["ausuc"] == pytest.approx(found["kernel_ridge"]["ausuc"], abs=0.1)
    assert found["eszsl"]["harmonic"] > 70
