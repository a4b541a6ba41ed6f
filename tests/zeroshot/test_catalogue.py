import pickle
from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch

import pyzsl
from pyzsl.zeroshot._adaptation import fit_prior_samples, scatter_of
from pyzsl.zeroshot._rejection import examined
from tests.zeroshot.world import (
    ATTRIBUTES,
    EVERY_KIND,
    LISTED,
    MEANS,
    NAMES,
    SEEN,
    TRAIN,
    accuracy,
    dataset,
    draw,
    trained,
    untrained,
)

FEW, OTHERS = range(SEEN, SEEN + 6), range(SEEN + 6, LISTED)
SHOTS, X = draw(FEW, 3, seed=7), draw(range(LISTED), 2)[0]


def calibration_gap(model, classes):
    x, labels = draw(classes, 30)
    found, chances = model.predict_top(x, 1, return_probability=True)
    return abs(chances.mean() - np.mean(found[:, 0] == labels))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_three_samples_teach_a_class_and_spare_the_others(kind):
    before, after = trained(kind), trained(kind).add_samples(*SHOTS)
    assert after.seen_.tolist() == [row < SEEN + 6 for row in range(LISTED)]
    assert 1 - accuracy(after, FEW) < 0.6 * (1 - accuracy(before, FEW))
    for side in range(SEEN), OTHERS:
        assert accuracy(after, side) > accuracy(before, side) - 0.04
    assert calibration_gap(after, range(LISTED)) < calibration_gap(before, range(LISTED)) + 0.05
    assert (after.predict(draw(FEW, 50)[0], false_rejection=0.05) == -1).mean() < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["generator", "classifiers"])
def test_it_keeps_up_with_training_again(kind):
    shots = draw(range(SEEN, LISTED), 3, seed=7)
    both = map(np.concatenate, zip(TRAIN, shots, strict=True))
    again, taught = (
        untrained(kind).fit(*both, ATTRIBUTES[:LISTED]),
        trained(kind).add_samples(*shots),
    )
    for side in range(SEEN), range(SEEN, LISTED):
        assert accuracy(taught, side) > accuracy(again, side) - 0.03


@pytest.mark.parametrize("kind", EVERY_KIND[:2])
def test_a_redrawing_moves_by_the_samples_share_of_the_evidence(kind):
    def missed(model):
        return examined(model.state_.fitted, torch.tensor(x).float(), torch.tensor(labels))[0].mean(
            0
        )

    (x, labels), model = draw([SEEN], 4), trained(kind)
    prior = model.state_.fitted.calibration.prior_samples
    expected = missed(model) * prior / (prior + 4)
    torch.testing.assert_close(missed(model.add_samples(x, SEEN)), expected, atol=0.03, rtol=0)


def test_the_worth_of_attributes_is_the_ratio_of_the_two_variances():
    torch.manual_seed(0)
    labels = torch.arange(300).repeat(4)
    missed = torch.randn(300, 20)[labels] + 2 * torch.randn(1200, 20)
    assert fit_prior_samples(scatter_of(missed, labels), 1) == pytest.approx(4, rel=0.1)
    assert fit_prior_samples(scatter_of(missed[:300], labels[:300]), 1.5) == 1.5


def test_samples_may_come_in_several_calls_and_count_once(tmp_path):
    (x, labels), model = SHOTS, trained()
    model.add_samples(x[::3], labels[::3]).save(tmp_path)
    with pytest.warns(UserWarning, match="skipped 6 of 18"):
        model = pyzsl.load(tmp_path).add_samples(x, labels)
    at_once = trained().add_samples(x, labels)
    np.testing.assert_allclose(model.predict_proba(X), at_once.predict_proba(X), atol=0.05)
    state = model.state_
    with pytest.warns(UserWarning, match="skipped 480 of 480"):
        assert model.add_samples(*TRAIN).state_ is state


def test_a_repeated_sample_counts_once_and_is_still_known_again():
    data = dataset()
    x = data.test_features[data.test_labels == SEEN]
    with pytest.warns(UserWarning, match="skipped 4 of 5"):
        model = trained().add_samples(x[[0] * 5], SEEN)
    np.testing.assert_array_equal(
        model.predict_proba(X), trained().add_samples(x[:1], SEEN).predict_proba(X)
    )
    with pytest.warns(UserWarning, match="1 of the samples were learnt as another class"):
        model.add_samples(x[:2], SEEN + 1)
    with pytest.warns(UserWarning, match="left out"):
        assert pyzsl.evaluate(model, data, baselines=False)["left_out"] == 2


