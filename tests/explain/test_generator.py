"""Decoding and REINFORCE, on a vocabulary small enough to list every sentence."""

import itertools

import pytest
import torch

from pyzsl._core import Context
from pyzsl.explain import _decoding, _networks
from pyzsl.explain._config import Config
from pyzsl.explain._networks import SentenceClassifier, SentenceGenerator
from pyzsl.explain._text import END, RARE, Corpus, Vocabulary, for_cider
from pyzsl.explain._training import (
    Task,
    TrainingPipeline,
    reinforce,
    reward_terms,
    sentence_batches,
)
from tests.tiers import every

WORDS, LONGEST = (2, 3), 3
ALL = torch.tensor(
    [
        [*words, *[END] * (LONGEST + 1 - length)]
        for length in range(1, LONGEST + 1)
        for words in itertools.product(WORDS, repeat=length)
    ]
)


@pytest.fixture
def generator():
    torch.manual_seed(0)
    network = SentenceGenerator(4, 2, 0, 3, 5)
    for parameter in network.parameters():
        parameter.data.normal_(std=0.8)
    return network


def chances(generator, context):
    return generator.log_probability(ALL, context.expand(len(ALL), -1), LONGEST)


def places(tokens):
    tokens = torch.nn.functional.pad(tokens, (0, LONGEST + 1 - tokens.shape[1]))
    matches = (tokens[:, None] == ALL).all(2)
    assert matches.any(1).all()
    return matches.int().argmax(1)


def gradient(value, generator):
    found = torch.autograd.grad(value, [*generator.parameters()], materialize_grads=True)
    return torch.cat([part.flatten() for part in found])


def test_all_sentences_have_a_total_probability_of_one(generator):
    assert chances(generator, torch.randn(1, 3)).exp().sum().item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("draws", every(2, [2, 3]))
def test_expected_reinforce_gradient_is_that_of_the_expected_reward(generator, draws):
    context, reward = torch.randn(1, 3), torch.rand(len(ALL)) + 5
    exact = gradient(-(chances(generator, context).exp() @ reward), generator)
    logs = chances(generator, context)
    outcomes = torch.cartesian_prod(*[torch.arange(len(ALL))] * draws)
    weights = logs[outcomes].sum(1).exp().detach()
    expected = sum(
        weight * reinforce(logs[drawn][None], reward[drawn][None])
        for weight, drawn in zip(weights, outcomes, strict=True)
    )
    assert exact.norm() > 0.05
    torch.testing.assert_close(gradient(expected, generator), exact, atol=2e-5, rtol=1e-3)


def test_training_step_estimates_that_gradient_and_its_baseline_removes_an_offset(generator):
    context, reward = torch.randn(1, 3), torch.rand(len(ALL))
    exact = gradient(-(chances(generator, context).exp() @ reward), generator)
    rewards = {"r": (1, lambda tokens, _: 100 + reward[places(tokens)])}
    given = (
        context.expand(10_000, -1),
        torch.zeros(10_000),
        rewards,
        Config().changed({"longest": LONGEST}),
    )
    loss = reward_terms(generator, *given)["r"][1]
    assert (gradient(loss, generator) - exact).norm() < 0.05 * exact.norm()


@torch.no_grad()
def test_sampled_sentences_come_at_their_probabilities(generator):
    context = torch.randn(1, 3)
    tokens = _decoding.sampled(generator, context.expand(20_000, -1), torch.rand(20_000, LONGEST))
    shares = places(tokens).bincount(minlength=len(ALL)) / len(tokens)
    torch.testing.assert_close(shares, chances(generator, context).exp(), atol=0.012, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("draw", [0.0, 1 - 2**-24])
def test_extreme_draws_give_no_banned_word(generator, draw):
    tokens = _decoding.sampled(generator, torch.randn(50, 3), torch.full((50, LONGEST), draw))
    assert (tokens != RARE).all()
    assert (tokens[:, 0] != END).all()


@torch.no_grad()
def test_wide_beam_finds_the_best_sentence_and_a_beam_of_one_is_greedy(generator):
    contexts = 3 * torch.randn(40, 3)
    lengths = ((ALL != END).sum(1) + 1).clamp(max=LONGEST)
    best = torch.stack([(chances(generator, own[None]) / lengths).argmax() for own in contexts])
    assert len(best.unique()) > 1
    assert torch.equal(places(_decoding.beam(generator, contexts, LONGEST, 20)), best)
    narrow = _decoding.beam(generator, contexts, 12, 1)
    assert torch.equal(narrow, _decoding.greedy(generator, contexts, 12))


@torch.no_grad()
def test_no_three_words_are_repeated(generator):
    generator.output.bias[END] = -50
    contexts = torch.randn(20, 3)
    for tokens in (
        _decoding.greedy(generator, contexts, 30),
        _decoding.beam(generator, contexts, 30, 3),
    ):
        for row in tokens:
            triples = row[row != END].unfold(0, 3, 1)
            assert len(triples.unique(dim=0)) == len(triples) > 1


def test_padding_changes_no_loss_and_no_class(generator):
    longer, context = torch.nn.functional.pad(ALL, (0, 3)), torch.randn(len(ALL), 3)
    classifier = SentenceClassifier(4, 3, 3, 5)
    torch.testing.assert_close(classifier(longer), classifier(ALL))
    torch.testing.assert_close(*(generator.relevance_loss(t, context, 0) for t in (longer, ALL)))


def test_an_epoch_holds_every_sentence_once():
    count, rows = sentence_batches(ALL, 4, seed=0)
    epochs = [torch.cat([rows[first + step] for step in range(count)]) for first in (0, count)]
    assert [sorted(own.tolist()) for own in epochs] == [list(range(len(ALL)))] * 2
    assert not torch.equal(*epochs)


def test_rare_words_go_only_when_the_rest_covers_the_text():
    assert Vocabulary.of([["a", "b", "a"]], 5, 100).words == ["a", "b"]
    vocabulary = Vocabulary.of([["a"] * 200 + ["b"]], 5, 100)
    tokens = vocabulary.encode([["b", "a"], ["a"] * 9], 3)
    assert tokens.tolist() == [[RARE, 2, END, END], [2, 2, 2, END]]
    assert for_cider(tokens).lengths.tolist() == [3, 4]


def test_dropout_keeps_the_mean_and_has_one_mask_for_a_sentence():
    torch.manual_seed(0)
    dropped = _networks.dropped(torch.ones(100, 3, 100), 0.75)
    assert dropped.unique().tolist() == [0, 4]
    assert dropped.mean().item() == pytest.approx(1, abs=0.06)
    assert (dropped == dropped[:, :1]).all()


@torch.no_grad()
def test_a_class_embedding_is_the_mean_state_over_words_and_not_padding(generator):
    labels, points = torch.arange(len(ALL)) % 2, torch.randn(len(ALL), 2)
    task = Task(points, labels, Corpus(ALL, torch.arange(len(ALL))), 4)
    pipeline = TrainingPipeline(task, Config(), Context(0, torch.device("cpu")))
    pipeline._description = generator
    states = [
        generator.hidden(row[None, : row.count_nonzero() + 1], generator.context(x, x[:, :0]))[0]
        for row, x in zip(ALL, points.split(1), strict=True)
    ]
    means = torch.stack([own.mean(0) for own in states])
    torch.testing.assert_close(pipeline.class_embeddings(), means.unflatten(0, (-1, 2)).mean(0))
