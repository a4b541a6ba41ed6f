from math import log, nan

import pytest
import torch
from torch.testing import assert_close

from pyzsl.ops import counterfactual_distance, counterfactual_loss
from tests.ops.compare import assert_identical, check_loss
from tests.ops.reference import ACTIVATIONS
from tests.ops.support import (
    Inputs,
    integers,
    make_inputs,
    with_gradients,
    without_relu_jumps,
)


@pytest.fixture
def target(backend):
    return integers(0, 13, 7, seed=3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scale", [0.1, 1])
def test_matches_float64(backend, target, activation, scale):
    inputs = without_relu_jumps(make_inputs(), 0.3)
    check_loss(backend, inputs, target, activation=activation, negative_slope=0.3, scale=scale)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reduces_over_the_batch(backend, target, reduction):
    check_loss(backend, make_inputs(), target, reduction=reduction)


def test_takes_the_mean_by_default(backend, target):
    each = counterfactual_loss(*make_inputs(), target, reduction="none", backend=backend)
    assert_close(counterfactual_loss(*make_inputs(), target, backend=backend), each.mean())


def test_bias_is_optional(backend, target):
    check_loss(backend, make_inputs()._replace(bias=None), target)


@pytest.mark.parametrize(
    "names", [*([name] for name in Inputs._fields), ["sample_hidden", "weight"]], ids="+".join
)
def test_gives_only_the_gradients_that_are_required(backend, target, names):
    check_loss(backend, make_inputs(), target, names=names)


def test_equal_classes_give_the_log_of_their_count_at_any_distance(backend, target):
    inputs = make_inputs()
    inputs = inputs._replace(x=inputs.x + 1000, weight=torch.zeros_like(inputs.weight))
    losses = counterfactual_loss(*inputs, target, reduction="none", backend=backend)
    assert_close(losses, torch.full((7,), log(13)), rtol=1e-6, atol=0)


def test_certain_answer_has_no_loss_and_no_gradient(backend):
    inputs = make_inputs()
    nearest = counterfactual_distance(*inputs, backend=backend).argmin(1)
    found = with_gradients(
        lambda *a: counterfactual_loss(*a, nearest, scale=1e6, backend=backend), inputs
    )
    assert found.pop("result") == 0
    assert_identical(found, inputs.map(torch.zeros_like)._asdict())


@pytest.mark.parametrize(
    "row",
    [[4, 9, 0], [9, 0, 12], [4, 9, 4, 4], [9, 0, 9, 9], [-1, 12, -1, 0]],
    ids=["target listed", "target unlisted", "target repeated", "rival repeated", "empty slots"],
)
def test_softmax_covers_each_candidate_and_the_target_once(backend, row):
    check_loss(backend, make_inputs(), torch.full((7,), 4), candidates=torch.tensor([row] * 7))


def test_each_sample_has_its_own_candidates(backend, target):
    check_loss(backend, make_inputs(), target, candidates=integers(-1, 13, 7, 9))


@pytest.mark.parametrize("slots", [0, 3])
def test_target_without_rivals_has_no_loss_and_no_gradient(backend, target, slots):
    inputs, candidates = make_inputs(), torch.full((7, slots), -1)
    found = with_gradients(
        lambda *a: counterfactual_loss(*a, target, candidates=candidates, backend=backend), inputs
    )
    assert found.pop("result") == 0
    assert_identical(found, inputs.map(torch.zeros_like)._asdict())


@pytest.mark.parametrize("name", ["x", "sample_hidden"])
def test_nan_reaches_only_its_own_sample(backend, target, name):
    def run(inputs):
        found = with_gradients(
            lambda *a: counterfactual_loss(*a, target, reduction="none", backend=backend), inputs
        )
        return [found["result"], found["x"], found["sample_hidden"]]

    inputs = make_inputs()
    expected = run(inputs)
    for values in expected:
        values[2] = nan
    getattr(inputs, name)[2, 0] = nan
    assert_identical(run(inputs), expected)
