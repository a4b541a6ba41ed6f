"""The claims that a set of captions makes, and how they contrast two classes in words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pyzsl._core import Name
from pyzsl.explain._text import Vocabulary, Words
from pyzsl.metrics.claims import COPULAS, HAVING, Claim, Grammar, stem

_MOST_CLAIMS = 2048
# How much likelier a claim must be of the label than of the rival, to be given as a reason, and
# what share of the grounder's level it must reach in the sample.
_LEAST_GAP, _LEAST_TRUTH, _REASONS = 0.1, 0.75, 2
# Two things exclude each other if chance would put them into so many captions together, and people
# do so far less often.
_COMMON_THINGS, _EXPECTED, _RARELY = 256, 20, 0.15


def _with_article(phrase: str) -> str:
    return f"{'an' if phrase[:1].lower() in 'aeiou' else 'a'} {phrase}"


class _Mention(NamedTuple):
    quality: str
    thing: str
    is_owned: bool  # "has a red door"
    is_described: bool  # "the door is red"
    is_one: bool  # so that it takes an article


def _mentions(sentence: Words, grammar: Grammar) -> Iterator[_Mention]:
    """Those that are plainly worded: "a red door", or "door is red"."""
    padded = ["", "", *sentence, "", ""]
    for place, thing in enumerate(sentence):
        article, before, _, after, last = padded[place : place + 5]
        is_owned = not HAVING.isdisjoint(sentence[:place])
        # In "has a big front wheel", it does not have a front.
        if not grammar.is_thing(thing) or (is_owned and after and grammar.is_thing(after)):
            continue
        if before in grammar.qualities:
            yield _Mention(before, thing, is_owned, False, article in ("a", "an"))
        elif after in COPULAS and last in grammar.qualities:
            yield _Mention(last, thing, False, True, after == "is")


def _predicates(
    captions: Sequence[Words], grammar: Grammar, first: Counter[str]
) -> dict[Claim, str]:
    """What follows "it", for the claims about the captions' subject and about what that has."""
    found = Counter(own for sentence in captions for own in _mentions(sentence, grammar))
    uses, owned, described, counted = (Counter[str]() for _ in range(4))
    for own, count in found.items():
        uses[own.thing] += count
        owned[own.thing] += count * own.is_owned
        described[own.thing] += count * own.is_described
        counted[own.thing] += count * own.is_one
    predicates: dict[Claim, str] = {}
    for (quality, thing, *_), _count in found.most_common():
        claim, phrase = Claim(quality, stem(thing)), f"{quality} {thing}"
        if owned[thing] < uses[thing] / 4 and first[claim.thing] > len(captions) / 2:
            predicates.setdefault(claim, f"is {quality}")
        elif owned[thing] + described[thing] >= uses[thing] / 4:
            is_one = counted[thing] > uses[thing] / 8
            predicates.setdefault(claim, f"has {_with_article(phrase) if is_one else phrase}")
    return predicates


def _exclusive(things: Sequence[Words]) -> frozenset[tuple[str, str]]:
    """Things that people do not name together: "sofa" and "couch", or one thing twice."""
    named = [*map(set, things)]
    again = Counter(thing for own in things for thing in set(own) if own.count(thing) > 1)
    counts = Counter(thing for own in named for thing in own)
    common = set(sorted(counts, key=lambda thing: (-counts[thing], thing))[:_COMMON_THINGS])
    together = Counter(pair for own in named for pair in product(own & common, repeat=2))
    expected = {(a, b): counts[a] * counts[b] / len(named) for a, b in permutations(common, 2)}
    pairs = {
        pair
        for pair, own in expected.items()
        if own >= _EXPECTED and together[pair] < _RARELY * own
    }
    return frozenset(pairs | {(own, own) for own in counts if again[own] < _RARELY * counts[own]})


def _details(things: Sequence[Words], first: Counter[str]) -> frozenset[str]:
    """Things that people seldom name first. A sentence that starts with one lacks its subject."""
    counts = Counter(thing for own in things for thing in own)
    return frozenset(thing for thing, count in counts.items() if first[thing] < _RARELY * count)


