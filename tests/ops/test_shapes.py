"""Shapes on both sides of each boundary in the kernels' blocking."""

from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import seed as with_seed
from hypothesis import strategies as st

from pyzsl.ops import counterfactual_distance
from tests.ops.compare import check_distance, check_gate, check_loss, check_topk_gate
from tests.ops.reference import ACTIVATIONS, HIDDEN_ACTIVATIONS, METRICS
from tests.ops.support import (
    DTYPES,
    has_kernels,
    integers,
    make_inputs,
    make_seen,
    threads,
    without_relu_jumps,
)

# With one seed, every back end gets the same examples, also those that only run on a GPU.
quick = settings(
    max_examples=30,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking a numerical failure takes minutes and explains little
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def near(*edges):
    return st.builds(int.__add__, st.sampled_from(edges), st.integers(-2, 3))


few, narrow = st.integers(1, 7), st.integers(1, 70)
wide = near(64, 128, 256, 512, 768, 1024)
# Samples, classes, hidden units and outputs. Two at most are large, to keep the reference quick.
shapes = st.one_of(
    st.tuples(few, few, wide, narrow),
    st.tuples(few, few, narrow, wide),
    st.tuples(few, few, wide, wide),
    st.tuples(near(16, 32), st.integers(20, 110), narrow, narrow),
    st.tuples(st.integers(1, 2), near(768, 2048, 3072), few, narrow),
)


def check_all(backend, inputs, slots=None, k=10, **options):
    (samples, outputs), classes = inputs.x.shape, len(inputs.class_hidden)
    if slots is not None:
        options["candidates"] = integers(-1, classes, samples, slots)
    check_distance(backend, inputs, **options)
    # Logits then spread over a few units, so that many classes have gradients.
    options["scale"] = max(outputs, 1) ** -0.5
    check_gate(backend, inputs, make_seen(classes), k=k, **options)
    if classes:
        check_loss(backend, inputs, integers(0, classes, samples, seed=3), **options)


@with_seed(0)
@quick
@given(
    shape=shapes,
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 2),
    activation=st.sampled_from(list(ACTIVATIONS)),
    options=st.just({})
    | st.fixed_dictionaries(
        {
            "hidden_activation": st.sampled_from(list(HIDDEN_ACTIVATIONS)),
            "metric": st.sampled_from(list(METRICS)),
        }
    ),
    slots=st.none() | st.integers(0, 50),
    k=st.integers(1, 12),
    count=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_any_shape_matches_float64(
    backend, shape, dtypes, activation, options, slots, k, count, seed
):
    options = options if has_kernels(backend, **options) else {}
    inputs = make_inputs(*shape, dtypes=[torch.float32] * 2 + [*dtypes, torch.float32], seed=seed)
    if activation == "relu":
        inputs = without_relu_jumps(inputs, 0.2, options.get("hidden_activation", "leaky_relu"))
    slack = max(1e-5, *(2 * torch.finfo(dtype).eps for dtype in dtypes))
    with threads(count):
        check_all(backend, inputs, slots, k, activation=activation, slack=slack, **options)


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


@pytest.mark.parametrize(
    ("shape", "count"),
    [((17, 16_001, 3, 2), 1), ((301, 251, 3, 2), 1), ((1, 200_003, 3, 2), 3)],
    ids=["along the classes", "along the samples", "one sample on three threads"],
)
def test_forward_waves_add_up(backend, shape, count):
    with threads(count):
        check_all(backend, make_inputs(*shape), slack=1e-5)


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


@with_seed(0)
@quick
@given(
    samples=st.integers(0, 5),
    classes=st.integers(0, 70) | near(2048, 4096, 8192),
    levels=st.sampled_from([2, 20, 2000]),
    holes=st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from([-inf, -inf, nan]))),
    dtype=st.sampled_from(DTYPES),
    k=st.integers(1, 40),
    count=st.integers(1, 3),
)
def test_any_logits_are_ranked(backend, samples, classes, levels, holes, dtype, k, count):
    logits = (integers(-levels, 0, samples, classes) / 8).to(dtype)
    for place, value in holes if logits.numel() else []:
        logits.view(-1)[place % logits.numel()] = value
    # No multiple of an eighth is near this margin, so rounding cannot decide a side.
    with threads(count):
        check_topk_gate(backend, logits, make_seen(classes), k=k, margin=0.0713)
