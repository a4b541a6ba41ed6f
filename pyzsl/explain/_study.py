"""A captioned training set, on which any variant can be fitted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._core.checkpoint import State
from pyzsl._core.lazy import lazy
from pyzsl._core.loop import Context, Losses
from pyzsl.explain import _labelling
from pyzsl.explain._fit import ClassInput, Stages, Task
from pyzsl.explain._labelling import Labeller, Linear, ZeroShot
from pyzsl.explain._recipe import Recipe, Variant
from pyzsl.explain._speaker import Scaler, Speaker
from pyzsl.explain._text import Corpus, Vocabulary, Words
from pyzsl.zeroshot import GCMCF
from pyzsl.zeroshot._classes import Classes


class Accuracy(NamedTuple):
    percent: float | None
    measured_on: str


class Study:
    """If classes get learned embeddings, each needs a caption."""

    def __init__(
        self,
        x: Tensor,
        rows: Tensor,
        captions: Sequence[Sequence[Words]],
        classes: Classes,
        recipe: Recipe,
        context: Context,
    ) -> None:
        self._x, self._rows, self._captions = x, rows, captions
        self._classes, self._recipe, self._context = classes, recipe, context
        self._space, self._points = _labelling.fit_space(
            x, rows.unique(return_inverse=True)[1], recipe.components
        )

    def labeller(self, given: Labeller | None = None) -> tuple[Labeller, Accuracy]:
        """Trains one, unless it is given."""
        x, rows, classes, context = self._x, self._rows, self._classes, self._context
        if given is not None:
            hits = given.top(x, self._space)[:, 0] == rows
            return given, Accuracy(100 * float(hits.double().mean()), "the training samples")
        if not classes.attributes.numel():
            percent = _labelling.held_out_accuracy(x, rows, context.seed)
            return Linear.nearest_mean(self._points, rows), Accuracy(percent, "held-out samples")

        def compute() -> State:
            model = GCMCF(seed=context.seed, progress=context.progress, device=context.device)
            model.fit(x, rows, classes.attributes)
            tensors, config = _labelling.state_of(ZeroShot(model, torch.arange(len(classes))))
            return State(tensors, config or {})

        tensors, config = context.checkpoint.stage("Classifier", compute)
        labeller = _labelling.from_state(dict(tensors), config)
        assert isinstance(labeller, ZeroShot)
        labeller.model._change(lambda own: own._with(fitted=replace(own._trained, classes=classes)))
        labeller.move(context.device)
        if config["held_out"] and classes.seen.all():
            hit, is_seen = (tensors[f"model.held_out.{name}"] for name in ("hit", "is_seen"))
            return labeller, Accuracy(100 * float(hit[is_seen].double().mean()), "held-out samples")
        percent = (config["held_out"] or {}).get("harmonic")
        return labeller, Accuracy(percent, "held-out samples and classes, as H")

    @lazy
    def _prepared(self) -> tuple[Stages, Vocabulary, Scaler, Tensor]:
        """The last is the classes that have captions."""
        recipe, described = self._recipe, torch.tensor([*map(bool, self._captions)])
        sentences = (sentence for own in self._captions for sentence in own)
        vocabulary = Vocabulary.of(sentences, recipe.least_count, recipe.most_words)
        corpus = Corpus.of([*filter(None, self._captions)], vocabulary, recipe.longest)
        scaler = Scaler.of(self._points[:, : recipe.components])
        present, labels = self._rows[described].unique(return_inverse=True)
        task = Task(scaler(self._points[described]), labels, corpus, len(vocabulary))
        return Stages(task, recipe, self._context), vocabulary, scaler, present

    def fit(self, variant: Variant, labeller: Labeller) -> tuple[Speaker, Losses]:
        (stages, vocabulary, of_points, present), classes = self._prepared, self._classes
        learned = variant.label and (self._recipe.embed_classes or not classes.attributes.numel())
        if learned:
            classes = replace(
                classes, attributes=stages.class_embeddings(), columns=None, encoding=None
            )
        read = classes.attributes[:, : None if variant.label else 0]
        of_classes = Scaler.of(read, by_column=not learned)
        # With little noise, it learns each class's attributes by heart, and fails on new ones.
        noise = self._recipe.input_noise if learned else self._recipe.attribute_noise
        generator, history = stages.generator(variant, ClassInput(of_classes(read[present]), noise))
        parts = self._recipe.longest, self._space, of_points, classes, of_classes, labeller
        return Speaker(generator.requires_grad_(False), vocabulary, *parts), history
