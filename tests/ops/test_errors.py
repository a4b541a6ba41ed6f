"""A wrong argument raises an error that starts with its name."""

from inspect import signature
from math import inf, nan

import numpy as np
import pytest
import torch

from pyzsl import ops
from pyzsl.ops._backends import GPU_NAMES
from tests.ops.compare import assert_identical
from tests.ops.support import integers, make_inputs, make_seen, normal

FUNCTIONS = [
    ops.counterfactual_distance,
    ops.counterfactual_loss,
    ops.counterfactual_gate,
    ops.topk_gate,
]


def tensors():
    return make_inputs()._asdict() | {
        "target": integers(0, 13, 7),
        "candidates": integers(-1, 13, 7, 5),
        "seen": make_seen(13),
        "logits": normal(7, 13),
    }


def call(function, **changes):
    names = signature(function).parameters
    return function(**{name: value for name, value in tensors().items() if name in names} | changes)


def assert_refused(error, name, value, pattern=None, **others):
    functions = [function for function in FUNCTIONS if name in signature(function).parameters]
    assert functions
    for function in functions:
        with pytest.raises(error, match=pattern or rf"^{name} "):
            call(function, **{name: value}, **others)


def assert_bad_index_is_caught(backend, name, value, index, **others):
    """The index is the last sample's. Raising would make the host wait for a GPU."""
    if value.is_cpu and backend not in GPU_NAMES:
        pattern = rf"^{name} holds class {index},"
        assert_refused(IndexError, name, value, pattern, backend=backend, **others)
        return

    def answers(**changes):
        options = {"backend": backend} | others | changes
        found = [call(ops.counterfactual_loss, reduction="none", **options)]
        if name == "candidates":
            gate = call(ops.counterfactual_gate, **options)
            found += [call(ops.counterfactual_distance, **options), gate.log_odds, gate.label]
        return found

    expected = answers()
    for values in expected:
        values[-1] = nan if values.is_floating_point() else -1
    assert_identical(answers(**{name: value}), expected)


every_tensor = pytest.mark.parametrize("name", list(tensors()))


@every_tensor
def test_array_is_not_a_tensor(name):
    assert_refused(TypeError, name, tensors()[name].numpy())


@every_tensor
def test_sparse_tensor_is_refused(name):
    assert_refused(TypeError, name, tensors()[name].to_sparse())


@every_tensor
@pytest.mark.parametrize("index", [None, 0], ids=["one more", "one fewer"])
def test_wrong_number_of_axes_is_refused(name, index):
    assert_refused(ValueError, name, tensors()[name][index])


@every_tensor
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.complex64], ids=str)
def test_wrong_dtype_is_refused(name, dtype):
    assert_refused(TypeError, name, tensors()[name].to(dtype))


@pytest.mark.parametrize("name", ["x", "sample_hidden", "class_hidden", "weight", "bias"])
def test_float64_does_not_mix(name):
    assert_refused(TypeError, name, tensors()[name].double(), rf"\b{name} is float64")


@every_tensor
def test_tensor_on_another_device_is_refused(name):
    assert_refused(ValueError, name, tensors()[name].to("meta"), rf"\b{name} is on meta")


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        *((name, axis) for name in ("x", "sample_hidden", "weight") for axis in (0, 1)),
        *((name, 0) for name in ("bias", "target", "candidates", "seen")),
        ("class_hidden", 1),
        ("logits", 1),
    ],
)
@pytest.mark.parametrize("size", [1, 2])
def test_mismatched_size_is_named_and_never_broadcast(name, axis, size):
    value = tensors()[name].narrow(axis, 0, size)
    assert_refused(ValueError, name, value, rf"\b{name} has {size}\b")


@pytest.mark.parametrize(
    ("name", "index"),
    [
        *(("target", i) for i in (-1, -100, 13, 2**32)),
        *(("candidates", i) for i in (-2, 13, 2**32)),
    ],
)
def test_class_out_of_range_is_refused_or_spoils_its_sample(backend, name, index):
    value = tensors()[name]
    value.view(-1)[-1] = index
    assert_bad_index_is_caught(backend, name, value, index)


def test_target_is_checked_without_candidates(backend):
    target = tensors()["target"]
    target[-1] = 13
    assert_bad_index_is_caught(backend, "target", target, 13, candidates=None)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("scale", [0, -1.0, nan, inf, 1e39, 1e-50]),
        ("margin", [nan]),
        ("k", [0, -1, 2**40]),
        ("negative_slope", [nan, inf, -1e39]),
        ("activation", ["gelu", None, torch.sigmoid]),
        ("hidden_activation", ["swish", None, torch.relu]),
        ("metric", ["euclidean", None]),
        ("reduction", ["max", None]),
        ("backend", ["gpu", None]),
    ],
)
def test_setting_out_of_range_is_refused(name, values):
    for value in values:
        assert_refused(ValueError, name, value)


@pytest.mark.parametrize("name", ["scale", "margin", "k", "negative_slope"])
@pytest.mark.parametrize("value", ["1", None, torch.tensor(1)], ids=repr)
def test_setting_that_is_not_a_number_is_refused(name, value):
    assert_refused(TypeError, name, value)


@pytest.mark.parametrize("value", [2.0, True])
def test_k_must_be_an_integer(value):
    assert_refused(TypeError, "k", value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", [np.float16, np.float32, np.float64])
def test_numpy_scalars_are_numbers(number):
    settings = {"scale": 0.5, "margin": 0.25, "negative_slope": 0.125}
    scalars = {name: number(value) for name, value in settings.items()}
    found = call(ops.counterfactual_gate, k=np.int64(2), normalize=np.True_, **scalars)
    expected = call(ops.counterfactual_gate, k=2, normalize=True, **settings)
    assert_identical(vars(found), vars(expected))


@pytest.mark.parametrize("function", FUNCTIONS[:2])
def test_second_derivative_is_refused(backend, function):
    x = tensors()["x"].requires_grad_()
    result = call(function, x=x, backend=backend)
    (gradient,) = torch.autograd.grad(result, x, torch.ones_like(result), create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_cuda_back_end_refuses_cpu_tensors(function):
    with pytest.raises(RuntimeError, match=r'^backend="cuda" cannot run'):
        call(function, backend="cuda")


def test_cpu_back_end_refuses_float64():
    with pytest.raises(RuntimeError, match=r'^backend="cpu" cannot run.*float64'):
        ops.counterfactual_distance(*make_inputs(dtypes=torch.float64), backend="cpu")
    with pytest.raises(RuntimeError, match=r'^backend="cpu" cannot run.*float64'):
        ops.topk_gate(normal(7, 13).double(), make_seen(13), backend="cpu")
