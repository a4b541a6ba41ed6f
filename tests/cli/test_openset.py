import csv
import json

import numpy as np
import pytest
from PIL import Image

import pyzsl
from tests.data.test_labelled import write_idx
from tests.openset import shapes
from tests.tiers import every


@pytest.fixture
def vectors(tmp_path):
    x, labels = shapes.vectors()
    np.savez(tmp_path / "v.npz", features=x, labels=np.array(["=a", *"bcdef"])[labels])
    return tmp_path / "v.npz"


@pytest.mark.slow
def test_train_evaluate_and_predict_on_idx_files(run, tmp_path):
    images, labels = shapes.images()
    write_idx(tmp_path, "t10k", images[:, 0], labels.astype(np.uint8))
    model, options = tmp_path / "model", ["--known", "0, 1,2,3", "--false-rejection", "0.1"]
    assert (
        run("train", tmp_path, "--method", "open-set", "--epochs", 25, *options, "--out", model)[0]
        == 0
    )
    found = json.loads(run("evaluate", model, tmp_path, "--json", "--out", tmp_path / "figures")[1])
    assert (found["auroc"] > 95, len(found["baselines"])) == (True, 5)
    for name in ("openness.png", "counterfactuals.png"):
        assert Image.open(tmp_path / "figures" / name).convert("L").getextrema() == (0, 255)

    run("predict", model, tmp_path, "--rule", "cgdl", "--out", tmp_path / "p.csv")
    loaded, rows = (
        pyzsl.load(model),
        list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines())),
    )
    assert (loaded.classes_.tolist(), loaded.false_rejection) == ([0, 1, 2, 3], 0.1)
    loaded.rule = "cgdl"
    assert [int(row["label"]) for row in rows] == loaded.predict(images).tolist()
    assert all((row["is_seen"] == "True") == (row["label"] != "-1") for row in rows)


def test_the_protocol_averages_different_class_splits(run, vectors):
    found = json.loads(run("open-set", vectors, "--epochs", 3, "--json")[1])
    assert [len(trial["known"]) for trial in found["trials"]] == [4] * 5
    assert len({tuple(trial["known"]) for trial in found["trials"]}) == 5
    assert found["auroc"] == pytest.approx(np.mean([trial["auroc"] for trial in found["trials"]]))
    out = run("open-set", vectors, "--epochs", 3)[1]
    assert f"{found['macro_f1']:.1f}±" in out
    assert "…" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    every(
        3,
        [
            ("train {v} --method open-set --known b,z --out {t}/n", "--known names 'z'"),
            ("train {v} --method open-set --preset cub --out {t}/n", "--preset does not apply"),
            ("train {v} --method open-set --false-rejection 5 --out {t}/n", "between 0 and 1"),
            ("train {v} --known b,c --out {t}/n", "--known does not apply to --method gcm-cf"),
            ("evaluate {t}/m {v}", "v.npz: the model was trained on all 900 test samples"),
            ("predict {t}/m {v} --top 2 --out {t}/n", "--top does not apply"),
            ("predict {t}/m {t}/x.npy --out {t}/n", "x.npy: a sample has shape [3]"),
            ("open-set {v} --known 6", "6 known classes are too many"),
            ("predict {t}/m {v} --out {t}/a-labels-idx1-ubyte", "would replace data"),
        ],
    ),
)
def test_a_mistake_gets_one_line(run, vectors, tmp_path, arguments, message):
    run("train", vectors, "--method", "open-set", "--epochs", 1, "--out", tmp_path / "m")
    np.save(tmp_path / "x.npy", np.ones((2, 3)))
    status, _, err = run(*(part.format(t=tmp_path, v=vectors) for part in arguments.split()))
    assert (status, len(err.splitlines()), (tmp_path / "n").exists()) == (1, 1, False)
    assert message in err


def test_a_name_stays_text_in_the_table(run, vectors, tmp_path):
    run("train", vectors, "--method", "open-set", "--epochs", 3, "--out", tmp_path / "m")
    run("predict", tmp_path / "m", vectors, "--out", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text().splitlines()[1].endswith(",'=a")
