"""A beam search for the sentence that is fluent, tells its class, and is true of its sample.

It maximises

    log p(w | x, y) + word_bonus · words + listener_weight · log p(y | w)
        + phrase_weight · CIDEr / usual CIDEr + grounding_weight · Σ_claims (chance - level)

The listener's term is that of a pragmatic speaker (Andreas and Klein, EMNLP 2016:
https://arxiv.org/abs/1604.00562), applied at every word.
"""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize, pad

from pyzsl._core import storage
from pyzsl.explain._claims import Claims
from pyzsl.explain._config import Search
from pyzsl.explain._grounding import Grounder
from pyzsl.explain._networks import Listener, SentenceGenerator
from pyzsl.explain._phrases import ROOT, Phrases, closed, paired, place_in
from pyzsl.explain._text import END, RARE, Vocabulary
from pyzsl.metrics.cider import ORDERS, length_factor
from pyzsl.metrics.claims import stem
from pyzsl.metrics.gzsl import Array

# The next words that each beginning tries, the rivals that the listener weighs, and the finished
# sentences whose claims are read in full.
_NEXT, _RIVALS, _FINALISTS = 6, 256, 32
# The least log-probabilities of a word and of the end. Less likely ones break the grammar.
_LEAST_WORD, _LEAST_END = -3.7, -3.0
# The cost of breaking a rule. It is finite, so that there is always a sentence.
_BROKEN = 1e4


class Guide(nn.Module):
    """All that the search needs beside the generator."""

    def __init__(
        self,
        listener: Listener,
        grounder: Grounder,
        phrases: Phrases,
        claims: Claims,
        settings: Search,
    ) -> None:
        super().__init__()
        self.listener, self.grounder, self.phrases = listener, grounder, phrases
        self.claims, self.settings = claims, settings

    def saved(self) -> storage.Saved:
        return self.state_dict(), self.claims.saved() | {"settings": asdict(self.settings)}

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Guide":
        words, word_size = tensors["listener.embedding.weight"].shape
        classes, width = tensors["listener.output.weight"].shape
        attributes = len(tensors["listener.of_attributes"]) - 1
        hidden_size, inputs = tensors["grounder.hidden.weight"].shape
        sizes = (len(tensors[f"grounder.{name}.bias"]) for name in ("phrases", "claims"))
        with torch.device("meta"):
            guide = cls(
                Listener(words, classes, word_size, width, attributes),
                Grounder(inputs - 2, hidden_size, *sizes),
                Phrases(tensors["phrases.keys"], tensors["phrases.edges"]),
                Claims.restore(config),
                Search(**config["settings"]),
            )
        guide.load_state_dict(tensors, assign=True)
        return guide.requires_grad_(False)


