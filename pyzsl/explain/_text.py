"""Captions as word numbers, and back."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl._io.columns import columns_of
from pyzsl._io.convert import check_length, is_missing
from pyzsl._io.words import words
from pyzsl.metrics.cider import Sentences

# END also starts a sentence and pads it. RARE stands for any word outside the vocabulary.
END, RARE = 0, 1
_SPECIAL = 2
# A rare word is left out only while the vocabulary covers this share of the text.
_COVERAGE = 0.99

Words = Sequence[str]


def as_captions(captions: Any, samples: int) -> list[list[Words]]:
    """Each sample's sentences, without empty and missing ones. A lone string is one sentence."""
    if isinstance(captions, str | Mapping) or not isinstance(captions, Iterable):
        kind = type(captions).__name__
        raise TypeError(f"captions must be a list of sentences for each sample, not a {kind}")
    found: list[list[Words]] = []
    gaps: list[str] = []
    for row, own in enumerate(captions if columns_of(captions) is None else np.asarray(captions)):
        is_list = isinstance(own, Iterable) and not isinstance(own, str) and own is not np.ma.masked
        found.append([])
        for sentence in own if is_list else [own]:
            if isinstance(sentence, str):
                found[-1] += filter(None, [words(sentence)])
                continue
            gaps.append(f"captions must be strings, got {sentence!r} for sample {row}")
            if not is_missing(sentence):
                raise TypeError(gaps[-1])
    check_length("captions", len(found), samples, "samples")
    if not any(found):
        raise TypeError(gaps[0]) if gaps else ValueError("captions holds no word")
    return found


class Vocabulary:
    def __init__(self, known: Iterable[str]) -> None:
        self.words = list(known)
        self._numbers = {word: number for number, word in enumerate(self.words, _SPECIAL)}

    @classmethod
    def of(cls, sentences: Iterable[Words], least_count: int, most: int) -> "Vocabulary":
        counts = Counter(word for sentence in sentences for word in sentence)
        kept, wanted = [], _COVERAGE * counts.total()
        for word, count in counts.most_common(most):
            if count < least_count and wanted <= 0:
                break
            kept.append(word)
            wanted -= count
        return cls(kept)

    def __len__(self) -> int:
        return len(self.words) + _SPECIAL

    def encode(self, sentences: Iterable[Words], longest: int) -> Tensor:
        """[S, longest + 1], cut or padded. The last column is END."""
        rows = [[self._numbers.get(word, RARE) for word in own[:longest]] for own in sentences]
        return torch.tensor([row + [END] * (longest + 1 - len(row)) for row in rows])

    def decode(self, tokens: Tensor) -> list[str]:
        rows = ([self.words[n - _SPECIAL] for n in row if n != END] for row in tokens.tolist())
        return [" ".join(row) for row in rows]


def word_mask(tokens: Tensor) -> Tensor:
    """Marks each sentence's words, and its first END."""
    return torch.arange(tokens.shape[1], device=tokens.device) <= (tokens != END).sum(1)[:, None]


def trimmed(tokens: Tensor) -> Tensor:
    return tokens[:, : int((tokens != END).sum(1).max()) + 1]


def by_length(function: Callable[..., Tensor], tokens: Tensor, *others: Tensor) -> Tensor:
    """Runs `function` on short and on long sentences apart. A few long ones would pad the rest."""
    order, count = (tokens != END).sum(1).argsort(stable=True), len(tokens)
    groups = [rows for rows in order.tensor_split([count // 2, 7 * count // 8]) if len(rows)]
    parts = [function(trimmed(tokens[rows]), *(t[rows] for t in others)) for rows in groups]
    return torch.cat(parts)[order.argsort()]


def for_cider(tokens: Tensor) -> Sentences:
    """END counts as a word, or CIDEr would pay for sentences that break off after "with a"."""
    tokens = tokens.cpu()
    mask = word_mask(tokens)
    return Sentences(tokens[mask].numpy(), mask.sum(1).numpy())


class Corpus(NamedTuple):
    tokens: Tensor  # [S, longest + 1], in the order of the samples
    samples: Tensor  # [S], the sample that each sentence describes

    @classmethod
    def of(
        cls, captions: Sequence[Sequence[Words]], vocabulary: Vocabulary, longest: int
    ) -> "Corpus":
        tokens = vocabulary.encode((sentence for own in captions for sentence in own), longest)
        return cls(tokens, torch.repeat_interleave(torch.tensor([*map(len, captions)])))
