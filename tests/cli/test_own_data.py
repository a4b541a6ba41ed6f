"""From photos to predictions and a report."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import pyzsl
from pyzsl._io.backbone import Backbone
from tests.browser import opened
from tests.cli.conftest import succeed
from tests.photos import HOSTILE, NAMES, UNSEEN, save_backbone, save_photos

# The backbone needs transformers.
pytestmark = pytest.mark.slow


def extraction(folder, images, out, table=None):
    options = "--attributes", table or folder / "attributes.csv", "--backbone", folder / "backbone"
    return "extract", images, *options, "--out", out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    save_photos(folder)
    save_backbone(folder / "backbone")
    succeed(*extraction(folder, folder / "train", folder / "data"))
    succeed("train", folder / "data", "--out", folder / "model", "--epochs", 3)
    return folder


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_three_commands_label_photos_of_unseen_classes(run, folder, tmp_path):
    assert run("predict", folder / "model", folder / "test", "--out", tmp_path / "p.csv")[0] == 0
    labels = {row["sample"]: row["label"] for row in rows_of(tmp_path / "p.csv")}
    assert sorted(labels) == sorted(map(str, (folder / "test").rglob("*.png")))
    for name, label in [(HOSTILE, HOSTILE), ("=1+1", "'=1+1"), *zip(UNSEEN, UNSEEN, strict=True)]:
        assert labels[str(folder / "test" / name / "0.png")] == label


def test_features_among_photos_are_said_to_win(run, folder, tmp_path):
    shutil.copy(folder / "test/=1+1/0.png", tmp_path)
    shutil.copy(folder / "data/dataset.npz", tmp_path)
    status, _, said = run("explain", folder / "model", tmp_path, "--json")
    assert status == 0
    assert "its photos are passed over" in " ".join(said.split())
    assert "passed over" not in run("explain", folder / "model", folder / "data", "--json")[2]


def test_commands_of_the_manual(folder, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "own-data.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyzsl._io.pretrained.BACKBONE", str(folder / "backbone"))
    Path("birds").symlink_to(folder)
    for line in "".join(re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)).splitlines():
        succeed(*line.split()[1:])
    assert len(rows_of(Path("predictions.csv"))) == len(rows_of(Path("reasons.csv"))) == 39
    assert "ESZSL" in Path("report.html").read_text("utf-8")


def test_explain_takes_one_photo_and_names_the_columns(run, folder):
    (found,) = json.loads(run("explain", folder / "model", folder / "test/=1+1/0.png", "--json")[1])
    assert found["label"] == "=1+1"
    assert set() < set(found["contrast"]["attributes"]) <= {"red", "green", "blue"}


def test_evaluate_gives_the_same_for_a_folder_and_an_extracted_test_set(run, folder, tmp_path):
    succeed(*extraction(folder, folder / "train", tmp_path), "--test", folder / "test")
    direct, extracted = (
        json.loads(run("evaluate", folder / "model", data, "--json")[1])
        for data in (folder / "test", tmp_path)
    )
    assert direct == extracted
    assert direct["harmonic"] > 70
    assert list(direct["baselines"]) == ["eszsl", "kernel_ridge"]


@pytest.mark.parametrize("data", ["data", "train"])
def test_without_a_test_set_the_scores_are_labelled_as_held_out(run, folder, data):
    found = json.loads(run("evaluate", folder / "model", folder / data, "--json")[1])
    assert found["held_out"] is True
    saved = json.loads((folder / "model" / "config.json").read_text())
    assert found["harmonic"] == saved["held_out"]["harmonic"]
    assert found["baselines"]["eszsl"]["harmonic"] > 0
    assert "not a test set" in " ".join(run("evaluate", folder / "model", folder / data)[1].split())


def test_leaks_are_named(run, folder, tmp_path):
    shutil.copytree(folder / "test" / "=1+1", tmp_path / "=1+1")
    shutil.copy(folder / "train" / "=1+1" / "5.png", tmp_path / "=1+1" / "copy.png")
    err = run("evaluate", folder / "model", tmp_path, "--no-baselines")[2]
    assert "1 of 4 test samples are also in the training set" in err
    assert "copy.png" in err
    assert "every test class has training samples" in err


def test_moved_model_says_what_it_lacks(run, folder, tmp_path):
    moved = shutil.copytree(folder / "model", tmp_path / "model")
    status, out, err = run("evaluate", moved, folder / "test", "--json")
    assert (status, "baselines" in json.loads(out), "--train names it" in err) == (0, False, True)
    assert (
        "eszsl" in run("evaluate", moved, folder / "test", "--json", "--train", folder / "data")[1]
    )


def test_other_backbone_is_refused(run, folder, tmp_path):
    save_backbone(tmp_path, seed=1)
    given = folder / "model", folder / "test", "--out", tmp_path / "p.csv", "--backbone"
    assert "gives other features than" in run("predict", *given, tmp_path)[2]
    assert run("predict", *given, shutil.copytree(folder / "backbone", tmp_path / "copy"))[0] == 0


def test_extract_skips_broken_files_and_goes_on_after_an_interruption(
    run, folder, tmp_path, monkeypatch
):
    images = shutil.copytree(folder / "train", tmp_path / "train")
    (images / "=1+1" / "cut.png").write_bytes((images / "=1+1" / "0.png").read_bytes()[:200])
    (images / "=1+1" / "._0.png").write_text("hidden")
    embed, sizes = Backbone._embed, []

    def counting(self, pixels):
        sizes.append(len(pixels))
        if len(sizes) == 4:
            raise KeyboardInterrupt
        return embed(self, pixels)

    monkeypatch.setattr(Backbone, "_embed", counting)
    assert run(*extraction(folder, images, tmp_path / "data"))[0] != 0
    status, _, err = run(*extraction(folder, images, tmp_path / "data"))
    assert (status, err.count("warning"), "cut.png: cannot be read" in err) == (0, 1, True)
    assert sum(sizes) - sizes[3] == 88 + 2  # and a test card in each run
    ours, clean = (pyzsl.load_dataset(path / "data") for path in (tmp_path, folder))
    np.testing.assert_allclose(ours.features, clean.features, atol=1e-5)


def test_three_classes_are_an_ordinary_classifier_until_more_are_added(run, folder, tmp_path):
    header, *lines = (folder / "attributes.csv").read_text().splitlines()
    for name in NAMES[:3]:
        shutil.copytree(folder / "train" / name, tmp_path / "train" / name)
    (tmp_path / "a.csv").write_text("\n".join([header, *lines[-3:]]))
    succeed(*extraction(folder, tmp_path / "train", tmp_path / "data", tmp_path / "a.csv"))
    assert "too few classes" in run("train", tmp_path / "data", "--out", tmp_path / "m")[2]
    model, data = pyzsl.load(tmp_path / "m"), pyzsl.load_dataset(tmp_path / "data")
    assert model.predict(data.features).tolist() == data.labels.tolist()
    assert run("report", tmp_path / "m", tmp_path / "data", "--out", tmp_path / "r.html")[0] == 0
    (tmp_path / "new.csv").write_text("name,Blue,green,red\nnew,2,4.5,100%\n")
    classes = model.add_classes(tmp_path / "new.csv").state_.fitted.classes
    assert (classes.names[-1], model.seen_.tolist()) == ("new", [True] * 3 + [False])
    assert classes.attributes[-1].tolist() == [100, 4, 1]


def test_open_set_model_takes_photos_too(run, folder, tmp_path):
    succeed(
        "train", folder / "data", "--out", tmp_path / "m", "--method", "open-set", "--epochs", 1
    )
    assert (
        json.loads(run("evaluate", tmp_path / "m", folder / "test", "--json")[1])["accuracy"] > 90
    )
    succeed("predict", tmp_path / "m", folder / "test" / "=1+1", "--out", tmp_path / "p.csv")
    assert {row["nearest"] for row in rows_of(tmp_path / "p.csv")} == {"'=1+1"}


def test_report_in_a_browser(run, folder, tmp_path):
    succeed("report", folder / "model", folder / "test", "--out", tmp_path / "r.html")
    harmonic = json.loads(run("evaluate", folder / "model", folder / "test", "--json")[1])[
        "harmonic"
    ]
    with opened(tmp_path / "r.html") as page:
        text = page.execute_script("return document.body.innerText")
        assert HOSTILE in text
        assert page.title == f"{folder / 'model'} on {folder / 'test'}"
        assert all(
            words in text for words in ("ESZSL", f"{harmonic:.1f}", "because", "Worst classes")
        )
        images = page.execute_script(
            "return [...document.images].map(i => [i.src.slice(0, 14), i.naturalWidth > 0])"
        )
        charts = 6 + ("Commonest confusions" in (tmp_path / "r.html").read_text("utf-8"))
        assert images == [["data:image/png", True]] * (charts + 16 * (1 + 3 * 4))
        assert page.execute_script("return performance.getEntriesByType('resource')") == []
        assert page.get_log("browser") == []
        page.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride",
            {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": False},
        )
        assert page.execute_script("return document.documentElement.scrollWidth") <= 375


def test_default_backbone_tells_real_birds_apart(real_data, tmp_path):
    for species in sorted((real_data / "birds" / "train").iterdir())[:3]:
        (tmp_path / "train" / species.name).mkdir(parents=True)
        for photo in sorted(species.iterdir())[:2]:
            shutil.copy(photo, tmp_path / "train" / species.name)
    table = real_data / "birds" / "attributes.csv"
    succeed("extract", tmp_path / "train", "--attributes", table, "--out", tmp_path / "data")
    x = pyzsl.load_dataset(tmp_path / "data").features
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    assert (x @ x.T - 2 * np.eye(6)).argmax(1).tolist() == [1, 0, 3, 2, 5, 4]
