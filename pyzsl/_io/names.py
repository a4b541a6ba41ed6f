"""Matching names that were typed in two places."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from pyzsl._io.convert import Indices


def loose(name: str) -> str:
    """Without what typing and file systems vary: case, spacing and the form of accents."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def match(names: Iterable[str], known: Sequence[str]) -> Indices:
    """Each name's place in `known`, or -1. Without an exact match, a single loose one counts."""
    exact, near = {name: place for place, name in enumerate(known)}, dict[str, int]()
    for place, name in enumerate(map(loose, known)):
        near[name] = -1 if name in near else place
    return np.array([exact[n] if n in exact else near.get(loose(n), -1) for n in names], np.int64)
