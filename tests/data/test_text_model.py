"""Text models, against their own heads and against pooling that is written out here."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from pyzsl._io.checkpoint import read_json
from pyzsl._io.pretrained import TEXT_MODEL, embed_texts
from tests.data.networks import (
    BOTH,
    JOINT,
    TEXT,
    VISION,
    WORDS,
    change_weights,
    each,
    save_network,
    save_tokenizer,
    write_json,
)

TEXTS = ["a small bird with blue wings", "fish", "a large fish", "a red bird", "red fish " * 20]
T5 = {"vocab_size": TEXT["vocab_size"], "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1}
LLAMA = TEXT | {"num_key_value_heads": 2}
POOLINGS = {
    "cls": ("cls_token", lambda rows: rows[0]),
    "max": ("max_tokens", lambda rows: rows.max(0)),
    "mean": ("mean_tokens", lambda rows: sum(rows) / len(rows)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows: sum(rows) / len(rows) ** 0.5),
    "weightedmean": (
        "weightedmean_tokens",
        lambda rows: np.average(rows, 0, range(1, len(rows) + 1)),
    ),
    "lasttoken": ("lasttoken", lambda rows: rows[-1]),
}


def check(name, expected, texts=TEXTS):
    wanted = np.array([expected(text) for text in texts])
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    np.testing.assert_allclose(embed_texts(texts, str(name)), wanted, atol=1e-5)


def tokens_of(network, tokenizer):
    def tokens(text, most=12):
        ids = tokenizer(text, truncation=True, max_length=most, return_tensors="pt").input_ids
        return network(input_ids=ids).last_hidden_state[0].numpy()

    return tokens


def save_bert(folder):
    return tokens_of(save_network(folder, "BertModel", **TEXT), save_tokenizer(folder))


def declare(folder, subfolder="", **configs):
    """The modules after the transformer, each in a folder of its own name."""
    paths = {"Transformer": subfolder} | {kind: kind for kind in configs}
    entries = [{"path": p, "type": f"sentence_transformers.models.{k}"} for k, p in paths.items()]
    write_json(folder / "modules.json", entries)
    for kind, config in configs.items():
        write_json(folder / kind / "config.json", config)


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLINGS), list(POOLINGS)], ids="+".join)
@pytest.mark.parametrize("as_flags", [False, True])
def test_declared_pooling_is_used(tmp_path, modes, as_flags):
    tokens = save_bert(tmp_path)
    if as_flags:
        config = {f"pooling_mode_{POOLINGS[m][0]}": m in modes for m in sorted(POOLINGS)}
    else:
        modes = modes[::-1]
        config = {"pooling_mode": modes[0] if len(modes) == 1 else modes}
    declare(tmp_path, Pooling=config | {"embedding_dimension": 16})
    check(tmp_path, lambda text: np.concatenate([POOLINGS[m][1](tokens(text)) for m in modes]))


def test_pooling_is_used_without_a_list_of_modules(tmp_path):
    tokens = save_bert(tmp_path)
    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode_cls_token": True})
    check(tmp_path, lambda text: tokens(text)[0])


def test_declared_steps_run_in_their_order(tmp_path):
    tokens, weight, bias = save_bert(tmp_path / "0_BERT"), torch.randn(5, 16), torch.randn(5)
    dense = {
        "in_features": 16,
        "out_features": 5,
        "activation_function": "torch.nn.modules.activation.Tanh",
    }
    declare(tmp_path, "0_BERT", Pooling={"pooling_mode": "cls"}, Normalize={}, Dense=dense)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "Dense/model.safetensors")
    write_json(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 4})

    def expected(text):
        first = tokens(text)[0]
        return np.tanh(weight.numpy() @ first / np.linalg.norm(first) + bias.numpy())[:4]

    check(tmp_path, expected)


@pytest.mark.parametrize(("included", "first"), [(True, 0), (False, 3)])
def test_declared_prompt_case_and_length_are_used(tmp_path, included, first):
    tokens = save_bert(tmp_path)
    declare(tmp_path, Pooling={"pooling_mode": "mean", "include_prompt": included})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 8, "do_lower_case": True})
    prompts = {"prompts": {"other": "a ", "own": "query: "}, "default_prompt_name": "own"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    texts = [*TEXTS, "A Red bird"]
    check(tmp_path, lambda text: tokens(f"query: {text.lower()}", 8)[first:].mean(0), texts)


@pytest.mark.parametrize(
    ("name", "settings", "part", "most", "mode"),
    [
        ("BertForMaskedLM", TEXT, "bert", 12, "mean"),
        ("RobertaModel", TEXT, "", 10, "mean"),
        ("FNetModel", TEXT, "", 12, "mean"),  # which mixes padding into every token
        ("T5ForConditionalGeneration", T5, "encoder", 99, "mean"),
        ("T5EncoderModel", T5, "", 99, "mean"),
        ("GPT2LMHeadModel", TEXT, "transformer", 12, "mean"),
        ("LlamaForCausalLM", LLAMA, "model", 12, "lasttoken"),
    ],
)
def test_plain_network_needs_no_padding_token(tmp_path, name, settings, part, most, mode):
    network = save_network(tmp_path, name, **settings).get_submodule(part)
    tokens = tokens_of(network, save_tokenizer(tmp_path, pad_token=None, padding_side="left"))
    check(tmp_path, lambda text: POOLINGS[mode][1](tokens(text, most)))


@each(
    [
        *JOINT,
        ("CLIPTextModel", TEXT),
        ("CLIPTextModelWithProjection", TEXT | {"projection_dim": 6}),
        ("SiglipTextModel", TEXT),
        ("Siglip2TextModel", TEXT),
        ("Tipsv2TextModel", TEXT),
    ]
)
def test_network_that_matches_images_gives_its_own_embedding(tmp_path, name, settings):
    network, is_siglip = save_network(tmp_path, name, **settings), name.startswith("Siglip")
    network.set_attn_implementation("eager")
    inputs = ["input_ids"] if is_siglip else ["input_ids", "attention_mask"]
    tokenizer = save_tokenizer(tmp_path, model_input_names=inputs)
    if name == "Siglip2Model":  # which is read by its own class, whichever saved it
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="right")

    def expected(text):
        options = {"padding": "max_length", "truncation": True, "max_length": 12}
        given = tokenizer(text.lower() if is_siglip else text, return_tensors="pt", **options)
        out = getattr(network, "get_text_features", network)(**given)
        return (out.text_embeds if "Projection" in name else out.pooler_output)[0].numpy()

    check(tmp_path, expected, [*TEXTS, "A Red bird"])


def test_more_texts_than_a_batch_keep_their_order(tmp_path):
    tokens = save_bert(tmp_path)
    np.testing.assert_allclose(
        embed_texts(TEXTS * 40, str(tmp_path)),
        np.tile([(s := tokens(text).sum(0)) / np.linalg.norm(s) for text in TEXTS], (40, 1)),
        atol=1e-5,
    )


@pytest.mark.slow
def test_default_text_model_gives_the_mean_of_its_tokens():
    network = transformers.AutoModel.from_pretrained(TEXT_MODEL).requires_grad_(False)
    tokens = tokens_of(network, transformers.AutoTokenizer.from_pretrained(TEXT_MODEL))
    check(TEXT_MODEL, lambda text: tokens(text, 256).mean(0), [*TEXTS, "a bird " * 200])


def test_siglip_needs_no_sentencepiece(tmp_path):
    network = save_network(tmp_path, "SiglipModel", **BOTH).text_model
    save_tokenizer(tmp_path, model_input_names=["input_ids"])
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    write_json(tmp_path / "tokenizer_config.json", config | {"tokenizer_class": "SiglipTokenizer"})
    padded = torch.tensor([[0, WORDS.index("fish"), 3] + [1] * 9])
    check(tmp_path, lambda text: network(padded).pooler_output[0].numpy(), ["Fish"])


@pytest.mark.slow
def test_file_that_the_hub_lacks_is_none():
    assert read_json(TEXT_MODEL, "2_Dense/config.json") is None


def test_declaration_that_cannot_be_fetched_is_not_taken_for_none(tmp_path, monkeypatch):
    cached, commit = tmp_path / "models--own--bert", "0" * 40
    tokens = save_bert(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ValueError, match="cannot be loaded"):
        embed_texts(TEXTS, "own/bert")
    write_json(cached / ".no_exist" / commit / "modules.json", "")
    check("own/bert", lambda text: tokens(text).mean(0))


def module(kind):
    return {"path": "", "type": kind}


FIRST = module("sentence_transformers.models.Transformer")
DENSE = {"in_features": 16, "out_features": 5}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [module("custom_st.Transformer")], "the module custom_st.Transformer"),
        ("modules.json", [module("sentence_transformers.models.Router")], "the module Router"),
        ("modules.json", [FIRST, module("sentence_transformers.models.LSTM")], "the module LSTM"),
        ("modules.json", [FIRST], "declares no pooling"),
        ("modules.json", [{}], "malformed"),
        ("Pooling/config.json", {"pooling_mode": "median"}, "the pooling 'median'"),
        ("Pooling/config.json", {"pooling_mode_median_tokens": True}, "median_tokens=True"),
        ("Pooling/config.json", None, "lacks Pooling/config.json"),
        ("Dense/config.json", DENSE | {"activation_function": "own.Tanh"}, "activation own.Tanh"),
        ("Dense/config.json", DENSE | {"use_residual": True}, "use_residual=True"),
        ("Dense/config.json", DENSE | {"out_features": 6}, "does not fit.*linear.weight"),
        ("Dense/model.safetensors", None, "only safetensors weights are read"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, file, content, message):
    save_bert(tmp_path)
    declare(tmp_path, Pooling={}, Dense=DENSE)
    weights = {"linear.weight": torch.ones(5, 16), "linear.bias": torch.ones(5)}
    save_file(weights, tmp_path / "Dense/model.safetensors")
    if content is None:
        (tmp_path / file).unlink()
    else:
        write_json(tmp_path / file, content)
    with pytest.raises(ValueError, match=message):
        embed_texts(TEXTS, str(tmp_path))


def test_lacking_weight_is_named(tmp_path):
    save_bert(tmp_path)
    change_weights(tmp_path, "pooler.dense.weight")
    change_weights(tmp_path, "layer.1.output.dense.bias")
    with pytest.raises(ValueError, match=r"shape: '[a-z.]*1\.[a-z0-9_.]*bias'$"):
        embed_texts(TEXTS, str(tmp_path))


@pytest.mark.parametrize(("name", "settings"), [("BertModel", TEXT), ("T5EncoderModel", T5)])
def test_network_without_its_tokenizer_is_refused(tmp_path, name, settings):
    save_network(tmp_path, name, **settings)
    with pytest.raises(ValueError, match="lacks its tokenizer's vocabulary"):
        embed_texts(TEXTS, str(tmp_path))


def test_network_for_images_is_refused(tmp_path):
    save_network(tmp_path, "ViTModel", **VISION)
    save_tokenizer(tmp_path)
    with pytest.raises(ValueError, match="cannot make features of texts"):
        embed_texts(TEXTS, str(tmp_path))
