import copy
from math import log

import numpy as np
import pytest
import torch
from scipy.special import expit

import pyzsl
from pyzsl.metrics.gzsl import Outcome, best_margin, scores
from pyzsl.metrics.sides import CLEAR_SEPARATION, crowding, fit_separation, fit_sharpness
from pyzsl.ops import topk_gate
from pyzsl.zeroshot._calibration import Anchor, Calibration, ceiling

SEEN, FEW, MANY = 30, 36, 1000
RNG = np.random.default_rng(0)
ATTRIBUTES = RNG.normal(size=(MANY, 8))
MEANS = ATTRIBUTES @ RNG.normal(size=(8, 30))


def draw(labels):
    return MEANS[labels] + 1.5 * np.random.default_rng(len(labels)).normal(size=(len(labels), 30))


@pytest.fixture(scope="module")
def few():
    labels = np.arange(600) % SEEN
    return pyzsl.GCMCF(epochs=4).fit(draw(labels), labels, ATTRIBUTES[:FEW])


@pytest.mark.slow
def test_the_margin_follows_many_new_classes(few):
    model = copy.copy(few).add_classes(ATTRIBUTES[FEW:])
    labels = np.r_[np.arange(1500) % SEEN, np.arange(SEEN, MANY).repeat(2)]
    out = model.gate(draw(labels))
    best = out.seen_classes[:, 0], out.unseen_classes[:, 0]
    outcome = Outcome.of(labels, model.seen_, *best, out.log_odds)
    stale, followed, ideal = (
        scores(outcome, margin)["harmonic"]
        for margin in (few.margin_, model.margin_, best_margin(outcome))
    )
    assert stale < ideal - 20
    assert followed > ideal - 3
    np.testing.assert_array_equal(out.is_seen, out.log_odds > model.margin_)


def test_probabilities_follow_the_margin(few):
    model, labels = copy.copy(few).add_classes(ATTRIBUTES[FEW:]), np.arange(0, 60).repeat(5)
    x = draw(labels)
    likelier_seen = model.predict_proba(x)[:, :SEEN].sum(1) > 0.5
    assert (likelier_seen == model.gate(x).is_seen).mean() > 0.93


def test_the_margin_is_the_same_however_the_classes_arrive(few, tmp_path):
    model = copy.copy(few)
    for part in np.split(ATTRIBUTES[FEW:], [1, 2, 50]):
        model.add_classes(part).save(tmp_path)
        model = pyzsl.load(tmp_path)
    at_once = copy.copy(few).add_classes(ATTRIBUTES[FEW:])
    assert model.margin_ == pytest.approx(at_once.margin_, abs=1e-3)


@pytest.mark.slow
def test_copies_of_unseen_classes_never_win_and_leave_the_margin(few):
    model, x = copy.copy(few), draw(np.arange(FEW).repeat(20))
    for row in 5 * list(range(SEEN, FEW)):
        model.add_classes(ATTRIBUTES[row : row + 1])
    assert model.margin_ == pytest.approx(few.margin_)
    for own in model, copy.deepcopy(model):
        assert own.predict(x).max() < FEW
        assert own.predict_top(x, 11)[:, 0].max() < FEW


@pytest.mark.parametrize("margin", [-3, 30, 80, 110])
def test_a_copy_of_a_seen_class_leaves_it_its_samples(margin):
    # Each of five seen classes has 20 samples, which are 90 to 190 nearer to it than to class 5.
    logits = torch.full((100, 6), -1000.0)
    logits[torch.arange(100), torch.arange(100) % 5] = 0
    logits[:, 5] = -torch.linspace(90, 190, 100)
    seen = torch.arange(7) < 5
    before = topk_gate(logits, seen[:6], k=1).log_odds
    after = topk_gate(torch.cat([logits, logits[:, :1]], 1), seen, k=1)
    anchor = Anchor(torch.tensor(margin), torch.tensor(6), torch.empty(0), before)
    moved = anchor.margin_after(after, seen, Calibration().shift)
    assert (after.log_odds > moved).sum() >= (before > margin).sum()


def test_calibrating_starts_the_margin_afresh(few):
    model, labels = copy.copy(few).add_classes(ATTRIBUTES[FEW:500]), np.arange(900) % 90
    fitted = model.calibrate(draw(labels), labels).margin_
    assert model.add_classes(ATTRIBUTES[500:501]).margin_ == pytest.approx(fitted, abs=0.02)


def test_a_change_leaves_the_earlier_predictor_as_it_was(few):
    x, predictor = torch.tensor(draw(np.arange(FEW))).float(), few.state_.fitted
    before = predictor.gate(x)
    copy.copy(few).add_classes(ATTRIBUTES[FEW:]).calibrate(x, np.arange(FEW))
    after = predictor.gate(x)
    assert torch.equal(after.log_odds, before.log_odds)
    assert torch.equal(after.label, before.label)


def test_a_margin_shrinks_by_how_few_classes_it_rests_on():
    fitted = Calibration(margin=10.0, slope=0.5, intercept=-5.0)
    assert [fitted.shrunk(n).margin for n in (0, 4, 400)] == pytest.approx([0, 5, 10], abs=0.01)
    half = fitted.shrunk(4)
    assert expit(half.slope * half.margin + half.intercept) == pytest.approx(0.5)


def test_the_ceiling_is_strict_for_few_classes_only():
    log_odds = np.arange(101.0)
    assert ceiling(log_odds, 2) == pytest.approx(0.6 * 2, abs=0.01)
    assert ceiling(log_odds, 10_000) == pytest.approx(49, abs=1)
    assert ceiling(log_odds - 50, 2) == pytest.approx(-48.001)
    assert ceiling(np.full(5, np.inf), 2) == np.inf


def test_a_side_that_stays_accurate_gives_up_the_log_of_its_growth():
    assert crowding(30, 300, CLEAR_SEPARATION) == pytest.approx(log(10))
    assert crowding(300, 30, CLEAR_SEPARATION) == pytest.approx(-log(10))


def test_a_side_that_loses_accuracy_gives_up_less():
    scores = np.random.default_rng(0).normal(size=(20_000, 100))
    scores[:, 0] += 2
    few, many = (scores[:, :count].argmax(1) == 0 for count in (10, 100))
    assert fit_separation(few, 10) == pytest.approx(2, abs=0.03)
    expected = log(10) - 2 * log(few.mean() / many.mean())
    assert crowding(10, 100, 2) == pytest.approx(expected, abs=0.05)
    assert crowding(10, 100, 0) == 0


def test_sharpness_stays_finite_when_every_sample_is_right():
    logits, classes = np.tile([0, -500, -np.inf], (50, 1)), np.tile([4, 2, -1], (50, 1))
    assert fit_sharpness(logits, classes, np.full(50, 4), 0.3) == pytest.approx(0.3, rel=1e-3)
    assert fit_sharpness(logits, classes, np.full(50, 7), 0.3) == pytest.approx(0.3, rel=1e-3)
