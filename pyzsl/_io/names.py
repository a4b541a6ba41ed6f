"""Matching names that were typed in two places."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

import numpy as np

from pyzsl._io.convert import Indices


def normalised(name: str) -> str:
    """With one form of each accent, and one kind of apostrophe."""
    return unicodedata.normalize(
        "NFC", re.sub("[`\u00b4\u02b9\u02bc\u2018\u2019\u2032]", "'", name)
    )


def loose(name: str) -> str:
    """Also without case and spacing, which typing and file systems vary."""
    text = unicodedata.normalize("NFKC", normalised(name)).casefold()
    return re.sub(r"[\s_]+|\b\+\b", " ", text).strip()  # AwA2 has "grizzly+bear"


def match(
    names: Iterable[str], known: Sequence[str], form: Callable[[str], str] = loose
) -> Indices:
    """Each name's place in `known`, or -1. If none is exact, a single match in `form` counts."""
    exact, near, names = {n: place for place, n in enumerate(known)}, dict[str, int](), [*names]
    for place, name in enumerate(() if exact.keys() >= {*names} else map(form, known)):
        near[name] = -1 if name in near else place
    return np.array([exact[n] if n in exact else near.get(form(n), -1) for n in names], np.int64)


def match_paths(names: Sequence[str], known: Sequence[str]) -> Indices:
    """-1 for no match. Paths may start anywhere, if their ends tell the samples apart."""
    parts = [[name.replace("\\", "/").split("/") for name in side] for side in (names, known)]
    rows = match(names, known)
    for depth in (3, 2, 1) if len(names) and len(known) else ():
        ours, theirs = (["/".join(own[-depth:]) for own in side] for side in parts)
        distinct, first, counts = np.unique(theirs, return_index=True, return_counts=True)
        found = np.append(np.where(counts == 1, first, -1), -1)[match(ours, distinct.tolist())]
        for place in np.flatnonzero((rows < 0) & (found >= 0)):
            # One path must be the end of the other.
            if min(len(parts[0][place]), len(parts[1][found[place]])) <= depth:
                rows[place] = found[place]
    return rows


def stem(name: str) -> str:
    """COCO's id 139 stands for the file 000000000139.jpg."""
    return re.sub(r"^0+(?=\d+$)", "", PurePath(name).stem)


def shortened(names: Sequence[str], form: Callable[[str], str]) -> list[str]:
    """Names that `form` would make alike stay as they are."""
    short = {name: form(name) for name in {*names}}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else name for name in names]


def match_samples(names: Sequence[str], known: Sequence[str]) -> Indices:
    """As `match_paths`, and one side may have only the files' stems."""
    rows = match_paths(names, known)
    if (rows < 0).any():
        rows = np.where(rows < 0, match(names, shortened(known, stem)), rows)
        rows = np.where(rows < 0, match(shortened(names, stem), known), rows)
    return rows
