"""Sentences as lists of words, in any language that is written with spaces."""

import unicodedata
from functools import lru_cache
from itertools import groupby

# These stay inside a word, as in "blue-grey" and "l'oiseau". Numbers keep "1.5" and "1,5" too.
_INNER, _NUMERIC = "-'", ".,"


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] == "P" or character == "|"


@lru_cache(1 << 16)
def _parts(token: str) -> tuple[str, ...]:
    runs = ["".join(run) for _, run in groupby(token, _is_punctuation)]
    for place, run in enumerate(runs):
        if _is_punctuation(run[0]):
            inner = len(run) == 1 and 0 < place < len(runs) - 1
            numeric = inner and runs[place - 1][-1].isdigit() and runs[place + 1][0].isdigit()
            if not (inner and run in _INNER + numeric * _NUMERIC):
                runs[place] = " "
    return tuple("".join(runs).split())


def words(sentence: str) -> list[str]:
    """In lower case, and without punctuation."""
    text = unicodedata.normalize("NFC", sentence.lower())
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("i\u0307", "i")
    return [part for token in text.split() for part in _parts(token)]
