"""Trains either network."""

from math import ceil

import torch
from torch import Tensor

from pyzsl._core.loop import Context, Learner, Losses, one_cycle, step_count
from pyzsl._core.random import Shuffled, seeded
from pyzsl._runtime.device import has_bfloat16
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
        usual = step_count(schedule.epochs, self.epoch, schedule.least_steps, schedule.most_steps)
        self.steps = usual if epochs is None else epochs * self.epoch
        self._rows = Shuffled(
            context.seed, self.epoch, lambda: torch.randperm(len(x)).tensor_split(self.epoch)
        )

    def _step(self, losses: Losses) -> None:
        seed, device, *_ = self._context
        rows, share = self._rows[self.done], one_cycle((self.done + 0.5) / self.steps)
        self._set_rates(lambda name: share * self._rates[name])
        batch = self._x[rows].to(device), self._labels[rows].to(device)
        with seeded(seed, "step", self.done):
            self._turn(list(self._rates), lambda: self._network.losses(*batch), losses)
