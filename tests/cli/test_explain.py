import csv
import json
import re
from typing import get_args

import numpy as np
import pytest

import pyzsl
from pyzsl.cli._explain import _Variant
from pyzsl.explain._config import VARIANTS
from tests.cli.conftest import succeed
from tests.explain.birds import ATTRIBUTES, BILLS, COLOURS, KINDS, NAMES, SMALL, birds

BIRDS = birds(360)
SETTINGS = [f"--set={name}={value}" for name, value in SMALL.items()]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A captioned dataset, three samples, and a barely trained zero-shot model."""
    folder = tmp_path_factory.mktemp("explain")
    pyzsl.Dataset(
        features=BIRDS.x,
        labels=BIRDS.labels,
        attributes=ATTRIBUTES,
        test=(BIRDS.labels == 4) | (np.arange(360) >= 300),
        class_names=["=" + NAMES[0], *NAMES[1:]],
        attribute_names=COLOURS + BILLS,
    ).save(folder / "data.npz")
    with (folder / "captions.csv").open("w", encoding="utf-8") as file:
        rows = [(row, own[0]) for row, own in enumerate(BIRDS.captions)]
        csv.writer(file).writerows([("sample", "caption"), *rows])
    np.save(folder / "x.npy", np.vstack([BIRDS.x[[0, 4]], np.full(12, np.nan)]))
    succeed("train", folder, "--out", folder / "quick", "--epochs", 1, "--set", "calibrated=false")
    return folder


@pytest.fixture(scope="module")
def folder(files):
    """With a well-trained explainer, and its classifier."""
    succeed("train", files, "--out", files / "model", "--method", "explainer", *SETTINGS)
    pyzsl.load(files / "model").classifier_.save(files / "plain")
    return files


@pytest.mark.slow
def test_table_has_the_label_gate_runner_up_contrast_and_sentence(run, folder, tmp_path):
    status, _, err = run("explain", folder / "model", folder / "x.npy", "--out", tmp_path / "e.csv")
    with (tmp_path / "e.csv").open(encoding="utf-8") as file:
        seen, unseen, failed = csv.DictReader(file)
    assert (status, seen["label"], seen["is_seen"]) == (0, "'=red longbill", "True")
    assert (unseen["label"], unseen["is_seen"]) == ("blue shortbill", "False")
    assert float(seen["log_odds"]) > 0 > float(unseen["log_odds"])
    assert seen["contrast"].startswith("'=red longbill, not ")
    assert unseen["contrast"].startswith(f"blue shortbill, not {unseen['runner_up']}, because")
    assert unseen["sentence"].startswith("a blue bird")
    rival = seen["runner_up"]
    assert seen["contrast_sentence"].startswith(f"a =red longbill, not a {rival}, because it ")
    assert set(failed.values()) == {"2", ""}
    assert "1 samples hold NaN" in err


@pytest.mark.slow
def test_contrast_names_only_what_differs(run, folder):
    found = json.loads(run("explain", folder / "plain", folder / "x.npy", "--json")[1])[1]
    assert found["sentence"] is None
    rival = KINDS[NAMES.index(found["runner_up"])]
    assert set(found["contrast"]["attributes"]) == {"blue", "short"} ^ set(rival)


@pytest.mark.slow
def test_explainer_can_stand_beside_another_model(run, folder):
    whole = run("explain", folder / "model", folder / "x.npy")[1]
    assert (
        run("explain", folder / "plain", folder / "x.npy", "--explainer", folder / "model")[1]
        == whole
    )
    assert "sentence:  a red bird" in whole
    assert "in words:  a =red longbill, not a " in whole


@pytest.mark.slow
def test_explainer_with_a_linear_classifier_has_no_contrast(run, files, tmp_path):
    pyzsl.Explainer(settings=SMALL | {"least_steps": 1}).fit(*BIRDS[:3]).save(tmp_path)
    found = json.loads(run("explain", tmp_path, files / "x.npy", "--json", "--decoding", "beam")[1])
    assert [own["label"] for own in found] == [0, 4, None]
    assert (found[0]["contrast"], bool(found[0]["sentence"])) == (None, True)


@pytest.mark.slow
def test_evaluate_and_report_take_an_explainer(run, folder, tmp_path):
    scores = json.loads(run("evaluate", folder / "model", folder, "--json")[1])
    assert scores["cider"] > 500
    assert scores["label_accuracy"] > 80
    assert (
        run("report", folder / "model", folder, "--out", tmp_path / "r.html", "--no-baselines")[0]
        == 0
    )
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<q>a blue bird" in page
    assert re.search(r"<q>a \w+ \w+bill, not a [^<]*, because it (is|has) ", page)


def test_folder_of_captions_brings_its_split_and_learned_embeddings(run, files, tmp_path):
    (tmp_path / "captions.csv").write_bytes((files / "captions.csv").read_bytes())
    (tmp_path / "train.txt").write_text("\n".join(map(str, range(48))))
    options = "--captions", tmp_path, "--classifier", files / "quick", "--set", "least_steps=1"
    _, out, _ = run(
        "train", files, "--out", tmp_path / "m", "--method", "explainer", *SETTINGS, *options
    )
    assert "on the training samples" in out
    assert pyzsl.load(tmp_path / "m").settings["embed_classes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variant", "explanation"], "--variant does not apply to --method gcm-cf"),
        (["--captions", "c.json"], "--captions does not apply to --method gcm-cf"),
        (["--method", "explainer", "--preset", "sun"], "preset must be one of 'fast', 'cub'"),
        (["--method", "explainer", "--set", "draws=many"], "draws must be an integer"),
        (["--method", "explainer", "--captions", "none.json"], "none.json: No such file"),
    ],
)
def test_mistakes_get_one_line(run, files, tmp_path, arguments, message):
    status, _, err = run("train", files, "--out", tmp_path / "m", *arguments)
    assert (status, err.count("\n")) == (1, 1)
    assert message in err


@pytest.mark.usefixtures("quick_judge")
def test_split_of_the_captions_is_remembered_and_leaks_are_named(run, files, tmp_path):
    (tmp_path / "captions.csv").write_bytes((files / "captions.csv").read_bytes())
    (tmp_path / "test.txt").write_text("\n".join(map(str, range(24))))
    options = "--captions", tmp_path, "--classifier", files / "quick", "--set", "least_steps=1"
    succeed("train", files, "--out", tmp_path / "m", "--method", "explainer", *SETTINGS, *options)
    _, out, err = run("evaluate", tmp_path / "m", files)
    assert "On 2 test samples" in out
    assert "Left out: 22 samples" in out
    assert "On 24 test" in run("evaluate", tmp_path / "m", files, "--include-training")[1]
    assert "22 of 24 test samples are also in the training set" in err  # of the classifier


@pytest.mark.slow
def test_explainer_of_numbers_joins_a_model_whose_names_are_other_numbers(run, folder, tmp_path):
    names = [str(row + 1) for row in range(12)]
    model = pyzsl.GCMCF(epochs=1, settings={"calibrated": False})
    model.fit(BIRDS.x, BIRDS.labels, ATTRIBUTES, class_names=names).save(tmp_path / "m")
    explainer = pyzsl.Explainer(variant="definition", settings=SMALL).fit(*BIRDS[:3])
    explainer.save(tmp_path / "e")
    given = tmp_path / "m", folder / "x.npy", "--explainer", tmp_path / "e", "--json"
    found = json.loads(run("explain", *given)[1])
    assert [own["sentence"] for own in found[:2]] == explainer.explain(BIRDS.x[[0, 4]], [0, 4])


def test_command_has_every_variant():
    assert list(get_args(_Variant)) == list(VARIANTS)
