"""Which back end runs a call."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from pyzsl.ops import _cpu, _torch
from pyzsl.ops._native import native
from pyzsl.ops._problem import Problem, Ranking

NAMES = ("auto", "cpu", "triton", "cuda", "torch")


class Backend(Protocol):
    """Fills outputs that the caller has allocated. Gradients arrive as zeros, or as None."""

    def distance(self, problem: Problem, out: Tensor) -> None: ...

    def distance_backward(
        self, problem: Problem, grad: Tensor, out: Sequence[Tensor | None]
    ) -> None: ...

    def loss(
        self, problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor
    ) -> None: ...

    def loss_backward(
        self,
        problem: Problem,
        target: Tensor,
        scale: float,
        normalizer: Tensor,
        grad: Tensor,
        out: Sequence[Tensor | None],
    ) -> None: ...

    def rank_counterfactuals(
        self, problem: Problem, seen: Tensor, scale: float, out: Ranking
    ) -> None: ...

    def rank_logits(self, logits: Tensor, seen: Tensor, out: Ranking) -> None: ...


def obstacle(name: str, tensor: Tensor) -> str | None:
    """Why the named back end cannot run on this tensor, or None if it can."""
    if name in ("triton", "cuda"):
        return "this version of pyzsl has no GPU kernels"
    if name == "cpu" and not tensor.is_cpu:
        return f"the tensors are on {tensor.device}"
    if name == "cpu" and tensor.dtype == torch.float64:
        return "it does not take float64"
    return None


@cache
def _matrix_unit_dtypes() -> frozenset[torch.dtype]:
    """The dtypes that this CPU multiplies in hardware that only the vendor's library uses."""
    flags = torch.cpu.get_capabilities()
    units = {
        torch.bfloat16: ("amx_bf16", "bf16"),
        torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
    }
    return frozenset(dtype for dtype, names in units.items() if any(map(flags.get, names)))


def _torch_is_faster(problem: Problem) -> bool:
    weight, (samples, slots) = problem.weight, problem.shape
    # The kernels vectorise along a pair's rows, and these would not fill one vector.
    narrow = sum(weight.shape) < 16 and samples * slots > 8192 and weight.dtype == torch.float32
    return narrow or weight.dtype in _matrix_unit_dtypes() or native.instruction_set() == "portable"


def choose(name: str, work: Problem | Tensor) -> Backend:
    """The back end for a problem, or for logits that are only to be ranked."""
    tensor = work.weight if isinstance(work, Problem) else work
    if name == "auto":
        slower = obstacle("cpu", tensor) or (isinstance(work, Problem) and _torch_is_faster(work))
        name = "torch" if slower else "cpu"
    elif reason := obstacle(name, tensor):
        raise RuntimeError(f'backend="{name}" cannot run: {reason}. Use "auto" or "torch".')
    if name == "cpu":
        return _cpu
    return _torch
