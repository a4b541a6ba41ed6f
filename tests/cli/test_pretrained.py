"""Other pretrained networks than the default ones, and what release 0.1 saved with them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pyzsl
from pyzsl._io.backbone import Backbone
from pyzsl.cli._inputs import read_input
from tests.cli.conftest import succeed
from tests.data.networks import (
    TEXT,
    VISION,
    change_weights,
    save_network,
    save_processor,
    save_tokenizer,
)

pytestmark = pytest.mark.slow

CPU, PHOTOS = torch.device("cpu"), Path("photos")
EXTRACT = "extract", PHOTOS, "--attributes", "attributes.csv", "--out", "data"
NETWORKS = "--backbone", "backbone", "--text-model", "text"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """Made with a BEiT, and with a sentence model that declares its class token."""
    fixture = Path(__file__).parents[1] / "fixtures" / "pretrained-v1"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "released"))
    return pyzsl.load_dataset("dataset.npz")


def check_new_input_is_embedded_like(data, folder):
    model = pyzsl.load(folder)
    found = read_input(model.state_, PHOTOS, None)
    np.testing.assert_allclose(found.features, data.features, atol=1e-5)
    classes = model.state_.fitted.classes
    robin = pd.DataFrame({"description": ["a small red bird with wings"]}, index=["thrush"])
    added = classes.extended(robin, None).attributes[-1]
    np.testing.assert_allclose(added, data.attributes[0], atol=1e-5)


def test_released_model_goes_on_getting_its_own_features(released):
    check_new_input_is_embedded_like(released, "model")
    pyzsl.load("model").save("again")
    check_new_input_is_embedded_like(released, "again")


def test_model_of_a_released_dataset_gets_that_datasets_features(released):
    succeed("train", "dataset.npz", "--out", "new", "--epochs", 1)
    check_new_input_is_embedded_like(released, "new")


def test_new_dataset_has_other_features_whatever_the_cache_holds(released, run):
    old = Backbone.like(pyzsl.load("model").state_.provenance.backbone, CPU)
    old.extract(sorted(PHOTOS.rglob("*.png")), Path("data/cache"))
    succeed(*EXTRACT, *NETWORKS)
    data = pyzsl.load_dataset("data")
    assert abs(data.features - released.features).max() > 0.1
    assert abs(data.attributes - released.attributes).max() > 0.1
    succeed("train", "data", "--out", "new", "--epochs", 1)
    check_new_input_is_embedded_like(data, "new")
    status, _, said = run("evaluate", "model", "data")
    assert (status, "was extracted with" in said) == (1, True)


def test_released_model_is_refused_if_its_networks_were_partly_random(run):
    change_weights(Path("text"), "word_embeddings.weight")
    with pytest.raises(ValueError, match=r"lacks.*word_embeddings"):
        pyzsl.load("model").add_classes(pd.DataFrame({"description": ["fish"]}, index=["cod"]))
    save_network("backbone", "ViTMAEModel", **VISION)
    assert "random patches hidden" in run("predict", "model", PHOTOS, "--out", "p.csv")[2]


def test_released_model_keeps_lacking_weights_that_were_constant():
    hiera = {"image_size": [32, 32], "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4}
    save_network("hiera", "HieraModel", **hiera)
    save_processor(Path("hiera"))
    change_weights(Path("hiera"), "pooler.layernorm.weight", torch.ones_like)
    saved = {"name": "hiera", "signature": Backbone("hiera", CPU).record["signature"]}
    change_weights(Path("hiera"), "pooler.layernorm.weight")
    assert Backbone.like(saved, CPU).record["signature"] == saved["signature"]


def test_one_clip_serves_for_photos_and_descriptions():
    save_network("clip", "CLIPModel", text_config=TEXT, vision_config=VISION, projection_dim=6)
    save_processor(Path("clip"), "CLIP", size={"shortest_edge": 32}, crop_size=32)
    save_tokenizer("clip")
    succeed(*EXTRACT, "--backbone", "clip", "--text-model", "clip")
    data = pyzsl.load_dataset("data")
    assert (data.features.shape, data.attributes.shape) == ((4, 6), (2, 6))
    succeed("train", "data", "--out", "new", "--epochs", 1)
    check_new_input_is_embedded_like(data, "new")
