import json

import numpy as np
import pytest
import scipy.io

import pyzsl
from tests.synthetic import make_dataset

DATA = make_dataset(names=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.save("data.npz")
    return tmp_path


@pytest.mark.parametrize("source", ["data.npz", "xian", "features.npy"])
@pytest.mark.parametrize("suffix", ["csv", "mat"])
def test_a_split_is_the_splitters_and_is_read_back(run, folder, source, suffix):
    given = {}
    if source == "xian":
        (folder / source).mkdir()
        scipy.io.savemat("xian/f.mat", {"features": DATA.features.T, "labels": DATA.labels + 1})
        run("split", "data.npz", "--out", "xian/att_splits.mat")
    elif source == "features.npy":
        np.save(source, DATA.features), np.save("y.npy", DATA.labels)
        rows = (f"{row},{a},{b}" for row, (a, b) in enumerate(DATA.attributes[:, :2]))
        (folder / "a.csv").write_text("\n".join(["class,a,b", *rows]))
        given = {"attributes": "a.csv", "labels": "y.npy"}
    options = [f"--{name}={value}" for name, value in given.items()]
    code, out, _ = run(
        "split", source, *options, "--folds=3", "--fold=2", "--seed=5", "--out", f"s.{suffix}"
    )
    assert (code, "16 seen and 8 unseen" in out) == (0, True)
    data = pyzsl.load_dataset(source, splits=f"s.{suffix}", **given)
    train, test = [*pyzsl.ClassKFold(3, seed=5).split(data.features, data.labels)][2]
    assert (sorted(data.train), sorted(data.test)) == (train.tolist(), test.tolist())


def test_a_validation_split_has_no_test_sample(run):
    run("split", "data.npz", "--training-only", "--out", "s.csv")
    data = pyzsl.load_dataset("data.npz", splits="s.csv")
    assert sorted([*data.train, *data.test]) == DATA.train.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gcm-cf", "open-set"])
def test_a_model_trains_and_is_scored_on_it(run, method):
    run("split", "data.npz", "--out", "s.csv")
    run("train", "data.npz", "--splits=s.csv", "--epochs=1", "--method", method, "--out", "m")
    found = json.loads(run("evaluate", "m", "data.npz", "--splits=s.csv", "--json")[1])
    assert (found["protocol"]["test_samples_used_for"], "left_out" in found) == ([], False)
    assert found["baselines"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,split\n0,train\n0,test", "distinct"),
        ("sample,split\n0,train\n480,test", "480"),
        ("sample,split\na.jpg,train", "numbers that count from 0"),
        ("sample,split\n0,train\n1,maybe", "'maybe'"),
        ("sample,split\n0,test", "no training sample"),
        ("sample,class\n0,1", "needs the columns"),
        ("sample,class,split\n0,a,train\n1,a,test", "another dataset's split"),
    ],
)
def test_a_wrong_table_is_named(folder, text, message):
    (folder / "s.csv").write_text(text)
    with pytest.raises(ValueError, match=f"s.csv: .*{message}"):
        pyzsl.load_dataset("data.npz", splits="s.csv")


def test_another_datasets_mat_file_is_refused(run):
    make_dataset(seed=1).save("other.npz")
    run("split", "other.npz", "--out", "s.mat")
    with pytest.raises(ValueError, match="other attributes"):
        pyzsl.load_dataset("data.npz", splits="s.mat")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out=mine.csv"], "exists already"),
        (["--out=data.npz"], ".csv or .mat"),
        (["--out=s.csv", "--fold=4"], "below 4"),
        (["--out=s.csv", "--folds=30"], "too few"),
    ],
)
def test_a_mistake_writes_nothing(run, folder, arguments, message):
    (folder / "mine.csv").write_text("mine")
    code, _, error = run("split", "data.npz", *arguments)
    assert (code, message in error) == (1, True)
    assert ((folder / "mine.csv").read_text(), len([*folder.iterdir()])) == ("mine", 2)