def _sorted_keys(pairs: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """With each key's place in `pairs`. The last stands for any other pair."""
    return closed(paired(*torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T)).sort()


class Lexicon(NamedTuple):
    """The vocabulary's grammar, by word number."""

    is_quality: Tensor
    is_thing: Tensor
    is_detail: Tensor
    stems: Tensor  # the same number for "door" and "doors"
    claim_keys: Tensor  # of the pairs of a quality and a stem that the grounder knows
    claim_columns: Tensor
    exclusive_keys: Tensor  # of the pairs of stems that one sentence may not have

    @classmethod
    def of(cls, vocabulary: Vocabulary, claims: Claims) -> "Lexicon":
        grammar, first = claims.grammar, len(vocabulary) - len(vocabulary.words)
        numbers = {word: number for number, word in enumerate(vocabulary.words, first)}
        things = {stem(word): own for word, own in numbers.items() if grammar.is_thing(word)}
        stems = [things[stem(w)] if grammar.is_thing(w) else own for w, own in numbers.items()]
        pairs = [(numbers[quality], things.get(thing, END)) for quality, thing in claims.columns]
        keys, columns = _sorted_keys(pairs)
        exclusive = [(things[a], things[b]) for a, b in claims.exclusive if {a, b} <= things.keys()]
        return cls(
            torch.tensor([False] * first + [word in grammar.qualities for word in numbers]),
            torch.tensor([False] * first + [*map(grammar.is_thing, numbers)]),
            torch.tensor(
                [False] * first
                + [grammar.is_thing(w) and stem(w) in claims.details for w in numbers]
            ),
            torch.tensor([*range(first), *stems]),
            keys,
            columns,
            _sorted_keys(exclusive)[0],
        )

    def since_last_thing(self, said: Tensor) -> Tensor:
        """Marks the qualities that still wait for their thing."""
        things = self.is_thing[said].long()
        return self.is_quality[said] & (things.cumsum(1) == things.sum(1, keepdim=True))

    def misfits(self, said: Tensor, words: Tensor) -> Tensor:
        """Whether each word says a thing or its quality again, or a detail before any subject."""
        earlier, new = self.stems[said][:, None], self.stems[words][:, :, None]
        things, keys = self.is_thing[said], self.exclusive_keys
        again = (earlier == new) & self.since_last_thing(said)[:, None]
        excluded = place_in(keys, paired(earlier, new)) < len(keys) - 1
        return (again | excluded).any(2) | (self.is_detail[words] & ~things.any(1, keepdim=True))


class _Term(ABC):
    """One term of the objective. Each tensor of its state has a row for each beginning."""

    state: list[Tensor]

    @abstractmethod
    def _extended(self, said: Tensor, words: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The value and the state of each beginning with each of its next `words`, END first."""

    def __call__(self, said: Tensor, words: Tensor) -> Tensor:
        values, self._next = self._extended(said, words)
        return values

    def keep(self, parents: Tensor, columns: Tensor) -> None:
        self.state = [own[parents, columns] for own in self._next]


class Listening(_Term):
    """log p(label | words), among the classes that the listener most easily takes for it."""

    def __init__(self, listener: Listener, weights: Tensor, labels: Tensor, width: int) -> None:
        lstm, unit = listener.lstm, normalize(weights[:, :-1])
        likeness = (unit[labels] @ unit.T).scatter(1, labels[:, None], 2)
        self._weights = weights[likeness.topk(min(_RIVALS, len(weights))).indices].mT
        own = dict(lstm.named_parameters())
        self._recurrent = own["weight_hh_l0"], own["bias_hh_l0"]
        self._of_words = linear(listener.embedding.weight, own["weight_ih_l0"], own["bias_ih_l0"])
        start = weights.new_zeros(len(labels) * width, lstm.hidden_size)
        self.state = [start, start, start - 1]

    def _extended(self, said: Tensor, words: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The LSTM's step is written out, since a beginning's next words share its product."""
        hidden, cell, most = self.state
        gates = self._of_words[words].add_(linear(hidden, *self._recurrent)[:, None])
        write, forget, new, show = gates.chunk(4, dim=2)
        cell = torch.addcmul(forget.sigmoid() * cell[:, None], write.sigmoid(), new.tanh())
        hidden = show.sigmoid() * cell.tanh()
        most, weights = hidden.maximum(most[:, None]), self._weights
        pooled = most.view(len(weights), -1, most.shape[2])
        logits = torch.baddbmm(weights[:, -1:], pooled, weights[:, :-1])
        return logits.log_softmax(2)[:, :, 0].view_as(words), [hidden, cell, most]


class Overlap(_Term):
    """The expected CIDEr. A beginning counts as if it went on with words that match nothing."""

    def __init__(self, phrases: Phrases, mean_captions: Tensor, width: int) -> None:
        self._phrases, self._gains = phrases, mean_captions * phrases.idf
        self._gains[:, phrases.unlisted] = 0
        self._usual, count = int(phrases.lengths[0]), len(mean_captions) * width
        used = torch.full((count, 1, ORDERS), phrases.unlisted, device=mean_captions.device)
        self.state = [used, *mean_captions.new_zeros(2, count, ORDERS)]

    def _extended(self, said: Tensor, words: Tensor) -> tuple[Tensor, list[Tensor]]:
        (used, matches, squares), phrases, length = self.state, self._phrases, said.shape[1]
        parents = pad(used[:, -1, :-1], (1, 0), value=ROOT)
        new = phrases.extended(parents[:, None], words[:, :, None])
        earlier = ((used[:, None] == new[:, :, None]).sum(2)).where(new != phrases.unlisted, 0)
        gains = self._gains.gather(1, new.view(len(self._gains), -1)).view(new.shape)
        whole = (torch.arange(ORDERS, device=new.device) <= length) & (words != END)[:, :, None]
        matches = matches[:, None] + gains * (earlier == 0)
        squares = squares[:, None] + phrases.idf[new].square() * (2 * earlier + 1) * whole
        to_come = (words != END)[:, :, None] * max(self._usual - length - 1, 0)
        norms = (squares + to_come * phrases.usual_squares).sqrt().clamp(min=1e-6)
        values = (matches / norms).sum(2)
        ending, usual = length_factor(np.array([length, self._usual]), np.array(self._usual))
        values[:, 0] *= ending / usual
        used = torch.cat([used[:, None].expand(-1, words.shape[1], -1, -1), new[:, :, None]], dim=2)
        return values, [used, matches, squares]


class Grounding(_Term):
    """The merits of the claims whose quality shortly precedes its thing. Most claims are such."""

    _REACH = 3

    def __init__(self, lexicon: Lexicon, merits: Tensor, width: int) -> None:
        self._lexicon, self._merits = lexicon, merits
        self.state = [merits.new_zeros(len(merits) * width)]

    def _extended(self, said: Tensor, words: Tensor) -> tuple[Tensor, list[Tensor]]:
        lexicon, recent = self._lexicon, said[:, -self._REACH :]
        keys = paired(recent[:, None], lexicon.stems[words][:, :, None])
        columns = lexicon.claim_columns[place_in(lexicon.claim_keys, keys)]
        merits = self._merits.gather(1, columns.view(len(self._merits), -1)).view(columns.shape)
        made = lexicon.since_last_thing(recent)[:, None] & lexicon.is_thing[words][:, :, None]
        total = self.state[0][:, None] + (merits * made).sum(2)
        return total, [total]


class Searcher:
    """`classes` is every class as the networks read it."""

    def __init__(
        self,
        generator: SentenceGenerator,
        guide: Guide,
        vocabulary: Vocabulary,
        classes: Tensor,
        longest: int,
    ) -> None:
        self._generator, self._guide, self._vocabulary = generator, guide, vocabulary
        self._classes, self._longest = classes, longest
        self._weights = guide.listener.weights(classes)
        self._lexicon = Lexicon(
            *(t.to(classes.device) for t in Lexicon.of(vocabulary, guide.claims))
        )

    def _next_words(self, choices: Tensor, said: Tensor) -> tuple[Tensor, Tensor]:
        """END and the likeliest words, with their log-probabilities less what rules they break."""
        known = choices[:, RARE + 1 :]
        words = pad(known.topk(min(_NEXT, known.shape[1])).indices + RARE + 1, (1, 0), value=END)
        logs = choices.gather(1, words)
        broken = (logs < _LEAST_WORD) | self._lexicon.misfits(said, words)
        starts, ends = self._guide.phrases.edges
        costs = _BROKEN * (broken if said.shape[1] else broken | ~starts[words])
        # To break off is worse than any other fault.
        costs[:, 0] = 4 * _BROKEN * ((logs[:, 0] < _LEAST_END) | ~ends[said[:, -1:]].all(1))
        return words, logs - costs

    def _finished(self, points: Tensor, labels: Tensor, merits: Tensor) -> tuple[Tensor, ...]:
        """Every sentence that a beam could end as, with its objective and the grounding in that."""
        guide, settings, classes = self._guide, self._guide.settings, self._classes[labels]
        count, width, device = len(points), settings.search_width, points.device
        usual, enough = guide.phrases.lengths.tolist()
        per_cider = settings.phrase_weight / float(guide.grounder.usual_cider)
        listening, overlap, grounding = terms = (
            Listening(guide.listener, self._weights, labels, width),
            Overlap(guide.phrases, guide.grounder.mean_captions(points, classes), width),
            Grounding(self._lexicon, merits, width),
        )
        context = self._generator.context(points, classes).repeat_interleave(width, dim=0)
        tokens = torch.full((count * width, self._longest + 1), END, device=device)
        totals = points.new_full((count, width), -torch.inf)
        totals[:, 0] = 0
        starts = torch.arange(count, device=device)[:, None] * width
        word, state, ended, best = tokens[:, 0], None, [], totals[:, 0] - torch.inf
        for place in range(self._longest + 1):
            said = tokens[:, :place]
            choices, state = self._generator.step(word, context, state)
            words, logs = self._next_words(choices, said)
            fluency = totals.view(-1, 1) + logs
            heard = settings.listener_weight * listening(said, words)
            grounded = settings.grounding_weight * grounding(said, words)
            others = fluency + grounded + per_cider * overlap(said, words)
            if place:
                bonus = settings.word_bonus * min(place, usual) - _BROKEN * (place > enough)
                final = (others + heard)[:, 0].view(count, width) + bonus
                ended.append((tokens.view(count, width, -1), final, grounded[:, 0].view_as(final)))
                best = best.maximum(final.amax(1))
            if place >= enough and (best > -_BROKEN / 2).all():
                break
            # At full weight from the start, it would favour sentences that drop their first words.
            going = (others + heard * min(1, (place + 1) / usual))[:, 1:]
            chosen = going.reshape(count, -1).topk(width).indices
            parents = (starts + chosen // going.shape[1]).flatten()
            columns = (chosen % going.shape[1]).flatten() + 1
            tokens, state, totals = tokens[parents], state[parents], fluency[parents, columns]
            word = tokens[:, place] = words[parents, columns]
            for term in terms:
                term.keep(parents, columns)
        return tuple(torch.cat(own, dim=1) for own in zip(*ended, strict=True))

    def _grounding(self, sentence: str, merits: Array) -> float:
        """Of all its claims, wherever their words stand."""
        claims = self._guide.claims
        made = Counter(claims.grammar.claims(sentence.split()))
        merit = merits[[claims.columns.get(claim, -1) for claim in made]].sum()
        repeats = any(n > 1 and (own.thing,) * 2 in claims.exclusive for own, n in made.items())
        return float(self._guide.settings.grounding_weight * merit - _BROKEN * repeats)

    def __call__(self, points: Tensor, labels: Tensor) -> list[str]:
        grounder = self._guide.grounder
        merits = grounder.chances(points, self._classes[labels], of_sample=True) - grounder.level
        tokens, totals, grounded = (own.cpu() for own in self._finished(points, labels, merits))
        finalists, sentences = totals.topk(min(_FINALISTS, totals.shape[1])).indices, []
        for row, (own, merit) in enumerate(zip(finalists, merits.cpu().numpy(), strict=True)):
            said = self._vocabulary.decode(tokens[row, own])
            whole = np.array([self._grounding(sentence, merit) for sentence in said])
            sentences.append(said[((totals - grounded)[row, own].numpy() + whole).argmax()])
        return sentences
