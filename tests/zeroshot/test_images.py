"""Models that learn their features from pixels, and their classes from parts."""

import copy
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import pyzsl
from pyzsl import GCMCF, TFVAEGAN
from pyzsl._core import Trainer, checkpoint
from pyzsl._core.augmentation import augment
from pyzsl.zeroshot._representation import EncoderTrainer
from tests.signs import NAMES, PARTS, QUICK, SMALL, UNSEEN, attributes, draw, images, signs

DATA = signs()
X, LABELS, TEST = images(DATA.train_features), DATA.train_labels, images(DATA.test_features)
SETTINGS = SMALL | {"feature_epochs": 25, "feature_least_steps": 0}


@pytest.fixture(scope="module")
def learnt():
    return GCMCF(settings=SETTINGS).fit(X, LABELS, PARTS, class_names=NAMES)


@pytest.fixture(scope="module")
def quick():
    return GCMCF(settings=QUICK).fit(X, LABELS, PARTS)


@pytest.mark.slow
def test_unseen_classes_are_read_from_pixels_beside_both_baselines(learnt):
    scores = pyzsl.evaluate(learnt, DATA)
    assert scores["harmonic"] > 90
    assert scores["baselines"].keys() == {"embeddings", "kernel_ridge"}
    assert all(own["harmonic"] > 80 for own in scores["baselines"].values())
    assert learnt.history_["features"][-1] < learnt.history_["features"][0] / 2


@pytest.mark.slow
def test_the_order_of_parts_tells_two_unseen_classes_apart(learnt):
    rows, rng = [NAMES.index("⿱木口"), NAMES.index("⿱口木")], np.random.default_rng(1)
    assert not learnt.seen_[rows].any()
    assert learnt.predict(np.stack([draw(PARTS[row], rng) for row in rows])).tolist() == rows


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["distance", "prototypes"])
def test_search_modes_keep_the_labels(learnt, gate):
    model = copy.copy(learnt).set_gate(gate)
    for mode in ({"precision": "bfloat16"}, {"precision": "int8"}, {"shortlist": 20}):
        assert model.agreement(TEST, **mode) > 0.97
    assert (model.predict_proba(TEST).argmax(1) == DATA.test_labels).mean() > 0.85


@pytest.mark.slow
def test_a_counterfactual_is_the_other_class_in_the_samples_own_ink(learnt):
    rng = np.random.default_rng(1)
    every = np.stack([draw(own, rng, 0.75) for own in PARTS]).reshape(len(PARTS), -1)
    faint, bold = learnt.counterfactuals(
        np.stack([draw(PARTS[0], rng, i) for i in (0.5, 1)]), UNSEEN
    )
    assert bold.shape == (len(UNSEEN), 1, 12, 12)
    likeness = np.corrcoef(bold.reshape(len(UNSEEN), -1), every)[: len(UNSEEN), len(UNSEEN) :]
    assert np.mean(likeness.argmax(1) == UNSEEN) > 0.8
    assert bold.mean() > 1.4 * faint.mean()


@pytest.mark.slow
def test_a_contrast_names_the_part_that_differs(learnt):
    own, rival = NAMES.index("⿰木日"), NAMES.index("⿰木山")
    x = draw(PARTS[own], np.random.default_rng(1))[None]
    (contrast,) = learnt.contrast(x, [own], [rival])
    assert set(contrast.attributes[:2]) & {"日", "山"}
    assert "日 is there" in str(contrast)
    (whole,) = learnt.contrast(x, [own], [rival], n=99)
    assert sum(whole.weights) == pytest.approx(whole.gap, rel=0.05)


@pytest.mark.slow
def test_a_new_sequence_becomes_a_class(learnt):
    model, parts = copy.copy(learnt), ["⿰", "山", "山"]
    model.add_classes([parts], ["twice"])
    assert model.predict_unseen(draw(parts, np.random.default_rng(1))[None]) == [len(PARTS)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GCMCF, TFVAEGAN])
def test_images_go_with_plain_attributes_too(kind):
    data = signs(attributes())
    model = kind(settings=SETTINGS | {"calibrated": False}).fit(X, LABELS, data.attributes)
    assert pyzsl.evaluate(model, data, baselines=False)["zsl_top1"] > 85


@pytest.mark.slow
def test_parts_go_with_given_features_through_an_adapter():
    model = GCMCF(settings=SETTINGS).fit(DATA.train_features, LABELS, PARTS)
    assert model.state_.fitted.model.learned.sizes.kind == "adapter"
    assert pyzsl.evaluate(model, DATA, baselines=False)["zsl_top1"] > 85
    redrawn = model.counterfactuals(DATA.train_features[:1], LABELS[:1])[0, 0]
    assert np.corrcoef(redrawn, DATA.train_features[0])[0, 1] > 0.8


@pytest.mark.slow
def test_the_encoder_of_a_fold_never_meets_its_hidden_classes(monkeypatch):
    met, start = [], EncoderTrainer.__init__

    def noting(self, stage, encoders, problem, *others, **options):
        met.append(int(problem.task.seen.sum()))
        start(self, stage, encoders, problem, *others, **options)

    monkeypatch.setattr(EncoderTrainer, "__init__", noting)
    GCMCF(settings=QUICK | {"calibrated": True}).fit(X, LABELS, PARTS)
    *folds, last = met
    assert last == DATA.seen.sum()
    assert sum(last - count for count in folds) == last


