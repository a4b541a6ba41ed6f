"""Training, after Hendricks et al., ECCV 2016: https://arxiv.org/abs/1603.08507

The explainer minimises

    relevance_weight L_R - class_weight E[R_D] - cider_weight E[CIDEr]

L_R is the cross-entropy of the captions' words (section 3.1, eq. 1). R_D is the chance of the true
class, given a drawn sentence, under a frozen sentence classifier (section 3.2). The last term is
ours. A description model and that classifier are trained first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyzsl._core import (
    BatchSampler,
    Classes,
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
from pyzsl.explain import _classifier
from pyzsl.explain._classifier import Classifier, LinearClassifier, ZeroShotClassifier
from pyzsl.explain._config import Config, Variant
from pyzsl.explain._model import Captioner, Scaler, SentenceClassifier, SentenceGenerator, sampled
from pyzsl.explain._text import Corpus, Vocabulary, Words, by_length, for_cider, trimmed, word_mask
from pyzsl.metrics.cider import Cider
from pyzsl.zeroshot import GCMCF

# Sentences are sorted by length within runs of this many batches, which saves most padding.
_SORTED_BATCHES = 32
ROWS = 1024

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
        self._classes = int(task.labels.max()) + 1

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
                weight_decay=0.01,
                mixed=mixed,
            ).run()
            return StageResult({n: t.clone() for n, t in network.state_dict().items()}, history)

        network.to(self._context.device)
        state = self._context.checkpoint.stage(stage.key, compute)
        network.load_state_dict(state.tensors)
        return state.notes

    def sentence_classifier(self, stage: Stage) -> SentenceClassifier:
        """Each stage gives another start and another order of batches."""
        task, config = self._task, self._config
        with seeded(self._context.seed, stage.key):
            sizes = config.networks.word_size, config.networks.classifier_size
            network = SentenceClassifier(task.words, self._classes, *sizes)
        epoch, batch = self._batches(stage, config.schedule.batch_size)

        def objective(step: int) -> Terms:
            tokens, samples = batch(step)
            logits = network(tokens, config.networks.classifier_dropout)
            return {"class": (1, cross_entropy(logits, task.labels[samples].to(tokens.device)))}

        epochs, rate = config.schedule.classifier_epochs, config.schedule.rate
        self._train(stage, network, objective, epoch=epoch, epochs=epochs, rate=rate)
        return network.requires_grad_(False)

    def _generator(self, sample: bool, class_size: int) -> SentenceGenerator:
        task, networks = self._task, self._config.networks
        sizes = sample * task.points.shape[1], class_size, networks.word_size, networks.hidden_size
        with seeded(self._context.seed, "generator"):
            return SentenceGenerator(task.words, *sizes)

    def _context_of(
        self, generator: SentenceGenerator, samples: Tensor, classes: ClassInput, noisy: bool = True
    ) -> Tensor:
        inputs = [self._task.points[samples], classes.values[self._task.labels[samples]]]
        if noisy:
            noises = self._config.networks.input_noise, classes.noise
            inputs = [x + own * torch.randn_like(x) for x, own in zip(inputs, noises, strict=True)]
        return generator.context(*(x.to(self._context.device) for x in inputs))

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
            context = self._context_of(generator, own, self.no_classes, noisy=False)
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


class Accuracy(NamedTuple):
    percent: float | None
    measured_on: str = "held-out samples"


class ExplainerBuilder:
    """Fits any variant on a captioned set. A class with a learned embedding needs a caption."""

    def __init__(
        self,
        x: Tensor,
        rows: Tensor,
        captions: Sequence[Sequence[Words]],
        classes: Classes,
        config: Config,
        context: Context,
    ) -> None:
        self._x, self._rows, self._captions = x, rows, captions
        self._classes, self._config, self._context = classes, config, context
        self._space, self._points = _classifier.fit_space(
            x, rows.unique(return_inverse=True)[1], config.networks.components
        )

    def classifier(self, given: Classifier | None = None) -> tuple[Classifier, Accuracy]:
        """Trains one, unless it is given."""
        x, rows, classes, context = self._x, self._rows, self._classes, self._context
        if given is not None:
            hits = given.top(x, self._space)[:, 0] == rows
            return given, Accuracy(100 * float(hits.double().mean()), "the training samples")
        if not classes.attributes.numel():
            accuracy = Accuracy(_classifier.held_out_accuracy(x, rows, context.seed))
            return LinearClassifier.nearest_mean(self._points, rows), accuracy

        def compute() -> StageResult:
            model = GCMCF(seed=context.seed, progress=context.progress, device=context.device)
            model.fit(x, rows, classes.attributes)
            return StageResult(*ZeroShotClassifier(model, torch.arange(len(classes))).saved())

        tensors, config = context.checkpoint.stage("classifier", compute)
        classifier = _classifier.restore(tensors, config)
        assert isinstance(classifier, ZeroShotClassifier)
        state = classifier.model.state_
        state = replace(state, fitted=replace(state.fitted.to(context.device), classes=classes))
        classifier = classifier._replace(model=classifier.model.with_state(state))
        if config["held_out"] and classes.seen.all():
            hit, is_seen = (tensors[f"model.held_out.{name}"] for name in ("hit", "is_seen"))
            return classifier, Accuracy(100 * float(hit[is_seen].double().mean()))
        percent = (config["held_out"] or {}).get("harmonic")
        return classifier, Accuracy(percent, "held-out samples and classes, as H")

    @lazy
    def _prepared(self) -> tuple[TrainingPipeline, Vocabulary, Scaler, Tensor]:
        """The last is the classes that have captions."""
        config, described = self._config, torch.tensor([*map(bool, self._captions)])
        sentences = (sentence for own in self._captions for sentence in own)
        vocabulary = Vocabulary.of(sentences, config.text.least_count, config.text.most_words)
        corpus = Corpus.of([*filter(None, self._captions)], vocabulary, config.text.longest)
        scaler = Scaler.of(self._points[:, : config.networks.components])
        present, labels = self._rows[described].unique(return_inverse=True)
        task = Task(scaler(self._points[described]), labels, corpus, len(vocabulary))
        return TrainingPipeline(task, config, self._context), vocabulary, scaler, present

    def captioner(self, variant: Variant, classifier: Classifier) -> tuple[Captioner, Losses]:
        (pipeline, vocabulary, of_points, present), classes = self._prepared, self._classes
        networks = self._config.networks
        learned = variant.label and (networks.embed_classes or not classes.attributes.numel())
        if learned:
            embeddings = pipeline.class_embeddings()
            classes = replace(classes, attributes=embeddings, columns=None, encoding=None)
        read = classes.attributes[:, : None if variant.label else 0]
        of_classes = Scaler.of(read, by_column=not learned)
        # With little noise, it learns each class's attributes by heart, and fails on new ones.
        noise = networks.input_noise if learned else networks.attribute_noise
        inputs = ClassInput(of_classes(read[present]), noise)
        generator, history = pipeline.generator(variant, inputs)
        parts = self._config.text.longest, self._space, of_points, classes, of_classes, classifier
        return Captioner(generator.requires_grad_(False), vocabulary, *parts), history
