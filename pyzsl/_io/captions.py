"""Captions, from COCO's JSON layout or a table, matched to a dataset's samples."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl._io import table as _table
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.feature_table import SAMPLE_COLUMNS
from pyzsl._io.names import loose, match
from pyzsl._io.numbers import is_missing
from pyzsl._io.reading import FileError, file_context, file_named, read_list, some, text_lines
from pyzsl._runtime.warn import warn

SUFFIXES = (".json", *_table.SUFFIXES)
_CAPTION_COLUMN = re.compile(r"(caption|sentence|description|text)s? ?\d*")


def _rows_by_name(names: Sequence[str], known: Sequence[str]) -> Indices:
    """-1 for no match. Paths may start anywhere, if their ends tell the samples apart."""
    parts = [[name.replace("\\", "/").split("/") for name in side] for side in (names, known)]
    rows = match(names, known)
    for depth in (3, 2, 1):
        ours, theirs = (["/".join(own[-depth:]) for own in side] for side in parts)
        distinct, first, counts = np.unique(theirs, return_index=True, return_counts=True)
        found = np.append(np.where(counts == 1, first, -1), -1)[match(ours, distinct.tolist())]
        for place in np.flatnonzero((rows < 0) & (found >= 0)):
            # One path must be the end of the other.
            if min(len(parts[0][place]), len(parts[1][found[place]])) <= depth:
                rows[place] = found[place]
    return rows


def _rows_by_number(numbers: Sequence[Any], count: int, name: str, first: int) -> Indices:
    for text in map(str, numbers):
        if not (text.isdecimal() and first <= int(text) < count + first):
            raise ValueError(
                f"{name} must be a sample's number from {first} to {count + first - 1}, "
                f"got {text!r}; names need a dataset that has sample names"
            )
    return np.array([int(number) - first for number in numbers], np.int64)


def _from_coco(path: Path, data: Dataset) -> tuple[Sequence[Any], Indices, list[str]]:
    try:
        content = json.loads("".join(text_lines(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"truncated, damaged or not JSON ({error})") from error
    try:
        content = {"annotations": content} if isinstance(content, list) else content
        ids = [str(note["image_id"]) for note in content["annotations"]]
        sentences = [note["caption"] for note in content["annotations"]]
        files = {
            str(i["id"]): i["file_name"] for i in content.get("images", []) if "file_name" in i
        }
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"needs COCO's list 'annotations', with 'image_id' and 'caption' ({error!r})"
        ) from error
    for key, sentence in zip(ids, sentences, strict=True):
        if not isinstance(sentence, str):
            raise ValueError(f"the caption of image {key} must be text, got {sentence!r}")
    if not files or data.sample_names is None:
        return ids, _rows_by_number(ids, len(data.labels), "image_id", 1), sentences
    names = [str(files.get(key, f"image_id {key}")) for key in ids]
    return names, _rows_by_name(names, data.sample_names), sentences


def _from_table(path: Path, data: Dataset) -> tuple[Sequence[Any], Indices, list[str]]:
    table = _table.read_table(path)
    header = [loose(name) for name in table.first.cells]
    columns = [place for place, name in enumerate(header) if _CAPTION_COLUMN.fullmatch(name)]
    key = next((name for name in (*SAMPLE_COLUMNS, "image id") if name in header), None)
    if key is None or not columns:
        raise ValueError(
            f"needs the columns 'sample' and 'caption', and line {table.first.line} has "
            f"{some(table.first.cells)}"
        )
    place = header.index(key)
    pairs = [(row.cells[place], row.cells[column]) for row in table.rows for column in columns]
    names = [pair[0] for pair in pairs]
    sentences = ["" if is_missing(pair[1]) else pair[1] for pair in pairs]
    if (key == "image id" and all(map(str.isdecimal, names))) or data.sample_names is None:
        first = int(key == "image id")
        return names, _rows_by_number(names, len(data.labels), repr(key), first), sentences
    return names, _rows_by_name(names, data.sample_names), sentences


def load_captions(path: str | os.PathLike[str], data: Dataset) -> list[list[str]]:
    """The sentences of each sample in `data`. A sample may have none.

    Args:
        path: COCO JSON, a table with the columns `sample` and `caption`, or a folder with one such
            file that is named `captions`.
    """
    path = Path(path)
    file = file_named(path, "captions", *SUFFIXES) if path.is_dir() else path
    if file is None:
        raise FileError(path, "the folder holds no captions.json or captions.csv")
    captions: list[list[str]] = [[] for _ in data.labels]
    with file_context(file):
        read = _from_coco if file.suffix.lower() == ".json" else _from_table
        names, rows, sentences = read(file, data)
        strays = dict.fromkeys(name for name, row in zip(names, rows, strict=True) if row < 0)
        for row, sentence in zip(rows, sentences, strict=True):
            if row >= 0 and sentence.strip():
                captions[row].append(sentence.strip())
        if not any(captions):
            hint = f"; it names {some(strays)}" if strays else ""
            raise ValueError(f"holds no caption for any sample of the dataset{hint}")
    if strays:
        warn(f"{file}: no single sample is named {some(strays)}; skipped")
    return captions


def listed_rows(path: Path, data: Dataset) -> Indices:
    """The samples that a file names, one on each line."""
    names = read_list(path)
    with file_context(path):
        if data.sample_names is None:
            return _rows_by_number(names, len(data.labels), "a line", 0)
        rows = _rows_by_name(names, data.sample_names)
        if (rows < 0).any():
            raise ValueError(
                f"no single sample is named {some(np.array(names)[rows < 0].tolist())}"
            )
    return rows


def with_caption_split(path: Path, data: Dataset) -> Dataset:
    """A folder of captions may hold `train.txt` and `test.txt`, which replace the split."""
    lists = {n: file_named(path, n, ".txt") for n in ("train", "test")} if path.is_dir() else {}
    rows: dict[str, Any] = {name: file and listed_rows(file, data) for name, file in lists.items()}
    if not any(lists.values()):
        return data
    with file_context(path):
        return replace(data, **rows)
