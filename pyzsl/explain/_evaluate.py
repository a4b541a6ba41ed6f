"""How well sentences fit their samples, and how well they tell the classes apart."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from pyzsl._core import Context, Stage, plain_torch
from pyzsl._io.words import words
from pyzsl._runtime.lazy import lazy
from pyzsl.explain._config import Config
from pyzsl.explain._model import SentenceClassifier
from pyzsl.explain._text import Corpus, Vocabulary, Words, trimmed
from pyzsl.explain._training import ROWS, Task, TrainingPipeline
from pyzsl.metrics.cider import Cider, Sentences
from pyzsl.metrics.meteor import meteor

_CONFIG = Config()
_NAMES = ("cider", "meteor", "class_similarity", "class_rank", "class_accuracy", "distinct")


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

    @lazy
    def _classifier(self) -> tuple[SentenceClassifier, Vocabulary]:
        """It learns from these captions, so it shares no weight and no sentence with the reward."""
        vocabulary = Vocabulary.of(self._flat, _CONFIG.text.least_count, _CONFIG.text.most_words)
        corpus = Corpus.of(self._captions, vocabulary, _CONFIG.text.longest)
        task = Task(torch.empty(len(self._labels), 0), self._labels, corpus, len(vocabulary))
        pipeline = TrainingPipeline(task, _CONFIG, self._context)
        return pipeline.sentence_classifier(Stage("judge", "Training the judge")), vocabulary

    def _class_accuracy(self, sentences: Sequence[Words]) -> float:
        device = self._context.device
        with plain_torch(device):
            classifier, vocabulary = self._classifier
            parts = vocabulary.encode(sentences, _CONFIG.text.longest).split(ROWS)
            named = torch.cat([classifier(trimmed(p).to(device)).argmax(1).cpu() for p in parts])
        return float((named == self._labels).double().mean())

    def scores(self, sentences: Sequence[str], *, with_meteor: bool) -> dict[str, float | None]:
        """Those that these samples give no meaning are None."""
        said, labels = [words(sentence) for sentence in sentences], self._labels.numpy()
        numbered, lines = self._numbered(said), [" ".join(own) for own in said]
        found: dict[str, float | None] = dict.fromkeys(_NAMES)
        if with_meteor:
            references = [[" ".join(sentence) for sentence in own] for own in self._captions]
            found["meteor"] = 100 * meteor(lines, references)
        if len(lines) > 1:
            found["distinct"] = 100 * len(set(lines)) / len(lines)
        if self._cider.is_degenerate:
            return found
        found["cider"] = 100 * fmean(self._cider.scores(numbered, np.arange(len(said))))
        # Where each class is one sample, nothing tells what is true of a class from the sample.
        if 1 < labels.max() + 1 < len(labels):
            similarity, rank = self._cider.by_class(numbered, labels)
            found["class_similarity"], found["class_rank"] = 100 * fmean(similarity), fmean(rank)
            found["class_accuracy"] = 100 * self._class_accuracy(said)
        return found
