"""The three kinds of run: on captions, on their classes, and on the rewards of drawn sentences."""

from collections.abc import Callable, Mapping
from functools import partial
from math import ceil

import torch
from torch import Tensor, nn

from pyzsl._core.loop import Context, Learner, Losses, Terms, one_cycle, step_count
from pyzsl._core.random import Shuffled, seeded
from pyzsl._runtime.device import has_bfloat16
from pyzsl.explain._decoding import sampled
from pyzsl.explain._networks import SentenceGenerator
from pyzsl.explain._recipe import Recipe
from pyzsl.explain._text import END, by_length, trimmed

# Sentences are sorted by length within runs of this many batches, which saves most padding.
_SORTED_BATCHES = 32

# Each reward by name: its weight, and its values for [B] drawn sentences and their samples.
Rewards = Mapping[str, tuple[float, Callable[[Tensor, Tensor], Tensor]]]


def sentence_batches(tokens: Tensor, size: int, seed: object) -> tuple[int, Shuffled]:
    """The number of batches in an epoch, and each step's sentences."""
    lengths, count = (tokens != END).sum(1), ceil(len(tokens) / size)

    def deal() -> list[Tensor]:
        runs = torch.randperm(len(lengths)).split(_SORTED_BATCHES * size)
        order = torch.cat([rows[lengths[rows].argsort(stable=True)] for rows in runs])
        batches = order.split(size)
        return [batches[place] for place in torch.randperm(count).tolist()]

    return count, Shuffled(seed, count, deal)


def reinforce(log_probability: Tensor, reward: Tensor) -> Tensor:
    """-mean(reward), with REINFORCE's gradient. Both are [B, draws].

    A draw's baseline is the mean of the sample's other draws, so the gradient stays unbiased.
    """
    draws = reward.shape[1]
    advantage = (reward - reward.mean(1, keepdim=True)) * draws / (draws - 1)
    return -(reward + advantage * (log_probability - log_probability.detach())).mean()


def reward_terms(
    generator: SentenceGenerator, context: Tensor, samples: Tensor, rewards: Rewards, recipe: Recipe
) -> Terms:
    """Draws sentences for each of `samples`, and rewards them."""
    context, samples = (t.repeat_interleave(recipe.draws, dim=0) for t in (context, samples))
    with torch.no_grad():
        draws = torch.rand(len(context), recipe.longest, dtype=torch.float32)
        tokens = trimmed(sampled(generator, context, draws))
        values = {name: reward(tokens, samples) for name, (_, reward) in rewards.items()}
    chances = by_length(partial(generator.log_probability, longest=recipe.longest), tokens, context)
    chances = chances.view(-1, recipe.draws)
    return {
        name: (weight, reinforce(chances, values[name].to(chances).view_as(chances)))
        for name, (weight, _) in rewards.items()
    }


class Trainer(Learner):
    """Trains one network on `terms_of(step)`, for `epochs` of `epoch` steps."""

    def __init__(
        self,
        name: str,
        network: nn.Module,
        terms_of: Callable[[int], Terms],
        epoch: int,
        epochs: int,
        rate: float,
        recipe: Recipe,
        context: Context,
    ) -> None:
        mixed = recipe.mixed_precision
        if mixed is None:
            mixed = has_bfloat16(context.device)
        super().__init__({"network": network}, context, weight_decay=0.01, mixed=mixed)
        self._name, self._terms_of, self._rate = name, terms_of, rate
        self.epoch = epoch
        self.steps = step_count(epochs, epoch, recipe.least_steps, recipe.most_steps)

    def _step(self, losses: Losses) -> None:
        self._set_rates(lambda _: self._rate * one_cycle((self.done + 0.5) / self.steps))
        with seeded(self._context.seed, self._name, self.done):
            self._turn(["network"], lambda: self._terms_of(self.done), losses)
