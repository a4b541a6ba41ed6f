"""What is decided and checked before a kernel starts."""

import pytest
import torch
from torch import bfloat16, float32

from pyzsl._problem import Problem
from pyzsl.ops import _cuda, _torch, _triton
from pyzsl.ops._native import native
from tests.cuda.emulator import emulated, kernels
from tests.ops.support import make_inputs

pytestmark = pytest.mark.slow

HOST, PLACE = -1, (-1, 0)
built_with_cuda = pytest.mark.skipif(not hasattr(native, "cuda"), reason="built without CUDA")


@pytest.mark.parametrize(
    ("dtype", "outputs", "pairs", "width"),
    [
        (bfloat16, 1024, 10_000, 256),
        (bfloat16, 1100, 10_000, 256),
        pytest.param(bfloat16, 384, 10_000, 128, id="too much padding"),
        pytest.param(bfloat16, 256, 128, 128, id="too few blocks"),
        pytest.param(float32, 1024, 10_000, 128, id="too much shared memory"),
    ],
    ids=str,
)
def test_wide_tiles_are_taken_where_they_pay(dtype, outputs, pairs, width):
    assert kernels().tile_width(torch.empty(outputs, 1, dtype=dtype), pairs, HOST) == width


@pytest.mark.parametrize(("samples", "lanes"), [(1, 32), (4, 8), (1000, 1)])
@pytest.mark.parametrize("slots", [10**5, 10**9])
def test_lanes_fill_the_device_however_many_the_classes(samples, lanes, slots):
    assert kernels().lane_count(samples, slots, 10, HOST) == lanes


def launch(module, **changes):
    zeros = torch.zeros
    fields = zeros(2, 5), zeros(2, 32), zeros(3, 30), zeros(128, 32), zeros(5), None, None
    arguments = {"width": 128, "tf32": False, "parts": zeros(0, 3), "out": zeros(2, 3)}
    arguments |= {"place": PLACE}
    own = {name: changes.pop(name, value) for name, value in arguments.items()}
    module.distance(Problem(*fields, "relu", 0.2)._replace(**changes), *own.values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(3, 5)),
        ("sample_hidden", torch.zeros(2, 30)),
        ("class_hidden", torch.zeros(2, 30)),
        ("weight", torch.zeros(5, 32)),
        ("weight", torch.zeros(128, 33)[:, 1:]),
        ("bias", torch.zeros(4)),
        ("candidates", torch.zeros(2, 4, dtype=torch.int64)),
        ("activation", "gelu"),
        ("hidden_activation", "gelu"),
        ("metric", "dot"),
        ("width", 64),
        ("parts", torch.zeros(2, 3)),
        ("out", torch.zeros(2, 3, dtype=bfloat16)),
    ],
)
def test_bindings_check_their_buffers(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        launch(kernels(), **{name: value})


def test_stand_in_stops_an_access_out_of_bounds_and_recovers():
    with pytest.raises(RuntimeError, match="out of bounds"):
        launch(kernels(), candidates=torch.full((2, 3), 3))
    launch(kernels(), candidates=torch.full((2, 3), 2))


@built_with_cuda
def test_host_memory_never_reaches_a_gpu():
    with pytest.raises(ValueError, match="not on the stream's GPU"):
        launch(native.cuda, place=(0, 0))


@built_with_cuda
def test_failed_launch_raises():
    with pytest.raises(RuntimeError, match=r"^CUDA error: "):
        launch(native.cuda)  # on a device that cannot exist


@built_with_cuda
def test_missing_device_is_an_obstacle():
    reason = native.cuda.obstacle(torch.cuda.device_count() + 1000)
    assert "driver" in reason or "CUDA error" in reason


@built_with_cuda
def test_cpu_tensors_are_an_obstacle():
    assert _cuda.obstacle(torch.zeros(1)) == "the tensors are on cpu"


def test_float64_is_an_obstacle():
    with emulated():
        assert _cuda.obstacle(torch.zeros(1)) is None
        assert "float64" in _cuda.obstacle(torch.zeros(1, dtype=torch.float64))


@pytest.mark.parametrize("reason", [None, "Triton is not installed"])
def test_backward_passes_go_to_triton_where_it_can_run(monkeypatch, reason):
    monkeypatch.setattr(_triton, "obstacle", lambda tensor: reason)
    problem = Problem(*make_inputs(), None, None, "relu", 0.2)
    assert _cuda._differentiator(problem, "loss_backward") is (_torch if reason else _triton)
