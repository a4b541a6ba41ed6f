"""The hidden activations and the metrics. Options vary together, not in every combination."""

from math import inf, nan

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.testing import assert_close

from pyzsl import ops
from pyzsl.ops import _activations, _metrics
from tests.cuda.emulator import emulated
from tests.ops import reference
from tests.ops.compare import assert_identical, check_all, check_distance, check_gate, check_loss
from tests.ops.support import (
    VARIANTS,
    Inputs,
    has_kernels,
    integers,
    make_inputs,
    make_seen,
    run_everything,
    threads,
    with_gradients,
    without_relu_jumps,
)

every_variant = pytest.mark.parametrize("options", VARIANTS, ids=lambda v: "-".join(v.values()))
every_hidden = pytest.mark.parametrize("name", reference.HIDDEN_ACTIVATIONS)
both_similarities = pytest.mark.parametrize("metric", ["cosine", "dot"])


def require_kernels(backend, **options):
    if not has_kernels(backend, **options):
        pytest.skip(f"{backend} declines these options")


def test_variants_cover_every_option():
    assert {v["hidden_activation"] for v in VARIANTS} == set(_activations.HIDDEN_ACTIVATIONS)
    assert {v["activation"] for v in VARIANTS} == set(_activations.ACTIVATIONS)
    assert {v["metric"] for v in VARIANTS} == set(_metrics.METRICS)


@pytest.mark.parametrize(
    ("metric", "distances", "logits"),
    [("cosine", [0.4, 2, 1], [1.2, -2, 0]), ("dot", [-6, 2, 0], [12, -4, 0])],
)
def test_similarity_matches_a_worked_example(backend, metric, distances, logits):
    require_kernels(backend, metric=metric)
    generated = torch.tensor([[3.0, 4], [-1, 0], [0, 0]])
    inputs = torch.tensor([[2.0, 0]]), torch.zeros(1, 2), generated, torch.eye(2), None
    options = {"hidden_activation": "identity", "activation": "identity", "metric": metric}
    found = ops.counterfactual_distance(*inputs, backend=backend, **options)
    assert found[0].tolist() == pytest.approx(distances, abs=1e-6)
    seen = torch.ones(3, dtype=torch.bool)
    gate = ops.counterfactual_gate(*inputs, seen, k=3, scale=2, backend=backend, **options)
    assert gate.seen_logits[0].tolist() == pytest.approx(sorted(logits, reverse=True), abs=1e-6)


@every_variant
def test_matches_float64(backend, options):
    require_kernels(backend, **options)
    narrow = (bfloat16, float16)[VARIANTS.index(options) % 2]
    for dtype, slots in [(float32, None), (narrow, 9)]:
        inputs = without_relu_jumps(make_inputs(dtypes=dtype), 0.2, options["hidden_activation"])
        # The slack is for a linear output's bias, whose gradient in a loss on dot products is 0.
        check_all(backend, inputs, slots, slack=1e-6, **options)


@both_similarities
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 3, 1031, 263), bfloat16), ((37, 101, 3, 5), float32)],
    ids=["blocks", "waves"],
)
def test_blocks_and_waves_of_a_similarity_add_up(backend, metric, shape, dtype):
    require_kernels(backend, metric=metric)
    options = {"hidden_activation": "sigmoid", "activation": "identity", "metric": metric}
    check_all(backend, make_inputs(*shape, dtypes=dtype), slack=2e-6, **options)


@pytest.mark.parametrize("shape", [(0, 5, 6, 7), (3, 0, 6, 7), (3, 5, 0, 7), (3, 5, 6, 0)], ids=str)
def test_any_axis_of_a_cosine_may_be_empty(backend, shape):
    require_kernels(backend, metric="cosine")
    check_all(backend, make_inputs(*shape), slack=1e-6, hidden_activation="gelu", metric="cosine")


def through_one_unit(backend, name, values, parameter=1.0):
    """An activation's values and slopes, as the distances of a generator that does nothing else."""
    terms, one = values[:, None].clone().requires_grad_(), torch.ones(1, 1)
    five = -one, 0 * one, terms, one, None
    found = torch.ops.pyzsl.distance(backend, *five, None, None, "identity", parameter, name, "dot")
    return found[0].detach(), torch.autograd.grad(found.sum(), terms)[0][:, 0]


@every_hidden
def test_activation_is_right_to_float32s_precision(backend, name):
    require_kernels(backend, metric="dot")
    sizes = torch.cat([torch.logspace(-12, 6, 200), torch.linspace(0, 8, 300)])
    values = torch.cat([sizes, -sizes])
    exact = values.double().requires_grad_()
    expected = reference.HIDDEN_ACTIVATIONS[name](exact)
    found, slopes = through_one_unit(backend, name, values)
    # In the left tails of GELU and SiLU, 1 + erf and its kin cancel in plain PyTorch too.
    tail = values < -1
    assert_close(found[~tail].double(), expected[~tail], rtol=1e-6, atol=0)
    assert_close(found[tail].double(), expected[tail], rtol=1e-6, atol=1e-6)
    assert_close(slopes.double(), torch.autograd.grad(expected.sum(), exact)[0], rtol=0, atol=2e-6)


@every_hidden
def test_activation_keeps_its_limits_and_nan(backend, name):
    require_kernels(backend, metric="dot")
    values = torch.tensor([-1e30, -1e15, -200, 200, 1e15, 1e30, nan])
    expected = reference.HIDDEN_ACTIVATIONS[name](values.double()).float()
    found, _ = through_one_unit(backend, name, values)
    assert_close(found, expected, rtol=1e-6, atol=1e-30, equal_nan=True)