def test_an_unknown_symbol_is_reported_and_its_class_stays_usable(quick):
    model = copy.copy(quick)
    with pytest.warns(UserWarning, match="parts '龜'.*1 of 2 classes"):
        model.add_classes([["⿰", "龜", "木"], ["⿰", "木", "木"]])
    assert np.isfinite(model.predict_proba(TEST[:3])).all()
    assert len(model.classes_) == len(PARTS) + 2


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ([["木"], []], "row 1"),
        ([["木", 3]], "row 0"),
        ([["木"] * 257], "limit of 256"),
        ([[0.5, 1.0]], "a list of parts"),
    ],
)
def test_bad_parts_are_refused_and_change_nothing(quick, new, message):
    model = copy.copy(quick)
    with pytest.raises(ValueError, match=message):
        model.add_classes(new)
    assert len(model.classes_) == len(PARTS)


def test_every_layout_of_an_image_gives_the_same_answer(quick):
    expected = quick.predict_proba(TEST)
    for x in (TEST[:, 0], np.moveaxis(TEST, 1, -1), DATA.test_features, torch.tensor(TEST)):
        np.testing.assert_array_equal(quick.predict_proba(x), expected)
    np.testing.assert_allclose(quick.predict_proba(TEST[:1]), expected[:1], atol=1e-3)


def test_wrong_images_are_refused_and_one_with_nan_gets_no_label(quick):
    with pytest.raises(ValueError, match="1 x 9 x 16, but the model was trained on 1 x 12 x 12"):
        quick.predict(TEST.reshape(-1, 1, 9, 16))
    with pytest.raises(ValueError, match="one image"):
        quick.predict(TEST[0, 0])
    x = TEST[:3].copy()
    x[1, 0, 0, 0] = np.nan
    assert (quick.predict(x) < 0).tolist() == [False, True, False]
    assert quick.predict(TEST[:0]).shape == (0,)


def test_the_encoders_are_part_of_the_saved_model(quick, tmp_path):
    quick.save(tmp_path)
    for loaded in (pyzsl.load(tmp_path), pickle.loads(pickle.dumps(quick))):
        models = [own.add_classes([["⿱", "木", "木"]]) for own in (loaded, copy.copy(quick))]
        np.testing.assert_array_equal(*(own.predict_proba(TEST) for own in models))
        np.testing.assert_array_equal(*(own.counterfactuals(TEST[:2], [60]) for own in models))


def test_a_table_can_have_a_column_of_parts_beside_others():
    table = pd.DataFrame({"ids": NAMES, "tall": [own[0] == "⿱" for own in PARTS]}, index=NAMES)
    model = GCMCF(settings=QUICK).fit(X, np.array(NAMES)[LABELS], table)
    model.add_classes(pd.DataFrame({"tall": [True], "ids": ["⿱山山"]}, index=["new"]))
    classes = model.state_.fitted.classes
    assert classes.parts == (*map(tuple, PARTS), ("⿱", "山", "山"))
    assert classes.given[:, 0].tolist() == [*table.tall, 1]


@pytest.mark.parametrize(
    ("x", "encoder", "message"),
    [(DATA.train_features, "convolutional", "needs images"), (X, "none", "need a feature_encoder")],
)
def test_an_encoder_that_cannot_work_is_refused(x, encoder, message):
    with pytest.raises(ValueError, match=message):
        GCMCF(settings={"feature_encoder": encoder}).fit(x, LABELS, PARTS)


def test_augmentation_is_a_setting(quick):
    plain = GCMCF(settings=QUICK | {"augmentation": 0}).fit(X, LABELS, PARTS)
    assert plain.history_["features"][0] != quick.history_["features"][0]
    torch.manual_seed(0)
    x = torch.tensor(X[:64]) - 0.5
    weak, strong = ((augment(x, strength) - x).abs().mean() for strength in (0.1, 1))
    assert 0 < 3 * weak < strong


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 5, 40), (2, 33, 7), (1, 2, 2), (3, 70, 70)])
def test_images_of_any_shape_train_and_are_redrawn(shape):
    x = np.random.default_rng(0).integers(256, size=(24, *shape), dtype=np.uint8)
    model = GCMCF(settings=QUICK).fit(x, np.arange(24) % 4, np.eye(5))
    assert model.counterfactuals(x[:2], [4]).shape == (2, 1, *shape)


@pytest.mark.slow
def test_an_interrupted_run_gives_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "_WORK_PER_WRITE", 0)
    model, step, taken = GCMCF(settings=QUICK | {"calibrated": True}), Trainer.step, []
    model.fit(X, LABELS, PARTS).save(tmp_path / "whole")

    def interrupted(trainer):
        step(trainer)
        taken.append(trainer._stage.key)
        if taken[-1] in ("features-1", "features", "decoder") and taken.count(taken[-1]) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "step", interrupted)
    warnings.filterwarnings("ignore", ".*holds no checkpoint")
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, LABELS, PARTS, checkpoint=tmp_path, resume=True)
    model.fit(X, LABELS, PARTS, checkpoint=tmp_path, resume=True).save(tmp_path / "broken")
    whole, broken = (load_file(tmp_path / run / "model.safetensors") for run in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
