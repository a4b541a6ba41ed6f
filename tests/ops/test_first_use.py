"""A back end that failed its first-use check would never run on a GPU, however right it is."""

import pytest
import torch

from pyzsl.ops import _backends, _trials
from pyzsl.ops._problem import Problem
from tests.ops import reference
from tests.ops.support import integers, make_inputs


def make_problem(dtype, listed, activation):
    candidates = integers(0, 13, 7, 5) if listed else None
    return Problem(*make_inputs(dtypes=dtype), candidates, None, activation, 0.2)


@pytest.mark.parametrize("op", ["distance", "distance_backward", "loss", "rank_counterfactuals"])
@pytest.mark.parametrize(
    ("dtype", "listed", "activation"),
    [
        (torch.float32, False, "relu"),
        (torch.bfloat16, True, "identity"),
        (torch.float16, False, "sigmoid"),
    ],
    ids=str,
)
def test_back_end_passes(backend, op, dtype, listed, activation):
    problem = make_problem(dtype, listed, activation)
    assert _trials.mismatch(op, _backends.choose(backend, problem, op), problem) is None


def test_float32_rounding_cannot_pick_a_relus_side():
    """One output on the other side would move the gradients by more than the check allows."""
    _, exact = _trials._tiny(make_problem(torch.float32, False, "relu"))
    assert reference.generate(*exact[1:5], "identity", 0.2).abs().min() > 1e-5
