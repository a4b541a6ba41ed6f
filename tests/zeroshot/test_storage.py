import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import pyzsl
from pyzsl._core import storage

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rewrite(file, change):
    with safe_open(file, "pt") as stored:
        metadata = stored.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors, metadata)
    save_file(tensors, file, metadata)


def test_a_loaded_model_gives_the_same_answers(model, data, tmp_path):
    model.add_classes(np.ones((1, 5)), ["=ünseen"]).calibrate(data.test_features, data.test_labels)
    model.save(tmp_path / "new" / "model")
    (tmp_path / "new" / "model" / "config.json").write_text("ignored")
    pyzsl.load(tmp_path / "new" / "model").save(tmp_path / "again")
    loaded, x = pyzsl.load(tmp_path / "again"), data.features
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    np.testing.assert_array_equal(loaded.counterfactuals(x, [24]), model.counterfactuals(x, [24]))
    config = json.loads((tmp_path / "again" / "config.json").read_text())
    assert config["classes"]["names"][-1] == "=ünseen"
    assert (config["format_version"], config["parameters"]["seed"]) == (2, 0)
    assert config["versions"]["pyzsl"] == pyzsl.__version__
    assert len(config["training_data_sha256"]) == 64


def test_format_1_opens_whole():
    model, then = pyzsl.load(FIXTURES / "model-v1"), np.load(FIXTURES / "model-v1-answers.npz")
    x = then["features"]
    assert model.predict(x).tolist() == then["labels"].tolist()
    np.testing.assert_allclose(model.predict_proba(x), then["probabilities"], atol=1e-3)
    np.testing.assert_allclose(model.counterfactuals(x, ["class 1"]), then["redrawn"], atol=1e-3)
    model.add_classes(then["new_attributes"], ["new"])
    np.testing.assert_allclose(model.gate(x).log_odds, then["log_odds_with_new"], atol=1e-2)


def test_format_1_with_classifiers_opens_whole():
    model = pyzsl.load(FIXTURES / "tf-vaegan-v1")
    then = np.load(FIXTURES / "tf-vaegan-v1" / "answers.npz")
    x = then["features"]
    np.testing.assert_allclose(model.predict_proba(x), then["probabilities"], atol=1e-3)
    np.testing.assert_allclose(model.counterfactuals(x, [1]), then["redrawn"], atol=1e-3)
    np.testing.assert_allclose(model.set_gate("distance").gate(x).log_odds, then["odds"], atol=1e-3)
    assert len(model.add_classes(np.ones((1, 5))).predict_proba(x)[0]) == 25


def test_a_failed_save_leaves_the_earlier_model(model, data, tmp_path, monkeypatch):
    model.save(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.add_classes(np.ones((1, 5))).save(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_model_replaces_only_its_own_kind(model, tmp_path):
    model.save(tmp_path / "ours")
    model.add_classes(np.ones((1, 5))).save(tmp_path / "ours")
    assert len(pyzsl.load(tmp_path / "ours").classes_) == 25

    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="not part of a pyzsl model"):
        model.save(tmp_path)
    assert (tmp_path / "config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.write_bytes(f.read_bytes()[:-10]), "truncated"),
        (lambda f: f.write_bytes(b""), "truncated"),
        (lambda f: save_file({"weight": torch.ones(1)}, f), "not a pyzsl model"),
        (lambda f: rewrite(f, lambda t, m: m.update(format_version="3")), "upgrade pyzsl"),
        (lambda f: rewrite(f, lambda t, m: m.update(config="{}")), "damaged"),
        (lambda f: rewrite(f, lambda t, m: t.pop("generator.fc2.bias")), "damaged"),
        (lambda f: rewrite(f, lambda t, m: t.update({"space.mean": torch.ones(3)})), "damaged"),
    ],
)
def test_a_bad_file_is_named_in_one_line(model, tmp_path, damage, message):
    model.save(tmp_path)
    damage(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message) as caught:
        pyzsl.load(tmp_path)
    assert str(caught.value).startswith(str(tmp_path / "model.safetensors"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda t, m: m.update(config="{}"),
        lambda t, m: t.pop("generator.fc2.bias"),
        lambda t, m: t.update({"space.mean": torch.ones(3)}),
    ],
)
def test_format_1_whose_parts_do_not_fit_is_refused(tmp_path, change):
    shutil.copy(FIXTURES / "model-v1" / "model.safetensors", tmp_path)
    rewrite(tmp_path / "model.safetensors", change)
    with pytest.raises(ValueError, match="do not fit"):
        pyzsl.load(tmp_path)


@pytest.mark.slow
def test_no_flipped_bit_goes_unnoticed(tmp_path):
    tensors = {"a": torch.arange(3.0), "b": torch.tensor(True), "empty": torch.zeros(0, 2)}
    whole, file = storage.pack(tensors, {"margin": 1.5}), tmp_path / "model.safetensors"
    for place, bit in product(range(len(whole)), (1, 2, 16, 128)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a pyzsl model|upgrade"):
            storage.read(file)


def test_a_model_whose_end_is_zeros_is_refused_and_can_be_saved_over(model, tmp_path):
    model.save(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-512] + bytes(512))
    with pytest.raises(ValueError, match="checksum"):
        pyzsl.load(tmp_path)
    model.save(tmp_path)
    assert pyzsl.load(tmp_path).margin_ == model.margin_


@pytest.mark.slow
def test_names_beyond_the_limit_of_the_metadata_are_kept(tmp_path):
    names = [f"{number} " + "ж" * 80 for number in range(200_000)] + ["not UTF-8: \udce9"]
    config = {"method": "any", "classes": {"names": names}}
    storage.write(tmp_path, {"seen": torch.ones(2)}, config)
    tensors, found = storage.read(tmp_path / "model.safetensors")
    assert found == config
    assert list(tensors) == ["seen"]
    assert json.loads((tmp_path / "config.json").read_bytes())["classes"] == config["classes"]
