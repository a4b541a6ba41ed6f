"""The LSTMs that write a sentence and that name its class, after Hendricks et al., 2016."""

from math import inf

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad

from pyzsl.explain._text import END, RARE, word_mask


def dropped(values: Tensor, rate: float) -> Tensor:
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
        first = self.first(dropped(self.embedding(previous), dropout))[0]
        both = torch.cat([first, context.to(first)[:, None].expand(-1, first.shape[1], -1)], dim=2)
        return dropped(self.second(dropped(both, dropout))[0], dropout)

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
        hidden = self.lstm(dropped(self.embedding(tokens), dropout))[0]
        pooled = (
            hidden.masked_fill(~word_mask(tokens)[:, :, None], -inf).max(1, keepdim=True).values
        )
        logits: Tensor = self.output(dropped(pooled, dropout)[:, 0])
        return logits.float()


class Listener(SentenceClassifier):
    """A sentence classifier that also names classes that had no captions, by their attributes."""

    rows: Tensor  # the class of each of its own outputs
    of_attributes: Tensor

    def __init__(
        self, words: int, classes: int, word_size: int, hidden_size: int, attributes: int
    ) -> None:
        super().__init__(words, classes, word_size, hidden_size)
        self.embedding.weight.data.mul_(0.3)
        self.register_buffer("rows", torch.arange(classes))
        sizes = attributes + 1, hidden_size + 1
        self.register_buffer("of_attributes", torch.zeros(sizes, dtype=torch.float32))

    @property
    def _own(self) -> Tensor:
        return torch.cat([self.output.weight, self.output.bias[:, None]], dim=1)

    def fit_attributes(self, rows: Tensor, attributes: Tensor, noise: float) -> None:
        """Ridge regression, which is least squares on attributes with that much noise."""
        ridge = Ridge(len(attributes) * max(noise, 0.03) ** 2)
        ridge.fit(attributes.double().numpy(), self._own.cpu().double().numpy())
        self.of_attributes.copy_(torch.from_numpy(np.vstack([ridge.coef_.T, ridge.intercept_])))
        self.rows.copy_(rows)

    def weights(self, attributes: Tensor) -> Tensor:
        """[C, H + 1], the output layer for all classes. Its last column is the bias."""
        guessed = pad(attributes, (0, 1), value=1) @ self.of_attributes
        return guessed.index_copy(0, self.rows, self._own)
