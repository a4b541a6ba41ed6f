"""Trains either network."""

from math import ceil

import torch
from torch import Tensor

from pyzsl._device import has_bfloat16
from pyzsl._learning.loop import Context, Learner, Losses, one_cycle
from pyzsl._learning.random import seeded
from pyzsl.openset._network import Network

# Large images come in smaller batches, since each is redrawn several times.
_BATCH_NUMBERS = 1 << 20


class Trainer(Learner):
    def __init__(
        self, network: Network, x: Tensor, labels: Tensor, epochs: int | None, context: Context
    ) -> None:
        """`x` has been prepared. Without `epochs`, the network's schedule decides."""
        schedule, learners = network.schedule, network.learners()
        super().__init__(
            {name: part for name, (part, _) in learners.items()},
            context,
            weight_decay=schedule.weight_decay,
            mixed=network.kind == "images" and has_bfloat16(context.device),
        )
        self._network, self._x, self._labels = network, x, labels
        self._rates = {name: rate for name, (_, rate) in learners.items()}
        size = min(schedule.batch_size, max(4, _BATCH_NUMBERS // x[0].numel()))
        self.epoch = ceil(len(x) / size)
        usual = min(max(schedule.epochs * self.epoch, schedule.least_steps), schedule.most_steps)
        self.steps = max(usual, self.epoch) if epochs is None else epochs * self.epoch
        self._order: tuple[int, tuple[Tensor, ...]] = -1, ()

    def _step(self, losses: Losses) -> None:
        (epoch, place), (seed, device, *_) = divmod(self.done, self.epoch), self._context
        if epoch != self._order[0]:
            with seeded(seed, "order", epoch):
                self._order = epoch, torch.randperm(len(self._x)).tensor_split(self.epoch)
        rows, share = self._order[1][place], one_cycle((self.done + 0.5) / self.steps)
        self._set_rates(lambda name: share * self._rates[name])
        batch = self._x[rows].to(device), self._labels[rows].to(device)
        with seeded(seed, "step", self.done):
            self._turn(list(self._rates), lambda: self._network.losses(*batch), losses)
