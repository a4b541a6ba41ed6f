"""The training loop: optimiser steps, the history, checkpoints and progress."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import cos, isfinite, pi
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyzsl._core.checkpoint import Checkpoint, StageResult
from pyzsl._core.distributed import ALONE, ProcessGroup
from pyzsl._core.random import seeded
from pyzsl._core.storage import prefixed, take
from pyzsl._runtime.progress import track

Losses = dict[str, list[float]]
# Each loss by name: its weight and its value.
Terms = dict[str, tuple[float, Tensor]]


class Context(NamedTuple):
    """What the runs of one `fit` share."""

    seed: int
    device: torch.device
    group: ProcessGroup = ALONE
    checkpoint: Checkpoint = Checkpoint()
    progress: bool = False


class Stage(NamedTuple):
    """One training run of a `fit`."""

    key: str  # seeds its random numbers, and names it in a checkpoint
    title: str  # of its progress bar


def one_cycle(done: float) -> float:
    """The share of the learning rate: it rises from 4% in the first tenth, then falls to 0."""
    if done < 0.1:
        return 1 - 0.48 * (1 + cos(pi * done / 0.1))
    return (1 + cos(pi * (done - 0.1) / 0.9)) / 2


def step_count(epochs: int, epoch: int, least: int, most: int | None, least_epochs: int = 1) -> int:
    """A small training set gets more epochs, and a large one fewer. `epoch` is in steps."""
    steps = max(epochs * epoch, least)
    return steps if most is None else min(steps, max(most, least_epochs * epoch))


def means(losses: Losses) -> dict[str, float]:
    return {name: fmean(values) for name, values in losses.items()}


class Trainer:
    """Trains `networks`, each at its own peak rate, on `objective(step)`.

    A step depends only on the weights, the seed and its number, so a resumed run is the same run.
    `epoch` is in steps. A subclass whose networks take turns overrides `_step`.
    """

    def __init__(
        self,
        stage: Stage,
        networks: Mapping[str, tuple[nn.Module, float]],
        objective: Callable[[int], Terms] | None,
        context: Context,
        *,
        steps: int,
        epoch: int,
        weight_decay: float,
        mixed: bool,
    ) -> None:
        self._stage, self._objective, self._context, self._mixed = stage, objective, context, mixed
        self._networks = nn.ModuleDict({name: network for name, (network, _) in networks.items()})
        self._parameters = {name: [*net.parameters()] for name, net in self._networks.items()}
        groups = [
            {"params": self._parameters[name], "name": name, "peak": rate}
            for name, (_, rate) in networks.items()
        ]
        # One optimiser serves all networks: it passes over parameters that have no gradient.
        self._optimizer = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
        self.steps, self.epoch, self.done = steps, epoch, 0
        self.history: Losses = defaultdict(list)
        self._losses: Losses = defaultdict(list)  # of this epoch
        self._numbers: dict[str, float] = {}  # whatever else a run changes

    def run(self, monitor: Callable[[], dict[str, float]] | None = None) -> Losses:
        """Each epoch's mean losses, and `monitor`'s scores. Divergence is a FloatingPointError."""
        (key, title), (_, _, group, checkpoint, progress) = self._stage, self._context
        if state := checkpoint.unfinished(key):
            self.restore(state)
        for _ in track(range(self.done, self.steps), title, show=progress):
            self.step()
            if self.done % self.epoch == 0 or self.done == self.steps:
                self.end_epoch(group.broadcast(monitor) if monitor else {})
            if checkpoint.due():
                checkpoint.keep_unfinished(key, self.state())
        self.check_weights()
        return dict(self.history)

    def _step(self, losses: Losses) -> None:
        assert self._objective is not None
        self._set_rates(one_cycle((self.done + 0.5) / self.steps))
        with seeded(self._context.seed, self._stage.key, self.done):
            self._optimizer_step([*self._parameters], partial(self._objective, self.done), losses)

    def step(self) -> None:
        losses: Losses = defaultdict(list)
        self._step(losses)
        for name, mean in means(losses).items():
            self._losses[name].append(mean)
        self.done += 1

    def _set_rates(self, share: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = share * group["peak"]

    def _optimizer_step(
        self, names: Sequence[str], terms_of: Callable[[], Terms], losses: Losses, share: float = 1
    ) -> None:
        """Updates the networks that are named and present. `share` is this process's weight."""
        parameters = [p for name in names for p in self._parameters.get(name, [])]
        if not parameters:
            return
        device = self._context.device
        with torch.enable_grad():
            # Without its cache, in which a weight first cast under no_grad would lose its gradient.
            with torch.autocast(device.type, torch.bfloat16, self._mixed, cache_enabled=False):
                terms = terms_of()
            values = torch.stack([value for _, value in terms.values()]) * share
            weights = torch.tensor([weight for weight, _ in terms.values()], dtype=values.dtype)
            values.backward(weights.to(device), inputs=parameters)
        totals = self._context.group.all_reduce(values.detach(), parameters).tolist()
        for name, total in zip(terms, totals, strict=True):
            if not isfinite(total):
                raise self._divergence(f"the {name} loss is {total}")
            losses[name].append(total)
        self._optimizer.step()
        for parameter in parameters:
            parameter.grad = None

    def _divergence(self, cause: str) -> FloatingPointError:
        return FloatingPointError(
            f"training diverged: {cause} at step {self.done + 1} of {self.steps}; "
            "lower learning rates may help"
        )

    def check_weights(self) -> None:
        for name, parameters in self._parameters.items():
            if not all(parameter.isfinite().all() for parameter in parameters):
                raise self._divergence(f"the {name}'s weights are not finite")

    def end_epoch(self, scores: dict[str, float]) -> None:
        for name, value in (means(self._losses) | scores).items():
            self.history[name].append(value)
        self._losses.clear()

    def state(self) -> StageResult:
        self.check_weights()
        tensors = prefixed("networks", self._networks.state_dict())
        for number, moments in self._optimizer.state_dict()["state"].items():
            tensors |= prefixed(f"optimizer.{number}", moments)
        notes = {"history": self.history, "losses": self._losses, "done": self.done}
        return StageResult(tensors, notes | {"numbers": self._numbers})

    def restore(self, state: StageResult) -> None:
        tensors, notes = dict(state.tensors), state.notes
        self._networks.load_state_dict(take("networks", tensors))
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in take("optimizer", tensors).items():
            number, _, name = key.partition(".")
            moments[int(number)][name] = tensor
        saved: dict[str, Any] = self._optimizer.state_dict() | {"state": moments}
        self._optimizer.load_state_dict(saved)
        self.history.update(notes["history"])
        self._losses.update(notes["losses"])
        self._numbers.update(notes["numbers"])
        self.done = notes["done"]
