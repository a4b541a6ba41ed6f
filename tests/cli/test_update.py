"""`pyzsl update`, and the options for rejection, margins, tables and configurations."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import pyzsl
from tests.zeroshot.world import ATTRIBUTES, LISTED, NAMES, SEEN, dataset, draw, trained

DATA = dataset()
X = np.vstack([DATA.test_features[:40], np.full((1, 24), 20), np.full((1, 24), np.nan)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained().save("model"), DATA.save("data.npz"), np.save("x.npy", X)
    return tmp_path


def save_samples(name, x, labels):
    frame = pd.DataFrame(x).add_prefix("f").assign(label=np.array(NAMES)[labels])
    frame.to_csv(name, index=False)


def test_update_makes_every_change_as_python_does(run):
    for name, rows, names in [("new", [LISTED], NAMES[LISTED:][:1]), ("other", [50], ["Kind 33"])]:
        pd.DataFrame(ATTRIBUTES[rows], names).add_prefix("a").to_csv(
            f"{name}.csv", sep=";", decimal=","
        )
    shots, fresh = draw([SEEN, LISTED], 3, seed=8), draw(range(2, LISTED + 1), 4, seed=9)
    save_samples("shots.csv", *shots)
    save_samples("fresh.csv", *map(np.concatenate, zip(fresh, shots, strict=True)))
    changes = ["--remove=kind 0", "--remove=KIND_1", "--update=other.csv", "--add=new.csv"]
    code, out, error = run(
        "update", "model", *changes, "--samples=shots.csv", "--calibrate=fresh.csv"
    )
    assert (code, "Now: 32 seen and 11 unseen" in out, "learnt 6 of" in error) == (0, True, True)
    expected = trained().remove_classes([0, 1]).update_classes(ATTRIBUTES[50:51], [33])
    expected.add_classes(ATTRIBUTES[LISTED:][:1], NAMES[LISTED:][:1]).add_samples(*shots).calibrate(
        *fresh
    )
    np.testing.assert_allclose(
        pyzsl.load("model").predict_proba(X), expected.predict_proba(X), atol=1e-3
    )


def test_update_can_leave_the_model_as_it_is(run):
    assert run("update", "model", "--margin=-2.5", "--out=other")[0] == 0
    assert [pyzsl.load(name).margin_ for name in ("model", "other")] == [trained().margin_, -2.5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to do"),
        (["--remove=kind 0", "--remove=dodo"], "no class 'dodo'"),
        (["--remove=kind 0", "--samples=x.npy"], "no labels"),
        (["--remove=kind 0", "--add=absent.csv"], "absent.csv"),
        (["--samples=learnt.csv", "--calibrate=learnt.csv"], "needs new ones"),
    ],
)
def test_a_failed_update_saves_nothing(run, folder, arguments, message):
    save_samples("learnt.csv", *draw(range(LISTED), 1))
    before = (folder / "model" / "model.safetensors").read_bytes()
    code, _, error = run("update", "model", *arguments)
    assert (code, message in error) == (1, True)
    assert (folder / "model" / "model.safetensors").read_bytes() == before


def test_predict_and_explain_reject_as_python_does(run):
    options = "--false-rejection=0.2", "--margin=3"
    assert run("predict", "model", "x.npy", "--top=2", *options, "--out=p.csv")[0] == 0
    model, table = trained(), pd.read_csv("p.csv", dtype={"label": str})
    labels = model.predict(X[:-1], false_rejection=0.2, margin=3)
    expected = [NAMES[row] if row >= 0 else "-1" for row in labels]
    assert (table["label"][:-1].tolist(), expected[-1]) == (expected, "-1")
    assert (
        table["nearest"][:-1].tolist() == model.names_of(model.predict(X[:-1], margin=3)).tolist()
    )
    assert table["probability_2"].isna().tolist() == [*(labels < 0), True]
    np.testing.assert_allclose(table["unknown_score"], model.unknown_score(X), atol=1e-3)
    reasons = json.loads(run("explain", "model", "x.npy", *options, "--json")[1])
    assert [str(own["label"]) for own in reasons] == [*expected, "None"]
    assert (
        "40: none of the classes; the nearest is kind"
        in run("explain", "model", "x.npy", *options)[1]
    )


def test_evaluate_writes_the_tables_and_prints_its_protocol(run):
    options = "--no-baselines", "--tables=t", "--false-rejection=0.05", "--margin=1"
    code, out, _ = run("evaluate", "model", "data.npz", *options)
    expected = pyzsl.evaluate(trained(), DATA, baselines=False, tables=True, margin=1)
    for name, frame in expected["tables"].items():
        pd.testing.assert_frame_equal(pd.read_csv(f"t/{name}.csv"), frame)
    said, split = " ".join(out.split()), expected["protocol"]["split"]
    assert f"then set_margin; gate distance, margin 1; inductive; split {split}" in said
    assert (code, "Rejected: " in said) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_the_report_saves_its_figures(run, folder, kind, start):
    run(
        "report",
        "model",
        "data.npz",
        "--no-baselines",
        "--out=r.html",
        "--figures=f",
        "--format",
        kind,
    )
    names = "calibration", "classes", "confusions", "curve", "gate", "map", "risk_coverage"
    assert sorted(own.name for own in (folder / "f").iterdir()) == [f"{n}.{kind}" for n in names]
    assert all(own.read_bytes().startswith(start) for own in (folder / "f").iterdir())
    assert (folder / "r.html").read_text("utf-8").count("<img") == len(names)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["model", "model/config.json", "config.json"])
def test_a_configuration_trains_the_same_model(run, folder, source):
    (folder / "config.json").write_text(json.dumps(trained().config_))
    assert run("train", "data.npz", "--config", source, "--out=again")[0] == 0
    np.testing.assert_array_equal(pyzsl.load("again").predict_proba(X), trained().predict_proba(X))
    run("train", "data.npz", "--config", source, "--seed=4", "--set=k=2", "--out=other")
    expected = trained().config_
    expected["seed"], expected["settings"]["k"] = 4, 2
    assert pyzsl.load("other").config_ == expected


@pytest.mark.parametrize(
    ("content", "more", "message"),
    [
        ("[1]", [], "is no model's config_"),
        ("{", [], "c.json"),
        ('{"seed": 0, "settings": [1]}', [], "settings must be a dict"),
        ('{"seed": 0, "method": []}', [], "method must be a str"),
        ('{"seed": 0, "settings": {"recipe": "gentle"}}', ["--set=recipe=free"], "no effect"),
        ('{"seed": 0, "method": "x"}', [], "method 'x'"),
        ('{"seed": 0, "transductive": true}', [], "give --transductive"),
        ('{"seed": 0}', ["--epochs=2"], "--epochs"),
    ],
)
def test_a_wrong_configuration_is_named(run, folder, content, more, message):
    (folder / "c.json").write_text(content)
    code, _, error = run("train", "data.npz", "--config=c.json", *more, "--out=m")
    assert (code, message in error) == (1, True)


@pytest.mark.slow
def test_a_setting_brings_what_it_implies_to_a_configuration(run, folder):
    (folder / "c.json").write_text(
        json.dumps({"seed": 0, "settings": trained().config_["settings"] | {"least_steps": 50}})
    )
    run("train", "data.npz", "--config=c.json", "--set=epochs=1", "--out=m")
    assert len(pyzsl.load("m").history_["kl"]) == 1


@pytest.mark.slow
def test_an_open_set_models_configuration_names_its_method(run, folder):
    model = pyzsl.OpenSetRecognizer(seed=2, epochs=1, false_rejection=0.2, rule="cgdl")
    model.fit(DATA.train_features, DATA.train_labels)
    (folder / "c.json").write_text(json.dumps(model.config_))
    assert run("train", "data.npz", "--config=c.json", "--out=m")[0] == 0
    assert pyzsl.load("m").config_ == model.config_


def test_tables_replace_only_their_own_kind(run, folder):
    arguments = "evaluate", "model", "data.npz", "--no-baselines", "--tables=."
    (folder / "classes.csv").write_text("class,size\nheron,1")
    code, _, error = run(*arguments)
    assert (code, "is another table" in error, (folder / "samples.csv").exists()) == (
        1,
        True,
        False,
    )
    assert (folder / "classes.csv").read_text().endswith("heron,1")
    (folder / "classes.csv").unlink()
    assert [run(*arguments)[0] for _ in range(2)] == [0, 0]


def test_held_out_scores_do_not_pass_for_those_of_a_changed_model(run):
    replace(DATA, test=[]).save("train.npz")
    run("update", "model", "--margin=1000")
    _, out, error = run("evaluate", "model", "train.npz", "--json", "--no-baselines")
    assert "before set_margin" in error
    assert ("margin" in json.loads(out)["protocol"], json.loads(out)["protocol"]["changed_by"]) == (
        False,
        [],
    )
