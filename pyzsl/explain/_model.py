"""The networks of Hendricks et al., the decoding of their sentences, and a trained explainer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad

from pyzsl._checks import choice, integer, number
from pyzsl._core import (
    Classes,
    FeatureSpace,
    ModelState,
    as_seed,
    plain_torch,
    sample_encoders,
    storage,
)
from pyzsl._runtime.progress import track
from pyzsl.explain import _classifier
from pyzsl.explain._classifier import Classifier, ZeroShotClassifier
from pyzsl.explain._text import END, RARE, Vocabulary, word_mask
from pyzsl.metrics.gzsl import Array
from pyzsl.zeroshot import Predictor

DECODINGS = ("greedy", "beam", "sample")
# Sentences, or beginnings in a beam, that are decoded together.
_BATCH = 512
# Gets the open sentences' log-probabilities, their words so far, and their rows.
Choose = Callable[[Tensor, Tensor, Tensor], Tensor]


def _dropped(values: Tensor, rate: float) -> Tensor:
    """Dropout of [B, T, H], with one mask for all of a sentence's words."""
    if not rate:
        return values
    kept = torch.rand(len(values), 1, values.shape[2], dtype=torch.float32) >= rate
    return values * (kept / (1 - rate)).to(values)


def _advance(lstm: nn.LSTM, inputs: Tensor, state: Tensor) -> Tensor:
    """One word. nn.LSTM would pack its weights anew for each. `state` is [B, 2, H]."""
    weights = lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0, lstm.bias_hh_l0
    return torch.stack(torch.lstm_cell(inputs, state.unbind(1), *weights), dim=1)  # type: ignore[arg-type]


