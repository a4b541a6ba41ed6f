"""Training, after Hendricks et al., ECCV 2016: https://arxiv.org/abs/1603.08507

The explainer minimises

    relevance_weight L_R - class_weight E[R_D] - cider_weight E[CIDEr]

L_R is the cross-entropy of the captions' words (section 3.1, eq. 1). R_D is the chance of the true
class, given a drawn sentence, under a frozen sentence classifier (section 3.2). The last term is
ours. A description model and that classifier are trained first. The default variant has neither
reward: it trains a listener and a grounder, which guide its search for a sentence.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyzsl._core import (
    BatchSampler,
    Context,
    Losses,
    Stage,
    StageResult,
    Terms,
    Trainer,
    class_means,
    seeded,
    step_count,
)
from pyzsl._runtime.device import has_bfloat16
from pyzsl._runtime.lazy import lazy
from pyzsl.explain._config import Config, Variant
from pyzsl.explain._decoding import sampled
from pyzsl.explain._grounding import Grounder
from pyzsl.explain._networks import Listener, SentenceClassifier, SentenceGenerator
from pyzsl.explain._text import (
    END,
    RARE,
    Corpus,
    by_length,
    for_cider,
    trimmed,
    word_mask,
)
from pyzsl.metrics.cider import Cider

# Sentences are sorted by length within runs of this many batches, which saves most padding.
_SORTED_BATCHES = 32
ROWS = 1024
# The search exploits whatever its guides have learnt by heart, so they are held back harder.
_HIDDEN_WORDS, _GUIDE_DECAY = 0.1, 0.2

# Each reward by name: its weight, and its values for [B] drawn sentences and their samples.
Rewards = Mapping[str, tuple[float, Callable[[Tensor, Tensor], Tensor]]]


def sentence_batches(tokens: Tensor, size: int, seed: object) -> tuple[int, BatchSampler]:
    """The number of batches in an epoch, and each step's sentences."""
    lengths, count = word_mask(tokens).sum(1), ceil(len(tokens) / size)

    def shuffle() -> list[Tensor]:
        runs = torch.randperm(len(lengths)).split(_SORTED_BATCHES * size)
        order = torch.cat([rows[lengths[rows].argsort(stable=True)] for rows in runs])
        batches = order.split(size)
        return [batches[place] for place in torch.randperm(count).tolist()]

    return count, BatchSampler(seed, count, shuffle)


def reinforce(log_probability: Tensor, reward: Tensor) -> Tensor:
    """-mean(reward), with REINFORCE's gradient (section 3.2). Both are [B, draws].

    A draw's baseline is the mean of the sample's other draws, so the gradient stays unbiased.
    """
    draws = reward.shape[1]
    advantage = (reward - reward.mean(1, keepdim=True)) * draws / (draws - 1)
    return -(reward + advantage * (log_probability - log_probability.detach())).mean()


def reward_terms(
    generator: SentenceGenerator, context: Tensor, samples: Tensor, rewards: Rewards, config: Config
) -> Terms:
    """Draws sentences for each of `samples`, and rewards them."""
    context, samples = (t.repeat_interleave(config.losses.draws, dim=0) for t in (context, samples))
    with torch.no_grad():
        draws = torch.rand(len(context), config.text.longest, dtype=torch.float32)
        tokens = trimmed(sampled(generator, context, draws))
        values = {name: reward(tokens, samples) for name, (_, reward) in rewards.items()}
    log_probability = partial(generator.log_probability, longest=config.text.longest)
    chances = by_length(log_probability, tokens, context).view(-1, config.losses.draws)
    return {
        name: (weight, reinforce(chances, values[name].to(chances).view_as(chances)))
        for name, (weight, _) in rewards.items()
    }


class Task(NamedTuple):
    points: Tensor  # [N, d], with a mean square of 1
    labels: Tensor  # [N], from 0 with no gaps
    corpus: Corpus
    words: int


class ClassInput(NamedTuple):
    values: Tensor  # [C, 0] if the variant reads none
    noise: float = 0


