"""A pretrained network that turns descriptions into vectors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pyzsl._io.checkpoint import Checkpoint, running
from pyzsl._io.convert import Floats
from pyzsl._io.image_families import JOINT_TYPES
from pyzsl._io.pretrained import Pooling
from pyzsl._io.sentence_modules import POOLINGS, Modules, declared_modules

_BATCH = 64
# By `model_type`, where `AutoModel` would add a decoder, or knows no class.
_ARCHITECTURES = {
    "longt5": "LongT5EncoderModel",
    "mt5": "MT5EncoderModel",
    "t5": "T5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "siglip_text_model": "SiglipTextModel",
    "siglip2_text_model": "Siglip2TextModel",
}
_TOWERS = ("clip_text_model", "siglip_text_model", "siglip2_text_model", "tipsv2_text_model")
_PROJECTED = "CLIPTextModelWithProjection"

Embedding = Callable[[Any, dict[str, Tensor]], Tensor]


def _own_embedding(checkpoint: Checkpoint) -> Embedding | None:
    """Of a network that was trained to match texts with images."""
    if checkpoint.config.model_type in JOINT_TYPES:
        return lambda network, inputs: network.get_text_features(**inputs).pooler_output
    if checkpoint.saved_as == _PROJECTED:
        return lambda network, inputs: network(**inputs).text_embeds
    if checkpoint.config.model_type in _TOWERS:
        return lambda network, inputs: network(**inputs).pooler_output
    return None


def _usual_modules(checkpoint: Checkpoint) -> Modules:
    """For a checkpoint that declares none. sentence-transformers pools such a one likewise."""
    if _own_embedding(checkpoint):
        return Modules()
    is_causal = checkpoint.saved_as.endswith("ForCausalLM")
    is_causal = is_causal and getattr(checkpoint.config, "is_causal", True)
    return Modules(poolings=["lasttoken" if is_causal else "mean"])


def _positions(network: Any) -> int | None:
    """How many tokens the network can number."""
    count = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if count is None or count < 0:
        return None
    # RoBERTa and its kin number them from after the padding token.
    for name, table in network.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(count - table.padding_idx - 1)
    return int(count)


class TextModel:
    def __init__(self, name: str, pooling: Pooling) -> None:
        modules = declared_modules(name) if pooling == "declared" else Modules(poolings=["mean"])
        self._checkpoint = checkpoint = Checkpoint(name, modules.subfolder if modules else "")
        self._modules = modules = modules or _usual_modules(checkpoint)
        self._own = None if modules.poolings else _own_embedding(checkpoint)
        if not (modules.poolings or self._own):
            raise ValueError(f"{name}: declares no pooling of its tokens")
        kind, self._tokenizer = checkpoint.config.model_type, checkpoint.tokenizer()
        is_projected = self._own and checkpoint.saved_as == _PROJECTED
        architecture = _PROJECTED if is_projected else _ARCHITECTURES.get(kind, "AutoModel")
        self._network = checkpoint.network(architecture, torch.device("cpu"))
        if kind == "aimv2":  # whose other attention is causal only in a batch with padding
            self._network.set_attn_implementation("eager")
        most = modules.max_tokens or self._tokenizer.model_max_length
        self._tokenizer.model_max_length = min(most, _positions(self._network) or most)
        # SigLIP was trained on lower case, padded to full length, and reads the last position.
        self._is_siglip = bool(self._own) and kind.startswith("siglip")
        self._first = 0 if modules.pools_prompt or not modules.prompt else self._prompt_tokens()
        checkpoint.check_weights(lambda: self._vectors([self._tokens("a small bird")]), pooling)

    def _tokens(self, text: str) -> dict[str, Tensor]:
        text = self._modules.prompt + text
        with running(self._checkpoint.name, "texts"):
            return dict(
                self._tokenizer(
                    text.lower() if self._modules.lower_case or self._is_siglip else text,
                    padding="max_length" if self._is_siglip else False,
                    padding_side="right",
                    truncation=True,
                    return_tensors="pt",
                )
            )

    def _prompt_tokens(self) -> int:
        tokens = self._tokens("")["input_ids"][0].tolist()
        return len(tokens) - (tokens[-1] in self._tokenizer.all_special_ids)

    def _vectors(self, texts: Sequence[dict[str, Tensor]]) -> Tensor:
        """Of texts with equally many tokens."""
        inputs = {key: torch.cat([text[key] for text in texts]) for key in texts[0]}
        with running(self._checkpoint.name, "texts"):
            if self._own:
                vectors = self._own(self._network, inputs)
            else:
                tokens = self._network(**inputs).last_hidden_state
                pooled = [POOLINGS[mode](tokens, self._first) for mode in self._modules.poolings]
                vectors = torch.cat(pooled, 1)
            for step in self._modules.steps:
                vectors = step(vectors)
        return torch.nn.functional.normalize(vectors)

    def embed(self, texts: Sequence[str]) -> Floats:
        """Only texts of one length share a batch, so that no padding can reach a vector."""
        tokens, by_length = [*map(self._tokens, texts)], defaultdict(list)
        vectors = dict[int, Tensor]()
        for row, own in enumerate(tokens):
            by_length[own["input_ids"].shape[1]].append(row)
        for rows in by_length.values():
            for start in range(0, len(rows), _BATCH):
                batch = rows[start : start + _BATCH]
                vectors |= zip(batch, self._vectors([tokens[row] for row in batch]), strict=True)
        ordered = torch.stack([vectors[row] for row in range(len(texts))])
        return self._checkpoint.finite(ordered).float().numpy()


@lru_cache(1)
def text_model(name: str, pooling: Pooling) -> TextModel:
    return TextModel(name, pooling)
