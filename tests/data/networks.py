"""Small networks with random weights, saved as their authors publish them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

NEWER = ("MLCD", "Sapiens2", "SiglipText", "Siglip2Text", "Tipsv2")
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
VOCABULARY = "<s> <pad> <unk> </s> a small large red blue bird fish with wings query : A Red"
WORDS = VOCABULARY.split()
TEXT = LAYERS | {
    "vocab_size": len(WORDS),
    "max_position_embeddings": 12,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 3,
}
EFFICIENT = {
    "width_coefficient": 0.1,
    "depth_coefficient": 0.1,
    "hidden_dim": 128,
    "in_channels": [32, 16],
    "out_channels": [16, 24],
    "num_block_repeats": [1, 1],
}
BOTH = {"text_config": TEXT, "vision_config": VISION}
PROJECTED = BOTH | {"projection_dim": 6}
NAFLEX = VISION | {"num_patches": 16}
# Networks for photos and texts at once.
JOINT = [
    ("Aimv2Model", PROJECTED),
    ("AlignModel", {"text_config": TEXT, "vision_config": EFFICIENT, "projection_dim": 8}),
    ("AltCLIPModel", PROJECTED | {"text_config": TEXT | {"max_position_embeddings": 14}}),
    ("ChineseCLIPModel", PROJECTED),
    ("CLIPModel", PROJECTED),
    ("MetaClip2Model", PROJECTED),
    ("SiglipModel", BOTH),
    ("Siglip2Model", BOTH | {"vision_config": NAFLEX}),
    ("Tipsv2Model", BOTH),
    (
        "VisionTextDualEncoderModel",
        {
            "text_config": TEXT | {"model_type": "bert"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
        },
    ),
]


def each(cases):
    return pytest.mark.parametrize(("name", "settings"), cases, ids=[name for name, _ in cases])


def save_network(folder, architecture, **settings):
    """No weight keeps its first value, since a fresh layer norm would hide that it was skipped."""
    kind = getattr(transformers, architecture, None)
    is_known = kind and kind.config_class.model_type in transformers.CONFIG_MAPPING
    if architecture.startswith(NEWER) and not is_known:
        pytest.skip("this release of transformers cannot open the family yet")
    torch.manual_seed(0)
    network = kind(kind.config_class(**json.loads(json.dumps(settings)))).eval()
    for name, weight in network.requires_grad_(False).named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, (2 / weight[0].numel()) ** 0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1, 0.1)
    network.save_pretrained(folder)
    return network


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def save_processor(folder, kind="ViT", **settings):
    settings = settings or {"size": {"height": 32, "width": 32}}
    named = {"image_processor_type": f"{kind}ImageProcessor"}
    write_json(folder / "preprocessor_config.json", named | settings)


def save_tokenizer(folder, **settings):
    """It tells capitals from small letters."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 3)]
    )
    usual = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **usual | settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def change_weights(folder, ending, change=lambda weight: None):
    """Of those whose names end so. None drops a weight."""
    weights = load_file(folder / "model.safetensors")
    assert any(key.endswith(ending) for key in weights)
    weights = {key: change(w) if key.endswith(ending) else w for key, w in weights.items()}
    kept = {key: weight.clone() for key, weight in weights.items() if weight is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