class TrainingPipeline:
    """Trains any variant on one task. A stage that the checkpoint holds is not run again."""

    def __init__(self, task: Task, config: Config, context: Context) -> None:
        self._task, self._config, self._context = task, config, context
        self._classes, self.corpus = int(task.labels.max()) + 1, task.corpus

    def _batches(
        self, stage: Stage, size: int
    ) -> tuple[int, Callable[[int], tuple[Tensor, Tensor]]]:
        """The steps of an epoch, and each step's sentences with their samples."""
        tokens, samples = self._task.corpus
        count, rows = sentence_batches(tokens, size, (self._context.seed, stage.key))
        device = self._context.device
        return count, lambda step: (trimmed(tokens[rows[step]]).to(device), samples[rows[step]])

    def _train(
        self,
        stage: Stage,
        network: nn.Module,
        objective: Callable[[int], Terms],
        *,
        epoch: int,
        epochs: int,
        rate: float,
        weight_decay: float = 0.01,
    ) -> Losses:
        schedule, context = self._config.schedule, self._context
        if (mixed := schedule.mixed_precision) is None:
            mixed = has_bfloat16(context.device)

        def compute() -> StageResult:
            history = Trainer(
                stage,
                {"network": (network, rate)},
                objective,
                context,
                steps=step_count(epochs, epoch, schedule.least_steps, schedule.most_steps),
                epoch=epoch,
                weight_decay=weight_decay,
                mixed=mixed,
            ).run()
            return StageResult({n: t.clone() for n, t in network.state_dict().items()}, history)

        network.to(self._context.device)
        state = self._context.checkpoint.stage(stage.key, compute)
        network.load_state_dict(state.tensors)
        return state.notes

    def _learn_classes(
        self, stage: Stage, network: SentenceClassifier, epochs: int, hidden: float, decay: float
    ) -> None:
        """`hidden` is the share of the words that it is not shown."""
        task, config = self._task, self._config
        epoch, batch = self._batches(stage, config.schedule.batch_size)

        def objective(step: int) -> Terms:
            tokens, samples = batch(step)
            if hidden:
                drawn = torch.rand(tokens.shape, dtype=torch.float32).to(tokens.device)
                tokens = tokens.masked_fill((drawn < hidden) & (tokens != END), RARE)
            logits = network(tokens, config.networks.classifier_dropout)
            return {"class": (1, cross_entropy(logits, task.labels[samples].to(tokens.device)))}

        rate = config.schedule.rate
        self._train(
            stage, network, objective, epoch=epoch, epochs=epochs, rate=rate, weight_decay=decay
        )
        network.requires_grad_(False)

    @property
    def _classifier_sizes(self) -> tuple[int, int, int, int]:
        networks = self._config.networks
        return self._task.words, self._classes, networks.word_size, networks.classifier_size

    def sentence_classifier(self, stage: Stage) -> SentenceClassifier:
        """Each stage gives another start and another order of batches."""
        with seeded(self._context.seed, stage.key):
            network = SentenceClassifier(*self._classifier_sizes)
        self._learn_classes(stage, network, self._config.schedule.classifier_epochs, 0, 0.01)
        return network

    def listener(self, classes: ClassInput, rows: Tensor) -> Listener:
        """`rows` says which of all classes the task's are."""
        stage, epochs = (
            Stage("listener", "Training the listener"),
            self._config.schedule.listener_epochs,
        )
        with seeded(self._context.seed, stage.key):
            network = Listener(*self._classifier_sizes, classes.values.shape[1])
        self._learn_classes(stage, network, epochs, _HIDDEN_WORDS, _GUIDE_DECAY)
        network.fit_attributes(rows, *classes)
        return network

    def grounder(self, classes: ClassInput, phrases: csr_array, claims: csr_array) -> Grounder:
        """The last two have a row for each sample."""
        task, schedule, (seed, device, *_) = self._task, self._config.schedule, self._context
        stage, count = Stage("grounder", "Learning what is true of a sample"), len(task.points)
        sizes = self._config.networks.hidden_size, phrases.shape[1], claims.shape[1]
        with seeded(seed, stage.key):
            network = Grounder(task.points.shape[1] + classes.values.shape[1], *sizes)
        network.start_at_means(phrases, claims)
        epoch = ceil(count / (size := schedule.batch_size))
        rows = BatchSampler((seed, stage.key), epoch, lambda: torch.randperm(count).split(size))
        noises = self._config.networks.input_noise, classes.noise

        def objective(step: int) -> Terms:
            wanted = (
                torch.from_numpy(own[rows[step].numpy()].toarray()) for own in (phrases, claims)
            )
            return network.terms(
                *self._inputs(rows[step], classes, noises), *(t.to(device) for t in wanted)
            )

        epochs, rate = schedule.grounding_epochs, schedule.rate
        self._train(
            stage,
            network,
            objective,
            epoch=epoch,
            epochs=epochs,
            rate=rate,
            weight_decay=_GUIDE_DECAY,
        )
        network.requires_grad_(False)
        blocks = (self._inputs(own, classes) for own in torch.arange(count).split(ROWS))
        network.fit_scales(blocks, phrases, claims)
        return network

    def _generator(self, sample: bool, class_size: int) -> SentenceGenerator:
        task, networks = self._task, self._config.networks
        sizes = sample * task.points.shape[1], class_size, networks.word_size, networks.hidden_size
        with seeded(self._context.seed, "generator"):
            return SentenceGenerator(task.words, *sizes)

    def _inputs(
        self, samples: Tensor, classes: ClassInput, noises: tuple[float, float] | None = None
    ) -> tuple[Tensor, Tensor]:
        points, values = self._task.points[samples], classes.values[self._task.labels[samples]]
        if noises is not None:
            points = points + noises[0] * torch.randn_like(points)
            values = values + noises[1] * torch.randn_like(values)
        return points.to(self._context.device), values.to(self._context.device)

    def _context_of(
        self, generator: SentenceGenerator, samples: Tensor, classes: ClassInput
    ) -> Tensor:
        noises = self._config.networks.input_noise, classes.noise
        return generator.context(*self._inputs(samples, classes, noises))

    def _relevance(
        self, stage: Stage, generator: SentenceGenerator, classes: ClassInput, size: int
    ) -> tuple[int, Callable[[int], Terms]]:
        config, (epoch, batch) = self._config, self._batches(stage, size)

        def objective(step: int) -> Terms:
            tokens, samples = batch(step)
            context = self._context_of(generator, samples, classes)
            loss = generator.relevance_loss(tokens, context, config.networks.dropout)
            return {"relevance": (config.losses.relevance_weight, loss)}

        return epoch, objective

    def _learn_captions(
        self, stage: Stage, generator: SentenceGenerator, classes: ClassInput, epochs: int
    ) -> Losses:
        size, rate = self._config.schedule.batch_size, self._config.schedule.rate
        epoch, objective = self._relevance(stage, generator, classes, size)
        return self._train(stage, generator, objective, epoch=epoch, epochs=epochs, rate=rate)

    @property
    def no_classes(self) -> ClassInput:
        return ClassInput(torch.empty(self._classes, 0, dtype=torch.float32))

    @lazy
    def _description(self) -> SentenceGenerator:
        generator, epochs = self._generator(True, 0), self._config.schedule.description_epochs
        stage = Stage("description", "Learning to describe")
        self._learn_captions(stage, generator, self.no_classes, epochs)
        return generator

    def class_embeddings(self) -> Tensor:
        """[C, H]: the description model's mean hidden state over each class's captions."""
        generator, (tokens, samples), means = self._description, self._task.corpus, []
        for rows, own in zip(tokens.split(ROWS), samples.split(ROWS), strict=True):
            rows = trimmed(rows).to(self._context.device)
            context = generator.context(*self._inputs(own, self.no_classes))
            mask = word_mask(rows)[:, :, None]
            means.append(((generator.hidden(rows, context) * mask).sum(1) / mask.sum(1)).cpu())
        return class_means(torch.cat(means), self._task.labels[samples])

    def _rewards(self, variant: Variant) -> Rewards:
        task, config, rewards = self._task, self._config, {}
        if variant.reward and config.losses.class_weight:
            stage = Stage("sentence-classifier", "Training the sentence classifier")
            classifier = self.sentence_classifier(stage)
            lengths = word_mask(task.corpus.tokens).sum(1).float()
            usual, spread = float(lengths.mean()), max(float(lengths.std()), 1)

            def class_reward(tokens: Tensor, samples: Tensor) -> Tensor:
                labels = task.labels[samples, None].to(tokens.device)
                chance = by_length(classifier, tokens).softmax(1).gather(1, labels)[:, 0]
                # More words always tell more, so without this the sentences never end.
                excess = (word_mask(tokens).sum(1) - usual).clamp(min=0) / spread
                return chance * torch.exp(-config.losses.length_penalty * excess**2)

            rewards["discriminative"] = config.losses.class_weight, class_reward
        if config.losses.cider_weight:
            cider = Cider(for_cider(task.corpus.tokens), task.corpus.samples.bincount().numpy())

            def cider_reward(tokens: Tensor, samples: Tensor) -> Tensor:
                return torch.from_numpy(cider.scores(for_cider(tokens), samples.numpy()))

            rewards["cider"] = config.losses.cider_weight, cider_reward
        return rewards

    def generator(self, variant: Variant, classes: ClassInput) -> tuple[SentenceGenerator, Losses]:
        """Also gives the last run's history."""
        config, generator = self._config, self._generator(variant.sample, classes.values.shape[1])
        own = generator.state_dict()
        start = {n: t for n, t in self._description.state_dict().items() if t.shape == own[n].shape}
        generator.load_state_dict(start, strict=False)
        inputs = " and ".join(["samples"] * variant.sample + ["classes"] * variant.label)
        key = f"{variant.sample:d}{variant.label:d}"
        stage = Stage(f"relevance-{key}", f"Learning from {inputs}")
        history = self._learn_captions(stage, generator, classes, config.schedule.relevance_epochs)
        if not (rewards := self._rewards(variant)):
            return generator, history

        stage = Stage("-".join([*rewards, key]), f"Rewarding, from {inputs} ({', '.join(rewards)})")
        size, count = ceil(config.schedule.batch_size / config.losses.draws), len(self._task.points)
        epoch, relevance = ceil(count / size), self._relevance(stage, generator, classes, size)[1]
        rows = BatchSampler(self._context.seed, epoch, lambda: torch.randperm(count).split(size))

        def objective(step: int) -> Terms:
            context = self._context_of(generator, rows[step], classes)
            return relevance(step) | reward_terms(generator, context, rows[step], rewards, config)

        epochs, rate = config.schedule.reward_epochs, config.schedule.reward_rate
        history = self._train(stage, generator, objective, epoch=epoch, epochs=epochs, rate=rate)
        return generator, history
