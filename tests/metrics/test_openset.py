import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score, roc_curve

from pyzsl.metrics.openset import Outcome, openness_curve, scores


@pytest.mark.parametrize("seed", range(4))
def test_scores_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(-1, 4, 100 + 7 * seed)
    best = np.where(rng.random(len(truth)) < 0.7, truth.clip(0), rng.integers(5, size=len(truth)))
    score = (rng.normal(size=len(truth)) + (truth < 0)).round(1)
    found = scores(Outcome(truth, best, score), 0.5)
    predicted = np.where(score > 0.5, -1, best)
    assert found["macro_f1"] == pytest.approx(100 * f1_score(truth, predicted, average="macro"))
    assert found["auroc"] == pytest.approx(100 * roc_auc_score(truth < 0, score))
    fpr, tpr, _ = roc_curve(truth >= 0, -score, drop_intermediate=False)
    assert found["fpr_at_95_tpr"] == pytest.approx(100 * fpr[np.argmax(tpr >= 0.95)])


def test_oscr_counts_the_pairs_in_which_a_right_known_sample_comes_first():
    truth, best = np.array([0, 1, 1, -1, -1]), np.array([0, 0, 1, 0, 0])
    found = scores(Outcome(truth, best, np.array([1.0, 2, 4, 3, 4])), 3.5)
    assert found["oscr"] == pytest.approx(100 * (2 + 0 + 0.5) / 6)
    assert (found["accuracy"], found["false_rejection"]) == pytest.approx((200 / 3, 100 / 3))


def test_a_score_that_needs_absent_samples_is_none():
    found = scores(Outcome(np.array([0, 1]), np.array([0, 1]), np.zeros(2)), 1)
    assert (found["macro_f1"], found["auroc"], found["accuracy"]) == (None, None, 100)


def test_f1_falls_as_classes_that_are_all_missed_are_added():
    labels = np.arange(4)
    outcome = Outcome(np.array([0, 1, -1, -1]), np.array([0, 1, 0, 0]), np.zeros(4))
    expected = [[1 - (4 / 5) ** 0.5, (2 / 3 + 1) / 3], [1 - (4 / 6) ** 0.5, (1 / 2 + 1) / 3]]
    np.testing.assert_allclose(openness_curve(outcome, 1, labels, 2), 100 * np.array(expected))


def test_the_curve_counts_a_rejected_unknown_as_right():
    outcome = Outcome(np.array([0, 1, -1]), np.array([0, 1, 0]), np.array([0.0, 1, 2]))
    assert [f1 for _, f1 in openness_curve(outcome, 1, np.arange(3), 2)] == [100]
