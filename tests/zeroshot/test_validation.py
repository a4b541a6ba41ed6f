"""What the held-out folds decide, on made-up answers of the gate."""

from math import log

import numpy as np
import pytest
import torch
from scipy.special import expit

from pyzsl.metrics.gzsl import Outcome, ausuc
from pyzsl.ops import topk_gate
from pyzsl.zeroshot._calibration import Calibration, Validation
from pyzsl.zeroshot._evaluate import best_epoch
from pyzsl.zeroshot._preprocessing import clearly_beats
from pyzsl.zeroshot._task import Fold, Task, make_folds


def task_of(seen, unseen):
    return Task(torch.zeros(seen, 1), torch.arange(seen), torch.zeros(seen + unseen, 1))


@pytest.fixture(scope="module")
def validation():
    """Two folds, in which a side's best class is right, and nine samples in ten are seen.

    The log-odds are N(±1, 2), so with even priors P(seen) is their sigmoid.
    """
    torch.manual_seed(0)
    task, labels = task_of(4, 2), torch.tensor([0, 1, 2, 3] * 9 + [4, 5] * 2).repeat(200)
    outs = []
    for _ in range(2):
        log_odds = torch.where(labels < 4, 1, -1) + 2**0.5 * torch.randn(len(labels))
        logits = torch.full((len(labels), 6), -50.0)
        logits[range(len(labels)), labels % 4] = log_odds
        logits[range(len(labels)), 4 + labels % 2] = 0
        outs.append(topk_gate(logits, task.seen, k=2))
    return Validation.of([Fold(task, labels, labels)] * 2, outs, Calibration(), rescale=False)


def test_pooled_folds_keep_their_classes_apart(validation):
    assert validation.outcome.hit.all()
    assert (validation.outcome.unseen_classes, validation.seen, validation.unseen) == (4, 4, 2)


def test_both_sides_are_equally_likely_whatever_the_folds_hold(validation):
    best = validation.best
    assert (best.slope, best.intercept) == pytest.approx((1, 0), abs=0.1)
    assert expit(best.slope * best.margin + best.intercept) == pytest.approx(0.5, abs=0.1)


def test_the_margin_follows_the_real_share_of_unseen_classes(validation):
    usual = validation._replace(best=Calibration(margin=3.0))
    alike, crowded = (usual.calibration_for(task_of(40, n)).margin for n in (20, 200))
    # Four held-out classes earn half of the margin.
    assert (alike, crowded) == pytest.approx((3 / 2, (3 - log(10)) / 2), abs=0.01)


@pytest.mark.parametrize(
    ("unseen", "gain", "wins"), [(40, 0.005, False), (40, 0.02, True), (2, 0.02, False)]
)
def test_a_default_gives_way_to_one_point_or_to_more_on_few_classes(unseen, gain, wins):
    def outcome(accuracy):
        is_seen, place = np.arange(4000) < 2000, np.arange(4000) % 2000
        hit = is_seen | (place < round(2000 * accuracy))
        return Outcome(np.where(is_seen, 0, 1 + place % unseen), is_seen, hit, 2.0 * is_seen - 1)

    assert ausuc(outcome(0.5 + gain)) == pytest.approx(0.5 + gain)
    assert clearly_beats(outcome(0.5 + gain), outcome(0.5)) == wins


def test_a_transductive_fold_has_the_samples_of_its_own_hidden_classes():
    labels = torch.arange(80) % 8
    task = Task(labels[:, None], labels, torch.arange(10)[:, None], torch.full((5, 1), 9))
    folds = make_folds(task, 0)
    assert len(folds) == 4
    for fold in folds:
        assert fold.task.unlabeled.unique().tolist() == sorted(
            set(range(8)) - set(fold.task.x.flatten().tolist())
        )


def test_the_papers_protocol_takes_zsl_and_h_each_from_its_best_epoch():
    scores = {"zsl_top1": [9, 7, 8], "unseen": [1, 6, 3], "seen": [1, 3, 3], "harmonic": [1, 4, 3]}
    found = best_epoch({f"test_{name}": values for name, values in scores.items()})
    assert found == {"zsl_top1": 9, "unseen": 6, "seen": 3, "harmonic": 4}