class Claims(NamedTuple):
    """Those that the grounder knows."""

    grammar: Grammar
    columns: dict[Claim, int]
    predicates: list[str | None]
    exclusive: frozenset[tuple[str, str]]
    details: frozenset[str]

    @classmethod
    def of(
        cls, captions: Sequence[Sequence[Words]], vocabulary: Vocabulary
    ) -> "tuple[Claims, csr_array]":
        """Also gives how many of each sample's captions make each claim."""
        flat = [sentence for own in captions for sentence in own]
        grammar, known = Grammar.of(flat), set(vocabulary.words)
        made = [[claim for own in group for claim in grammar.claims(own)] for group in captions]
        stems, counts = {*map(stem, known)}, Counter(claim for own in made for claim in own)
        kept = [own for own, _ in counts.most_common() if own.quality in known and own[1] in stems]
        columns = {claim: column for column, claim in enumerate(kept[:_MOST_CLAIMS])}
        cells = [(row, columns[c]) for row, own in enumerate(made) for c in own if c in columns]
        values = np.ones(len(cells), np.float32), np.array(cells, np.int64).reshape(-1, 2).T
        things = [[stem(word) for word in own if grammar.is_thing(word)] for own in flat]
        first = Counter(own[0] for own in things if own)  # how often each thing is named first
        predicates = [*map(_predicates(flat, grammar, first).get, columns)]
        exclusive = frozenset(own for own in _exclusive(things) if stems.issuperset(own))
        habits = exclusive, _details(things, first) & stems
        found = cls(Grammar(grammar.qualities & known), columns, predicates, *habits)
        return found, csr_array(values, (len(made), len(columns) + 1))

    def saved(self) -> dict[str, Any]:
        listed = [[*own, said] for own, said in zip(self.columns, self.predicates, strict=True)]
        return {
            "qualities": sorted(self.grammar.qualities),
            "claims": listed,
            "exclusive": sorted(self.exclusive),
            "details": sorted(self.details),
        }

    @classmethod
    def restore(cls, config: dict[str, Any]) -> "Claims":
        columns = {Claim(*own[:2]): column for column, own in enumerate(config["claims"])}
        predicates = [own[2] for own in config["claims"]]
        exclusive = frozenset((first, second) for first, second in config["exclusive"])
        return cls(
            Grammar(frozenset(config["qualities"])),
            columns,
            predicates,
            exclusive,
            frozenset(config["details"]),
        )

    def reasons(
        self, level: float, of_samples: Tensor, of_labels: Tensor, of_rivals: Tensor
    ) -> list[list[str]]:
        """The predicates that hold of each sample and its label, and not of its rival.

        The last three are each claim's chances, and `level` is the grounder's.
        """
        gaps, claims = (of_labels - of_rivals)[:, :-1], [*self.columns]
        sayable = torch.tensor([*map(bool, self.predicates)], dtype=torch.bool)
        true = of_samples[:, :-1]
        merits = (gaps * true).where(
            sayable & (gaps >= _LEAST_GAP) & (true >= _LEAST_TRUTH * level), 0
        )
        values, columns = merits.topk(min(8, len(claims)))
        found = []
        for own, best in zip(values.tolist(), columns.tolist(), strict=True):
            by_thing: dict[str, str] = {}
            for merit, column in zip(own, best, strict=True):
                thing = claims[column].thing
                is_new = not any((thing, other) in self.exclusive for other in by_thing)
                if is_new and merit > own[0] / 2:
                    by_thing.setdefault(thing, self.predicates[column] or "")
            found.append([*by_thing.values()][:_REASONS])
        return found


def contrastive_sentence(label: Name, rival: Name, predicates: Sequence[str]) -> str | None:
    if not predicates:
        return None
    first, second = (
        f"class {own}" if str(own).isdecimal() else _with_article(str(own))
        for own in (label, rival)
    )
    verbs: dict[str, list[str]] = defaultdict(list)
    for verb, _, rest in sorted(
        (own.partition(" ") for own in predicates), key=lambda p: p[0] != "is"
    ):
        verbs[verb].append(rest)
    said = " and ".join(f"{verb} {' and '.join(rest)}" for verb, rest in verbs.items())
    return f"{first}, not {second}, because it {said}"
