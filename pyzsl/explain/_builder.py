"""Puts an explainer together from a captioned set: its classifier, its inputs and its networks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._core import (
    Classes,
    Context,
    Losses,
    StageResult,
)
from pyzsl._runtime.lazy import lazy
from pyzsl.explain import _classifier
from pyzsl.explain._claims import Claims
from pyzsl.explain._classifier import Classifier, LinearClassifier, ZeroShotClassifier
from pyzsl.explain._config import Config, Variant
from pyzsl.explain._model import Captioner, Scaler
from pyzsl.explain._phrases import Phrases
from pyzsl.explain._search import Guide
from pyzsl.explain._text import (
    Corpus,
    Vocabulary,
    Words,
)
from pyzsl.explain._training import ClassInput, Task, TrainingPipeline
from pyzsl.zeroshot import GCMCF


class Accuracy(NamedTuple):
    percent: float | None
    measured_on: str = "held-out samples"


class ExplainerBuilder:
    """Fits any variant on a captioned set. A class with a learned embedding needs a caption."""

    def __init__(
        self,
        x: Tensor,
        rows: Tensor,
        captions: Sequence[Sequence[Words]],
        classes: Classes,
        config: Config,
        context: Context,
    ) -> None:
        self._x, self._rows, self._captions = x, rows, captions
        self._classes, self._config, self._context = classes, config, context
        self._space, self._points = _classifier.fit_space(
            x, rows.unique(return_inverse=True)[1], config.networks.components
        )

    def classifier(self, given: Classifier | None = None) -> tuple[Classifier, Accuracy]:
        """Trains one, unless it is given."""
        x, rows, classes, context = self._x, self._rows, self._classes, self._context
        if given is not None:
            hits = given.top(x, self._space)[:, 0] == rows
            return given, Accuracy(100 * float(hits.double().mean()), "the training samples")
        if not classes.attributes.numel():
            accuracy = Accuracy(_classifier.held_out_accuracy(x, rows, context.seed))
            return LinearClassifier.nearest_mean(self._points, rows), accuracy

        def compute() -> StageResult:
            model = GCMCF(seed=context.seed, progress=context.progress, device=context.device)
            model.fit(x, rows, classes.attributes)
            return StageResult(*ZeroShotClassifier(model, torch.arange(len(classes))).saved())

        tensors, config = context.checkpoint.stage("classifier", compute)
        classifier = _classifier.restore(tensors, config)
        assert isinstance(classifier, ZeroShotClassifier)
        state = classifier.model.state_
        state = replace(state, fitted=replace(state.fitted.to(context.device), classes=classes))
        classifier = classifier._replace(model=classifier.model.with_state(state))
        if config["held_out"] and classes.seen.all():
            hit, is_seen = (tensors[f"model.held_out.{name}"] for name in ("hit", "is_seen"))
            return classifier, Accuracy(100 * float(hit[is_seen].double().mean()))
        percent = (config["held_out"] or {}).get("harmonic")
        return classifier, Accuracy(percent, "held-out samples and classes, as H")

    @lazy
    def _prepared(self) -> tuple[TrainingPipeline, Vocabulary, Scaler, Tensor]:
        """The last is the classes that have captions."""
        config, described = self._config, torch.tensor([*map(bool, self._captions)])
        sentences = (sentence for own in self._captions for sentence in own)
        vocabulary = Vocabulary.of(sentences, config.text.least_count, config.text.most_words)
        corpus = Corpus.of([*filter(None, self._captions)], vocabulary, config.text.longest)
        scaler = Scaler.of(self._points[:, : config.networks.components])
        present, labels = self._rows[described].unique(return_inverse=True)
        task = Task(scaler(self._points[described]), labels, corpus, len(vocabulary))
        return TrainingPipeline(task, config, self._context), vocabulary, scaler, present

    def captioner(self, variant: Variant, classifier: Classifier) -> tuple[Captioner, Losses]:
        (pipeline, vocabulary, of_points, present), classes = self._prepared, self._classes
        networks = self._config.networks
        learned = variant.label and (networks.embed_classes or not classes.attributes.numel())
        if learned:
            embeddings = pipeline.class_embeddings()
            classes = replace(classes, attributes=embeddings, columns=None, encoding=None)
        read = classes.attributes[:, : None if variant.label else 0]
        of_classes = Scaler.of(read, by_column=not learned)
        # With little noise, it learns each class's attributes by heart, and fails on new ones.
        noise = networks.input_noise if learned else networks.attribute_noise
        inputs = ClassInput(of_classes(read[present]), noise)
        generator, history = pipeline.generator(variant, inputs)
        parts = self._config.text.longest, self._space, of_points, classes, of_classes, classifier
        guide = self._guide(inputs) if variant.guided else None
        return Captioner(generator.requires_grad_(False), vocabulary, *parts, guide), history

    def _guide(self, classes: ClassInput) -> Guide:
        pipeline, vocabulary, _, present = self._prepared
        phrases, mean_captions = Phrases.of(pipeline.corpus, len(vocabulary))
        claims, made = Claims.of([*filter(None, self._captions)], vocabulary)
        networks = (
            pipeline.listener(classes, present),
            pipeline.grounder(classes, mean_captions, made),
        )
        return Guide(*networks, phrases, claims, self._config.search).to(self._context.device)
