"""Shapes that take several blocks or waves, or none."""

import pytest
import torch

from pyzsl.ops import counterfactual_distance
from tests.ops.compare import check_all
from tests.ops.support import (
    make_inputs,
    threads,
)


@pytest.mark.parametrize(
    ("shape", "slots"),
    [
        pytest.param((3, 11, 1031, 263), None, id="blocks of depth and outputs"),
        pytest.param((3, 11, 263, 1031), None, id="blocks of the backward pass's depth"),
        pytest.param((37, 101, 19, 21), None, id="backward waves"),
        pytest.param((37, 50, 19, 21), 131, id="backward waves of candidates"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_add_up(backend, shape, slots, dtype):
    check_all(backend, make_inputs(*shape, dtypes=dtype), slots, slack=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "count"),
    [((17, 16_001, 3, 2), 1), ((301, 251, 3, 2), 1), ((1, 200_003, 3, 2), 3)],
    ids=["along the classes", "along the samples", "one sample on three threads"],
)
def test_forward_waves_add_up(backend, shape, count):
    with threads(count):
        check_all(backend, make_inputs(*shape), slack=1e-5)


@pytest.mark.slow
def test_sample_gradients_keep_the_terms_of_many_classes(backend):
    inputs = make_inputs(1, 1, 3, 2)
    many = inputs._replace(class_hidden=inputs.class_hidden.expand(200_000, -1))
    found = []
    for leaves in (inputs.leaves(), many.leaves()):
        counterfactual_distance(*leaves, backend=backend).mean().backward()
        found.append([leaves.x.grad, leaves.sample_hidden.grad])
    # Equal terms round the same way each time, which is the worst case for a running sum.
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)


@pytest.mark.parametrize("slots", [None, 4], ids=["dense", "candidates"])
@pytest.mark.parametrize(
    "shape",
    [(0, 5, 6, 7), (3, 0, 6, 7), (3, 5, 0, 7), (3, 5, 6, 0), (3, 5, 0, 0), (0, 0, 0, 0)],
    ids=str,
)
def test_any_axis_may_be_empty(backend, shape, slots):
    check_all(backend, make_inputs(*shape), slots, slack=1e-6)
