"""Pretrained networks from the Hugging Face hub or a folder. They need the extra `images`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl.data._convert import Floats

BACKBONE = "facebook/dinov2-small"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = 64


def located(name: str) -> str:
    """A folder's full path, so that it is found from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def open_pretrained(name: str, reader: str) -> tuple[Any, Any]:
    """The network, and its preprocessing by this class of `transformers`.

    Only safetensors weights are read, and no code that comes with them is run.
    """
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            "photos and descriptions need the extra `images`: in pyzsl's checkout, run "
            "pip install '.[images]'"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        network = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, dtype="float32"
        )
        prepare = getattr(transformers, reader).from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the network and each architecture have their own
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, ImportError | RuntimeError) and re.search(
            "(?i)timm|torchvision", cause
        ):
            cause = "it needs timm, and a torchvision that was built for this torch"
        raise ValueError(
            f"{name}: cannot be loaded from a folder or the Hugging Face hub ({cause})"
        ) from error
    return network.eval().requires_grad_(False), prepare


@lru_cache(1)
def _text_model(name: str) -> tuple[Any, Any]:
    return open_pretrained(name, "AutoTokenizer")


def embed_texts(texts: Sequence[str], name: str) -> Floats:
    """The mean over each text's tokens, at unit length."""
    (network, tokenizer), parts = _text_model(name), []
    for start in range(0, len(texts), _TEXTS):
        batch = list(texts[start : start + _TEXTS])
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        hidden = network(**inputs).last_hidden_state.float()
        parts.append((hidden * inputs["attention_mask"][:, :, None]).sum(1).numpy())
    sums: Floats = np.concatenate(parts)
    sums /= np.linalg.norm(sums, axis=1, keepdims=True)
    return sums
