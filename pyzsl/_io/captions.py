"""Captions, in the layouts of COCO, Karpathy and Flickr or as a table, matched to samples."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl._io import tables
from pyzsl._io.cells import as_list, is_missing, role_of
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.names import loose, match, match_samples, shortened, stem
from pyzsl._io.reading import FileError, file_context, file_named, open_text, read_list, some
from pyzsl._runtime.warn import warn

SUFFIXES = (".json", *tables.SUFFIXES)
# The second kind counts only where a table has none of the first.
_CAPTION_COLUMNS = (r"(caption|sentence|text)s? ?\d*", r"(description|comment)s? ?\d*")


def _last_number(name: str) -> str:
    return re.sub(r"^.*?0*(\d+)$", r"\1", stem(name))


def _rows_by_id(ids: Sequence[str], data: Dataset, name: str, first: int) -> Indices:
    """By the samples' names or, for numbers that match none, from `first` by row."""
    known, count = data.sample_names or (), len(data.labels)
    named = match_samples(ids, known)
    odd = [text for text in ids if not (text.isdecimal() and first <= int(text) < count + first)]
    if known and ((named >= 0).all() or (odd and not all(map(str.isdecimal, ids)))):
        return named
    numbered = np.where(named < 0, match(ids, shortened(known, _last_number)), named)
    # A few numbers may end names by chance, so most ids or most samples must match.
    if odd and ((named >= 0).any() or 2 * len({*numbered} - {-1}) > min(count, len({*ids}))):
        return numbered
    if odd:
        raise ValueError(
            f"{name} must be a sample's name or its number from {first} to {count + first - 1}, "
            f"got {odd[0]!r}" + "; the dataset has no sample names" * (not known)
        )
    rows = np.array([int(text) - first for text in ids], np.int64)
    if ((named >= 0).any() or (numbered >= 0).all()) and (numbered != rows).any():
        raise ValueError(
            f"{name} could be each sample's row, from {first}, or the number in its name, such as "
            f"{known[numbered.max()]!r}; write the samples' whole names"
        )
    return rows


def _name_any(ids: Sequence[str], data: Dataset) -> bool:
    return bool((match_samples(ids, data.sample_names or []) >= 0).any())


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
            named = {i["id"]: i["file_name"] for i in images if "file_name" in i}
            named = named if _name_any([*map(str, named.values())], data) else {}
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
    listed = as_list(cell)
    return [cell] * (not is_missing(cell)) if listed is None else listed


def _from_table(path: Path, data: Dataset) -> tuple[Sequence[str], Indices, list[str]]:
    table = tables.Table(path)
    header, *rows = table.rows.values()
    if len(header) == 2 and re.search(r"#\d+$", header[0]):  # Flickr's lines
        header, rows = (
            ["sample", "caption"],
            [[r[0].rpartition("#")[0], r[1]] for r in (header, *rows)],
        )
    kinds = (
        [n for n, name in enumerate(header) if re.fullmatch(form, loose(name))]
        for form in _CAPTION_COLUMNS
    )
    columns = next(filter(None, kinds), [])
    keys = [n for n, name in enumerate(header) if role_of(name) == "sample"]
    keys = keys or [0] * (not header[0] and _name_any([row[0] for row in rows], data))
    if not (keys and columns):
        raise ValueError(
            f"needs the columns 'sample' and 'caption', and line {table.line} has {some(header)}"
        )
    keys.sort(key=lambda n: (loose(header[n]) == "id", loose(header[n]).endswith("id")))
    keys = [n for n in keys if loose(header[n]) != "id"] or keys  # that may be the caption's own
    key = next((n for n in keys if _name_any([row[n] for row in rows], data)), keys[0])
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
