"""The pieces of the model, each against something worked out another way."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import MinMaxScaler

from pyzsl._core import class_encoders
from pyzsl._core.sample_encoders import SCALINGS, MinMaxSpace, Scatter, class_means
from pyzsl.metrics.sides import fit_sharpness
from pyzsl.zeroshot._calibration import _platt
from pyzsl.zeroshot._config import Config, Networks
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._preprocessing import Preparer, Preprocessing
from pyzsl.zeroshot._task import Task


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def task(data):
    return Task(*map(torch.tensor, (data.train_features, data.train_labels, data.attributes)))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_full_width_space_can_be_undone(task, scaling):
    space = Scatter(task.x, task.seen_labels, scaling).space(0.4, 999)[0]
    restored = space.restore(space(task.x)[:, None], task.x)[:, 0]
    torch.testing.assert_close(restored, task.x, rtol=1e-3, atol=1e-3)


def test_no_shrinkage_whitens_the_scatter_within_classes():
    labels = torch.arange(600) % 3
    x = torch.randn(600, 4) @ (torch.eye(4) + 0.5) + torch.randn(3, 4)[labels]
    points = Scatter(x, labels, "plain").space(0, 4)[1]
    residual = points - class_means(points, labels)[labels]
    torch.testing.assert_close(residual.T.cov(), torch.eye(4), rtol=0, atol=0.02)


@pytest.mark.parametrize(("landmarks", "tolerance"), [(1024, 1e-5), (150, 0.02)])
def test_embedding_is_kernel_ridge_regression(monkeypatch, landmarks, tolerance):
    monkeypatch.setattr(class_encoders, "_MOST_LANDMARKS", landmarks)
    known, new = torch.rand(200, 3).double(), torch.rand(9, 3).double()
    means = (3 * known).sin()
    gamma = 0.5 / torch.cdist(known, known).square().mean().item()
    expected = KernelRidge(kernel="rbf", gamma=gamma, alpha=0.05).fit(known, means).predict(new)
    embedding = class_encoders.fit_embedding(known, means, "plain", 0.5, 0.1)
    found = embedding.prototypes(embedding.scaled(new))
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_min_max_scaling_is_scikit_learns(task):
    x = torch.nn.functional.pad(task.x, (0, 1), value=3.0)
    space, new = MinMaxSpace.of(x), 2 * x[:9]
    np.testing.assert_allclose(space(new), MinMaxScaler().fit(x).transform(new), atol=1e-5)
    torch.testing.assert_close(space.restore(space(new), new), new)


@pytest.mark.parametrize("hidden_size", [None, 41])
def test_an_untrained_generator_gives_the_prototypes(task, hidden_size):
    prepared = Preparer(task)(Preprocessing())
    generator = GenerativeModel.initial(
        prepared, Config(networks=Networks(latent_size=4, hidden_size=hidden_size))
    ).generator
    generated = generator(torch.zeros(4), prepared.prototypes)
    torch.testing.assert_close(generated, prepared.prototypes, rtol=0, atol=1e-4)


def test_platt_recovers_a_known_curve():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(5, 10, size=20000)
    is_seen = rng.random(20000) < expit(0.3 * log_odds - 1)
    assert _platt(log_odds, is_seen, np.full(20000, 1 / 20000)) == pytest.approx(
        (0.3, -1), rel=0.06
    )


def test_softmax_scale_recovers_a_known_one():
    logits = -40 * torch.rand(8000, 5)
    labels = (0.2 * logits).softmax(1).multinomial(1)[:, 0]
    classes = torch.arange(5).expand(8000, 5)
    assert fit_sharpness(logits.numpy(), classes.numpy(), labels.numpy(), 1.0) == pytest.approx(
        0.2, rel=0.06
    )


def test_space_does_not_depend_on_the_signs_of_eigenvectors(monkeypatch):
    x, labels, eigh = torch.randn(200, 12), torch.arange(200) % 10, torch.linalg.eigh

    def flipping(matrix):
        values, vectors = eigh(matrix)
        return values, vectors * torch.randn(len(values)).sign()

    usual = Scatter(x, labels, "plain").space(0.4, 8)[1]
    monkeypatch.setattr(torch.linalg, "eigh", flipping)
    torch.testing.assert_close(
        Scatter(x, labels, "plain").space(0.4, 8)[1], usual, atol=1e-3, rtol=0
    )


def test_seen_classes_start_at_their_means_where_attributes_say_nothing():
    labels, means = torch.arange(2000) % 20, 20 * torch.randn(20, 4)
    task = Task(means[labels] + torch.randn(2000, 4), labels, torch.randn(21, 1))
    prepared, plain = (Preparer(task)(Preprocessing("plain", residuals=r)) for r in (True, False))
    expected = class_means(prepared.points, labels)
    torch.testing.assert_close(prepared.prototypes[:20], expected, atol=0.01, rtol=0)
    assert (plain.prototypes[:20] - expected).abs().mean() > 5
    assert torch.equal(prepared.prototypes[20], plain.prototypes[20])


def test_among_very_many_classes_a_rare_attribute_still_reaches_the_prototypes(monkeypatch):
    monkeypatch.setattr(class_encoders, "_MOST_LANDMARKS", 64)
    torch.manual_seed(0)
    attributes = torch.cat([torch.rand(1000, 8).round(), torch.eye(1000, 6)], dim=1)
    looks = torch.randn(14, 20)
    embedding = class_encoders.fit_embedding(attributes, attributes @ looks, "plain", 0.01, 0.002)
    new = torch.cat([torch.ones(6, 8), torch.eye(6)], dim=1)
    found = embedding.prototypes(embedding.scaled(new))
    assert torch.cdist(found, new @ looks).argmin(1).tolist() == [*range(6)]
