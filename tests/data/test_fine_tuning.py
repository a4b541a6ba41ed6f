"""Backbones whose last blocks are trained, and what a backbone sees of a photo."""

import numpy as np
import pytest
import torch
from PIL import Image

import pyzsl
from pyzsl._io.backbone import Backbone
from tests.data.networks import BOTH, VISION, change_weights, each, save_network, save_processor
from tests.signs import attributes, images, signs

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
DEEP = VISION | {"num_hidden_layers": 3}
STAGES = {"hidden_sizes": [8, 16, 16], "depths": [1, 1, 1]}
DATA = signs(attributes())
X, TEST = images(DATA.train_features), images(DATA.test_features)


def save(folder, name="Dinov2Model", settings=DEEP):
    save_processor(folder)
    save_network(folder, name, **settings)
    return str(folder)


def tuned(folder, x=X, **settings):
    usual = {"backbone": folder, "calibrated": False, "feature_epochs": 1, "least_steps": 1}
    usual["feature_width"] = 8
    return pyzsl.GCMCF(settings=usual | settings).fit(x, DATA.train_labels, DATA.attributes)


@each(
    [
        ("Dinov2Model", DEEP),
        ("ViTModel", DEEP),
        ("BeitModel", DEEP),
        ("CLIPVisionModel", DEEP),
        ("SiglipModel", BOTH | {"vision_config": DEEP}),
        ("ResNetModel", STAGES),
        ("ConvNextModel", STAGES | {"num_stages": 3}),
    ]
)
def test_the_two_halves_give_the_backbones_features(tmp_path, name, settings):
    backbone = Backbone(save(tmp_path, name, settings), CPU)
    pixels = np.random.default_rng(0).integers(256, size=(3, 20, 20, 3), dtype=np.uint8)
    photos = [backbone.inputs(Image.fromarray(own)) for own in pixels]
    expected, split = backbone._embed(photos), backbone.split(Image.new("RGB", (20, 20)), 2)
    weights = [torch.nn.Parameter(own.clone()) for own in split.weights]
    found = split.tail(split.tail_with(weights), split.trunk(backbone.batch(photos)))
    np.testing.assert_allclose(found.detach(), expected, atol=1e-4)
    found.square().sum().backward()
    assert weights[0].grad.any()


def test_tuning_learns_what_the_frozen_backbone_lacks_and_is_saved(tmp_path):
    folder = save(tmp_path / "backbone")
    still, model = (tuned(folder, feature_epochs=12, feature_rate=rate) for rate in (0, 5e-3))
    before, after = (
        pyzsl.evaluate(own, DATA, baselines=False)["zsl_top1"] for own in (still, model)
    )
    assert after > before + 5

    model.save(tmp_path / "model")
    loaded = pyzsl.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(TEST), model.predict_proba(TEST))
    assert loaded.counterfactuals(TEST[:2], [0]).shape == (2, 1, 1, 12, 12)

    change_weights(tmp_path / "backbone", "projection.weight", lambda weight: -weight)
    with pytest.raises(ValueError, match="gives other features"):
        pyzsl.load(tmp_path / "model").predict(TEST)


def test_what_cannot_be_tuned_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"last 4 blocks cannot be tuned \(it has 3\)"):
        tuned(save(tmp_path), tuned_blocks=4)
    with pytest.raises(ValueError, match="normalises them itself"):
        tuned(str(tmp_path), X - 0.5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Bit", {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
    ],
)
def test_the_ends_of_a_long_photo_count_except_in_earlier_models(tmp_path, kind, settings):
    save(tmp_path)
    save_processor(tmp_path, kind, **settings)
    plain = Image.new("RGB", (120, 40), "grey")
    (marked := plain.copy()).paste("red", (0, 0, 20, 40))
    earlier = Backbone(str(tmp_path), CPU, view="middle").record
    del earlier["view"]
    for backbone, counts in [
        (Backbone(str(tmp_path), CPU), True),
        (Backbone.like(earlier, CPU), False),
    ]:
        one, other = backbone._embed([*map(backbone.inputs, (plain, marked))])
        assert np.allclose(one, other, atol=1e-4) != counts
