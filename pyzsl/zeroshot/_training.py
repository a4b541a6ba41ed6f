"""One training step for all methods. A recipe says which networks take turns, on which losses."""

from collections.abc import Callable

from pyzsl._core.loop import Context, Learner, Losses, Terms, means, one_cycle, run, step_count
from pyzsl._core.random import seeded
from pyzsl._runtime.device import has_bfloat16
from pyzsl.zeroshot._batches import Batch, Batches
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._objective import Objective, Phase
from pyzsl.zeroshot._preprocessing import Prepared
from pyzsl.zeroshot._recipe import Recipe

# In narrower networks, conversions cost more than bfloat16 products save.
_LEAST_MIXED_WIDTH = 1024

# Is called after each epoch, and its scores join the history.
Monitor = Callable[[GenerativeModel], dict[str, float]]


def generator_steps(recipe: Recipe, batches: int) -> int:
    """For so many batches in a pass. Feedback doubles them."""
    return step_count(recipe.epochs, batches, recipe.least_steps, recipe.most_steps, least_epochs=3)


class Trainer(Learner):
    def __init__(self, name: str, prepared: Prepared, recipe: Recipe, context: Context) -> None:
        self._recipe, self._seed = recipe, (context.seed, name)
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
        mixed = recipe.mixed_precision
        if mixed is None:
            wide = model.architecture.hidden_size >= _LEAST_MIXED_WIDTH
            mixed = wide and context.peers.agree(lambda: has_bfloat16(context.device))
        super().__init__(
            {name: network for name, network in networks.items() if network is not None},
            context,
            weight_decay=recipe.weight_decay,
            mixed=mixed,
        )
        for group in self._optimizer.param_groups:
            if group["name"] != "encoder":
                group["betas"] = recipe.beta1, 0.999
        self._numbers = self._objective.penalty_weights

        passes = 1 if recipe.feedback == "none" else 2
        self._stage = generator_steps(recipe, len(self._batches))
        self.steps, self.epoch = passes * self._stage, passes * len(self._batches)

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

    def _step(self, losses: Losses) -> None:
        """A round of decoder and critic turns, each on a new batch, then the generator's turn."""
        recipe, objective = self._recipe, self._objective
        phase, rate, names = self._plan()
        self._set_rates(lambda name: rate * getattr(recipe, f"{name}_rate"))
        rounds = recipe.critic_steps if objective.critics else 1

        def turn(names: list[str], terms: Callable[[Batch, Phase], Terms], batch: Batch) -> None:
            self._turn(names, lambda: terms(batch, phase), losses, batch.share.weight)

        with seeded(self._seed, "step", self.done):
            for number in range(self.done * rounds, (self.done + 1) * rounds):
                batch = self._batches[number]
                turn(["decoder"], objective.of_decoder, batch)
                turn(["critic"], objective.of_critics, batch)
            turn(names, objective.of_generator, batch)
        if recipe.adaptive_penalty:
            objective.adapt_penalties(means(losses))


def train(
    name: str, prepared: Prepared, recipe: Recipe, context: Context, monitor: Monitor | None = None
) -> tuple[GenerativeModel, Losses]:
    """The model, and each epoch's mean losses. Raises FloatingPointError if it diverges."""
    trainer = Trainer(name, prepared, recipe, context)
    history = run(name, trainer, monitor and (lambda: monitor(trainer.model)))
    return trainer.model.requires_grad_(False), history
