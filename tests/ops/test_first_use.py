"""A back end that failed its first-use check would never run on a GPU, however right it is."""

import pytest
import torch

from pyzsl._problem import Problem
from pyzsl.ops import _backends, _torch, _trials
from tests.ops import reference
from tests.ops.support import has_kernels, integers, make_inputs


def make_problem(dtype, listed, activation, *functions):
    candidates = integers(0, 13, 7, 5) if listed else None
    return Problem(*make_inputs(dtypes=dtype), candidates, None, activation, 0.2, *functions)


@pytest.mark.parametrize("op", ["distance", "distance_backward", "loss", "rank_counterfactuals"])
@pytest.mark.parametrize(
    "kind",
    [
        (torch.float32, False, "relu"),
        (torch.bfloat16, True, "identity"),
        (torch.float16, False, "sigmoid"),
        (torch.bfloat16, True, "tanh", "silu", "cosine"),
    ],
    ids=str,
)
def test_back_end_passes(backend, op, kind):
    problem = make_problem(*kind)
    if not has_kernels(backend, metric=problem.metric):
        pytest.skip(f"{backend} declines these options")
    assert _trials.mismatch(op, _backends.choose(backend, problem, op), problem) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradient_that_is_truly_zero_is_no_mismatch(dtype):
    problem = make_problem(dtype, False, "identity", "identity", "dot")
    assert _trials.mismatch("loss", _torch, problem) is None


@pytest.mark.parametrize("hidden", ["leaky_relu", *reference.HIDDEN_ACTIVATIONS])
def test_float32_rounding_of_a_relus_side_cannot_move_the_gradients(hidden):
    """One output on the other side would move them by more than the check allows, unless x is 0."""
    tiny, exact = _trials._tiny(make_problem(torch.float32, False, "relu", hidden))
    outputs = _torch.generate(exact._replace(activation="identity"))
    assert not tiny.x[(outputs.abs() < 1e-5).any(1)].any()
    assert tiny.x.count_nonzero() > 0.9 * tiny.x.numel()
    assert torch.equal(tiny.x.double(), exact.x)
