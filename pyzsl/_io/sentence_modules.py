"""What a sentence-transformers checkpoint declares: the steps from a text to its vector."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from pyzsl._io.checkpoint import find_file, read_json

Step = Callable[[Tensor], Tensor]


def _weighted_mean(tokens: Tensor, first: int) -> Tensor:
    weights = torch.arange(1.0, tokens.shape[1] + 1, dtype=tokens.dtype)[first:]
    return weights @ tokens[:, first:] / weights.sum()


# From [texts, tokens, width] with no padding, and the first token that counts, to [texts, width].
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda tokens, first: tokens[:, first],
    "max": lambda tokens, first: tokens[:, first:].amax(1),
    "mean": lambda tokens, first: tokens[:, first:].mean(1),
    "mean_sqrt_len_tokens": lambda tokens, first: (
        tokens[:, first:].sum(1) / (tokens.shape[1] - first) ** 0.5
    ),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens, first: tokens[:, -1],
}
# The older format has a flag for each, and joins their results in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("GELU", "Identity", "ReLU", "SiLU", "Sigmoid", "Tanh")
# The transformer's settings are in a file that was once named after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_PLAIN_OUTPUTS = [("forward", "last_hidden_state"), ("get_text_features", "pooler_output")]
_USUAL_ENTRIES = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class Modules(NamedTuple):
    subfolder: str = ""  # of the transformer
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""
    pools_prompt: bool = True
    poolings: Sequence[str] = ()  # none: the network's own embedding
    steps: Sequence[Step] = ()


class _Module(NamedTuple):
    """An entry of modules.json."""

    name: str  # of the checkpoint
    kind: str
    folder: str

    def path(self, file: str) -> str:
        return str(PurePosixPath(self.folder, file))

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] | None = read_json(self.name, self.path("config.json"))
        if config is None:
            raise ValueError(f"{self.name}: lacks {self.path('config.json')}")
        return config

    def check(self, config: dict[str, Any], known: Sequence[str], **usual: Any) -> None:
        """Any other setting that is switched on might change the vectors."""
        for key, value in config.items():
            if value and key not in known and value != usual.get(key):
                raise _unknown(self.name, f"{key}={value!r} for its module {self.kind}")


def _unknown(name: str, what: str) -> ValueError:
    return ValueError(f"{name}: declares {what}, which pyzsl does not implement")


def _transformer(module: _Module) -> Modules:
    files = (module.path(f"sentence_{kind}_config.json") for kind in _ARCHITECTURES)
    config: dict[str, Any] = next(filter(None, (read_json(module.name, f) for f in files)), {})
    known = ["max_seq_length", "do_lower_case", "module_output_name", "unpad_inputs"]
    inputs = config.get("modality_config", {})
    text = inputs.get("text", {})
    # With "message", a text is first wrapped in a chat template.
    if (
        "message" not in inputs
        and (text.get("method"), text.get("method_output_name")) in _PLAIN_OUTPUTS
    ):
        known.append("modality_config")
    module.check(config, known, transformer_task="feature-extraction")
    return Modules(module.folder, config.get("max_seq_length"), bool(config.get("do_lower_case")))


def _pooling(module: _Module) -> dict[str, Any]:
    config = module.config()
    widths = "word_embedding_dimension", "embedding_dimension"
    module.check(config, [*_FLAGS, *widths, "pooling_mode", "include_prompt"])
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if odd := [mode for mode in modes if mode not in POOLINGS]:
        raise _unknown(module.name, f"the pooling {odd[0]!r}")
    return {"poolings": modes, "pools_prompt": config.get("include_prompt", True)}


def _dense(module: _Module) -> Step:
    config, file = module.config(), module.path("model.safetensors")
    known = "in_features", "out_features", "bias", "activation_function"
    module.check(config, known, **_ON_THE_VECTOR)
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or activation.split(".")[-1] not in _ACTIVATIONS:
        raise _unknown(module.name, f"the activation {activation}")
    if (weights := find_file(module.name, file)) is None:
        raise ValueError(f"{module.name}: lacks {file}, and only safetensors weights are read")
    sizes = config["in_features"], config["out_features"], config.get("bias", True)
    linear = nn.utils.skip_init(nn.Linear, *sizes, dtype=torch.float32).requires_grad_(False)
    try:
        nn.ModuleDict({"linear": linear}).load_state_dict(load_file(weights))
    except (RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{module.name}: {file} does not fit its layer ({cause})") from error
    return nn.Sequential(linear, getattr(nn, activation.split(".")[-1])())


def _step(module: _Module) -> Step:
    if module.kind == "Dense":
        return _dense(module)
    if module.kind == "Normalize":
        return nn.functional.normalize
    if module.kind == "Dropout":
        return nn.Identity()
    raise _unknown(module.name, f"the module {module.kind} after its transformer")


def _read(name: str, entries: list[dict[str, str]]) -> Modules:
    if odd := [e["type"] for e in entries if not e["type"].startswith("sentence_transformers.")]:
        raise _unknown(name, f"the module {odd[0]}")
    first, *rest = (_Module(name, e["type"].split(".")[-1], e["path"]) for e in entries)
    if first.kind not in ("Transformer", "CLIPModel"):
        raise _unknown(name, f"the module {first.kind}")
    whole = read_json(name, "config_sentence_transformers.json") or {}
    if (kind := whole.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise _unknown(name, f"that it is a {kind}")
    modules = _transformer(first)
    if rest and rest[0].kind == "Pooling":
        modules = modules._replace(**_pooling(rest.pop(0)))
    steps = [*map(_step, rest)]
    if width := whole.get("truncate_dim"):
        steps.append(lambda vectors: vectors[:, :width])
    prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
    return modules._replace(prompt=prompt, steps=steps)


def declared_modules(name: str) -> Modules | None:
    """None if this is no sentence-transformers checkpoint."""
    entries = read_json(name, "modules.json")
    # A folder may have been copied without that list, and still says how it pools.
    if not entries and Path(name, "1_Pooling", "config.json").is_file():
        entries = _USUAL_ENTRIES
    try:
        return _read(name, entries) if entries else None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{name}: the settings of its modules are malformed ({error!r})"
        ) from error
