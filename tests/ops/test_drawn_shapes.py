"""Shapes that Hypothesis draws, on both sides of each boundary in the kernels' blocking."""

from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import seed as with_seed
from hypothesis import strategies as st

from tests.ops.compare import check_all, check_topk_gate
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


@pytest.mark.slow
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


@pytest.mark.slow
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