def test_calibration_leaves_out_what_was_learnt():
    model, fresh = trained().add_samples(*SHOTS), draw(range(LISTED), 2, seed=9)
    expected = copy(model).calibrate(*fresh).margin_
    with pytest.warns(UserWarning, match="learnt 498 of"):
        assert (
            model.calibrate(*map(np.concatenate, zip(TRAIN, SHOTS, fresh, strict=True))).margin_
            == expected
        )
    with pytest.raises(ValueError, match="needs new ones"):
        model.calibrate(*map(np.concatenate, zip(SHOTS, draw(OTHERS, 3), strict=True)))


def test_a_model_may_outlive_every_class_that_it_was_trained_on():
    model = trained().add_samples(*SHOTS).remove_classes(range(SEEN))
    with pytest.warns(UserWarning, match="removed classes"):
        assert pyzsl.evaluate(model, dataset(), baselines=False)["seen"] > 80


def test_a_table_adds_to_a_model_whose_names_are_integers(tmp_path):
    model = untrained("prototypes").fit(
        TRAIN[0], 10 * TRAIN[1], pd.DataFrame(ATTRIBUTES[:LISTED], range(0, 440, 10))
    )
    (tmp_path / "t.csv").write_text("class,a,b,c,d,e,f\n999,1,2,3,4,5,6.5")
    assert model.add_classes(tmp_path / "t.csv").classes_[-2:].tolist() == [430, 999]


def test_all_calls_agree_on_a_changed_model_and_it_is_saved_whole(tmp_path):
    model = (
        trained().add_samples(*SHOTS).remove_classes([3, 40]).update_classes(ATTRIBUTES[50:51], 5)
    )
    model.add_classes(ATTRIBUTES[SEEN : SEEN + 1]).save(tmp_path)
    labels, dense = model.predict(X), model.predict_top(X, 20)[:, 0]
    np.testing.assert_array_equal(labels, dense)
    assert (model.predict(X, shortlist=8) == labels).mean() > 0.95
    chances = model.predict_proba(X)
    assert not np.allclose(chances[:, list(model.classes_).index(SEEN)], chances[:, -1], atol=0.01)
    for other in pyzsl.load(tmp_path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(other.predict_proba(X), chances)
        np.testing.assert_array_equal(other.predict(X), labels)
    for own in model.contrast(SHOTS[0][3:], n=6):
        assert sum(own.weights) == pytest.approx(own.gap, rel=0.1, abs=0.3)
    redrawn = [m.counterfactuals(SHOTS[0][:3], [SEEN]).mean((0, 1)) for m in (trained(), model)]
    far, near = (np.linalg.norm(own - MEANS[SEEN]) for own in redrawn)
    assert near < 0.8 * far


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_removed_classes_never_come_and_the_others_keep_their_labels(kind):
    before, gone = trained(kind), [0, 7, SEEN + 1]
    model = copy(before).remove_classes(gone)
    assert model.classes_.tolist() == [row for row in range(LISTED) if row not in gone]
    assert model.class_names_.tolist() == [NAMES[row] for row in model.classes_]
    assert not np.isin(model.predict_top(X, LISTED - 3), gone).any()
    assert accuracy(model, model.classes_) > accuracy(before, model.classes_) - 0.02
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1, atol=1e-5)
    assert model.add_classes(ATTRIBUTES[:1]).classes_[-1] == LISTED
    with pytest.raises(ValueError, match="holds 7, a class that was removed"):
        model.add_samples(X[:1], [7])


def test_removing_what_was_added_brings_the_margin_back():
    model = trained().add_classes(np.random.default_rng(0).normal(size=(600, 6)))
    assert model.margin_ < trained().margin_ - 0.2
    assert model.remove_classes(range(LISTED, LISTED + 600)).margin_ == pytest.approx(
        trained().margin_, abs=0.01
    )


def test_the_margin_rises_when_unseen_classes_go():
    assert trained().remove_classes(range(SEEN + 2, LISTED)).margin_ > trained().margin_


