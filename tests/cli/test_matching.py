"""Every command matches columns by name, and leaves training samples out of its scores."""

import json

import numpy as np
import pandas as pd
import pytest

import pyzsl
from tests.cli.conftest import succeed
from tests.explain.birds import NAMES
from tests.models import COLUMNS, TABLE, TEST, TRAIN, fit
from tests.tiers import every

TRAINED, NEW = (
    pd.DataFrame(own.x, columns=COLUMNS).assign(label=np.array(NAMES)[own.labels])
    for own in (TRAIN, TEST)
)
MOVED = ["label", *np.roll(COLUMNS, 5)]


@pytest.fixture(
    scope="module",
    params=["gcm-cf", "open-set", pytest.param("gcm-cf in Python", marks=pytest.mark.slow)],
)
def model(request, tmp_path_factory):
    """Its training files are gone."""
    folder = tmp_path_factory.mktemp("matching")
    if request.param.endswith("Python"):
        fit("gcm-cf", TRAINED[COLUMNS], TRAINED.label, TABLE).save(folder / "model")
        return folder / "model"
    TRAINED.to_csv(folder / "x.csv", index=False)
    TABLE.to_csv(folder / "a.csv")
    options = ["--attributes", folder / "a.csv", "--set", "calibrated=false"]
    options = ["--method", "open-set"] if request.param == "open-set" else options
    succeed("train", folder / "x.csv", "--epochs", 1, "--out", folder / "model", *options)
    (folder / "x.csv").unlink()
    return folder / "model"


def write(path, test):
    """A table whose training side is not the model's."""
    other = TRAINED.assign(a=TRAINED.a + 1, split="train")
    pd.concat([other, test.assign(split="test")])[[*test.columns, "split"]].to_csv(
        path, index=False
    )
    return path


def test_columns_match_by_name(run, model, tmp_path):
    path, out, found = tmp_path / "x.csv", tmp_path / "p.csv", []
    is_open_set = isinstance(loaded := pyzsl.load(model), pyzsl.OpenSetRecognizer)
    for table in (NEW, NEW[MOVED].assign(more=np.inf, note="a word")):
        write(path, table)
        succeed("predict", model, path, "--out", out)
        found += [[out.read_text(), run("evaluate", model, path, "--json", "--no-baselines")[:2]]]
        found[-1] += [] if is_open_set else [run("explain", model, path, "--json")[:2]]
    assert found[0] == found[1]
    assert loaded.predict(NEW[MOVED]).tolist() == loaded.predict(TEST.x).tolist()
    NEW[COLUMNS].add_prefix("x").to_csv(path, index=False)
    status, _, err = run("predict", model, path, "--out", out)
    assert (status, err.count("\n"), "has no column 'a'" in err) == (1, 1, True)


@pytest.mark.parametrize("kind", every(2, ["open-set", "gcm-cf"]))
@pytest.mark.parametrize(
    "names",
    [range(400, 520, 10), np.arange(12) + 0.5, ["id", "index", "class", "nest_id", *COLUMNS[4:]]],
    ids=["wavelengths", "fractions", "names with a role"],
)
def test_any_name_from_python_is_a_feature_of_a_table(kind, names, tmp_path):
    model = fit(kind, pd.DataFrame(TRAIN.x, columns=names))
    model.save(tmp_path / "m")
    pd.DataFrame(TEST.x, columns=names).iloc[:, ::-1].to_csv(tmp_path / "x.csv", index=False)
    succeed("predict", tmp_path / "m", tmp_path / "x.csv", "--out", tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv").label.tolist() == model.predict(TEST.x).tolist()


def test_training_samples_are_left_out(run, model, tmp_path):
    def evaluate(test, *options):
        return run("evaluate", model, write(tmp_path / "x.csv", test), "--no-baselines", *options)

    leaky = pd.concat([TRAINED[:7], NEW])[MOVED]
    clean = json.loads(evaluate(NEW, "--json")[1])
    assert json.loads(evaluate(leaky, "--json")[1]) == clean | {"left_out": 7}
    assert "Left out: 7 samples" in evaluate(leaky)[1]
    assert "Includes 7 samples" in evaluate(leaky, "--include-training")[1]
    status, _, err = evaluate(TRAINED[:11].assign(label=NAMES[0]))
    assert (status, "none is left to score" in err) == (1, True)


def test_report_leaves_them_out_too(run, tmp_path):
    fit("gcm-cf", TRAINED[COLUMNS], TRAINED.label, TABLE).save(tmp_path / "m")
    pd.concat([TRAINED[:7], NEW])[MOVED].to_csv(tmp_path / "x.csv", index=False)
    succeed("report", tmp_path / "m", tmp_path / "x.csv", "--out", tmp_path / "r.html")
    assert "Left out: 7 samples" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.slow
def test_unlabeled_table_matches_by_name(tmp_path):
    TRAINED.to_csv(tmp_path / "features.csv", index=False)
    TABLE.to_csv(tmp_path / "attributes.csv")
    found = []
    for table in (NEW, NEW[MOVED]):
        table.to_csv(tmp_path / "u.csv", index=False)
        options = "--unlabeled", tmp_path / "u.csv", "--epochs", 1, "--set", "calibrated=false"
        succeed("train", tmp_path, "--out", tmp_path / "m", *options)
        found.append(pyzsl.load(tmp_path / "m").predict_proba(TEST.x).tolist())
    assert found[0] == found[1]
