"""Captions, in the layouts of COCO, Karpathy and Flickr or as a table, matched to samples."""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from pyzsl._io import tables
from pyzsl._io.cells import is_missing, role_of
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.names import loose, match, match_paths
from pyzsl._io.reading import FileError, file_context, file_named, open_text, read_list, some
from pyzsl._runtime.warn import warn

SUFFIXES = (".json", *tables.SUFFIXES)
_CAPTION_COLUMN = re.compile(r"(caption|sentence|description|text|comment)s? ?\d*")


def _rows_by_id(ids: Sequence[str], data: Dataset, name: str, first: int) -> Indices:
    """By the samples' names or, if those are no numbers or there are none, from `first` by row."""
    if (known := data.sample_names) is not None:
        # COCO's id 139 stands for the file 000000000139.jpg.
        stems = [re.sub(r"^0+(?=\d+$)", "", PurePath(own).stem) for own in known]
        repeated = Counter(stems)
        by_stem = match(ids, [stem if repeated[stem] == 1 else "/" for stem in stems])
        rows = np.where((rows := match_paths(ids, known)) < 0, by_stem, rows)
        is_numbered = all(map(str.isdecimal, stems)) and len(repeated) == len(stems)
        if is_numbered or not all(map(str.isdecimal, ids)):
            return rows
    for text in ids:
        if not (text.isdecimal() and first <= int(text) < len(data.labels) + first):
            raise ValueError(
                f"{name} must be a sample's name or its number from {first} to "
                f"{len(data.labels) + first - 1}, got {text!r}"
                + "; the dataset has no sample names"
                * (known is None)
            )
    return np.array([int(text) - first for text in ids], np.int64)


def _from_json(path: Path, data: Dataset) -> tuple[Sequence[str], Indices, list[str]]:
    try:
        with open_text(path) as file:
            content = json.load(file)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"truncated, damaged or not JSON ({error})") from error
    try:
        content = {"annotations": content} if isinstance(content, list) else content
        images = content.get("images", [])
        if images and "annotations" not in content:  # Karpathy's
            pairs = [(i["filename"], own["raw"]) for i in images for own in i["sentences"]]
        else:
            named = {
                i["id"]: i["file_name"] for i in images if "file_name" in i and data.sample_names
            }
            pairs = [
                (named.get(n["image_id"], n["image_id"]), n["caption"])
                for n in content["annotations"]
            ]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            "needs COCO's list 'annotations', with 'image_id' and 'caption', or Karpathy's "
            f"'images', with 'filename' and 'sentences' ({error!r})"
        ) from error
    for key, sentence in pairs:
        if not isinstance(sentence, str):
            raise ValueError(f"the caption of image {key} must be text, got {sentence!r}")
    ids = [str(key) for key, _ in pairs]
    return ids, _rows_by_id(ids, data, "image_id", 1), [sentence for _, sentence in pairs]


def _sentences(cell: str) -> list[str]:
    """pandas writes a list as Python does, and an array likewise but without commas."""
    if not re.fullmatch(r"\[\s*(['\"].*['\"])?\s*\]|\((['\"]).*['\"],?\)", cell, re.DOTALL):
        return [] if is_missing(cell) else [cell]
    strings = re.findall(r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"", cell)
    try:
        return [ast.literal_eval(string) for string in strings]
    except SyntaxError:
        raise ValueError(f"has a list of captions that is not well formed: {cell!r}") from None


def _from_table(path: Path, data: Dataset) -> tuple[Sequence[str], Indices, list[str]]:
    table = tables.Table(path)
    header, *rows = table.rows.values()
    if len(header) == 2 and re.search(r"#\d+$", header[0]):  # Flickr's lines
        header, rows = (
            ["sample", "caption"],
            [[r[0].rpartition("#")[0], r[1]] for r in (header, *rows)],
        )
    columns = [n for n, name in enumerate(header) if _CAPTION_COLUMN.fullmatch(loose(name))]
    keys = [n for n, name in enumerate(header) if role_of(name) == "sample"]
    if not (keys and columns):
        raise ValueError(
            f"needs the columns 'sample' and 'caption', and line {table.line} has {some(header)}"
        )
    key = min(keys, key=lambda n: (loose(header[n]) == "id", loose(header[n]).endswith("id")))
    pairs = [(row[key], own) for row in rows for n in columns for own in _sentences(row[n])]
    ids, first = [name for name, _ in pairs], int(loose(header[key]) == "image id")
    return ids, _rows_by_id(ids, data, repr(header[key]), first), [own for _, own in pairs]


def load_captions(path: str | os.PathLike[str], data: Dataset) -> list[list[str]]:
    """The sentences of each sample in `data`. A sample may have none.

    Args:
        path: COCO's or Karpathy's JSON, Flickr's lines, a table with the columns `sample` and
            `caption`, or a folder with one such file that is named `captions`.
    """
    path = Path(path)
    file = file_named(path, "captions", *SUFFIXES) if path.is_dir() else path
    if file is None:
        raise FileError(path, "the folder holds no captions.json or captions.csv")
    captions: list[list[str]] = [[] for _ in data.labels]
    with file_context(file):
        read = _from_json if file.suffix.lower() == ".json" else _from_table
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
        rows = _rows_by_id(names, data, "a line", 0)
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
