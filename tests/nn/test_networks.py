"""Each network against its formula, written out from its layers."""

import pytest
import torch
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

from pyzsl.nn import Critic, Encoder, Feedback, Generator, SemanticDecoder
from tests.ops.support import normal

B, Z, A, H, D = 9, 3, 5, 16, 7
SLOPE = 0.3
SIZES = {"hidden_size": H, "negative_slope": SLOPE}
X, ATTRIBUTES = normal(B, D), normal(B, A, seed=1)


def first_layer(network, attributes):
    total = network.fc1(X)
    return leaky_relu(total if attributes is None else total + network.condition(attributes), SLOPE)


@pytest.mark.parametrize(("attributes", "bottleneck"), [(None, False), (ATTRIBUTES, True)])
def test_encoder_gives_the_two_halves_of_its_last_layer(attributes, bottleneck):
    width = 0 if attributes is None else A
    encoder = Encoder(D, Z, attribute_size=width, bottleneck=bottleneck, **SIZES)
    hidden = first_layer(encoder, attributes)
    expected = encoder.fc2(leaky_relu(encoder.bottleneck(hidden), SLOPE) if bottleneck else hidden)
    assert_close(encoder(X, attributes), (expected[:, :Z], expected[:, Z:]))


@pytest.mark.parametrize(("width", "attributes"), [(0, None), (A, ATTRIBUTES)])
def test_critic_gives_one_number_for_each_sample(width, attributes):
    critic = Critic(D, width, **SIZES)
    assert_close(critic(X, attributes), critic.fc2(first_layer(critic, attributes))[:, 0])
    with pytest.raises(ValueError, match="if, and only if, there is an attribute_size"):
        critic(X, None if width else ATTRIBUTES)


def test_generator_adds_feedback_to_its_hidden_layer():
    generator, z, feedback = Generator(Z, A, D, **SIZES), normal(B, Z), normal(B, H)
    hidden = leaky_relu(generator.fc1(torch.cat([z, ATTRIBUTES], 1)), SLOPE)
    assert_close(generator(z, ATTRIBUTES, feedback), generator.fc2(hidden + feedback).sigmoid())


def test_decoder_gives_unit_attributes_and_its_hidden_layer():
    decoder = SemanticDecoder(D, A, **SIZES)
    hidden = first_layer(decoder, None)
    raw = decoder.fc2(hidden)
    assert_close(decoder(X), (raw / raw.norm(dim=1, keepdim=True), hidden))


def test_feedback_learns_but_passes_no_gradient_back():
    feedback, hidden = Feedback(H, negative_slope=SLOPE), normal(B, H).requires_grad_()
    found = feedback(hidden)
    assert_close(found, leaky_relu(feedback.fc2(leaky_relu(feedback.fc1(hidden), SLOPE)), SLOPE))
    found.sum().backward()
    assert hidden.grad is None
    assert feedback.fc1.weight.grad.any()
