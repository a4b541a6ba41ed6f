"""The captions' common phrases, as a tree that a sentence walks down word by word."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import pad

from pyzsl.explain._text import END, RARE, Corpus, trimmed
from pyzsl.metrics.cider import ORDERS, length_factor

ROOT = 0  # the empty phrase
_MOST, _BLOCK = 16_384, 8192


def paired(first: Tensor, second: Tensor) -> Tensor:
    return first * 2**32 + second


def closed(keys: Tensor) -> Tensor:
    """Sorted keys, with a last one that stands for any other."""
    return torch.cat([keys, torch.tensor([torch.iinfo(torch.int64).max])])


def place_in(keys: Tensor, wanted: Tensor) -> Tensor:
    places = torch.searchsorted(keys, wanted.contiguous())
    return places.where(keys[places] == wanted, len(keys) - 1)


def _keys(tokens: Tensor, least: int) -> tuple[Tensor, Tensor]:
    """Of the phrases that occur so often, and how often. A key pairs a phrase with a next word."""
    keys: list[Tensor] = []
    counts, parents = [], torch.full_like(tokens, ROOT)
    for _ in range(ORDERS):
        usable = (parents >= 0) & (tokens > RARE)
        found, places, count = paired(parents, tokens)[usable].unique(True, True, True)
        kept, numbers = count >= least, torch.full_like(tokens, -1)
        numbers[usable] = (kept.cumsum(0) + sum(map(len, keys))).where(kept, -1)[places]
        parents = pad(numbers[:, :-1], (1, 0), value=-1)
        keys.append(found[kept])
        counts.append(count[kept])
    return torch.cat(keys), torch.cat(counts)


class Phrases(nn.Module):
    """Phrase i is `keys[i - 1]`. The last number stands for any phrase that is not listed."""

    keys: Tensor
    idf: Tensor  # as in CIDEr
    usual_squares: Tensor  # the mean idf² of a caption's phrases of 1, 2, 3 and 4 words
    lengths: Tensor  # the captions' median length, and one that nine in ten keep within
    edges: Tensor  # [2, words]: whether some caption starts with each word, and ends with it

    def __init__(self, keys: Tensor, edges: Tensor) -> None:
        super().__init__()
        self.register_buffer("keys", keys)
        self.register_buffer("edges", edges)
        for name, size in [("idf", len(keys) + 1), ("usual_squares", ORDERS), ("lengths", 2)]:
            self.register_buffer(name, torch.zeros(size, dtype=torch.float32))

    @property
    def unlisted(self) -> int:
        return len(self.keys)

    def extended(self, phrases: Tensor, words: Tensor) -> Tensor:
        return place_in(self.keys, paired(phrases, words)) + 1

    def ending_at(self, tokens: Tensor) -> Tensor:
        """[S, T, ORDERS]: the phrases of 1, 2, 3 and 4 words that end at each word."""
        found, parents = [], torch.full_like(tokens, ROOT)
        for _ in range(ORDERS):
            found.append(self.extended(parents, tokens))
            parents = pad(found[-1][:, :-1], (1, 0), value=self.unlisted)
        return torch.stack(found, dim=2)

    def _blocks(self, corpus: Corpus) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Of some captions at a time: their samples, lengths and phrases, and which are whole."""
        for tokens, samples in zip(*(own.split(_BLOCK) for own in corpus), strict=True):
            tokens = trimmed(tokens)
            lengths, places = (tokens != END).sum(1), torch.arange(tokens.shape[1])
            whole = (places[:, None] >= torch.arange(ORDERS)) & (places < lengths[:, None])[
                ..., None
            ]
            yield samples, lengths, self.ending_at(tokens), whole

    def _fit(self, corpus: Corpus) -> csr_array:
        captions = corpus.samples.bincount()
        shape = len(captions), len(self.idf)
        holders = means = cast(csr_array, csr_array(shape, dtype=np.float32))

        def by_sample(samples: Tensor, numbers: Tensor, values: Tensor) -> csr_array:
            listed = (values > 0) & (numbers != self.unlisted)
            cells = samples[listed.nonzero()[:, 0]].numpy(), numbers[listed].numpy()
            return csr_array((values[listed].float().numpy(), cells), shape)

        for samples, _, numbers, whole in self._blocks(corpus):
            holders = holders + by_sample(samples, numbers, whole)
        held = np.bincount(holders.indices, minlength=len(self.idf)).clip(min=1)
        self.idf.copy_(torch.from_numpy(np.log(len(captions) / held)))
        counts = torch.zeros(ORDERS, dtype=torch.int64)
        for samples, lengths, numbers, whole in self._blocks(corpus):
            weights = self.idf[numbers] * whole
            self.usual_squares += weights.square().sum((0, 1))
            counts += whole.sum((0, 1))
            shares = torch.from_numpy(length_factor(lengths.numpy(), self.lengths[0].numpy()))
            unit = weights / weights.norm(dim=1, keepdim=True).clamp(min=1e-9)
            means = means + by_sample(
                samples, numbers, unit * (shares / captions[samples])[:, None, None]
            )
        self.usual_squares /= counts.clamp(min=1)
        return means

    @classmethod
    def of(cls, corpus: Corpus, words: int) -> "tuple[Phrases, csr_array]":
        """Also gives each sample's mean caption, as CIDEr weighs its phrases."""
        tokens = trimmed(corpus.tokens)
        keys, counts = _keys(tokens, 2)
        if len(keys) > _MOST:
            keys = _keys(tokens, int(counts.topk(_MOST + 1).values[-1]) + 1)[0]
        lengths = (tokens != END).sum(1)
        ends = torch.stack([tokens[:, 0], tokens.gather(1, lengths[:, None] - 1)[:, 0]])
        phrases = cls(closed(keys), torch.zeros(2, words, dtype=torch.bool).scatter_(1, ends, True))
        phrases.lengths.copy_(torch.from_numpy(np.quantile(lengths, [0.5, 0.9], method="higher")))
        return phrases, phrases._fit(corpus)
