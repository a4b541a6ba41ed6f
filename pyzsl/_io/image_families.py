"""Which output of each family of image networks describes a whole photo."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl._io.checkpoint import Checkpoint

Inputs = dict[str, Tensor]


class Family(NamedTuple):
    features: Callable[[Any, Inputs], Tensor | None]
    architecture: str = "AutoModel"  # the class of `transformers` that loads the checkpoint


def _class_token(network: Any, inputs: Inputs) -> Any:
    return network(**inputs).last_hidden_state[:, 0]


def _unmasked_class_token(network: Any, inputs: Inputs) -> Any:
    """MAE sorts its patches by `noise`, and drops the last `mask_ratio` of them."""
    network.config.mask_ratio, pixels = 0.0, inputs["pixel_values"]
    order = torch.arange(network.embeddings.patch_embeddings.num_patches, device=pixels.device)
    return _class_token(network, inputs | {"noise": order.expand(len(pixels), -1)})


def _mean_token(network: Any, inputs: Inputs) -> Any:
    return network(**inputs).last_hidden_state.mean(1)


def _pooled(network: Any, inputs: Inputs) -> Any:
    return network(**inputs).pooler_output


def _joint_embedding(network: Any, inputs: Inputs) -> Any:
    return network.get_image_features(**inputs).pooler_output


def _projected(network: Any, inputs: Inputs) -> Any:
    return network(**inputs).image_embeds


def _input_of(*last_layers: str) -> Family:
    """For a family that pools or normalises in its classification head."""

    def features(network: Any, inputs: Inputs) -> Any:
        for name in last_layers:
            network.set_submodule(name, torch.nn.Identity())
        return network(**inputs)[0]

    return Family(features, "AutoModelForImageClassification")


# By `model_type`. The pooler of a ViT is a further layer, which its classifier does not read.
_TYPES = {
    Family(_class_token): """
        deit dinov2 dinov2_with_registers dinov3_vit internvl_vision pvt sapiens2
        tipsv2_vision_model vit vit_msn""",
    Family(_unmasked_class_token): "vit_mae",
    Family(_mean_token): "ijepa",
    Family(_pooled): """
        aimv2_vision_model beit bit chinese_clip_vision_model clip_vision_model convnext convnextv2
        dinat dinov3_convnext donut-swin efficientnet focalnet hiera levit mlcd
        mlcd_vision_model mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 pixio regnet resnet
        siglip_vision_model siglip2_vision_model swin swinv2 timm_wrapper""",
    Family(_joint_embedding): """
        aimv2 align altclip chinese_clip clip metaclip_2 siglip siglip2 tipsv2
        vision-text-dual-encoder""",
    _input_of("classifier"): "cvt data2vec-vision poolformer pvt_v2 segformer",
    _input_of("fc"): "hgnet_v2 textnet",
    _input_of("head", "dist_head"): "swiftformer",
}
FAMILIES = {name: family for family, names in _TYPES.items() for name in names.split()}
# These embed photos and texts in one space.
JOINT_TYPES = _TYPES[Family(_joint_embedding)].split()


def family_of(checkpoint: Checkpoint) -> Family:
    kind, saved_as = checkpoint.config.model_type, checkpoint.saved_as
    if kind not in FAMILIES:
        raise ValueError(
            f"{checkpoint.name}: is not a network for images whose features pyzsl knows: its "
            f"model_type is {kind!r}, and docs/backbones.md lists the known ones"
        )
    if saved_as == "CLIPVisionModelWithProjection":
        return Family(_projected, saved_as)
    # A CLIP that was tuned to classify has lost its projection.
    if kind in JOINT_TYPES and saved_as.endswith("ForImageClassification"):
        return _input_of("classifier")
    return FAMILIES[kind]


def _class_token_or_pooled(network: Any, inputs: Inputs) -> Any:
    out = network(pixel_values=inputs["pixel_values"])
    has_token = hasattr(getattr(network, "embeddings", None), "cls_token")
    is_tokens = has_token and out.last_hidden_state.ndim == 3
    return out.last_hidden_state[:, 0] if is_tokens else out.pooler_output


def uniform_family(checkpoint: Checkpoint) -> Family:
    """See `Pooling`."""
    if checkpoint.config.model_type == "vit_mae" and checkpoint.config.mask_ratio:
        raise ValueError(
            f"{checkpoint.name}: the model was trained on photos with random patches hidden, which "
            "cannot be repeated; extract the photos and train again"
        )
    return Family(_class_token_or_pooled)
