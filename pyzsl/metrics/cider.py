"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015), pycocoevalcap's CIDEr, as sparse products.

A sentence's clipped match with a reference is Σ min(c, r) r idf² over their n-grams, where c and r
are its counts. min(c, r) is the number of k with k ≤ c and k ≤ r, so with a column for each k-th
occurrence of an n-gram, the match is a dot product.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from pyzsl.metrics.gzsl import Array

ORDERS, _SIGMA, SCALE = 4, 6.0, 10.0
# N-grams are 64-bit hashes. Among a million, two collide with a chance of 3e-8.
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Sentences(NamedTuple):
    """Sentences of word numbers, end to end."""

    words: Array
    lengths: Array

    @classmethod
    def of(cls, sentences: Sequence[Sequence[int]]) -> "Sentences":
        lengths = np.fromiter(map(len, sentences), np.int64)
        return cls(np.fromiter(chain.from_iterable(sentences), np.int64), lengths)


def _joined(keys: Array, numbers: Array) -> Array:
    mixed: Array = ((keys ^ (keys >> np.uint64(29))) + numbers.astype(np.uint64) + 1) * _MIX
    return mixed


class _Grams(NamedTuple):
    """Every occurrence of an n-gram."""

    sentence: Array
    order: Array  # from 0
    key: Array
    times: Array  # that this n-gram occurs in the sentence
    column: Array  # a key for the n-gram with the number of this occurrence

    @classmethod
    def of(cls, sentences: Sentences) -> "_Grams":
        words, lengths = sentences
        owner = np.repeat(np.arange(len(lengths)), lengths)
        starts, keys, parts = np.arange(len(words)), np.full(len(words), _MIX), []
        ends = lengths.cumsum()[owner]
        for order in range(ORDERS):
            fits = starts + order < ends[starts]
            starts = starts[fits]
            keys = _joined(keys[fits], words[starts + order])
            parts.append((owner[starts], np.full(len(starts), order), keys))
        sentence, orders, key = map(np.concatenate, zip(*parts, strict=True))
        pairs = _joined(key, sentence)
        by_pair = pairs.argsort()
        sentence, orders, key = sentence[by_pair], orders[by_pair], key[by_pair]
        _, firsts, counts = np.unique(pairs[by_pair], return_index=True, return_counts=True)
        occurrence = np.arange(len(key)) - firsts.repeat(counts)
        return cls(sentence, orders, key, counts.repeat(counts), _joined(key, occurrence))

    def norms(self, idf: Array) -> Array:
        """For each occurrence, the length of its sentence's tf-idf vector of that order."""
        vector = self.sentence * ORDERS + self.order
        squares: Array = np.bincount(vector, self.times * idf**2)[vector]
        return np.sqrt(np.where(squares > 0, squares, 1))


def _find(table: Array, keys: Array) -> tuple[Array, Array]:
    """Places in a sorted table, and whether each key is there."""
    places = np.searchsorted(table, keys).clip(max=len(table) - 1)
    return places, table[places] == keys


def length_factor(length: Array, other: Array) -> Array:
    """Lengths count bigrams, as in pycocoevalcap."""
    gap = np.maximum(length, 1) - np.maximum(other, 1)
    penalty: Array = SCALE / ORDERS * np.exp(-(gap**2) / (2 * _SIGMA**2))
    return penalty


class Cider:
    """Scores against `references`, of which `counts[i]` in a row describe sample i.

    The idf is over these samples. Each needs a reference, and some reference a word.
    """

    def __init__(self, references: Sentences, counts: Array) -> None:
        self._lengths, self._counts = references.lengths, counts
        self._owners = np.repeat(np.arange(len(counts)), counts)
        grams = _Grams.of(references)
        self._keys, gram = np.unique(grams.key, return_inverse=True)
        holders = csr_array((np.ones(len(gram)), (gram, self._owners[grams.sentence])))
        self._idf = np.log(len(counts) / np.diff(holders.indptr))
        self._columns, column = np.unique(grams.column, return_inverse=True)
        idf = self._idf[gram]
        self._references = csr_array(
            (grams.times * idf / grams.norms(idf), (grams.sentence, column)),
            shape=(len(self._lengths), len(self._columns)),
        )

    @property
    def is_degenerate(self) -> bool:
        """Whether all samples have the same n-grams, as one sample has. Every score is then 0."""
        return not self._idf.any()

    def _vectors(self, sentences: Sentences) -> csr_array:
        grams = _Grams.of(sentences)
        gram, known = _find(self._keys, grams.key)
        idf = np.where(known, self._idf[gram], np.log(len(self._counts)))
        column, used = _find(self._columns, grams.column)
        return csr_array(
            ((idf / grams.norms(idf))[used], (grams.sentence[used], column[used])),
            shape=(len(sentences.lengths), len(self._columns)),
        )

    def scores(self, sentences: Sentences, samples: Array) -> Array:
        """Of each sentence against the references of its sample, from 0 to 10."""
        counts = self._counts[samples]
        own = np.repeat(np.arange(len(samples)), counts)
        shift = self._counts.cumsum()[samples] - counts.cumsum()
        theirs = np.arange(len(own)) + shift[own]
        matches = self._vectors(sentences)[own].multiply(self._references[theirs]).sum(axis=1)
        weighted = matches * length_factor(sentences.lengths[own], self._lengths[theirs])
        means: Array = np.bincount(own, weighted) / counts
        return means

    def by_class(self, sentences: Sentences, labels: Array) -> tuple[Array, Array]:
        """Each sentence's score against all references of its own class, and that class's rank.

        Sentence i belongs to sample i, and `labels` run from 0 with no gaps. Ties share a rank.
        """
        vectors, classes = self._vectors(sentences), labels[self._owners]
        share, lengths = 1 / np.bincount(classes)[classes], sentences.lengths
        similarity, rank = np.empty((2, len(labels)))
        by_column = self._references.T.tocsr()
        # Sentences of one length have the same penalties, so each class's references add up.
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            weights = share * length_factor(length, self._lengths)
            means = csr_array((weights, (np.arange(len(classes)), classes)))
            used = np.unique(vectors[rows].indices)
            pooled = by_column[used] @ means
            for block in np.array_split(rows, 1 + len(rows) * means.shape[1] // 2**24):
                table = (vectors[block][:, used] @ pooled).toarray()
                own = similarity[block] = table[np.arange(len(block)), labels[block]]
                ahead, level = (table > own[:, None]).sum(1), (table == own[:, None]).sum(1)
                rank[block] = ahead + (level + 1) / 2
        return similarity, rank
