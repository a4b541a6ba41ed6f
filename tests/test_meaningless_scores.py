"""A score that its samples give no meaning is None."""

import numpy as np
import pytest

import pyzsl
from pyzsl.report.tables import score_cells
from tests.explain.birds import ATTRIBUTES, SMALL
from tests.models import TEST, TRAIN, trained

BY_CLASS = {"class_similarity", "class_rank", "class_accuracy", "linear_accuracy"}


@pytest.fixture(scope="module")
def talker():
    """Trained enough to make claims."""
    settings = SMALL | {"least_steps": 30}
    return pyzsl.Explainer(variant="description", settings=settings).fit(*TRAIN[:3])


@pytest.mark.parametrize(
    ("rows", "caption", "absent"),
    [
        ([0], None, {"cider", "distinct", "commonest_opening", *BY_CLASS}),
        ([0, 1, 12, 13], "all alike", {"cider", "truth", "claims", *BY_CLASS}),
        ([0, 12, 24], "the red bird {}", BY_CLASS),
        ([0, 1, 2], None, BY_CLASS),
        ([0, 1, 12, 13], None, set()),
    ],
    ids=["one sample", "equal captions", "one class", "a class for each sample", "enough"],
)
@pytest.mark.usefixtures("quick_judge")
def test_sentences(talker, rows, caption, absent):
    captions = [caption.format(row) if caption else TEST.captions[row] for row in rows]
    found = talker.evaluate(TEST.x[rows], TEST.labels[rows], captions, baselines=False)
    assert found.pop("protocol")["variant"] == talker.variant
    assert {name for name, score in found.items() if score is None} == absent | {"meteor"}
    assert np.isfinite([score for score in found.values() if score is not None]).all()


def test_agreement_counts_only_samples_that_have_a_label():
    model = trained("gcm-cf")
    assert model.agreement(TEST.x[:0], shortlist=2) is None
    assert model.agreement(TEST.x * np.nan, shortlist=2) is None
    assert model.agreement(np.vstack([TEST.x[:1], TEST.x * np.nan])) == 1


def test_zero_shot_accuracy_needs_two_classes_to_choose_between():
    x, labels = np.vstack([TRAIN.x, TEST.x]), np.r_[TRAIN.labels, TEST.labels]
    data = pyzsl.Dataset(features=x, labels=labels, attributes=ATTRIBUTES, test=range(132, 168))
    found = pyzsl.evaluate(model := trained("gcm-cf"), data)
    for own in (*found.pop("baselines").values(), found):
        assert [name for name, score in own.items() if score is None] == ["zsl_top1"]
    model.add_classes(ATTRIBUTES[:1] + 0.5)
    expected = 100 * np.mean(model.predict_unseen(TEST.x[TEST.labels == 4]) == 4)
    assert pyzsl.evaluate(model, data, baselines=False)["zsl_top1"] == pytest.approx(expected)


def test_openness_needs_known_samples():
    found = trained("open-set").evaluate(TEST.x[TEST.labels == 4], [4] * 3, baselines=False)
    assert (found.pop("openness"), found.pop("protocol")["method"]) == ([], "open-set")
    assert set(found.values()) == {None}


def test_table_has_no_spread_for_one_trial():
    scores = {"auroc": [80.0], "oscr": [70.0, None, 80.0], "accuracy": [None], "ausuc": None}
    assert score_cells({"rule": scores})[1] == ["rule", "-", "80.0", "75.0±5.0", "-"]
