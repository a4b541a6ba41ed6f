"""One training step for all methods: the decoder, the critics and the generator take turns."""

from functools import partial

from pyzsl._core import Context, Losses, Stage, Trainer, means, one_cycle, seeded, step_count
from pyzsl._runtime.device import has_bfloat16
from pyzsl.zeroshot._batches import Batch, Batches
from pyzsl.zeroshot._config import Config, Schedule
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._objective import Objective, Phase, Turn
from pyzsl.zeroshot._preprocessing import Prepared

# In narrower networks, conversions cost more than bfloat16 products save.
_LEAST_MIXED_WIDTH = 1024


def generator_steps(schedule: Schedule, batches: int) -> int:
    """For so many batches in a pass. Feedback doubles them."""
    least, most = schedule.least_steps, schedule.most_steps
    return step_count(schedule.epochs, batches, least, most, least_epochs=3)


class GenerativeTrainer(Trainer):
    def __init__(self, stage: Stage, prepared: Prepared, config: Config, context: Context) -> None:
        self._config, self._seed, options = config, (context.seed, stage.key), config.optimizer
        with seeded(self._seed, "start"):
            start = context.group.broadcast(lambda: GenerativeModel.initial(prepared, config))
            self.model = model = start.to(context.device)
            self.batches = Batches(prepared, model, config, context.group, self._seed)
            self.objective = Objective(model, prepared, config, self.batches)
        networks = {
            "encoder": (model.encoder, options.encoder_rate),
            "generator": (model.generator, options.generator_rate),
            "critic": (self.objective.critics or None, options.critic_rate),
            "decoder": (model.decoder, options.decoder_rate),
            "feedback": (model.feedback, options.feedback_rate),
        }
        if (mixed := options.mixed_precision) is None:
            wide = model.architecture.hidden_size >= _LEAST_MIXED_WIDTH
            mixed = wide and context.group.broadcast(lambda: has_bfloat16(context.device))
        passes = 1 if model.feedback is None else 2
        super().__init__(
            stage,
            {name: (net, rate) for name, (net, rate) in networks.items() if net is not None},
            None,
            context,
            steps=passes * generator_steps(config.schedule, len(self.batches)),
            epoch=passes * len(self.batches),
            weight_decay=options.weight_decay,
            mixed=mixed,
        )
        for group in self._optimizer.param_groups:
            if group["name"] != "encoder":
                group["betas"] = options.beta1, 0.999
        self._numbers = self.objective.penalty_weights

    def plan(self) -> tuple[Phase, float, list[str]]:
        """This step's settings, its share of the rates, and who learns in the generator's turn."""
        config, schedule, step = self._config, self._config.schedule, self.done
        names = ["encoder", "generator"] + ["decoder"] * (not schedule.frozen_decoder)
        feeds_back, done = False, (step + 0.5) / self.steps
        if self.model.feedback is not None and schedule.feedback_schedule == "alternate":
            feeds_back = step % self.epoch >= len(self.batches)
        elif self.model.feedback is not None:
            half = self.steps // 2
            feeds_back, done = step >= half, (step % half + 0.5) / half
            names = [] if feeds_back else names
        ramp_epochs = config.losses.kl_ramp_epochs
        ramp = min(1, step // self.epoch / ramp_epochs) if ramp_epochs else 1
        phase = Phase(
            config.networks.feedback_strength * feeds_back, config.losses.kl_weight * ramp
        )
        rate = one_cycle(done) if config.optimizer.one_cycle else 1
        return phase, rate, [*names, "feedback"] if phase.strength else names

    def _step(self, losses: Losses) -> None:
        """A round of decoder and critic turns, each on a new batch, then the generator's turn."""
        phase, rate, names = self.plan()
        self._set_rates(rate)
        rounds = self._config.schedule.critic_steps if self.objective.critics else 1

        def take(turn: Turn, names: list[str], batch: Batch) -> None:
            terms = partial(self.objective, turn, batch, phase)
            self._optimizer_step(names, terms, losses, batch.shard.weight)

        with seeded(self._seed, "step", self.done):
            for number in range(self.done * rounds, (self.done + 1) * rounds):
                batch = self.batches[number]
                take("decoder", ["decoder"], batch)
                take("critic", ["critic"], batch)
            take("generator", names, batch)
        if self._config.losses.adaptive_penalty:
            self.objective.adapt_penalties(means(losses))
