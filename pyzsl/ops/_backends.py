"""Which back end runs a call."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from pyzsl._problem import Problem, Work, operand_of
from pyzsl.ops import _cpu, _gpu_choice, _torch
from pyzsl.ops._calls import Backend
from pyzsl.ops._native import native

BACKENDS = ("auto", "cpu", "triton", "cuda", "torch")
GPU_NAMES = ("cuda", "triton")


@cache
def _gpu_backend(name: str) -> Any:
    """A module that is a `Backend`, and has an `obstacle(tensor)` of its own."""
    return import_module(f"pyzsl.ops._{name}")


def obstacle(name: str, tensor: Tensor) -> str | None:
    """Why the named back end cannot run on this tensor, or None if it can."""
    if name in GPU_NAMES:
        reason: str | None = _gpu_backend(name).obstacle(tensor)
        return reason
    if name == "cpu" and not tensor.is_cpu:
        return f"the tensors are on {tensor.device}"
    if name == "cpu" and tensor.dtype == torch.float64:
        return "it does not take float64"
    return None


def _refusal(name: str, work: Work) -> str | None:
    """Why the named back end cannot do this work, or None if it can."""
    if name == "cuda" and isinstance(work, Problem):
        if work.metric != "sqeuclidean":
            return f'it takes metric="sqeuclidean", not "{work.metric}"'
        if work.hidden_activation not in ("leaky_relu", "identity"):
            return (
                'it takes hidden_activation="leaky_relu" or "identity", '
                f'not "{work.hidden_activation}"'
            )
    return obstacle(name, operand_of(work))


@cache
def _matrix_unit_dtypes() -> frozenset[torch.dtype]:
    """The dtypes that this CPU multiplies in hardware that only the vendor's library uses."""
    flags = torch.cpu.get_capabilities()
    units = {
        torch.bfloat16: ("amx_bf16", "bf16"),
        torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
    }
    return frozenset(dtype for dtype, names in units.items() if any(map(flags.get, names)))


def _multiplies_faster_in_torch(weight: Tensor) -> bool:
    return weight.dtype in _matrix_unit_dtypes() or native.instruction_set() == "portable"


def searches_faster_in_torch(weight: Tensor) -> bool:
    """Unlike the dense kernels, the pruned search uses AMX."""
    return native.instruction_set() != "amx" and _multiplies_faster_in_torch(weight)


def _torch_is_faster(problem: Problem) -> bool:
    weight, (samples, slots) = problem.weight, problem.shape
    # The kernels vectorise along a pair's rows, and these would not fill one vector.
    narrow = sum(weight.shape) < 16 and samples * slots > 8192 and weight.dtype == torch.float32
    return narrow or _multiplies_faster_in_torch(weight)


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def choose(name: str, work: Work, op: str = "distance", k: int = 1) -> Backend:
    """The back end for one of `_calls`. `k` is the length of the lists, where there are some."""
    tensor = operand_of(work)
    # The backward pass recomputes the logits, so it goes where the forward pass went.
    op = "loss" if op == "loss_backward" else op
    if name == "auto" and _is_on_gpu(tensor):
        usable = {n: _gpu_backend(n) for n in GPU_NAMES if not _refusal(n, work)}
        return _gpu_choice.fastest(usable, op, work, k)
    if name == "auto":
        slower = obstacle("cpu", tensor) or (isinstance(work, Problem) and _torch_is_faster(work))
        return _torch if slower else _cpu

    reason = _refusal(name, work)
    if not reason and name in GPU_NAMES and _is_on_gpu(tensor):
        fault = _gpu_choice.fault(name, _gpu_backend(name), op, work)
        reason = fault.cause if fault else None
    if reason:
        raise RuntimeError(f'backend="{name}" cannot run: {reason}. Use "auto" or "torch".')
    backend: Backend = (
        _gpu_backend(name) if name in GPU_NAMES else _cpu if name == "cpu" else _torch
    )
    return backend
