"""Each family of image networks, against what its own classifier or matching head reads."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from pyzsl._io.backbone import Backbone
from pyzsl._io.pretrained import BACKBONE
from tests.data.networks import (
    BOTH,
    EFFICIENT,
    JOINT,
    NAFLEX,
    PROJECTED,
    TEXT,
    VISION,
    change_weights,
    each,
    save_network,
    save_processor,
)

CPU = torch.device("cpu")
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "image_size": 32, "num_attention_heads": [1, 2]}
CVT = {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 2], "depth": [1, 2, 3]}

CLASSIFIERS = [
    ("Beit", VISION | {"use_mean_pooling": True}),
    ("Beit", VISION | {"use_mean_pooling": False}),
    ("Bit", STAGES | {"embedding_size": 8, "num_groups": 2, "hidden_sizes": [32, 32]}),
    ("CLIP", BOTH),
    ("ConvNext", STAGES | {"num_stages": 2}),
    ("ConvNextV2", STAGES | {"num_stages": 2}),
    ("Cvt", CVT),
    ("Data2VecVision", VISION | {"use_mean_pooling": True}),
    ("Data2VecVision", VISION | {"use_mean_pooling": False}),
    ("DeiT", VISION),
    ("DonutSwin", SWIN),
    ("EfficientNet", EFFICIENT),
    ("FocalNet", STAGES | {"image_size": 32, "embed_dim": 8}),
    ("HGNetV2", {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}),
    (
        "Hiera",
        {"image_size": [32, 32], "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4},
    ),
    ("IJepa", VISION),
    (
        "Levit",
        {"image_size": 32, "hidden_sizes": [16, 32, 48], "depths": [1] * 3, "key_dim": [8] * 3},
    ),
    ("MobileNetV1", {"depth_multiplier": 0.05}),
    ("MobileNetV2", {"depth_multiplier": 0.05, "finegrained_output": False}),
    ("MobileViT", {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}),
    ("MobileViTV2", {"width_multiplier": 0.125, "output_stride": 16}),
    ("PoolFormer", STAGES | {"num_encoder_blocks": 2}),
    (
        "Pvt",
        {
            "image_size": 32,
            "hidden_sizes": [8] * 4,
            "depths": [1] * 4,
            "num_attention_heads": [1] * 4,
        },
    ),
    ("PvtV2", PYRAMID),
    ("RegNet", STAGES | {"groups_width": 4}),
    ("ResNet", STAGES),
    ("Segformer", PYRAMID),
    ("Siglip", BOTH),
    ("SwiftFormer", {"depths": [1, 1], "embed_dims": [8, 16], "downsamples": [True] * 2}),
    ("Swin", SWIN),
    ("Swinv2", SWIN),
    ("TextNet", {"stem_out_channels": 8, "hidden_sizes": [8] * 5}),
    ("ViT", VISION),
    ("ViTMSN", VISION),
]
# The layer that turns features into scores, where it is not `classifier`.
LAST_LAYERS = {"HGNetV2": "fc", "SwiftFormer": "head", "TextNet": "fc"}
POOLED = [
    ("Aimv2VisionModel", VISION),
    ("ChineseCLIPVisionModel", VISION),
    ("CLIPVisionModel", VISION),
    ("Dinov2Model", VISION),
    ("Dinov2WithRegistersModel", VISION),
    ("DINOv3ConvNextModel", STAGES),
    ("DINOv3ViTModel", VISION | {"num_register_tokens": 2}),
    ("MLCDVisionModel", VISION),
    ("PixioModel", VISION),
    ("Sapiens2Model", VISION),
    ("SiglipVisionModel", VISION),
    ("Siglip2VisionModel", NAFLEX),
    ("Tipsv2VisionModel", VISION),
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, size in enumerate([(40, 40), (64, 36), (33, 90)]):
        colours = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
        colours.resize(size).save(folder / f"{number}.png")
    return sorted(folder.iterdir())


def save(folder, name, **settings):
    if name.startswith("Siglip2"):
        save_processor(folder, "Siglip2", patch_size=8, max_num_patches=16)
    else:
        save_processor(folder)
    return save_network(folder, name, **settings)


def features(name, photos):
    return Backbone(str(name), CPU).extract(photos).features


def check(name, photos, expected, **preprocessing):
    """`expected` gets one photo at a time, and the backbone all at once."""
    prepare = AutoImageProcessor.from_pretrained(name, **preprocessing)
    wanted = torch.cat([expected(**prepare(Image.open(p), return_tensors="pt")) for p in photos])
    found, scale = features(name, photos), wanted.std(0).mean().item()
    assert scale > 1e-4 * wanted.abs().mean()
    np.testing.assert_allclose(found, wanted.flatten(1), rtol=1e-5, atol=2e-3 * scale)


def input_of(layer, network):
    def read(**inputs):
        seen = []
        with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            network(**inputs)
        return seen[0]

    return read


@each(CLASSIFIERS)
def test_features_are_what_the_classifier_reads(tmp_path, photos, name, settings):
    network = save(tmp_path, f"{name}ForImageClassification", **settings)
    layer = network.get_submodule(LAST_LAYERS.get(name, "classifier"))
    check(tmp_path, photos, input_of(layer, network))


@each(POOLED)
def test_features_are_the_pooled_output(tmp_path, photos, name, settings):
    network = save(tmp_path, name, **settings)
    check(tmp_path, photos, lambda **inputs: network(**inputs).pooler_output)


@each(JOINT)
def test_whole_checkpoint_gives_the_embedding_that_meets_texts(tmp_path, photos, name, settings):
    network = save(tmp_path, name, **settings)
    check(tmp_path, photos, lambda **inputs: network.get_image_features(**inputs).pooler_output)


def test_vision_tower_keeps_its_projection(tmp_path, photos):
    whole = save(tmp_path / "whole", "CLIPModel", **PROJECTED)
    tower = save(tmp_path, "CLIPVisionModelWithProjection", **VISION, projection_dim=6)
    tower.load_state_dict(whole.state_dict(), strict=False)
    tower.save_pretrained(tmp_path)
    check(tmp_path, photos, lambda **inputs: whole.get_image_features(**inputs).pooler_output)


def test_distilled_deit_gives_its_class_token(tmp_path, photos):
    network = save(tmp_path, "DeiTForImageClassificationWithTeacher", **VISION)
    check(tmp_path, photos, input_of(network.cls_classifier, network))


def test_internvit_gives_its_class_token(tmp_path, photos):
    network = save(tmp_path, "InternVLVisionModel", **VISION)
    check(tmp_path, photos, lambda **inputs: network(**inputs).last_hidden_state[:, 0])


def test_mae_is_a_vit_that_sees_every_patch(tmp_path, photos):
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}
    save(tmp_path, "ViTMAEForPreTraining", **VISION, **decoder)
    config = transformers.ViTConfig(**VISION)
    vit = transformers.ViTModel.from_pretrained(tmp_path, config=config).requires_grad_(False)
    check(tmp_path, photos, lambda **inputs: vit(**inputs).last_hidden_state[:, 0])
    np.testing.assert_array_equal(features(tmp_path, photos), features(tmp_path, photos))


def test_photos_that_keep_their_shapes_are_not_padded(tmp_path, photos):
    network = save(tmp_path, "ResNetForImageClassification", **STAGES)
    save_processor(tmp_path, "Bit", size={"shortest_edge": 32}, do_center_crop=False)
    check(tmp_path, photos, input_of(network.classifier, network))


@pytest.mark.slow
def test_default_backbone_gives_its_class_token_for_the_whole_photo(photos):
    network = transformers.AutoModel.from_pretrained(BACKBONE).requires_grad_(False)
    whole = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    check(BACKBONE, photos, lambda **inputs: network(**inputs).last_hidden_state[:, 0], **whole)


@pytest.mark.parametrize("change", [lambda weight: None, lambda weight: weight[:-1]])
@pytest.mark.parametrize(
    ("name", "settings", "weight"),
    [
        ("ViTModel", VISION, "cls_token"),
        ("BeitModel", VISION, "pooler.layernorm.weight"),
        ("CLIPModel", PROJECTED, "visual_projection.weight"),
        ("ResNetModel", STAGES, "embedder.normalization.running_var"),
    ],
)
def test_lacking_weight_is_named(tmp_path, name, settings, weight, change):
    save(tmp_path, name, **settings)
    change_weights(tmp_path, weight, change)
    with pytest.raises(ValueError, match=f"the checkpoint lacks.*: '[a-z.]*{weight}'$"):
        Backbone(str(tmp_path), CPU)


def test_only_weights_that_matter_are_named(tmp_path):
    save(tmp_path, "ViTForImageClassification", **VISION)  # which has no pooler
    change_weights(tmp_path, "cls_token")
    with pytest.raises(ValueError, match=r"shape: 'embeddings.cls_token'$"):
        Backbone(str(tmp_path), CPU)


@pytest.mark.parametrize(
    ("name", "settings", "weight"),
    [
        ("Dinov2Model", VISION, "mask_token"),
        ("CLIPModel", PROJECTED, "text_projection.weight"),
        ("CvtForImageClassification", CVT, "classifier.weight"),
        ("ResNetModel", STAGES, "num_batches_tracked"),
    ],
)
def test_weight_that_the_features_do_not_need_may_lack(tmp_path, photos, name, settings, weight):
    save(tmp_path, name, **settings)
    whole = features(tmp_path, photos)
    change_weights(tmp_path, weight)
    np.testing.assert_array_equal(features(tmp_path, photos), whole)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("BertModel", TEXT, "not a network for images.*'bert'"),
        ("YolosModel", VISION | {"image_size": [32, 32]}, "not a network for images.*'yolos'"),
        ("SiglipVisionModel", VISION | {"vision_use_head": False}, "no layer that pools"),
        ("ViTModel", VISION | {"image_size": 64}, "cannot make features of photos"),
    ],
)
def test_network_without_known_features_is_refused(tmp_path, name, settings, message):
    save(tmp_path, name, **settings)
    with pytest.raises(ValueError, match=message):
        Backbone(str(tmp_path), CPU)


def test_damaged_weight_is_refused(tmp_path):
    save(tmp_path, "ViTModel", **VISION)
    change_weights(tmp_path, "cls_token", lambda weight: weight * torch.inf)
    with pytest.raises(ValueError, match="not finite"):
        Backbone(str(tmp_path), CPU)


def test_pickled_weights_are_not_read(tmp_path):
    network = save(tmp_path, "ViTModel", **VISION)
    (tmp_path / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"cannot be loaded.*safetensors"):
        Backbone(str(tmp_path), CPU)
