"""What an English sentence claims, as pairs of a quality and a thing, such as "red door".

It needs no tagger and no list of things. Captions show which words are qualities: those that more
often stand before another content word, or after "is", than after a content word.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


COPULAS, HAVING = _listed("is are"), _listed("has have having with shows features wears wearing")
_JOINS = _listed("and or")
_DENIALS = _listed("no not never without lacks lacking doesn't don't isn't aren't hasn't")
_PLACES = _listed("on in at around across along under over near above below")
_DETERMINERS = _listed("a an the its it's his her their")
# They leave a claim as it is: "mostly red in colour" says "red".
_FILLERS = _listed(
    """very quite rather fairly mostly mainly primarily predominantly slightly almost nearly all
    some completely entirely overall particular color colors colored coloring colour colours
    coloured colouring size sized shape shaped"""
)
_FUNCTION_WORDS = _listed(
    """this that these those it he she they there which who whose was were be been being had does do
    of to for from by into onto as than but while also well both each other through throughout
    between behind beneath down up out off can appears looks seems"""
).union(COPULAS, HAVING, _JOINS, _DENIALS, _PLACES, _DETERMINERS, _FILLERS)
# Function words that other languages do not spell the same, and their least share of English text.
_ONLY_ENGLISH, _ENGLISH = _listed("the this that it its has with and are"), 0.03


def stem(thing: str) -> str:
    """The same for one thing and for several."""
    return thing.removesuffix("s")


class Claim(NamedTuple):
    quality: str
    thing: str  # as its stem


class Grammar(NamedTuple):
    qualities: frozenset[str]  # empty if the captions are not English

    @classmethod
    def of(cls, captions: Iterable[Sequence[str]]) -> "Grammar":
        lead: Counter[str] = Counter()
        english: Counter[bool] = Counter()
        for sentence in captions:
            english.update(word in _ONLY_ENGLISH for word in sentence)
            for first, second in pairwise(sentence):
                if first not in _FUNCTION_WORDS and second not in _FUNCTION_WORDS:
                    lead[first] += 1
                    lead[second] -= 1
                elif first in COPULAS and second not in _FUNCTION_WORDS:
                    lead[second] += 1
        is_english = english[True] >= _ENGLISH * english.total()
        return cls(frozenset(+lead if is_english else ()))

    def is_thing(self, word: str) -> bool:
        return bool(self.qualities) and word not in self.qualities and word not in _FUNCTION_WORDS

    def claims(self, sentence: Sequence[str]) -> list[Claim]:
        """A quality goes to the next thing of its phrase, or else to the last one before it."""
        found: list[Claim] = []
        waiting: list[str] = []
        shared: list[str] = []  # the last thing's qualities, which "and" hands on
        thing, placed, denied = None, False, False
        for before, word in pairwise(["", *sentence, ""]):
            if word in self.qualities:
                waiting += [word] * (not denied)
            elif word in _PLACES:
                placed = True
            elif word in _JOINS or word in _FILLERS or (placed and word in _DETERMINERS):
                continue
            elif word and word not in _FUNCTION_WORDS:
                thing, shared = stem(word), waiting or (shared if before in _JOINS else [])
                found += [Claim(own, thing) for own in shared]
                waiting, placed, denied = [], False, False
            else:
                found += [Claim(own, thing) for own in waiting if thing]
                denied = word in _DENIALS or (denied and word in _DETERMINERS | {"have"})
                waiting, shared, placed = [], [], False
        return found

    def supported(self, sentence: Sequence[str], captions: Iterable[Sequence[str]]) -> list[bool]:
        """For each different claim of the sentence, whether a caption makes it too."""
        made = {claim for own in captions for claim in self.claims(own)}
        return [claim in made for claim in dict.fromkeys(self.claims(sentence))]
