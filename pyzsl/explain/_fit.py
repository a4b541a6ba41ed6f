"""The stages of training, from the description model to the rewarded explainer."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pyzsl._core.checkpoint import State
from pyzsl._core.lazy import lazy
from pyzsl._core.loop import Context, Losses, Terms, run
from pyzsl._core.random import Shuffled, seeded
from pyzsl._core.space import class_means
from pyzsl.explain._networks import SentenceClassifier, SentenceGenerator
from pyzsl.explain._recipe import Recipe, Variant
from pyzsl.explain._text import Corpus, by_length, for_cider, spoken, trimmed
from pyzsl.explain._training import Rewards, Trainer, reward_terms, sentence_batches
from pyzsl.metrics.cider import Cider

ROWS = 1024


class Task(NamedTuple):
    points: Tensor  # [N, d], with a mean square of 1
    labels: Tensor  # [N], from 0 with no gaps
    corpus: Corpus
    words: int


class ClassInput(NamedTuple):
    values: Tensor  # [C, 0] if the variant reads none
    noise: float = 0


class Stages:
    """Trains any variant on one task. A stage that the checkpoint holds is not run again."""

    def __init__(self, task: Task, recipe: Recipe, context: Context) -> None:
        self._task, self._recipe, self._context = task, recipe, context
        self._classes = int(task.labels.max()) + 1

    def _batches(self, name: str, size: int) -> tuple[int, Callable[[int], tuple[Tensor, Tensor]]]:
        """The steps of an epoch, and each step's sentences with their samples."""
        tokens, samples = self._task.corpus
        count, rows = sentence_batches(tokens, size, (self._context.seed, name))
        device = self._context.device
        return count, lambda step: (trimmed(tokens[rows[step]]).to(device), samples[rows[step]])

    def _train(
        self,
        name: str,
        network: nn.Module,
        terms_of: Callable[[int], Terms],
        epoch: int,
        epochs: int,
        rate: float,
    ) -> Losses:
        def compute() -> State:
            given = name, network, terms_of, epoch, epochs, rate, self._recipe, self._context
            history = run(name, Trainer(*given))
            return State({n: t.clone() for n, t in network.state_dict().items()}, history)

        network.to(self._context.device)
        state = self._context.checkpoint.stage(name, compute)
        network.load_state_dict(state.tensors)
        return state.notes

    def sentence_classifier(self, name: str) -> SentenceClassifier:
        """Each name gives another start and another order of batches."""
        task, recipe = self._task, self._recipe
        with seeded(self._context.seed, name):
            network = SentenceClassifier(
                task.words, self._classes, recipe.word_size, recipe.classifier_size
            )
        epoch, batch = self._batches(name, recipe.batch_size)

        def terms_of(step: int) -> Terms:
            tokens, samples = batch(step)
            logits = network(tokens, recipe.classifier_dropout)
            return {"class": (1, cross_entropy(logits, task.labels[samples].to(tokens.device)))}

        self._train(name, network, terms_of, epoch, recipe.classifier_epochs, recipe.rate)
        return network.requires_grad_(False)

    def _generator(self, sample: bool, class_size: int) -> SentenceGenerator:
        task, recipe = self._task, self._recipe
        sizes = sample * task.points.shape[1], class_size, recipe.word_size, recipe.hidden_size
        with seeded(self._context.seed, "generator"):
            return SentenceGenerator(task.words, *sizes)

    def _context_of(
        self, generator: SentenceGenerator, samples: Tensor, classes: ClassInput, noisy: bool = True
    ) -> Tensor:
        inputs = [self._task.points[samples], classes.values[self._task.labels[samples]]]
        if noisy:
            noises = self._recipe.input_noise, classes.noise
            inputs = [x + own * torch.randn_like(x) for x, own in zip(inputs, noises, strict=True)]
        return generator.context(*(x.to(self._context.device) for x in inputs))

    def _relevance(
        self, name: str, generator: SentenceGenerator, classes: ClassInput, size: int
    ) -> tuple[int, Callable[[int], Terms]]:
        recipe, (epoch, batch) = self._recipe, self._batches(name, size)

        def terms_of(step: int) -> Terms:
            tokens, samples = batch(step)
            context = self._context_of(generator, samples, classes)
            loss = generator.relevance_loss(tokens, context, recipe.dropout)
            return {"relevance": (recipe.relevance_weight, loss)}

        return epoch, terms_of

    def _learn_captions(
        self, name: str, generator: SentenceGenerator, classes: ClassInput, epochs: int
    ) -> Losses:
        epoch, terms_of = self._relevance(name, generator, classes, self._recipe.batch_size)
        return self._train(name, generator, terms_of, epoch, epochs, self._recipe.rate)

    @property
    def no_classes(self) -> ClassInput:
        return ClassInput(torch.empty(self._classes, 0, dtype=torch.float32))

    @lazy
    def _description(self) -> SentenceGenerator:
        generator, epochs = self._generator(True, 0), self._recipe.description_epochs
        self._learn_captions("Learning to describe", generator, self.no_classes, epochs)
        return generator

    def class_embeddings(self) -> Tensor:
        """[C, H]: the description model's mean hidden state over each class's captions."""
        generator, (tokens, samples), means = self._description, self._task.corpus, []
        for rows, own in zip(tokens.split(ROWS), samples.split(ROWS), strict=True):
            rows = trimmed(rows).to(self._context.device)
            context = self._context_of(generator, own, self.no_classes, noisy=False)
            mask = spoken(rows)[:, :, None]
            means.append(((generator.hidden(rows, context) * mask).sum(1) / mask.sum(1)).cpu())
        return class_means(torch.cat(means), self._task.labels[samples])

    def _rewards(self, variant: Variant) -> Rewards:
        task, recipe, rewards = self._task, self._recipe, {}
        if variant.reward and recipe.class_weight:
            classifier = self.sentence_classifier("Training the sentence classifier")
            lengths = spoken(task.corpus.tokens).sum(1).float()
            usual, spread = float(lengths.mean()), max(float(lengths.std()), 1)

            def class_reward(tokens: Tensor, samples: Tensor) -> Tensor:
                labels = task.labels[samples, None].to(tokens.device)
                chance = by_length(classifier, tokens).softmax(1).gather(1, labels)[:, 0]
                # More words always tell more, so without this the sentences never end.
                excess = (spoken(tokens).sum(1) - usual).clamp(min=0) / spread
                return chance * torch.exp(-recipe.length_penalty * excess**2)

            rewards["discriminative"] = recipe.class_weight, class_reward
        if recipe.cider_weight:
            cider = Cider(for_cider(task.corpus.tokens), task.corpus.samples.bincount().numpy())

            def cider_reward(tokens: Tensor, samples: Tensor) -> Tensor:
                return torch.from_numpy(cider.scores(for_cider(tokens), samples.numpy()))

            rewards["cider"] = recipe.cider_weight, cider_reward
        return rewards

    def generator(self, variant: Variant, classes: ClassInput) -> tuple[SentenceGenerator, Losses]:
        """Also gives the last run's history."""
        recipe, generator = self._recipe, self._generator(variant.sample, classes.values.shape[1])
        own = generator.state_dict()
        start = {n: t for n, t in self._description.state_dict().items() if t.shape == own[n].shape}
        generator.load_state_dict(start, strict=False)
        inputs = " and ".join(["samples"] * variant.sample + ["classes"] * variant.label)
        history = self._learn_captions(
            f"Learning from {inputs}", generator, classes, recipe.relevance_epochs
        )
        if not (rewards := self._rewards(variant)):
            return generator, history

        name = f"Rewarding, from {inputs} ({', '.join(rewards)})"
        size, count = ceil(recipe.batch_size / recipe.draws), len(self._task.points)
        epoch, relevance = ceil(count / size), self._relevance(name, generator, classes, size)[1]
        rows = Shuffled(self._context.seed, epoch, lambda: torch.randperm(count).split(size))

        def terms_of(step: int) -> Terms:
            context = self._context_of(generator, rows[step], classes)
            return relevance(step) | reward_terms(generator, context, rows[step], rewards, recipe)

        rate = recipe.reward_rate
        return generator, self._train(name, generator, terms_of, epoch, recipe.reward_epochs, rate)
