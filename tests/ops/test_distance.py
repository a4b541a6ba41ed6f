from math import inf, nan

import pytest
import torch

from pyzsl.ops import counterfactual_distance
from tests.ops.compare import assert_identical, check_distance
from tests.ops.reference import ACTIVATIONS
from tests.ops.support import (
    Inputs,
    integers,
    make_inputs,
    with_gradients,
    without_relu_jumps,
)


def test_matches_a_worked_example(backend):
    x, weight = torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 2.0], [0.0, -1.0]])
    sample_hidden, class_hidden = torch.tensor([[1.0, -1.0]]), torch.tensor([[0.0, -3], [2, 2]])
    distance = counterfactual_distance(
        *(x, sample_hidden, class_hidden, weight, torch.tensor([0.5, 0.0])),
        activation="identity",
        negative_slope=0.25,
        backend=backend,
    )
    # The hidden layers are (1, -1) and (3, 1), and the counterfactuals (-0.5, 1) and (5.5, -1).
    assert distance.tolist() == [[3.25, 21.25]]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("negative_slope", [0.2, 0.0, -0.5, 1.5])
def test_matches_float64(backend, activation, negative_slope):
    inputs = without_relu_jumps(make_inputs(), negative_slope)
    check_distance(backend, inputs, activation=activation, negative_slope=negative_slope)


def test_bias_is_optional(backend):
    check_distance(backend, make_inputs()._replace(bias=None))


@pytest.mark.parametrize(
    "names", [*([name] for name in Inputs._fields), ["x", "class_hidden", "bias"]], ids="+".join
)
def test_gives_only_the_gradients_that_are_required(backend, names):
    check_distance(backend, make_inputs(), names=names)


def test_gradients_at_the_kinks_are_pytorchs(backend):
    inputs = make_inputs().map(lambda tensor: (3 * tensor).round())
    inputs = inputs._replace(class_hidden=-inputs.sample_hidden)
    check_distance(backend, inputs, activation="relu", negative_slope=0.5)


def test_sigmoid_saturates_without_overflow(backend):
    inputs = make_inputs(outputs=10)
    bias = torch.tensor([-1e30, -200, -89, -80, -20, 20, 80, 89, 200, 1e30])
    check_distance(backend, inputs._replace(bias=bias))


def test_candidates_may_repeat_and_be_empty(backend):
    candidates = integers(-1, 13, 7, 20)
    candidates[2] = -1
    candidates[3] = 5
    check_distance(backend, make_inputs(), candidates=candidates)


@pytest.mark.parametrize("classes", [13, 0])
@pytest.mark.parametrize("slots", [3, 0])
def test_no_candidates_give_infinity_and_no_gradient(backend, classes, slots):
    inputs, candidates = make_inputs(classes=classes), torch.full((7, slots), -1)
    found = with_gradients(
        lambda *a: counterfactual_distance(*a, candidates=candidates, backend=backend), inputs
    )
    assert_identical(found.pop("result"), torch.full((7, slots), inf))
    assert_identical(found, inputs.map(torch.zeros_like)._asdict())


def test_empty_slot_passes_no_gradient_whatever_arrives(backend):
    candidates = torch.tensor([[3, -1, 1]] * 7)

    def gradients(arriving, unlisted):
        inputs = make_inputs()
        inputs.class_hidden[[0, -1]] = unlisted
        leaves = inputs.leaves()
        distance = counterfactual_distance(*leaves, candidates=candidates, backend=backend)
        return torch.autograd.grad(distance, leaves, torch.where(candidates < 0, arriving, 1.0))

    assert_identical(gradients(nan, nan), gradients(0.0, 0.0))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", ["x", "sample_hidden", "class_hidden"])
def test_nan_reaches_only_its_own_sample_or_class(backend, activation, name):
    inputs = make_inputs()
    expected = counterfactual_distance(*inputs, activation=activation, backend=backend)
    (expected.T if name == "class_hidden" else expected)[2] = nan
    getattr(inputs, name)[2, -1] = nan
    found = counterfactual_distance(*inputs, activation=activation, backend=backend)
    assert_identical(found, expected)
