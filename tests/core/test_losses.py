"""Each loss, against a case worked out another way."""

from math import exp, log

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from pyzsl._core import losses
from pyzsl.nn import Critic, Feedback, Generator, SemanticDecoder


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_kl_matches_torch_distributions():
    mean, log_var = torch.randn(2, 6, 4)
    expected = kl_divergence(Normal(mean, (log_var / 2).exp()), Normal(0, 1)).sum(1).mean()
    assert_close(losses.kl_to_standard_normal(mean, log_var), expected)


def test_gaussian_reconstruction_is_a_log_likelihood_less_its_best():
    generated, x = torch.randn(2, 6, 4)
    expected = (Normal(x, 0.7).log_prob(x) - Normal(generated, 0.7).log_prob(x)).sum(1).mean()
    assert_close(losses.gaussian_reconstruction(generated, x, 0.7), expected)


def test_cross_entropy_sums_features_and_takes_targets_past_one():
    logits, x = torch.tensor([[0.0, log(3)], [0.0, 0.0]]), torch.tensor([[0.3, 1.2], [0.0, 1.0]])
    expected = (3 * log(2) - 1.2 * log(3 / 4) + 0.2 * log(1 / 4)) / 2
    assert losses.bernoulli_reconstruction(logits, x).item() == pytest.approx(expected)


def test_contrastive_loss_matches_the_generator_run_class_by_class():
    generator = Generator(3, 4, 5, hidden_size=8)
    x, z, classes, labels = (
        torch.rand(6, 5),
        torch.randn(6, 3),
        torch.randn(4, 4),
        torch.arange(6) % 4,
    )
    distance = (generator(z[:, None], classes) - x[:, None]).square().sum(-1)
    found = losses.contrastive(generator, x, z, classes, labels, None, 3.0)
    assert_close(found, cross_entropy(-3 * distance, labels))


def test_unfused_contrastive_loss_counts_a_repeated_class_once():
    generated, listed = torch.tensor([[[1.0], [2.0], [1.0], [2.0]]]), torch.tensor([[7, 3, 7, 3]])
    found = losses.contrastive_unfused(generated, torch.zeros(1, 1), listed, 0.5)
    assert found.item() == pytest.approx(log(1 + exp(-1.5)))


@pytest.mark.parametrize("attributes", [0, 3])
def test_wgan_terms_and_their_gradients_match_a_second_autograd(attributes):
    critic = Critic(5, attributes, hidden_size=16)
    (real, fake), share = torch.randn(2, 7, 5), torch.rand(7, 1)
    classes = torch.randn(7, attributes) if attributes else None
    between = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between, classes).sum(), between, create_graph=True)
    gap = critic(fake, classes).mean() - critic(real, classes).mean()
    expected = gap, (slope.norm(dim=1) - 1).square().mean()
    found = losses.wasserstein(critic, real, fake, classes, share)
    assert_close(found, expected)
    weights = list(critic.parameters())
    assert_close(*(torch.autograd.grad(a + 10 * b, weights) for a, b in (found, expected)))


@pytest.mark.parametrize(("weighted", "expected"), [(False, 7 / 2), (True, (27 + 64) / 5 / 2)])
def test_cycle_loss_of_a_3_4_5_error_and_an_exact_row(weighted, expected):
    decoded = torch.tensor([[3.0, -4.0], [0.0, 0.0]], requires_grad=True)
    loss = losses.cycle_consistency(decoded, torch.zeros(2, 2), weighted=weighted)
    assert loss.item() == pytest.approx(expected)
    assert torch.autograd.grad(loss, decoded)[0].isfinite().all()


def test_feedback_joins_the_hidden_layer_and_sends_no_gradient_to_the_decoder():
    generator, decoder = Generator(3, 4, 5, hidden_size=8), SemanticDecoder(5, 4, hidden_size=8)
    z, attributes = torch.randn(6, 3), torch.randn(6, 4)
    decoded, hidden = decoder(generator(z, attributes))
    assert_close(decoded.norm(dim=1), torch.ones(6))
    term = Feedback(8)(hidden)
    first = torch.nn.functional.leaky_relu(generator.fc1(torch.cat([z, attributes], 1)), 0.2)
    again = generator(z, attributes, term)
    assert_close(again, generator.fc2(first + term).sigmoid())
    again.sum().backward()
    assert decoder.fc1.weight.grad is None


def test_a_latent_has_the_posteriors_mean_and_variance():
    z = losses.sample_latent(torch.tensor(3.0), torch.tensor(log(4)), torch.tensor([-1.0, 0.5]))
    assert z.tolist() == pytest.approx([1, 4])
