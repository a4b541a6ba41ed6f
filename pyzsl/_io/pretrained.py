"""Pretrained networks from the Hugging Face hub or a folder. They need the extra `images`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pyzsl._io.convert import Floats

BACKBONE = "facebook/dinov2-small"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

# How a network's outputs become one vector: as its authors declare, or by one rule for all.
# Release 0.1 used that rule, so what it saved must go on getting such vectors.
Pooling = Literal["declared", "uniform"]


def pooling_of(saved: Mapping[str, Any]) -> Pooling:
    pooling: Pooling = saved.get("pooling", "uniform")
    return pooling


def located(name: str) -> str:
    """A folder's full path, so that it is found from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def split_revision(name: str) -> tuple[str, str | None]:
    """A name on the hub may end in a branch, tag or commit, as in "facebook/dinov2-small@main"."""
    repository, _, revision = name.partition("@")
    return (name, None) if Path(name).is_dir() else (repository, revision or None)


def place_of(name: str, revision: str | None, local_copy: str | None) -> str:
    """Where a saved model finds its network: in the copy that was exported with it, if it can."""
    if local_copy is not None and Path(local_copy).is_absolute() and Path(local_copy).is_dir():
        return local_copy
    return name if revision is None else f"{name}@{revision}"


def embed_texts(texts: Sequence[str], name: str, pooling: Pooling = "declared") -> Floats:
    """A vector of unit length for each text."""
    from pyzsl._io.text_model import text_model  # imports torch, which tables do not need

    return text_model(located(name), pooling).embed(texts)
