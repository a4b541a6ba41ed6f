"""The ways to compute a case, each as a call without arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pyzsl import ops
from pyzsl._bench import chunked, clock, eager, inputs, memory, search
from pyzsl._bench.apart import Unavailable
from pyzsl._bench.cases import DTYPES, Case
from pyzsl._bench.inputs import NEGATIVE_SLOPE, K, Operands

# distance: (distances,). loss: (losses, five gradients). gate and topk: as `masked_topk`.
Answer = tuple[Tensor, ...]

# With bfloat16 hardware the ratio is below one; without, it is 10 to 100.
_MOST_BFLOAT16_SLOWDOWN = 5


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Answer]
    tiling: chunked.Chunked | None = None

    @property
    def setting(self) -> str | None:
        """What the search chose."""
        return f"{self.tiling.rows} rows, {self.tiling.layout}" if self.tiling else None


def names(case: Case) -> list[str]:
    ours = ["pyzsl", *([] if case.on_cpu else ["pyzsl-triton", "pyzsl-cuda"]), "pyzsl-torch"]
    if case.op == "topk":
        return [*ours, "masked-topk", "compiled"]
    if not case.on_cpu:
        return [*ours, "eager", "compiled", "chunked", "mm"]
    onednn = [] if case.op == "loss" else ["chunked-onednn"]
    widened = [] if case.dtype == "float32" else ["chunked-float32"]
    return [*ours, "eager", "compiled", "chunked", *onednn, *widened, "mm"]


@cache
def _bfloat16_slowdown() -> float:
    matrices = {dtype: torch.ones(256, 256, dtype=dtype) for dtype in DTYPES.values()}
    calls = {dtype: partial(torch.mm, matrix, matrix) for dtype, matrix in matrices.items()}
    times = clock.interleave(calls, rounds=5, least_seconds=0.002)
    return min(times[torch.bfloat16]) / min(times[torch.float32])


def _torch_is_too_slow(case: Case) -> bool:
    multiplies_bfloat16 = case.op != "topk" and case.dtype == "bfloat16"
    return case.on_cpu and multiplies_bfloat16 and _bfloat16_slowdown() > _MOST_BFLOAT16_SLOWDOWN


def _has_onednn(dtype: torch.dtype) -> bool:
    ones = torch.ones(2, 2, dtype=dtype)
    try:
        chunked.Distance(Operands(ones, ones, ones, ones, ones[0]), 4, chunked.ONEDNN)()
    except (AttributeError, RuntimeError):
        return False
    return True


def useful_dtypes(device: torch.device) -> list[torch.dtype]:
    """float32, and bfloat16 if torch multiplies that at a useful rate."""
    useful = device.type != "cpu" or _bfloat16_slowdown() <= _MOST_BFLOAT16_SLOWDOWN
    return [torch.float32] + [torch.bfloat16] * useful


def best_chunked(operands: Operands, *, sigmoid: bool) -> chunked.Chunked:
    """The fastest dtype, tiling and layout."""
    build, best = partial(chunked.Distance, sigmoid=sigmoid), []
    for dtype in useful_dtypes(operands.x.device):
        onednn = [chunked.ONEDNN] * (operands.x.is_cpu and _has_onednn(dtype))
        layouts = [chunked.AS_STORED, chunked.TRANSPOSED, *onednn]
        best.append(search.fastest(build, operands.to(dtype), layouts))
    trials = {
        own: build(own.operands.part(slice(None), slice(4 * own.width)), own.rows, own.layout)
        for own in best
    }
    times = clock.interleave(trials, rounds=3, least_seconds=0.02)
    return min(best, key=lambda own: min(times[own]) / len(trials[own].operands.class_hidden))


def _require_room(case: Case, samples: int) -> None:
    """For a contender that stores both layers of every class, for so many samples."""
    _, classes, hidden, features = case.shape
    copies = 5 if case.op == "loss" else 3
    if shortage := memory.shortage(
        copies * 4 * samples * classes * (hidden + features), case.device
    ):
        raise Unavailable(shortage)


def _lists(gate: ops.GateOutput) -> Answer:
    return gate.seen_logits, gate.seen_classes, gate.unseen_logits, gate.unseen_classes


def _with_gradients(losses_of: Callable[..., Tensor], operands: Operands) -> Answer:
    leaves = [tensor.detach().requires_grad_() for tensor in operands]
    losses = losses_of(*leaves)
    return (losses.detach(), *torch.autograd.grad(losses.sum(), leaves))


def _compiling(call: Callable[[], Answer]) -> Callable[[], Answer]:
    """Compilation happens in the first call, and that is where it can fail."""
    from torch._dynamo.exc import ShortenTraceback

    # Past a few shapes, torch refuses to compile the same function again.
    torch.compiler.reset()

    def guarded() -> Answer:
        try:
            return call()
        except ShortenTraceback as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise Unavailable(f"torch.compile failed: {cause}") from error

    return guarded


class Field:
    """The inputs of one case, and the contenders that share them."""

    def __init__(self, case: Case) -> None:
        self.case = case
        if case.device.type == "cuda":
            torch.cuda.set_device(case.device)  # the clock waits for this one
        self.seen, self.target = inputs.seen(case), inputs.target(case)
        if case.op == "topk":
            self.logits = inputs.logits(case)
        else:
            self.operands = inputs.operands(case)

    def contender(self, name: str) -> Contender:
        """Raises `Unavailable`, as may the contender's first call."""
        case = self.case
        if name not in ("pyzsl", "chunked-float32", "mm") and _torch_is_too_slow(case):
            raise Unavailable(
                f"torch multiplies bfloat16 {_bfloat16_slowdown():.0f} times slower than float32 "
                "on this CPU"
            )
        if name.startswith("pyzsl"):
            backend = name.partition("-")[2] or "auto"
            if reason := ops.obstacle(backend, torch.empty(0, device=case.device)):
                raise Unavailable(reason)
            return Contender(self._ours(backend))
        if name in ("eager", "masked-topk"):
            return Contender(self._plain(lambda function: function))
        if name == "compiled":
            compiler = partial(torch.compile, fullgraph=True, dynamic=False)
            return Contender(_compiling(self._plain(compiler)))
        return self._chunked(name)

    def _ours(self, backend: str) -> Callable[[], Answer]:
        if self.case.op == "topk":
            return lambda: _lists(ops.topk_gate(self.logits, self.seen, k=K, backend=backend))
        operands, scale = self.operands, self.operands.scale
        if self.case.op == "distance":
            distance = partial(ops.counterfactual_distance, negative_slope=NEGATIVE_SLOPE)
            return lambda: (distance(*operands, backend=backend),)
        if self.case.op == "gate":
            gate = partial(ops.counterfactual_gate, k=K, negative_slope=NEGATIVE_SLOPE)
            return lambda: _lists(gate(*operands, self.seen, scale=scale, backend=backend))
        losses = partial(
            ops.counterfactual_loss,
            target=self.target,
            scale=scale,
            reduction="none",
            negative_slope=NEGATIVE_SLOPE,
            backend=backend,
        )
        return partial(_with_gradients, losses, operands)

    def _plain(self, wrap: Callable[..., Callable[..., Any]]) -> Callable[[], Answer]:
        if self.case.op == "topk":
            return partial(wrap(eager.masked_topk), self.logits, self.seen)
        _require_room(self.case, self.case.shape.samples)
        if self.case.op == "loss":
            target, scale = self.target, self.operands.scale
            losses = wrap(lambda *five: eager.losses(eager.distance(*five), target, scale))
            return partial(_with_gradients, losses, self.operands)
        return partial(wrap(lambda *five: self._answer(eager.distance(*five))), *self.operands)

    def _answer(self, distances: Tensor) -> Answer:
        if self.case.op == "distance":
            return (distances,)
        return eager.masked_topk(distances.mul_(-self.operands.scale), self.seen)

    def _chunked(self, name: str) -> Contender:
        operands, layouts = self.operands, [chunked.AS_STORED, chunked.TRANSPOSED]
        if name == "chunked-float32" or _torch_is_too_slow(self.case):
            operands = operands.to(torch.float32)
        if name == "mm":
            rival = search.fastest(chunked.Product, operands, layouts)
            return Contender(rival, rival)
        if self.case.op == "loss":
            _require_room(self.case, samples=1)
            rival = search.fastest(partial(chunked.Loss, target=self.target), operands, layouts)
            return Contender(rival, rival)
        if name == "chunked-onednn":
            layouts = []
        if name != "chunked" and _has_onednn(operands.x.dtype):
            layouts.append(chunked.ONEDNN)
        if not layouts:
            raise Unavailable(f"this torch has no oneDNN product for {self.case.dtype} on this CPU")
        rival = search.fastest(chunked.Distance, operands, layouts)
        return Contender(lambda: self._answer(*rival()), rival)
