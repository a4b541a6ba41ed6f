import csv
import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pyzsl
from tests.cli.conftest import succeed
from tests.photos import save_photos
from tests.synthetic import make_dataset

SCORES = ["zsl_top1", "unseen", "seen", "harmonic", "ausuc", "gate_auroc"]


def in_subprocess(*arguments):
    command = [sys.executable, "-m", "pyzsl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.fixture(scope="module")
def data():
    plain = make_dataset(names=True)
    return pyzsl.Dataset(
        **vars(plain) | {"class_names": ["=1+1", 'é, "x"', *plain.class_names[2:]]}
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("cli")
    data.save(folder / "data.npz")
    succeed("train", folder / "data.npz", "--out", folder / "model", "--epochs", 2, "--seed", 3)
    return folder


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_train_shows_progress_apart_from_results_and_leaves_only_the_model(run, folder, tmp_path):
    options = "--epochs", 1, "--set", "calibrated=false"
    status, out, err = run("train", folder / "data.npz", "--out", tmp_path, *options)
    assert (status, out, "Training" in err) == (0, f"Saved the model in {tmp_path}\n", True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_evaluate_prints_one_json_object(run, folder, data):
    status, out, _ = run("evaluate", folder / "model", folder / "data.npz", "--json")
    found, model = json.loads(out), pyzsl.load(folder / "model")
    assert (status, model.seed) == (0, 3)
    assert list(found) == [*SCORES, "baselines", "protocol"]
    assert [list(scores) for scores in found["baselines"].values()] == [SCORES, SCORES]
    assert found == pyzsl.evaluate(model, data)


def test_evaluate_prints_a_table(run, folder, data):
    _, out, _ = run("evaluate", folder / "model", folder / "data.npz", "--no-baselines")
    found = pyzsl.evaluate(pyzsl.load(folder / "model"), data, baselines=False)
    assert ["GCM-CF", *(f"{found[name]:.1f}" for name in SCORES)] in map(
        str.split, out.splitlines()
    )


def test_predict_writes_names_as_text_and_leaves_nan_empty(run, folder, data, tmp_path):
    x = data.features.copy()
    x[4] = np.nan
    np.save(tmp_path / "x.npy", x)
    status, _, err = run(
        "predict", folder / "model", tmp_path / "x.npy", "--out", tmp_path / "p.csv"
    )
    header, *rows = read_table(tmp_path / "p.csv")
    assert (status, header) == (0, ["sample", "label", "is_seen", "probability"])
    assert "1 samples hold NaN" in err
    assert rows.pop(4) == ["4", "", "", ""]

    top = pyzsl.load(folder / "model").predict_top(np.delete(x, 4, 0), 1, return_probability=True)
    labels, names = top[0][:, 0], ["'=1+1", *data.class_names[1:]]
    assert {0, 1} <= set(labels)
    assert [row[1:3] for row in rows] == [[names[c], str(data.seen[c])] for c in labels]
    np.testing.assert_allclose([float(row[3]) for row in rows], top[1][:, 0], rtol=1e-3)


def test_predict_gives_the_top_labels_in_the_chosen_mode(run, folder, data, tmp_path):
    options = "--top", 3, "--precision", "INT8", "--shortlist", 4
    status, out, _ = run(
        "predict", folder / "model", folder / "data.npz", "--out", tmp_path / "p.csv", *options
    )
    header, *rows = read_table(tmp_path / "p.csv")
    assert (status, header[4:]) == (0, ["label_2", "probability_2", "label_3", "probability_3"])
    model, mode = pyzsl.load(folder / "model"), {"precision": "int8", "shortlist": 4}
    assert f"{model.agreement(data.features[:256], **mode):.1%} of the labels" in out
    labels, probability = model.predict_top(data.features, 3, return_probability=True, **mode)
    names = np.array(["'=1+1", *data.class_names[1:]])
    assert [[row[1], row[4], row[6]] for row in rows] == names[labels].tolist()
    np.testing.assert_allclose(np.float32([row[3::2] for row in rows]), probability, atol=1e-5)


@pytest.mark.slow
def test_the_commands_say_what_an_agreement_chose(run, folder, data, tmp_path, monkeypatch):
    model, table = folder / "model", tmp_path / "p.csv"
    x = np.tile(data.features, (3, 1))
    np.save(tmp_path / "x.npy", x := x + 0.1 * np.random.default_rng(0).normal(size=x.shape))
    command = "predict", model, tmp_path / "x.npy", "--out", table, "--agreement", 0.9
    assert "Chose exact search: tuning pays from" in run(*command)[1]
    monkeypatch.setattr("pyzsl.zeroshot._tuner._LEAST_PAIRS", 0)
    assert re.match(r"Chose .* on \d+ (held-out )?samples.*\nWrote 1440", run(*command)[1])
    names = np.array(["'=1+1", *data.class_names[1:]])[pyzsl.load(model).predict(x)]
    assert np.mean([row[1] for row in read_table(table)[1:]] == names) > 0.9
    status, _, err = run(*command, "--shortlist", 4)
    assert (status, "give it without them" in err) == (1, True)

    command = "evaluate", model, folder / "data.npz", "--no-baselines", "--agreement", 0.9
    assert "exact on 105 samples that tuning did not see. Chose " in run(*command)[1]
    assert json.loads(run(*command, "--json")[1])["search"]["agreement"] > 0.9


def test_a_bad_value_late_in_the_input_keeps_the_earlier_table(run, folder, data, tmp_path):
    x = np.tile(data.features, (5, 1))
    x[2000, 3] = np.inf
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "p.csv").write_text("earlier")
    status, _, err = run(
        "predict", folder / "model", tmp_path / "x.npy", "--out", tmp_path / "p.csv"
    )
    assert (status, (tmp_path / "p.csv").read_text()) == (1, "earlier")
    assert "x.npy: features must be finite in float32, got inf at row 2000, column 3" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train {t}/none --out {t}/m", "none: "),
        ("train {f}/data.npz --out {t}/narrow.npy", "narrow.npy: is a file"),
        ("evaluate {t}/none {f}/data.npz", "none: there is no such model folder"),
        ("evaluate {f} {f}/data.npz", "holds no model.safetensors"),
        ("evaluate {f}/data.npz {f}/model", "data.npz: truncated, damaged or not a pyzsl model"),
        ("predict {f}/model {t}/narrow.npy --out {t}/p.csv", "narrow.npy: features has 3 columns"),
        ("predict {f}/model {f}/data.npz --out {t}/narrow.npy", "narrow.npy: --out is a CSV"),
        ("predict {f}/model {f}/data.npz --out {t}", "is a folder"),
        ("predict {f}/model {f}/data.npz --out {t}/p.csv --top 25", "has 24 classes"),
        ("predict {f}/model {f}/data.npz --out {t}/p.csv --device gpu", "device 'gpu'"),
        ("train {f}/data.npz --out {t}/m --device cuda:99", "device 'cuda:99'"),
        ("train {f}/data.npz --out {t}/m --set kl_wieght=1", "did you mean 'kl_weight'?"),
        ("train {f}/data.npz --out {t}/m --set epochs=many", "epochs must be an integer"),
        ("train {f}/data.npz --out {t}/m --set epochs", "--set takes NAME=VALUE"),
        ("train {f}/data.npz --out {t}/m --unlabeled {t}/narrow.npy", "narrow.npy: has 3 features"),
        ("evaluate {f}/model {f}/data.npz --gate joint", "keeps no training samples"),
        ("demo --out {t}/narrow.npy", "narrow.npy"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, folder, tmp_path, arguments, message):
    np.save(tmp_path / "narrow.npy", np.ones((2, 3)))
    status, out, err = run(*(part.format(t=tmp_path, f=folder) for part in arguments.split()))
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
    assert [file.name for file in tmp_path.iterdir()] == ["narrow.npy"]
    assert np.load(tmp_path / "narrow.npy").shape == (2, 3)


@pytest.mark.slow
def test_features_and_attributes_as_tables(run, tmp_path):
    data = make_dataset(names=True)
    table = pd.DataFrame(data.features).assign(label=np.array(data.class_names)[data.labels])
    table.iloc[data.train].to_csv(tmp_path / "train.csv", sep=";", decimal=",")
    table.iloc[data.test].to_csv(tmp_path / "test.csv", index=False)
    pd.DataFrame(data.attributes, data.class_names).to_excel(tmp_path / "a.xlsx")
    model, test = tmp_path / "m", tmp_path / "test.csv"
    run(
        "train",
        tmp_path / "train.csv",
        "--attributes",
        tmp_path / "a.xlsx",
        "--out",
        model,
        "--epochs",
        2,
    )
    found = json.loads(run("evaluate", model, test, "--json")[1])
    assert min(found["zsl_top1"], found["baselines"]["kernel_ridge"]["zsl_top1"]) > 85
    for kept in (test, tmp_path / "train.csv", model / "config.json", tmp_path / "a.png"):
        assert "would replace data" in run("predict", model, test, "--out", kept)[2]

    table.iloc[data.test, ::-1].to_csv(test)
    moved = (tmp_path / "train.csv").rename(tmp_path / "moved.csv")
    assert json.loads(run("evaluate", model, test, "--json", "--train", moved)[1]) == found
    assert json.loads(run("evaluate", model, moved, "--json", "--no-baselines")[1])["held_out"]
    assert "--gate does not apply" in run("evaluate", model, moved, "--gate", "distance")[2]
    table.iloc[data.test, 1:].to_csv(test)
    assert "has no column '0'" in run("evaluate", model, test)[2]
    replace(data, class_names=None).save(tmp_path / "bare.npz")
    assert "has no class names" in run("evaluate", model, tmp_path / "bare.npz")[2]


def test_extract_names_a_folder_without_a_row_before_any_work(run, tmp_path):
    save_photos(tmp_path)
    lines = (tmp_path / "attributes.csv").read_text().splitlines()
    (tmp_path / "a.csv").write_text("\n".join(line for line in lines if "=1+1" not in line))
    options = "--attributes", tmp_path / "a.csv", "--backbone", tmp_path / "absent"
    status, _, err = run("extract", tmp_path / "train", *options, "--out", tmp_path / "data")
    assert (status, err.count("\n"), (tmp_path / "data").exists()) == (1, 1, False)
    assert "a.csv: has no row for '=1+1'" in err


def test_info_names_the_versions_and_back_ends(run):
    facts = json.loads(run("info", "--json")[1])
    assert (facts["pyzsl"], facts["backends"]["cpu"]) == (pyzsl.__version__, "available")
    assert facts["instruction_set"] in run("info")[1]


@pytest.mark.slow
def test_demo_reads_unseen_letters_and_keeps_the_font(tmp_path):
    out = in_subprocess("demo", "--out", tmp_path, "--epochs", 10).stdout
    ours, embeddings = (
        [float(value) for value in re.search(rf"{name}((?: +[\d.]+){{6}})", out)[1].split()]
        for name in ("GCM-CF(?:, by prototypes)?", "One embedding a class")
    )
    assert ours[3] > max(85, embeddings[3] - 1)
    assert re.search(r"[\d.]+x as fast as hand-chunked", out)
    assert Image.open(tmp_path / "counterfactuals.png").convert("L").getextrema() == (0, 255)

    # Redrawn as another letter, a sample is nearer to that letter in its own font than to its mean.
    model, data = pyzsl.load(tmp_path / "model"), pyzsl.load_dataset(tmp_path / "letters.npz")
    ratios = []
    for pair in ("nb", "bn", "ou", "ae", "hk"):
        given, wanted = map(data.class_names.index, pair)
        redrawn = model.counterfactuals(data.features[data.labels == given], [wanted])[:, 0]
        real = data.features[data.labels == wanted]
        ratios.append(np.square(redrawn - real).sum() / np.square(real.mean(0) - real).sum())
    assert max(ratios) < 1
    assert np.mean(ratios) < 0.6
