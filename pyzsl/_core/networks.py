"""The pretrained networks that a saved model names: moving them, and exporting them with it."""

import json
import shutil
from collections.abc import Iterator, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from pyzsl._core import storage
from pyzsl._core.inputs import plain_torch
from pyzsl._io.attributes import Encoding
from pyzsl._io.backbone import Backbone
from pyzsl._io.checkpoint import copy_checkpoint
from pyzsl._io.pretrained import embed_texts, located

Entry = dict[str, Any]
_CPU = torch.device("cpu")


def _entries(config: Entry) -> Iterator[Entry]:
    """At any depth, since a model may hold another."""
    yield config
    for own in config.values():
        if isinstance(own, dict):
            yield from _entries(own)


def backbones(config: Entry) -> list[Entry]:
    """Each `Backbone.record`, whether it reads the photos or is fine-tuned."""
    # Only a reader of photos has a signature, and that of `Pixels` has no network.
    return [own for own in _entries(config) if "signature" in own and "side" not in own]


def _text_encodings(config: Entry) -> list[Entry]:
    encodings = (own for own in _entries(config) if "text_model" in own)
    return [own for own in encodings if any(c["kind"] == "text" for c in own["columns"])]


def move_backbone(config: Entry, place: str) -> None:
    if not (records := backbones(config)):
        raise ValueError(f"has no backbone, so {place} cannot take its place")
    for record in records:
        record["moved_to"] = located(place)


def _copy_into(folder: Path, kind: str, source: str) -> Path:
    """The name follows the content, so no copy that an earlier model needs is ever replaced."""
    with TemporaryDirectory(prefix=".pyzsl-", dir=folder) as temporary:
        copy_checkpoint(source, copy := Path(temporary, kind))
        total = sha256()
        for file in sorted(filter(Path.is_file, copy.rglob("*"))):
            with file.open("rb") as content:
                total.update(
                    bytes(file.relative_to(copy)) + file_digest(content, "sha256").digest()
                )
        target = folder.resolve() / f"{kind}-{total.hexdigest()[:8]}"
        shutil.copytree(copy, target, copy_function=shutil.move, dirs_exist_ok=True)
    return target


def is_exported(folder: Path) -> bool:
    return any(
        own.is_dir() for kind in ("backbone", "text-model") for own in folder.glob(f"{kind}-*")
    )


def export(folder: Path, tensors: Mapping[str, Tensor], config: Entry) -> None:
    """Each network is loaded first, which downloads it, and the model is written last."""
    config = json.loads(json.dumps(config))
    storage.prepare_folder(folder)
    with plain_torch(_CPU):
        for record in backbones(config):
            source = Backbone.like(record, _CPU).place
            record.pop("moved_to", None)  # so that the copy is what is checked
            record["local_copy"] = str(_copy_into(folder, "backbone", source))
            Backbone.like(record, _CPU)
        for saved in _text_encodings(config):
            encoding = Encoding.from_json(saved)
            embed_texts(["a bird"], encoding.text_place, encoding.pooling)
            saved["local_copy"] = str(_copy_into(folder, "text-model", encoding.text_place))
    for entry in _entries(config):  # where the training set lies means nothing on another machine
        if "trained_on" in entry:
            entry["trained_on"]["files"] = {}
    storage.write(folder, tensors, config)
