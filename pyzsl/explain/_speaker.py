"""A trained generator with all that it reads: everything that `explain` needs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl._core import storage
from pyzsl._core.estimator import plain_torch
from pyzsl._core.space import FeatureSpace, spread
from pyzsl._runtime.progress import track
from pyzsl.explain import _decoding, _labelling
from pyzsl.explain._labelling import Labeller
from pyzsl.explain._networks import SentenceGenerator
from pyzsl.explain._text import Vocabulary
from pyzsl.zeroshot._classes import Classes

DECODINGS = ("greedy", "beam", "sample")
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
        divisor = spread(values, by_column=by_column)
        size = ((values - mean) / divisor).square().mean().sqrt()
        return cls(mean, (divisor * size).where(size > 0, 1))

    def __call__(self, values: Tensor) -> Tensor:
        return (values[:, : len(self.mean)] - self.mean) / self.divisor


class Decoding(NamedTuple):
    kind: str = "greedy"
    beam_size: int = 3
    temperature: float = 1.0
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Speaker:
    """Only the generator and a zero-shot labeller leave the CPU."""

    generator: SentenceGenerator
    vocabulary: Vocabulary
    longest: int
    space: FeatureSpace
    of_points: Scaler
    classes: Classes  # whose attributes may be the learned embeddings
    of_classes: Scaler
    labeller: Labeller

    @property
    def device(self) -> torch.device:
        return self.generator.output.weight.device

    def top(self, x: Tensor) -> Tensor:
        """[N, 2], the rows of each sample's label and its runner-up."""
        with plain_torch(self.device):
            return self.labeller.top(x, self.space)

    def _tokens(self, x: Tensor, rows: Tensor, how: Decoding, random: torch.Generator) -> Tensor:
        inputs = self.of_points(self.space(x)), self.of_classes(self.classes.attributes[rows])
        context = self.generator.context(*(t.to(self.device) for t in inputs))
        if how.kind == "greedy":
            return _decoding.greedy(self.generator, context, self.longest)
        if how.kind == "beam":
            return _decoding.beam(self.generator, context, self.longest, how.beam_size)
        draws = torch.rand(len(x), self.longest, generator=random, dtype=torch.float32)
        return _decoding.sampled(self.generator, context, draws, how.temperature)

    def say(self, x: Tensor, rows: Tensor, how: Decoding, progress: bool = False) -> list[str]:
        size = max(1, _BATCH // how.beam_size) if how.kind == "beam" else _BATCH
        random, sentences = torch.Generator().manual_seed(how.seed), []
        with plain_torch(self.device):
            for start in track(range(0, len(x), size), "Explaining", show=progress):
                part = slice(start, start + size)
                sentences += self.vocabulary.decode(self._tokens(x[part], rows[part], how, random))
        return sentences

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        (tensors, config), (labeller, model) = (
            self.classes.state(),
            _labelling.state_of(self.labeller),
        )
        for name, part in [
            ("generator", self.generator.state_dict()),
            ("space", self.space.state_dict()),
            ("of_points", self.of_points._asdict()),
            ("of_classes", self.of_classes._asdict()),
            ("classifier", labeller),
        ]:
            tensors |= storage.prefixed(name, part)
        return tensors, config | {
            "feature_scaling": self.space.scaling,
            "longest": self.longest,
            "classifier": model,
            "vocabulary": self.vocabulary.words,
        }

    @classmethod
    def from_state(cls, tensors: dict[str, Tensor], config: dict[str, Any]) -> "Speaker":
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
            Classes.from_state(tensors, config),
            Scaler(**storage.take("of_classes", tensors)),
            _labelling.from_state(storage.take("classifier", tensors), config["classifier"]),
        )
