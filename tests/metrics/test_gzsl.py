import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from pyzsl.metrics.gzsl import Outcome, best_margin, scores

SEEN = np.array([True, True, False, False])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def worked_example():
    return Outcome.of(
        labels=np.array([0, 0, 0, 1, 2, 2, 3]),
        seen=SEEN,
        best_seen=np.array([0, 0, 1, 1, 0, 0, 0]),
        best_unseen=np.array([2, 2, 2, 2, 2, 3, 3]),
        log_odds=np.array([3.0, -1.0, 2.0, 4.0, -2.0, -3.0, 1.0]),
    )


def random_case(seed):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(4), rng.integers(4, size=30)])
    best = rng.integers(2, size=(2, 34)) + np.array([[0], [2]])
    return labels, *best, rng.integers(-4, 5, size=34) + 2.0 * SEEN[labels]


def test_scores_of_a_case_worked_by_hand():
    # Each side's credits, by falling log-odds: seen 1/2 at 4, 1/6 at 3, 1/6 at -1; unseen 1/2 at 1
    # and 1/4 at -2. Only the pair (1/6 at -1, 1/2 at 1) is in the wrong order.
    assert scores(worked_example(), 0) == pytest.approx(
        {
            "zsl_top1": 75,
            "unseen": 25,
            "seen": 200 / 3,
            "harmonic": 400 / 11,
            "ausuc": 100 * (5 / 6 * 3 / 4 - 1 / 12),
            "gate_auroc": 100 * 11 / 12,
        }
    )


def test_best_margin_lies_between_the_neighbouring_log_odds():
    assert best_margin(worked_example()) == 2 - 0.5


def test_a_tie_with_the_margin_is_unseen():
    assert scores(worked_example(), 1.0)["unseen"] == 75


@seeded
@given(st.integers(0, 10**6))
def test_scores_agree_with_scikit_learn(seed):
    labels, best_seen, best_unseen, log_odds = random_case(seed)
    found = scores(Outcome.of(labels, SEEN, best_seen, best_unseen, log_odds), 0.5)
    predicted = np.where(log_odds > 0.5, best_seen, best_unseen)
    assert found["gate_auroc"] == pytest.approx(100 * roc_auc_score(SEEN[labels], log_odds))
    assert (found["seen"] + found["unseen"]) / 2 == pytest.approx(
        100 * balanced_accuracy_score(labels, predicted)
    )


@seeded
@given(st.integers(0, 10**6))
def test_no_margin_beats_the_best(seed):
    labels, *rest = random_case(seed)
    outcome = Outcome.of(labels, SEEN, *rest)
    most = max(scores(outcome, margin)["harmonic"] for margin in np.arange(-6, 8, 0.5))
    assert scores(outcome, best_margin(outcome))["harmonic"] == pytest.approx(most)


@pytest.mark.parametrize(
    ("log_odds", "margin"), [([np.inf, -np.inf], 0), ([np.inf, 4.0], 5), ([-4.0, -np.inf], -5)]
)
def test_best_margin_beside_an_infinity_is_finite(log_odds, margin):
    labels = np.array([0, 2])
    assert best_margin(Outcome.of(labels, SEEN, labels, labels, np.array(log_odds))) == margin


def test_pooled_tasks_keep_their_classes_apart():
    def task(labels, best):
        return Outcome.of(np.array(labels), SEEN, best, best, -np.ones(len(labels)))

    pooled = Outcome.pooled([task([0, 2, 2, 2], 2), task([2, 3], 0)])
    assert pooled.unseen_classes == 3
    assert scores(pooled, 0)["unseen"] == pytest.approx(100 / 3)


def test_nan_log_odds_are_wrong_on_either_side():
    labels = np.array([0, 0, 2, 2])
    log_odds = np.array([1, np.nan, -1, np.nan])
    found = scores(Outcome.of(labels, SEEN, labels, labels, log_odds), 0)
    assert (found["seen"], found["unseen"], found["zsl_top1"]) == (50, 50, 50)


def test_scores_that_need_a_missing_side_are_none():
    labels = np.array([2, 3])
    outcome = Outcome.of(labels, SEEN, labels, labels, np.array([-1.0, 1.0]))
    found = {name: value for name, value in scores(outcome, 0).items() if value is not None}
    assert found == {"zsl_top1": 100, "unseen": 50}
    with pytest.raises(ValueError, match="both seen and unseen"):
        best_margin(outcome)
