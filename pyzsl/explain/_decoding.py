"""Sentences from the generator alone: its likeliest words, a beam of them, or random draws."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from pyzsl.explain._networks import SentenceGenerator
from pyzsl.explain._text import END

# Gets the open sentences' log-probabilities, their words so far, and their rows.
Choose = Callable[[Tensor, Tensor, Tensor], Tensor]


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
