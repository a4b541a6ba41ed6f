"""The saved form of a model: one safetensors file, whose metadata holds the configuration."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pyzsl._runtime.files import replacing

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
_COPY = "config.json"
# safetensors takes 100 MB of metadata. A longer entry than this, such as the names of very many
# classes, is kept as a tensor of its JSON.
_LONGEST_ENTRY = 1 << 20

# Tensors by name, and a configuration that JSON can hold.
Saved = tuple[dict[str, Tensor], dict[str, Any]]


def _is_ours(file: Path) -> bool:
    if file.name == _COPY:
        return b'"training_data_sha256"' in file.read_bytes()
    try:
        with safe_open(file, "pt") as stored:
            return "format_version" in (stored.metadata() or {})
    except SafetensorError:
        return False


def prepare_folder(folder: Path) -> None:
    """Other libraries use the same two file names, and their files are never replaced."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: is a file, and a model is saved as a folder")
    folder.mkdir(parents=True, exist_ok=True)
    present = [file for file in (folder / MODEL_FILE, folder / _COPY) if file.exists()]
    if present and not any(map(_is_ours, present)):
        raise FileExistsError(f"{present[0]}: is not part of a pyzsl model; choose another folder")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder}: cannot be written to")


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    total = hashlib.sha256(json.dumps([metadata["format_version"], metadata["config"]]).encode())
    for name, tensor in sorted(tensors.items()):
        total.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        if tensor.numel():
            total.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return total.hexdigest()


def pack(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> bytes:
    """The content of a file that `read` opens."""
    long = {
        name: torch.from_numpy(np.frombuffer(bytearray(text, "ascii"), np.uint8))
        for name, entry in config.items()
        if len(text := json.dumps(entry)) > _LONGEST_ENTRY
    }
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stored |= prefixed("config", long)
    short = {name: entry for name, entry in config.items() if name not in long}
    metadata = {"format_version": str(FORMAT_VERSION), "config": json.dumps(short)}
    return save(stored, metadata | {"sha256": _checksum(stored, metadata)})


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def take(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Removes what `prefixed` made, and returns it under its own names."""
    names = [name for name in tensors if name.startswith(f"{prefix}.")]
    return {name[len(prefix) + 1 :]: tensors.pop(name) for name in names}


def _with_paths(config: Mapping[str, Any], move: Callable[[Path], object]) -> dict[str, Any]:
    """Moves the paths of a model's training set and exported networks, at any depth."""
    found = {n: _with_paths(own, move) if type(own) is dict else own for n, own in config.items()}
    if noted := found.get("trained_on"):
        noted["files"] = {name: str(move(Path(path))) for name, path in noted["files"].items()}
    found.pop("moved_to", None)  # where `load` was told to look, which holds for that call alone
    if copy := found.get("local_copy"):
        found["local_copy"] = str(move(Path(str(copy))))
    return found


def write(folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
    """Paths are saved as seen from `folder`, so a model and its data can move together."""
    home = folder.resolve()
    config = _with_paths(config, lambda p: os.path.relpath(p, home) if p.is_absolute() else p)
    content = pack(tensors, config)
    readable = json.dumps(
        {"format_version": FORMAT_VERSION, **config}, indent=2, ensure_ascii=False
    )
    prepare_folder(folder)
    # Both are written before either replaces anything, and the model is renamed first.
    with replacing(folder / _COPY) as copy, replacing(folder / MODEL_FILE) as model:
        model.write_bytes(content)
        copy.write_text(readable + "\n", encoding="utf-8", errors="backslashreplace")


def locate(path: Path) -> Path:
    """`path` is a model's folder, or the file in it."""
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        cause = f"holds no {MODEL_FILE}" if path.is_dir() else "there is no such model folder"
        raise FileNotFoundError(f"{path}: {cause}")
    return file


def read(file: Path) -> Saved:
    try:
        with safe_open(file, "pt") as stored:
            metadata = stored.metadata() or {}
            version = metadata.get("format_version", "")
            if not version.isdecimal() or "config" not in metadata:
                raise ValueError("not a pyzsl model")
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"saved in format {version}, and this pyzsl reads up to {FORMAT_VERSION}; "
                    "upgrade pyzsl"
                )
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"truncated, damaged or not a pyzsl model ({error})") from error
    unchecked = version == "1" and "sha256" not in metadata
    if not unchecked and metadata.get("sha256") != _checksum(tensors, metadata):
        raise ValueError("damaged: its content does not match its checksum; copy it again")
    long = {name: json.loads(t.numpy().tobytes()) for name, t in take("config", tensors).items()}
    # Copied, so that nothing stays mapped to a file that may be overwritten.
    return {name: t.clone() for name, t in tensors.items()}, json.loads(metadata["config"]) | long


def read_model(file: Path) -> Saved:
    """The reverse of `write`. A path that leads nowhere stays as it is: it may be a bare name."""
    (tensors, config), home = read(file), file.parent
    return tensors, _with_paths(
        config, lambda p: (home / p).resolve() if (home / p).exists() else p
    )