class SentenceGenerator(nn.Module):
    """The first LSTM reads the previous word. The second reads its output and the context."""

    def __init__(
        self, words: int, sample_size: int, class_size: int, word_size: int, hidden_size: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, word_size)
        self.first = nn.LSTM(word_size, hidden_size, batch_first=True)
        self.second = nn.LSTM(hidden_size + word_size, hidden_size, batch_first=True)
        self.output = nn.Linear(hidden_size, words)
        # Either may have no columns. A new class input starts at 0, and so disturbs nothing.
        start = torch.randn(word_size, sample_size) / max(sample_size, 1) ** 0.5
        self.of_sample = nn.Parameter(start)
        self.of_class = nn.Parameter(torch.zeros(word_size, class_size))
        self.float()

    def context(self, points: Tensor, classes: Tensor) -> Tensor:
        """Passes over an input that this variant does not read."""
        parts = (points, self.of_sample), (classes, self.of_class)
        return torch.stack([linear(x, weight) for x, weight in parts if weight.numel()]).sum(0)

    def hidden(self, tokens: Tensor, context: Tensor, dropout: float = 0) -> Tensor:
        """[B, T, H], from which each of `tokens` is predicted."""
        previous = pad(tokens[:, :-1], (1, 0), value=END)
        first = self.first(_dropped(self.embedding(previous), dropout))[0]
        both = torch.cat([first, context.to(first)[:, None].expand(-1, first.shape[1], -1)], dim=2)
        return _dropped(self.second(_dropped(both, dropout))[0], dropout)

    def relevance_loss(self, tokens: Tensor, context: Tensor, dropout: float) -> Tensor:
        """-log p(sentence), averaged over sentences."""
        mask = word_mask(tokens)
        logits = self.output(self.hidden(tokens, context, dropout)[mask]).float()
        return cross_entropy(logits, tokens[mask], reduction="sum") / len(tokens)

    def _choices(self, hidden: Tensor, is_first: Tensor) -> Tensor:
        """The log-probabilities of decoding, which never says RARE and never says nothing."""
        logits: Tensor = self.output(hidden).float()
        banned = torch.zeros(len(logits), 2, device=logits.device, dtype=torch.float32)
        banned[:, RARE] = -inf
        banned[:, END].masked_fill_(is_first, -inf)
        logits[:, :2] += banned
        return logits.log_softmax(1)

    def log_probability(self, tokens: Tensor, context: Tensor, longest: int) -> Tensor:
        """[B], of drawing these sentences. After `longest` words, END is certain."""
        tokens = tokens[:, :longest]
        rows, places = word_mask(tokens).nonzero(as_tuple=True)
        choices = self._choices(self.hidden(tokens, context)[rows, places], places == 0)
        chosen = choices.gather(1, tokens[rows, places, None])[:, 0]
        return chosen.new_zeros(len(tokens)).index_add(0, rows, chosen)

    def step(self, word: Tensor, context: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The next word's log-probabilities, and both LSTMs' state, which is None at the start."""
        before = state
        if before is None:
            before = context.new_zeros(len(word), 4, self.first.hidden_size, dtype=torch.float32)
        first = _advance(self.first, self.embedding(word), before[:, :2])
        second = _advance(self.second, torch.cat([first[:, 0], context], dim=1), before[:, 2:])
        is_first = torch.full_like(word, state is None, dtype=torch.bool)
        return self._choices(second[:, 0], is_first), torch.cat([first, second], dim=1)


class SentenceClassifier(nn.Module):
    """Names a class from a sentence alone."""

    def __init__(self, words: int, classes: int, word_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, word_size)
        self.lstm = nn.LSTM(word_size, hidden_size, batch_first=True)
        self.output = nn.Linear(hidden_size, classes)
        self.float()

    def forward(self, tokens: Tensor, dropout: float = 0) -> Tensor:
        """[B, C] logits, from the largest value that each hidden unit takes."""
        hidden = self.lstm(_dropped(self.embedding(tokens), dropout))[0]
        pooled = (
            hidden.masked_fill(~word_mask(tokens)[:, :, None], -inf).max(1, keepdim=True).values
        )
        logits: Tensor = self.output(_dropped(pooled, dropout)[:, 0])
        return logits.float()


def _unrepeated(choices: Tensor, said: Tensor) -> Tensor:
    """Bans a word that would repeat three in a row. The likeliest words soon run in circles."""
    if said.shape[1] < 3:
        return choices
    same = (said[:, :-2] == said[:, -2:-1]) & (said[:, 1:-1] == said[:, -1:])
    bans = torch.zeros_like(same, dtype=choices.dtype).masked_fill_(same, -inf)
    return choices.scatter_add(1, said[:, 2:], bans)


def _decode(generator: SentenceGenerator, context: Tensor, longest: int, choose: Choose) -> Tensor:
    tokens = torch.full((len(context), longest + 1), END, device=context.device)
    rows, word, state = torch.arange(len(context), device=context.device), tokens[:, 0], None
    for place in range(longest):
        choices, state = generator.step(word, context[rows], state)
        word = tokens[rows, place] = choose(choices, tokens[rows, :place], rows)
        going = word != END
        rows, word, state = rows[going], word[going], state[going]
        if not len(rows):
            break
    return tokens


def greedy(generator: SentenceGenerator, context: Tensor, longest: int) -> Tensor:
    """[B, longest + 1] tokens, padded with END, as the next two give them."""

    def choose(choices: Tensor, said: Tensor, rows: Tensor) -> Tensor:
        return _unrepeated(choices, said).max(1).indices

    return _decode(generator, context, longest, choose)


def sampled(
    generator: SentenceGenerator, context: Tensor, draws: Tensor, temperature: float = 1
) -> Tensor:
    """`draws` is [B, longest], uniform in [0, 1)."""
    draws = draws.to(context.device)

    def choose(choices: Tensor, said: Tensor, rows: Tensor) -> Tensor:
        ends = (choices / temperature).softmax(1).cumsum(1)
        # The first word whose sum reaches a positive share of the total has a positive chance.
        return torch.searchsorted(ends, (1 - draws[rows, said.shape[1], None]) * ends[:, -1:])[:, 0]

    return _decode(generator, context, draws.shape[1], choose)


def beam(generator: SentenceGenerator, context: Tensor, longest: int, width: int) -> Tensor:
    """Keeps the `width` likeliest beginnings. The best has the highest log-probability per word."""
    count, device = len(context), context.device
    context, state = context.repeat_interleave(width, dim=0), None
    tokens = torch.full((count * width, longest + 1), END, device=device)
    totals = torch.full((count, width), -inf, device=device, dtype=torch.float32)
    totals[:, 0] = 0
    word, starts = tokens[:, 0], torch.arange(count, device=device)[:, None] * width
    for place in range(longest):
        choices, state = generator.step(word, context, state)
        if place:
            choices, ended = _unrepeated(choices, tokens[:, :place]), word == END
            choices.masked_fill_(ended[:, None], -inf)[:, END].masked_fill_(ended, 0)
        totals, best = (totals.view(-1, 1) + choices).view(count, -1).topk(width)
        parents = (starts + best // choices.shape[1]).flatten()
        word = (best % choices.shape[1]).masked_fill(totals == -inf, END).flatten()
        tokens, state = tokens[parents], state[parents]
        tokens[:, place] = word
        if (word == END).all():
            break
    chosen = ((tokens != END).sum(1) + 1).clamp(max=longest).view(count, width)
    return tokens[starts[:, 0] + (totals / chosen).argmax(1)]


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
    kind: str = "greedy"
    beam_size: int = 3
    temperature: float = 1.0
    seed: int = 0


def as_decoding(kind: str, beam_size: int = 3, temperature: float = 1.0, seed: int = 0) -> Decoding:
    choice("decoding", kind, DECODINGS)
    return Decoding(
        kind,
        integer("beam_size", beam_size, 1, 1000),
        number("temperature", temperature, 1e-3, 1e3, "from 0.001 to 1000"),
        as_seed(seed),
    )


@dataclass(frozen=True, eq=False)
class Captioner:
    """A generator with all that it reads. Only it and a zero-shot classifier leave the CPU."""

    generator: SentenceGenerator
    vocabulary: Vocabulary
    longest: int
    space: FeatureSpace
    of_points: Scaler
    classes: Classes  # whose attributes may be the learned embeddings
    of_classes: Scaler
    classifier: Classifier

    @property
    def device(self) -> torch.device:
        return self.generator.output.weight.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (len(self.space.mean),)

    @property
    def labels(self) -> Array:
        return self.classes.labels()

    def to(self, device: torch.device) -> Self:
        self.generator.to(device)
        self.classifier.to(device)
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

    def _tokens(self, x: Tensor, rows: Tensor, how: Decoding, random: torch.Generator) -> Tensor:
        inputs = self.of_points(self.space(x)), self.of_classes(self.classes.attributes[rows])
        context = self.generator.context(*(t.to(self.device) for t in inputs))
        if how.kind == "greedy":
            return greedy(self.generator, context, self.longest)
        if how.kind == "beam":
            return beam(self.generator, context, self.longest, how.beam_size)
        draws = torch.rand(len(x), self.longest, generator=random, dtype=torch.float32)
        return sampled(self.generator, context, draws, how.temperature)

    def caption(self, x: Tensor, rows: Tensor, how: Decoding, progress: bool = False) -> list[str]:
        size = max(1, _BATCH // how.beam_size) if how.kind == "beam" else _BATCH
        random, sentences = torch.Generator().manual_seed(how.seed), []
        with plain_torch(self.device):
            for start in track(range(0, len(x), size), "Explaining", show=progress):
                part = slice(start, start + size)
                sentences += self.vocabulary.decode(self._tokens(x[part], rows[part], how, random))
        return sentences

    def saved(self) -> storage.Saved:
        tensors, config = self.classes.saved()
        classifier, model = self.classifier.saved()
        for name, part in [
            ("generator", self.generator.state_dict()),
            ("space", self.space.state_dict()),
            ("of_points", self.of_points._asdict()),
            ("of_classes", self.of_classes._asdict()),
            ("classifier", classifier),
        ]:
            tensors |= storage.prefixed(name, part)
        return tensors, config | {
            "feature_scaling": self.space.scaling,
            "longest": self.longest,
            "classifier": model or None,
            "vocabulary": self.vocabulary.words,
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
        )
