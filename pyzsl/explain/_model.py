"""A trained explainer: its networks, what they read, and its saved form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyzsl._checks import choice, integer, number
from pyzsl._core import (
    Classes,
    FeatureSpace,
    ModelState,
    Name,
    as_seed,
    plain_torch,
    sample_encoders,
    storage,
)
from pyzsl._runtime.progress import track
from pyzsl.explain import _classifier
from pyzsl.explain._classifier import Classifier, ZeroShotClassifier
from pyzsl.explain._decoding import beam, greedy, sampled
from pyzsl.explain._networks import SentenceGenerator
from pyzsl.explain._search import Guide, Searcher
from pyzsl.explain._text import Vocabulary
from pyzsl.metrics.gzsl import Array
from pyzsl.zeroshot import Predictor

DECODINGS = ("search", "greedy", "beam", "sample")
# Sentences, or beginnings in a beam, that are decoded together.
_BATCH = 512


class Scaler(NamedTuple):
    """Centres an input, and gives it a mean square of 1. It keeps only the leading columns."""

    mean: Tensor
    divisor: Tensor

    @classmethod
    def of(cls, values: Tensor, *, by_column: bool = False) -> "Scaler":
        mean = values.mean(0)
        if not values.numel():
            return cls(mean, mean.clone())
        divisor = sample_encoders.spread(values, by_column=by_column)
        size = ((values - mean) / divisor).square().mean().sqrt()
        return cls(mean, (divisor * size).where(size > 0, 1))

    def __call__(self, values: Tensor) -> Tensor:
        return (values[:, : len(self.mean)] - self.mean) / self.divisor


class Decoding(NamedTuple):
    kind: str | None = None  # "search" if the explainer can, and otherwise "greedy"
    beam_size: int = 3
    temperature: float = 1.0
    seed: int = 0


def as_decoding(
    kind: str | None, beam_size: int = 3, temperature: float = 1.0, seed: int = 0
) -> Decoding:
    if kind is not None:
        choice("decoding", kind, DECODINGS)
    return Decoding(
        kind,
        integer("beam_size", beam_size, 1, 1000),
        number("temperature", temperature, 1e-3, 1e3, "from 0.001 to 1000"),
        as_seed(seed),
    )


@dataclass(frozen=True, eq=False)
class Captioner:
    """A generator with all that it reads. Only the networks leave the CPU."""

    generator: SentenceGenerator
    vocabulary: Vocabulary
    longest: int
    space: FeatureSpace
    of_points: Scaler
    classes: Classes  # whose attributes may be the learned embeddings
    of_classes: Scaler
    classifier: Classifier
    guide: Guide | None = None

    @property
    def device(self) -> torch.device:
        return self.generator.output.weight.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (len(self.space.mean),)

    @property
    def titles(self) -> Sequence[Name]:
        return self.classes.titles

    @property
    def labels(self) -> Array:
        return self.classes.labels()

    def to(self, device: torch.device) -> Self:
        self.generator.to(device)
        self.classifier.to(device)
        if self.guide is not None:
            self.guide.to(device)
        return self

    def with_classifier(self, state: ModelState[Predictor]) -> Self:
        """With another state of its zero-shot classifier."""
        own = self.classifier
        assert isinstance(own, ZeroShotClassifier)
        return replace(self, classifier=own._replace(model=own.model.with_state(state)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For format 1's pickles, which name one field otherwise."""
        vars(self).update({"classifier": state.get("labeller")} | state)

    def top(self, x: Tensor) -> Tensor:
        """[N, 2], the rows of each sample's label and its runner-up."""
        with plain_torch(self.device):
            return self.classifier.top(x, self.space)

    def _points(self, x: Tensor) -> Tensor:
        return self.of_points(self.space(x)).to(self.device)

    def _read(self, rows: Tensor | slice) -> Tensor:
        return self.of_classes(self.classes.attributes[rows]).to(self.device)

    def guide_for(self, purpose: str) -> Guide:
        if self.guide is None:
            raise ValueError(f'{purpose} needs an explainer that was trained as variant="grounded"')
        return self.guide

    def _decoded(
        self, how: Decoding, random: torch.Generator, x: Tensor, rows: Tensor
    ) -> list[str]:
        context = self.generator.context(self._points(x), self._read(rows))
        if how.kind == "beam":
            tokens = beam(self.generator, context, self.longest, how.beam_size)
        elif how.kind == "sample":
            draws = torch.rand(len(x), self.longest, generator=random, dtype=torch.float32)
            tokens = sampled(self.generator, context, draws, how.temperature)
        else:
            tokens = greedy(self.generator, context, self.longest)
        return self.vocabulary.decode(tokens)

    def _writer(self, how: Decoding) -> tuple[Callable[[Tensor, Tensor], list[str]], int]:
        """From samples and their classes to sentences, and the beginnings kept for each."""
        if how.kind == "search" or (how.kind is None and self.guide is not None):
            guide, classes = self.guide_for('decoding="search"'), self._read(slice(None))
            search = Searcher(self.generator, guide, self.vocabulary, classes, self.longest)
            width = guide.settings.search_width
            return lambda x, rows: search(self._points(x), rows.to(self.device)), width
        random = torch.Generator().manual_seed(how.seed)
        return partial(self._decoded, how, random), how.beam_size if how.kind == "beam" else 1

    def caption(self, x: Tensor, rows: Tensor, how: Decoding, progress: bool = False) -> list[str]:
        sentences = []
        with plain_torch(self.device):
            write, width = self._writer(how)
            size = max(1, _BATCH // width)
            for start in track(range(0, len(x), size), "Explaining", show=progress):
                sentences += write(x[start : start + size], rows[start : start + size])
        return sentences

    def reasons(self, x: Tensor, labels: Tensor, rivals: Tensor) -> list[list[str]]:
        """What speaks for each label against its rival, such as "has a red door"."""
        guide, found = self.guide_for("a contrast in words"), []
        with plain_torch(self.device):
            for block, own, other in zip(
                *(t.split(_BATCH) for t in (x, labels, rivals)), strict=True
            ):
                points = self._points(block)
                chances = (
                    guide.grounder.chances(points, self._read(rows), of_sample=of_sample).cpu()
                    for rows, of_sample in [(own, True), (own, False), (other, False)]
                )
                found += guide.claims.reasons(float(guide.grounder.level), *chances)
        return found

    def saved(self) -> storage.Saved:
        tensors, config = self.classes.saved()
        classifier, model = self.classifier.saved()
        guide, guidance = ({}, None) if self.guide is None else self.guide.saved()
        for name, part in [
            ("generator", self.generator.state_dict()),
            ("space", self.space.state_dict()),
            ("of_points", self.of_points._asdict()),
            ("of_classes", self.of_classes._asdict()),
            ("classifier", classifier),
            ("guide", guide),
        ]:
            tensors |= storage.prefixed(name, part)
        return tensors, config | {
            "feature_scaling": self.space.scaling,
            "longest": self.longest,
            "classifier": model or None,
            "vocabulary": self.vocabulary.words,
            "guide": guidance,
        }

    @classmethod
    def restore(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Captioner":
        weights, vocabulary = storage.take("generator", tensors), Vocabulary(config["vocabulary"])
        inputs = weights["of_sample"].shape[1], weights["of_class"].shape[1]
        widths = len(weights["of_sample"]), weights["output.weight"].shape[1]
        with torch.device("meta"):
            generator = SentenceGenerator(len(vocabulary), *inputs, *widths)
            space = FeatureSpace(config["feature_scaling"], *tensors["space.projection"].shape)
        generator.load_state_dict(weights, assign=True)
        space.load_state_dict(storage.take("space", tensors), assign=True)
        return cls(
            generator.requires_grad_(False),
            vocabulary,
            config["longest"],
            space,
            Scaler(**storage.take("of_points", tensors)),
            Classes.restore(tensors, config),
            Scaler(**storage.take("of_classes", tensors)),
            _classifier.restore(storage.take("classifier", tensors), config["classifier"]),
            config.get("guide") and Guide.restore(storage.take("guide", tensors), config["guide"]),
        )
