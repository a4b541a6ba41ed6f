"""How well sentences fit their samples, and how well they tell the classes apart."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor

from pyzsl._core import Context, Stage, plain_torch
from pyzsl._io.words import words
from pyzsl._runtime.lazy import lazy
from pyzsl.explain._config import Config
from pyzsl.explain._networks import SentenceClassifier
from pyzsl.explain._text import Corpus, Vocabulary, Words, trimmed
from pyzsl.explain._training import ROWS, Task, TrainingPipeline
from pyzsl.metrics.cider import Cider, Sentences
from pyzsl.metrics.claims import Grammar
from pyzsl.metrics.gzsl import Array
from pyzsl.metrics.meteor import meteor

_CONFIG = Config()
_NAMES = (
    *("cider", "meteor", "class_similarity", "class_rank", "class_accuracy", "linear_accuracy"),
    *("distinct", "commonest_opening", "truth", "claims", "words"),
)
_OPENING, _LINEAR_WEIGHTS = 5, 2**24

Scores = dict[str, float | None]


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

    @lazy
    def _linear(self) -> tuple[CountVectorizer, Array]:
        """A judge of another kind: naive Bayes on words and pairs of words.

        scikit-learn's own would hold a number for each caption and class.
        """
        labels = np.repeat(self._labels.numpy(), [*map(len, self._captions)])
        most = max(1, _LINEAR_WEIGHTS // (labels.max() + 1))
        counter = CountVectorizer(token_pattern=r"\S+", ngram_range=(1, 2), max_features=most)
        owners = csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
        counts = (owners @ counter.fit_transform(map(" ".join, self._flat))).toarray() + 1
        return counter, np.log(counts / counts.sum(1, keepdims=True)).T

    def _linear_accuracy(self, lines: Sequence[str]) -> float:
        (counter, weights), starts = self._linear, range(0, len(lines), ROWS)
        named = [(counter.transform(lines[s : s + ROWS]) @ weights).argmax(1) for s in starts]
        return float(np.mean(np.concatenate(named) == self._labels.numpy()))

    def _of_claims(self, sentences: Sequence[Words]) -> Scores:
        grammar = Grammar.of(self._flat)
        if not grammar.qualities:
            return {}
        verdicts = [*chain(*map(grammar.supported, sentences, self._captions))]
        truth = 100 * fmean(verdicts) if verdicts else None
        return {"truth": truth, "claims": len(verdicts) / len(sentences)}

    def _class_accuracy(self, sentences: Sequence[Words]) -> float:
        device = self._context.device
        with plain_torch(device):
            classifier, vocabulary = self._classifier
            parts = vocabulary.encode(sentences, _CONFIG.text.longest).split(ROWS)
            named = torch.cat([classifier(trimmed(p).to(device)).argmax(1).cpu() for p in parts])
        return float((named == self._labels).double().mean())

    def scores(self, sentences: Sequence[str], *, with_meteor: bool) -> Scores:
        """Those that these samples give no meaning are None."""
        said, labels = [words(sentence) for sentence in sentences], self._labels.numpy()
        numbered, lines = self._numbered(said), [" ".join(own) for own in said]
        found: Scores = dict.fromkeys(_NAMES)
        found |= self._of_claims(said) | {"words": fmean(map(len, said))}
        if with_meteor:
            references = [[" ".join(sentence) for sentence in own] for own in self._captions]
            found["meteor"] = 100 * meteor(lines, references)
        if len(lines) > 1:
            found["distinct"] = 100 * len(set(lines)) / len(lines)
            openings = Counter(tuple(own[:_OPENING]) for own in said)
            found["commonest_opening"] = 100 * max(openings.values()) / len(lines)
        if self._cider.is_degenerate:
            return found
        found["cider"] = 100 * fmean(self._cider.scores(numbered, np.arange(len(said))))
        # Where each class is one sample, nothing tells what is true of a class from the sample.
        if 1 < labels.max() + 1 < len(labels):
            similarity, rank = self._cider.by_class(numbered, labels)
            found["class_similarity"], found["class_rank"] = 100 * fmean(similarity), fmean(rank)
            found["class_accuracy"] = 100 * self._class_accuracy(said)
            found["linear_accuracy"] = 100 * self._linear_accuracy(lines)
        return found


def human_scores(
    captions: Sequence[Sequence[Words]], labels: Tensor, context: Context, *, with_meteor: bool
) -> Scores | None:
    """Of one caption of each sample, by judges that know only the others. None without others."""
    rows = [row for row, own in enumerate(captions) if len(own) > 1]
    if not rows:
        return None
    others = [[*captions[row]] for row in rows]
    # Not always the first, which may be one writer's.
    chosen = [" ".join(own.pop(row % len(own))) for row, own in enumerate(others)]
    return Judge(others, labels[rows], context).scores(chosen, with_meteor=with_meteor)
