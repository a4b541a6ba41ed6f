"""What a model that was fitted from Python knows of its dataset."""

import json
import pickle
import pickletools
import shutil
from dataclasses import replace

import numpy as np
import pytest

import pyzsl
from pyzsl._core import hold_out
from tests.explain.birds import ATTRIBUTES
from tests.models import KINDS, TEST, TRAIN, answers, fit, trained

BACKBONE = {"name": "some/backbone"}
DATA = pyzsl.Dataset(
    features=np.vstack([TRAIN.x, TEST.x]),
    labels=np.concatenate([TRAIN.labels, TEST.labels]),
    attributes=ATTRIBUTES,
    train=range(132),
    test=range(132, 168),
    provenance=json.dumps({"backbone": BACKBONE}),
)


def provenance_of(kind, data, x=TRAIN.x, labels=TRAIN.labels):
    source = {"dataset": data} if kind == "open-set" else {"attributes": data}
    return fit(kind, x, labels, **source).state_.provenance


@pytest.mark.parametrize("kind", ["gcm-cf", "open-set"])
def test_a_model_notes_the_backbone_only_of_features_that_it_made(kind):
    assert provenance_of(kind, DATA).backbone == BACKBONE
    some = provenance_of(kind, DATA, TRAIN.x[:99], TRAIN.labels[:99])
    assert (some.backbone, some.trained_on.sha256) == (BACKBONE, None)
    assert provenance_of(kind, DATA, 2 * TRAIN.x).backbone is None


def test_the_training_set_is_found_after_both_have_moved_and_the_model_is_saved_anew(tmp_path):
    (tmp_path / "here").mkdir()
    DATA.save(tmp_path / "here/data.npz")
    fit("gcm-cf", attributes=pyzsl.load_dataset(tmp_path / "here/data.npz")).save(
        tmp_path / "here/model"
    )
    assert str(tmp_path) not in (tmp_path / "here/model/config.json").read_text()
    shutil.move(tmp_path / "here", tmp_path / "there")
    pyzsl.load(tmp_path / "there/model").save(tmp_path / "far/away")
    provenance = pyzsl.load(tmp_path / "far/away").state_.provenance
    assert provenance.trained_on.files == {"path": tmp_path / "there/data.npz"}
    assert provenance.backbone == BACKBONE


def test_a_saved_dataset_holds_no_path(tmp_path):
    replace(DATA, files={"path": tmp_path}).save(tmp_path / "data.npz")
    assert "files" not in np.load(tmp_path / "data.npz")


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_names_no_class_but_the_models_and_gives_the_same_answers(kind):
    content = pickle.dumps(model := trained(kind))
    texts = (value for _, value, _ in pickletools.genops(content) if isinstance(value, str))
    assert {text for text in texts if text.startswith("pyzsl.")} == {type(model).__module__}
    assert answers(pickle.loads(content), TEST.x) == answers(model, TEST.x)


def test_a_class_loads_only_its_own_kind(tmp_path):
    trained("tf-vaegan").save(tmp_path)
    assert type(pyzsl.TFVAEGAN.load(tmp_path)) is pyzsl.TFVAEGAN
    with pytest.raises(ValueError, match="holds a model of the class TFVAEGAN, not GCMCF"):
        pyzsl.GCMCF.load(tmp_path)


def test_copies_of_a_held_out_sample_are_not_trained_on():
    keys = np.arange(200) % 40
    train, test = hold_out(keys % 4, np.random.default_rng(0), share=0.25, keys=keys)
    assert (len(test), len(set(keys[test])), len(train)) == (10, 10, 150)
    assert not set(keys[train]) & set(keys[test])