def test_a_model_may_lose_all_of_its_unseen_classes_and_get_them_back():
    model = trained().remove_classes(range(SEEN, LISTED))
    assert model.gate(X).is_seen.all()
    model.add_classes(ATTRIBUTES[SEEN:LISTED])
    assert model.margin_ == pytest.approx(trained().margin_, abs=0.01)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_unseen_class_follows_its_attributes_and_a_seen_one_its_samples(kind):
    before = trained(kind)
    swapped = copy(before).update_classes(ATTRIBUTES[[SEEN + 1, SEEN, 50]], [SEEN, SEEN + 1, 3])
    order = np.arange(LISTED)
    order[[SEEN, SEEN + 1]] = SEEN + 1, SEEN
    assert (swapped.predict_unseen(X) == order[before.predict_unseen(X)]).mean() > 0.85
    assert accuracy(swapped, [3]) > accuracy(before, [3]) - 0.1


def test_the_same_attributes_change_nothing():
    model = trained().update_classes(ATTRIBUTES[:LISTED])
    np.testing.assert_allclose(model.predict_proba(X), trained().predict_proba(X), atol=1e-3)


@pytest.mark.slow
def test_names_come_from_a_frame_or_a_table(tmp_path):
    frame = pd.DataFrame(ATTRIBUTES[50:52], ["kind 33", "kind 2"])
    frame.set_axis(["KIND_33", "Kind 2"]).rename(columns="a{}".format).to_csv(tmp_path / "t.csv")
    expected = trained().update_classes(ATTRIBUTES[50:52], [33, 2]).predict_proba(X)
    for given in frame, tmp_path / "t.csv":
        found = trained(named=True).update_classes(given).predict_proba(X)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    model = trained(named=True).remove_classes("kind 1").add_samples(SHOTS[0][:3], "kind 32")
    assert model.add_classes(ATTRIBUTES[1:2], ["kind 1"]).classes_[~model.seen_][-1] == "kind 1"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.add_samples(X[:2], [0, 99]), "99"),
        (lambda m: m.add_samples(X[:2], [0]), "one entry for each"),
        (lambda m: m.add_samples(X[:2] * np.nan, 0), "finite"),
        (lambda m: m.add_samples(X[:0], []), "at least one sample"),
        (lambda m: m.add_samples(X[:2] * 1e30, SEEN), "far larger"),
        (lambda m: m.add_samples("photos"), "no backbone"),
        (lambda m: m.remove_classes(range(SEEN)), "at least one is seen"),
        (lambda m: m.remove_classes(range(1, LISTED)), "keep two classes"),
        (lambda m: m.remove_classes(["kind 1", "dodo"]), "'dodo'"),
        (lambda m: m.update_classes(ATTRIBUTES[:2]), "names must say which"),
        (lambda m: m.update_classes(ATTRIBUTES[:2], [1, 1]), "distinct"),
        (lambda m: m.update_classes(ATTRIBUTES[:1, :3], [1]), "3 columns"),
        (lambda m: m.set_margin(np.nan), "finite"),
    ],
)
def test_a_mistake_changes_nothing(change, message):
    model = trained()
    state = model.state_
    with pytest.raises(ValueError, match=message):
        change(model)
    assert model.state_ is state


def test_evaluate_leaves_out_added_samples_and_removed_classes():
    data = dataset()
    shots = data.test[data.test_labels == SEEN][:3]
    model = trained().add_samples(data.features[shots], SEEN).remove_classes([0, 40])
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        found = pyzsl.evaluate(model, data, tables=True)
    said = " ".join(str(own.message) for own in caught)
    assert "12 test samples are of removed classes" in said
    assert "no baselines" in said
    assert (found["left_out"], len(found["tables"]["samples"])) == (3, len(data.test) - 15)
    assert found["protocol"]["changed_by"] == ["add_samples", "remove_classes"]
    assert found["tables"]["samples"]["right"].mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"space": "min-max", "conditional_encoder": True},
        {"gate": "discriminant", "classifier": "two-stage"},
    ],
)
def test_the_papers_forms_take_every_change(settings):
    settings = settings | {"calibrated": False, "synthetic": 60}
    model = pyzsl.TFVAEGAN(epochs=2, settings=settings).fit(*TRAIN, ATTRIBUTES[:LISTED])
    before = accuracy(model, FEW)
    model.add_samples(*draw(FEW, 15)).update_classes(ATTRIBUTES[50:52], [1, SEEN]).remove_classes(2)
    assert accuracy(model, FEW) > before
