"""No default model falls far below the nearest class mean, however little it has to learn from."""

import warnings

import numpy as np
import pytest

import pyzsl

pytestmark = pytest.mark.slow

# Features, seen classes, samples of each, and how the class means follow from the attributes.
GRID = [
    (2, 2, 3, "linear"),
    (2, 3, 100, "unrelated"),
    (2, 12, 10, "unrelated"),
    (3, 5, 20, "linear"),
    (3, 20, 3, "bent"),
    (5, 4, 3, "unrelated"),
    (5, 20, 10, "unrelated"),
    (10, 3, 5, "bent"),
    (10, 8, 100, "linear"),
    (30, 2, 100, "linear"),
    (30, 6, 3, "bent"),
    (30, 20, 5, "linear"),
]
TOLERANCE = 0.15


class Problem:
    def __init__(self, features, classes, samples, kind, unseen=2):
        self.rng = rng = np.random.default_rng([features, classes, samples])
        self.attributes = rng.normal(size=(classes + unseen, 3))
        linear = self.attributes @ rng.normal(size=(3, features))
        means = {
            "linear": linear,
            "bent": np.sin(linear),
            "unrelated": rng.normal(size=linear.shape),
        }
        self.means = means[kind] + rng.choice([0, 10])
        self.x, self.labels = self.draw(np.arange(classes), samples)
        self.new, self.truth = self.draw(np.arange(classes), 50)

    def draw(self, classes, count):
        labels = np.tile(classes, count)
        return self.means[labels] + 0.1 * self.rng.normal(size=self.means[labels].shape), labels

    def check(self, predict):
        means = np.stack([self.x[self.labels == label].mean(0) for label in np.unique(self.labels)])
        for x, labels in (self.x, self.labels), (self.new, self.truth):
            nearest = np.square(x[:, None] - means).sum(2).argmin(1)
            assert (predict(x) == labels).mean() > (nearest == labels).mean() - TOLERANCE


@pytest.fixture(autouse=True)
def _too_few_to_hold_out():
    warnings.filterwarnings("ignore", "too few|only .* held out")


@pytest.mark.parametrize("sizes", GRID, ids=str)
def test_gcm_cf(sizes):
    problem = Problem(*sizes)
    model = pyzsl.GCMCF().fit(problem.x, problem.labels, problem.attributes)
    problem.check(model.predict)
    problem.check(lambda x: model.predict_proba(x).argmax(1))


@pytest.mark.parametrize("sizes", GRID, ids=str)
def test_tf_vaegan(sizes):
    problem = Problem(*sizes)
    problem.check(pyzsl.TFVAEGAN().fit(problem.x, problem.labels, problem.attributes).predict)


@pytest.mark.parametrize("sizes", GRID, ids=str)
def test_open_set(sizes):
    problem = Problem(*sizes)
    problem.check(pyzsl.OpenSetRecognizer().fit(problem.x, problem.labels).predict)


def test_classes_added_to_a_small_model_leave_it_its_seen_ones():
    problem = Problem(3, 6, 20, "linear")
    model = pyzsl.GCMCF().fit(problem.x, problem.labels, problem.attributes[:6])
    problem.check(model.add_classes(problem.attributes[6:]).predict)


def test_sparing_the_seen_classes_does_not_shut_out_the_unseen():
    problem = Problem(10, 12, 20, "linear", unseen=3)
    model = pyzsl.GCMCF().fit(problem.x, problem.labels, problem.attributes)
    x, labels = problem.draw(np.arange(12, 15), 50)
    assert (model.predict(x) == labels).mean() > 0.9


def test_wide_classes_that_differ_only_in_length_are_told_apart():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    x = (1 + labels[:, None]) * rng.random(80) * (1 + 0.05 * rng.normal(size=(90, 80)))
    model = pyzsl.GCMCF().fit(x[:60], labels[:60], np.eye(3))
    assert model.predict(x[60:]).tolist() == labels[60:].tolist()


def test_tf_vaegan_tells_many_classes_apart_in_two_features():
    rng, labels = np.random.default_rng(0), np.arange(900) % 20
    means = np.stack(np.divmod(np.arange(20.0), 5), 1)
    x = means[labels] + 0.1 * rng.normal(size=(900, 2))
    model = pyzsl.TFVAEGAN(epochs=1, settings={"calibrated": False})
    model.fit(x[:400], labels[:400], means)
    assert (model.predict(x[400:]) == labels[400:]).mean() > 0.99
