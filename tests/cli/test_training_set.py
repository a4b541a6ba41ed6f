"""How the commands find a model's training set, and tell it from other samples."""

import json
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import pyzsl
from pyzsl._core.provenance import TrainingSet
from tests.cli.conftest import succeed
from tests.models import TEST, TRAIN, untrained
from tests.test_leaks import CLEAN, LEAKY

QUICK = "--epochs", 1, "--set", "calibrated=false"


def as_format_1(model):
    return model.with_state(replace(model.state_, fingerprints={}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training-set")
    CLEAN.save(folder / "clean.npz")
    LEAKY.save(folder / "leaky.npz")
    succeed("train", folder / "clean.npz", "--out", folder / "model", *QUICK)
    as_format_1(pyzsl.load(folder / "model")).save(folder / "old")
    return folder


def scores(run, model, data, *options):
    status, out, err = run("evaluate", model, data, "--json", "--no-baselines", *options)
    assert status == 0, err
    return json.loads(out)


def test_model_without_fingerprints_finds_the_set_that_it_names(run, folder):
    expected = scores(run, folder / "model", folder / "clean.npz") | {"left_out": 12}
    assert scores(run, folder / "old", folder / "leaky.npz") == expected


def test_model_that_names_no_set_cannot_tell_until_it_is_given_one(run, folder, tmp_path):
    old = pyzsl.load(folder / "old")
    old.with_state(old.state_.with_provenance(trained_on=TrainingSet())).save(tmp_path)
    given = run, tmp_path, folder / "leaky.npz"
    assert scores(*given)["left_out"] is None
    assert scores(*given, "--train", folder / "clean.npz")["left_out"] == 12


@pytest.mark.usefixtures("quick_judge")
def test_explainer_without_fingerprints_finds_its_set_too(run, folder, tmp_path):
    data = pyzsl.load_dataset(folder / "clean.npz")
    model = untrained("explainer").fit(*TRAIN[:3], attributes=data, classifier=nn.Linear(12, 12))
    as_format_1(model).save(tmp_path / "m")
    rows = (f'{row},"{own[0]}"' for row, own in enumerate(TRAIN.captions + TEST.captions))
    (tmp_path / "c.csv").write_text("\n".join(["sample,caption", *rows]), "utf-8")
    options = "--captions", tmp_path / "c.csv"
    assert scores(run, tmp_path / "m", folder / "leaky.npz", *options)["left_out"] == 12


def test_another_set_is_refused_as_the_training_set(run, folder):
    options = "--train", folder / "leaky.npz"
    status, _, err = run("evaluate", folder / "model", folder / "clean.npz", *options)
    assert (status, "is not the set that the model was trained on" in err) == (1, True)


def test_new_samples_with_no_split_are_test_samples(run, folder, tmp_path):
    replace(CLEAN, features=TEST.x, labels=TEST.labels, train=None, test=None).save(
        tmp_path / "new.npz"
    )
    expected = scores(run, folder / "model", folder / "clean.npz")
    assert scores(run, folder / "model", tmp_path / "new.npz") == expected


def test_a_split_whose_unseen_classes_were_trained_on_is_refused(run, folder, tmp_path):
    replace(CLEAN, train=None, test=CLEAN.labels < 2).save(tmp_path / "other.npz")
    status, _, err = run("evaluate", folder / "model", tmp_path / "other.npz")
    assert (status, "trained on 2 of this split's unseen classes" in err) == (1, True)


def test_no_table_replaces_the_training_sets_own(run, folder, tmp_path):
    model, table = pyzsl.load(folder / "model"), tmp_path / "attributes.csv"
    table.write_text("kept")
    noted = TrainingSet({"attributes": table}, "")
    model.with_state(model.state_.with_provenance(trained_on=noted)).save(tmp_path / "m")
    err = run("predict", tmp_path / "m", folder / "clean.npz", "--out", table)[2]
    assert ("would replace data" in err, table.read_text()) == (True, "kept")


def test_the_published_protocol_scores_no_copy_of_a_training_sample(run, tmp_path, monkeypatch):
    def stop(*_, monitor, **__):
        raise ValueError(f"would score {len(monitor[0])}")

    monkeypatch.setattr(pyzsl.GCMCF, "fit", stop)
    replace(CLEAN, features=np.vstack([TRAIN.x, TRAIN.x[:3], TEST.x[3:]])).save(tmp_path / "d.npz")
    options = "--out", tmp_path / "m", "--protocol", "published"
    assert "would score 33" in run("train", tmp_path / "d.npz", *options)[2]
