import pytest
import torch
from torch import bfloat16, float16, float32

from pyzsl.ops import counterfactual_distance, counterfactual_loss, topk_gate
from tests.ops.compare import assert_identical, check_distance, check_gate, check_loss
from tests.ops.reference import ACTIVATIONS
from tests.ops.support import (
    NARROW,
    integers,
    make_inputs,
    make_seen,
    normal,
    run_everything,
    without_relu_jumps,
)

MIXTURES = {
    "bfloat16": bfloat16,
    "float16": float16,
    "bfloat16 weight": (float32, float32, float32, bfloat16, float32),
    "float16 weight": (float32, float32, float32, float16, float32),
    "float32 weight": (bfloat16, float16, bfloat16, float32, float16),
    "all three": (float16, bfloat16, float16, bfloat16, float32),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_error_and_dtypes_are_those_of_plain_pytorch(backend, mixture, activation):
    inputs = without_relu_jumps(make_inputs(dtypes=MIXTURES[mixture]))
    check_distance(backend, inputs, activation=activation)
    check_loss(backend, inputs, integers(0, 13, 7), activation=activation, scale=0.3)
    check_gate(backend, inputs, make_seen(13), activation=activation)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_sums_are_float32(backend, dtype):
    inputs = make_inputs(1, 1, 1, 1001, dtypes=dtype).map(torch.zeros_like)
    distance = counterfactual_distance(*inputs._replace(x=inputs.x + 9.5), backend=backend)
    assert distance.item() == pytest.approx(81 * 1001, rel=1e-6)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_autocast_narrows_the_product_and_nothing_else(backend, dtype):
    inputs, target, seen = make_inputs(), integers(0, 13, 7), make_seen(13)
    narrowed = inputs._replace(weight=inputs.weight.to(dtype))
    expected = run_everything(narrowed, target, seen, backend=backend)
    for name in ("distance", "loss"):
        expected[name]["weight"] = expected[name]["weight"].float()
    with torch.autocast(inputs.x.device.type, dtype):
        assert_identical(run_everything(inputs, target, seen, backend=backend), expected)


@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_autocast_leaves_topk_gate_alone(backend, dtype):
    logits, seen = normal(7, 13).to(dtype), make_seen(13)
    expected = topk_gate(logits, seen, normalize=True, backend=backend)
    with torch.autocast(logits.device.type, bfloat16):
        found = topk_gate(logits, seen, normalize=True, backend=backend)
    assert_identical(vars(found), vars(expected))


def test_autocast_leaves_float64_alone():
    arguments = make_inputs(dtypes=torch.float64), integers(0, 13, 7), make_seen(13)
    expected = run_everything(*arguments)
    with torch.autocast("cpu", bfloat16):
        assert_identical(run_everything(*arguments), expected)
    assert expected["gate"]["log_odds"].dtype == torch.float64


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [None, [[3, 0, 3], [2, 1, 1]]], ids=["dense", "candidates"])
def test_float64_passes_gradcheck(activation, rows):
    leaves, target = make_inputs(2, 4, 3, 2, dtypes=torch.float64).leaves(), torch.tensor([1, 2])
    options = {"activation": activation, "candidates": rows and torch.tensor(rows)}

    def both(*inputs):
        loss = counterfactual_loss(*inputs, target, scale=0.7, **options)
        return counterfactual_distance(*inputs, **options), loss

    assert torch.autograd.gradcheck(both, tuple(leaves))
