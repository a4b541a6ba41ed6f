"""The commands on images, and on classes of parts."""

import csv

import numpy as np
import pytest

import pyzsl
from tests.photos import UNSEEN, save_backbone, save_photos
from tests.signs import NAMES, SMALL, images, signs

pytestmark = pytest.mark.slow

SETTINGS = [f"--set={name}={value}" for name, value in SMALL.items()]


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_from_an_array_of_images_and_a_table_of_parts_to_a_report(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, names = signs(), np.array(NAMES)
    np.savez("train.npz", features=images(data.train_features), labels=names[data.train_labels])
    np.savez("test.npz", features=images(data.test_features), labels=names[data.test_labels])
    np.save("new.npy", images(data.test_features)[:, 0])
    (tmp_path / "classes.csv").write_text("\n".join(["class,ids", *(f"{n},{n}" for n in NAMES)]))

    status, out, _ = run(
        "train", "train.npz", "--attributes=classes.csv", "--out=model", "--epochs=25", *SETTINGS
    )
    assert status == 0
    assert "Labels come from the" in out
    assert "One embedding a class" in run("evaluate", "model", "test.npz")[1]
    assert run("predict", "model", "new.npy", "--out=p.csv")[0] == 0
    labels = [row["label"] for row in rows_of(tmp_path / "p.csv")]
    assert np.mean(labels == names[data.test_labels]) > 0.85
    assert run("explain", "model", "new.npy", "--out=why.csv")[0] == 0
    assert "is there" in (tmp_path / "why.csv").read_text("utf-8")
    assert run("report", "model", "test.npz", "--out=report.html")[0] == 0
    lengths = [len(own) for own in pyzsl.load("model").history_.values()]
    assert len(run("history", "model")[1].splitlines()) == 1 + max(lengths) > 1 + min(lengths)


@pytest.mark.parametrize("tuned", [False, True])
def test_photos_can_stay_pixels(run, tmp_path, monkeypatch, tuned):
    monkeypatch.chdir(tmp_path)
    save_photos(tmp_path)
    save_backbone(tmp_path / "Backbone")
    options = ["--set=backbone=Backbone", "--set=tuned_blocks=1"] if tuned else SETTINGS
    assert (
        run("extract", "train", "--attributes=attributes.csv", "--pixels=16", "--out=data")[0] == 0
    )
    assert run("train", "data", "--out=model", "--epochs=8", *options)[0] == 0
    assert run("predict", "model", "test", "--out=p.csv")[0] == 0
    rows = rows_of(tmp_path / "p.csv")
    assert np.mean([row["label"].lstrip("'") in row["sample"] for row in rows]) > 0.7
    assert {row["label"] for row in rows} & {*UNSEEN}
    assert run("report", "model", "test", "--out=report.html")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task=hanzi"], "needs --ids"),
        (["--task=hangul", "--fonts=."], "apt-get install"),
        (["--ids=IDS.TXT"], "does not apply"),
    ],
)
def test_the_demo_says_what_it_lacks(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    status, _, error = run("demo", *options)
    assert status == 1
    assert message in error
    assert not [*tmp_path.iterdir()]
