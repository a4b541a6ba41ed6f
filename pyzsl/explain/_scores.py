"""How well sentences fit their samples, and how well they tell the classes apart."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from pyzsl._learning.estimator import plain_torch
from pyzsl._learning.loop import Context
from pyzsl.data._words import words
from pyzsl.explain._fit import ROWS, Stages, Task
from pyzsl.explain._networks import SentenceClassifier
from pyzsl.explain._recipe import Recipe
from pyzsl.explain._text import Corpus, Vocabulary, Words, trimmed
from pyzsl.metrics._cider import Cider, Sentences
from pyzsl.metrics._meteor import meteor

_RECIPE = Recipe()


class Judge:
    """Scores sentences against the captions of some samples, which no explainer has met."""

    def __init__(
        self, captions: Sequence[Sequence[Words]], labels: Tensor, context: Context
    ) -> None:
        self._captions, self._context = captions, context
        self._labels = labels.unique(return_inverse=True)[1]
        self._flat = [sentence for own in captions for sentence in own]
        self._numbers: dict[str, int] = {}
        self._cider = Cider(self._numbered(self._flat), np.array([*map(len, captions)]))

    def _numbered(self, sentences: Sequence[Words]) -> Sentences:
        known = self._numbers
        return Sentences.of([[known.setdefault(w, len(known)) for w in own] for own in sentences])

    @cached_property
    def _classifier(self) -> tuple[SentenceClassifier, Vocabulary]:
        """It learns from these captions, so it shares no weight and no sentence with the reward."""
        vocabulary = Vocabulary.of(self._flat, _RECIPE.least_count, _RECIPE.most_words)
        corpus = Corpus.of(self._captions, vocabulary, _RECIPE.longest)
        task = Task(torch.empty(len(self._labels), 0), self._labels, corpus, len(vocabulary))
        stages = Stages(task, _RECIPE, self._context)
        return stages.sentence_classifier("Training the judge"), vocabulary

    def _class_accuracy(self, sentences: Sequence[Words]) -> float:
        device = self._context.device
        with plain_torch(device):
            classifier, vocabulary = self._classifier
            parts = vocabulary.encode(sentences, _RECIPE.longest).split(ROWS)
            named = torch.cat([classifier(trimmed(p).to(device)).argmax(1).cpu() for p in parts])
        return float((named == self._labels).double().mean())

    def scores(self, sentences: Sequence[str], *, with_meteor: bool) -> dict[str, float | None]:
        said = [words(sentence) for sentence in sentences]
        numbered, lines = self._numbered(said), [" ".join(own) for own in said]
        similarity, rank = self._cider.by_class(numbered, self._labels.numpy())
        references = [[" ".join(sentence) for sentence in own] for own in self._captions]
        return {
            "cider": 100 * fmean(self._cider.scores(numbered, np.arange(len(said)))),
            "meteor": 100 * meteor(lines, references) if with_meteor else None,
            "class_similarity": 100 * fmean(similarity),
            "class_rank": fmean(rank),
            "class_accuracy": 100 * self._class_accuracy(said),
            "distinct": 100 * len(set(lines)) / len(lines),
        }
