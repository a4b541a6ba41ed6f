"""A table's folder: a file for each finished run, and one for what all of its runs share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyzsl._io.reading import file_context
from pyzsl._runtime.files import replacing

Record = dict[str, Any]
_SHARED = "shared.json"
TABLES = ("runs.csv", "table.csv", "differences.csv", "table.md", "table.tex")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def _write(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(record, indent=2) + "\n")


def _read(path: Path, *keys: str) -> Record:
    with file_context(path):
        try:
            record = json.loads(path.read_bytes())
        except ValueError as error:
            remedy = (
                "choose another folder" if path.name == _SHARED else "delete it to run it again"
            )
            raise ValueError(f"is damaged ({error}); {remedy}") from None
        if not isinstance(record, dict) or {*keys} - record.keys():
            raise ValueError("is not a file that compare wrote; move it away")
    return record


class TableFolder:
    """`identity` holds all that the runs of one table must have in common."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path}: is a file, and a table is written as a folder")
        self.path, self._runs, file = path, path / "runs", path / _SHARED
        self.shared: Record = {"identity": json.loads(json.dumps(identity))}
        if file.exists():
            ours, self.shared = self.shared["identity"], _read(file, "identity")
            theirs = self.shared["identity"]
            for name in ours | theirs:
                if ours.get(name) != theirs.get(name):
                    raise ValueError(
                        f"{path}: holds a table whose {name} is {theirs.get(name)!r}, and now it "
                        f"is {ours.get(name)!r}; choose another folder"
                    )
        elif taken := [name for name in (*TABLES, "runs") if (path / name).exists()]:
            raise FileExistsError(
                f"{path / taken[0]}: is not part of a table of compare's; choose another folder"
            )
        path.mkdir(parents=True, exist_ok=True)
        self.share()
        self._runs.mkdir(exist_ok=True)
        files = sorted(self._runs.glob("[!.]*-seed-*.json"))
        self.records = [_read(file, "key", "row", "varied", "protocol") for file in files]

    def share(self, **entries: Any) -> None:
        self.shared |= entries
        _write(self.path / _SHARED, self.shared)

    def place(self, key: str, seed: int) -> Path:
        """Of a run's checkpoint. Its record has the same name, with .json."""
        return self._runs / f"{key}-seed-{seed}"

    def has(self, key: str, seed: int) -> bool:
        return self.place(key, seed).with_suffix(".json").exists()

    def add(self, key: str, seed: int, record: Mapping[str, Any]) -> None:
        file = self.place(key, seed).with_suffix(".json")
        _write(file, {"key": key, **record})
        self.records.append(_read(file))  # as a later call will find it