def test_operator_takes_elus_alpha(backend):
    require_kernels(backend, metric="dot")
    values = torch.tensor([-2, -0.1, 3])
    found, slopes = through_one_unit(backend, "elu", values, 0.25)
    assert_close(found, (0.25 * values.expm1()).where(values < 0, values))
    assert_close(slopes, (0.25 * values.exp()).where(values < 0, 1))


@pytest.mark.parametrize("size", [0, 1e-14], ids=["zero", "shorter than the least length"])
def test_cosine_of_a_vanishing_row_is_that_of_normalize(backend, size):
    require_kernels(backend, metric="cosine")
    inputs = make_inputs()._replace(bias=None)
    for row in (inputs.x[1], inputs.sample_hidden[2], inputs.class_hidden[3]):
        row *= size
    options = {"activation": "identity", "metric": "cosine"}
    check_distance(backend, inputs, slack=1e-6, **options)
    check_loss(backend, inputs, torch.full((7,), 3), slack=1e-6, **options)
    check_gate(backend, inputs, make_seen(13), **options)


@pytest.mark.parametrize("options", VARIANTS[:5:2], ids=lambda v: "-".join(v.values()))
def test_nan_reaches_only_its_own_sample_or_class(backend, options):
    require_kernels(backend, **options)
    inputs, candidates = make_inputs(), torch.arange(-1, 13).expand(7, -1)
    options = options | {"candidates": candidates, "backend": backend}
    expected = ops.counterfactual_distance(*inputs, **options)
    expected[[1, 2]] = expected[:, 4] = nan
    expected[:, 0] = inf
    inputs.x[1, 0] = inputs.sample_hidden[2, -1] = inputs.class_hidden[3, 0] = nan
    assert_identical(ops.counterfactual_distance(*inputs, **options), expected)


@both_similarities
def test_empty_slot_of_a_similarity_passes_no_gradient(backend, metric):
    require_kernels(backend, metric=metric)
    candidates = torch.tensor([[3, -1, 1]] * 7)
    options = {"candidates": candidates, "hidden_activation": "gelu", "metric": metric}

    def gradients(value):
        inputs = make_inputs()
        inputs.class_hidden[[0, -1]] = value
        leaves = inputs.leaves()
        distance = ops.counterfactual_distance(*leaves, backend=backend, **options)
        return torch.autograd.grad(distance, leaves, torch.where(candidates < 0, value, 1.0))

    assert_identical(gradients(nan), gradients(0.0))


@pytest.mark.parametrize("name", ["x", "weight"])
def test_cosine_gives_one_gradient_alone(backend, name):
    require_kernels(backend, metric="cosine")
    check_distance(backend, make_inputs(), names=[name], metric="cosine")


@both_similarities
def test_backward_pass_sees_the_forward_passes_similarities(backend, metric):
    """At this scale, one rounding's difference turns a probability of 1 into 0 or infinity."""
    require_kernels(backend, metric=metric)
    inputs = make_inputs(outputs=531)
    options = {"hidden_activation": "gelu", "metric": metric, "backend": backend}
    nearest = ops.counterfactual_distance(*inputs, **options).argmin(1)
    found = with_gradients(
        lambda *a: ops.counterfactual_loss(*a, nearest, scale=1e9, **options), inputs
    )
    assert found.pop("result") == 0
    assert_identical(found, inputs.map(torch.zeros_like)._asdict())


@both_similarities
def test_autocast_leaves_a_similarity_in_float32(backend, metric):
    require_kernels(backend, metric=metric)
    inputs = make_inputs(dtypes=[float32] * 3 + [bfloat16, float32])
    arguments, options = (inputs, integers(0, 13, 7), make_seen(13)), {"metric": metric}
    expected = run_everything(*arguments, backend=backend, **options)
    with torch.autocast(inputs.x.device.type, bfloat16):
        assert_identical(run_everything(*arguments, backend=backend, **options), expected)


def test_cpu_cosine_does_not_depend_on_batch_layout_or_threads():
    inputs, options = make_inputs(19, 45, 70, 530), {"metric": "cosine", "backend": "cpu"}
    whole = ops.counterfactual_distance(*inputs, **options)
    last = Inputs(inputs.x.T.contiguous().T[-2:], inputs.sample_hidden[-2:], *inputs[2:])
    with threads(3):
        assert_identical(ops.counterfactual_distance(*last, **options), whole[-2:])


@pytest.mark.slow
@every_variant
def test_float64_passes_gradcheck(options):
    leaves, target = make_inputs(2, 4, 3, 3, dtypes=torch.float64).leaves(), torch.tensor([1, 2])

    def both(*inputs):
        loss = ops.counterfactual_loss(*inputs, target, scale=0.7, **options)
        return ops.counterfactual_distance(*inputs, **options), loss

    assert torch.autograd.gradcheck(both, tuple(leaves))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("hidden_activation", "gelu"), ("metric", "dot")])
def test_cuda_names_the_option_that_it_declines(name, value):
    with (
        emulated(),
        pytest.raises(RuntimeError, match=f'"cuda" cannot run.*{name}=.*not "{value}"'),
    ):
        ops.counterfactual_distance(*make_inputs(), backend="cuda", **{name: value})
