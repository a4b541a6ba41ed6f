"""The one training loop. A method is a recipe: which networks take turns, on which losses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import cos, isfinite, pi
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyzsl._device import has_bfloat16
from pyzsl._progress import track
from pyzsl.zeroshot._batches import Batch, Batches
from pyzsl.zeroshot._checkpoint import Checkpoint, State
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._objective import Objective, Phase, Terms
from pyzsl.zeroshot._peers import Peers
from pyzsl.zeroshot._preprocessing import Prepared
from pyzsl.zeroshot._random import seeded
from pyzsl.zeroshot._recipe import Recipe
from pyzsl.zeroshot._storage import prefixed, take

# In narrower networks, conversions cost more than bfloat16 products save.
_LEAST_MIXED_WIDTH = 1024

Losses = dict[str, list[float]]
# Is called after each epoch, and its scores join the history.
Monitor = Callable[[GenerativeModel], dict[str, float]]


class Context(NamedTuple):
    """What the runs of one `fit` share."""

    seed: int
    device: torch.device
    peers: Peers = Peers()
    checkpoint: Checkpoint = Checkpoint()
    progress: bool = False


def step_count(recipe: Recipe, batches: int) -> int:
    """Generator steps, for so many batches in a pass. Feedback doubles them."""
    steps = max(recipe.epochs * batches, recipe.least_steps)
    return steps if recipe.most_steps is None else min(steps, max(recipe.most_steps, 3 * batches))


def one_cycle(done: float) -> float:
    """The share of the learning rate: it rises from 4% in the first tenth, then falls to 0."""
    if done < 0.1:
        return 1 - 0.48 * (1 + cos(pi * done / 0.1))
    return (1 + cos(pi * (done - 0.1) / 0.9)) / 2


def _means(losses: Losses) -> dict[str, float]:
    return {name: fmean(values) for name, values in losses.items()}


class Trainer:
    """Each step depends only on `state`, the seed and its number."""

    def __init__(self, name: str, prepared: Prepared, recipe: Recipe, context: Context) -> None:
        self._recipe, self._peers, self._seed = recipe, context.peers, (context.seed, name)
        with seeded(self._seed, "start"):
            start = context.peers.agree(lambda: GenerativeModel.starting_from(prepared, recipe))
            self.model = model = start.to(context.device)
            self._batches = Batches(prepared, model, recipe, context.peers, self._seed)
            self._objective = Objective(model, prepared, recipe, self._batches)
        networks = {
            "encoder": model.encoder,
            "generator": model.generator,
            "critic": self._objective.critics or None,
            "decoder": model.decoder,
            "feedback": model.feedback,
        }
        self._networks = nn.ModuleDict({n: net for n, net in networks.items() if net is not None})
        self._parameters = {name: list(net.parameters()) for name, net in self._networks.items()}
        groups = [
            {
                "params": own,
                "name": name,
                "betas": (0.9 if name == "encoder" else recipe.beta1, 0.999),
            }
            for name, own in self._parameters.items()
        ]
        # One optimiser serves every turn: it passes over parameters that have no gradient.
        self._optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
        mixed = recipe.mixed_precision
        if mixed is None:
            wide = model.architecture.hidden_size >= _LEAST_MIXED_WIDTH
            mixed = wide and context.peers.agree(lambda: has_bfloat16(context.device))
        self._mixed = mixed

        passes = 1 if recipe.feedback == "none" else 2
        self._stage = step_count(recipe, len(self._batches))
        self.steps, self.epoch = passes * self._stage, passes * len(self._batches)
        self.done = 0
        self.history: Losses = defaultdict(list)
        self._losses: Losses = defaultdict(list)  # of this epoch

    def _plan(self) -> tuple[Phase, float, list[str]]:
        """This step's settings, its share of the learning rates, and who joins the generator."""
        recipe, step = self._recipe, self.done
        names, done = ["encoder", "generator"], (step + 0.5) / self.steps
        if not recipe.frozen_decoder:
            names.append("decoder")
        feeds_back = False
        if recipe.feedback != "none" and recipe.feedback_schedule == "alternate":
            feeds_back = step % self.epoch >= len(self._batches)
        elif recipe.feedback != "none":
            feeds_back, done = step >= self._stage, (step % self._stage + 0.5) / self._stage
            names = [] if feeds_back else names
        ramp = min(1, step // self.epoch / recipe.kl_ramp_epochs) if recipe.kl_ramp_epochs else 1
        phase = Phase(recipe.feedback_strength * feeds_back, recipe.kl_weight * ramp)
        rate = one_cycle(done) if recipe.one_cycle else 1
        return phase, rate, [*names, "feedback"] if phase.strength else names

    def step(self) -> None:
        """A round of decoder and critic turns, each on a new batch, then the generator's turn."""
        recipe, objective = self._recipe, self._objective
        phase, rate, names = self._plan()
        for group in self._optimizer.param_groups:
            group["lr"] = rate * getattr(recipe, f"{group['name']}_rate")
        rounds = recipe.critic_steps if objective.critics else 1
        losses: Losses = defaultdict(list)
        with seeded(self._seed, "step", self.done):
            for number in range(self.done * rounds, (self.done + 1) * rounds):
                batch = self._batches[number]
                self._turn(["decoder"], objective.of_decoder, batch, phase, losses)
                self._turn(["critic"], objective.of_critics, batch, phase, losses)
            self._turn(names, objective.of_generator, batch, phase, losses)
        means = _means(losses)
        if recipe.adaptive_penalty:
            objective.adapt_penalties(means)
        for name, mean in means.items():
            self._losses[name].append(mean)
        self.done += 1

    def _turn(
        self,
        names: Sequence[str],
        terms_of: Callable[[Batch, Phase], Terms],
        batch: Batch,
        phase: Phase,
        losses: Losses,
    ) -> None:
        parameters = [p for name in names for p in self._parameters.get(name, [])]
        if not parameters:
            return
        # Without its cache, in which a weight first cast under no_grad would lose its gradient.
        mixed = torch.autocast(
            batch.x.device.type, torch.bfloat16, self._mixed, cache_enabled=False
        )
        with torch.enable_grad():
            with mixed:
                terms = terms_of(batch, phase)
            values = torch.stack([value for _, value in terms.values()]) * batch.share.weight
            weights = torch.tensor([weight for weight, _ in terms.values()], dtype=values.dtype)
            values.backward(weights.to(values.device), inputs=parameters)
        totals = self._peers.add_up(values.detach(), parameters).tolist()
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
        for name, value in (_means(self._losses) | scores).items():
            self.history[name].append(value)
        self._losses.clear()

    def state(self) -> State:
        self.check_weights()
        tensors = prefixed("networks", self._networks.state_dict())
        for number, moments in self._optimizer.state_dict()["state"].items():
            tensors |= prefixed(f"optimizer.{number}", moments)
        notes = {"history": self.history, "losses": self._losses, "done": self.done}
        return State(tensors, notes | {"penalties": self._objective.penalty_weights})

    def restore(self, state: State) -> None:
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
        self.done, self._objective.penalty_weights = notes["done"], notes["penalties"]


def train(
    name: str, prepared: Prepared, recipe: Recipe, context: Context, monitor: Monitor | None = None
) -> tuple[GenerativeModel, Losses]:
    """The model, and each epoch's mean losses. Raises FloatingPointError if it diverges."""
    trainer, checkpoint = Trainer(name, prepared, recipe, context), context.checkpoint
    if state := checkpoint.unfinished(name):
        trainer.restore(state)
    for _ in track(range(trainer.done, trainer.steps), name, show=context.progress):
        trainer.step()
        if trainer.done % trainer.epoch == 0 or trainer.done == trainer.steps:
            trainer.end_epoch(
                context.peers.agree(lambda: monitor(trainer.model)) if monitor else {}
            )
        if checkpoint.due():
            checkpoint.keep_unfinished(name, trainer.state())
    trainer.check_weights()
    return trainer.model.requires_grad_(False), dict(trainer.history)
