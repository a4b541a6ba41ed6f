"""Checks, times and weighs the contenders of a case."""

from collections.abc import Sequence

import torch

from pyzsl._bench import clock, contenders, memory
from pyzsl._bench.cases import CPU, Case, Shape
from pyzsl._bench.check import Checker
from pyzsl._bench.contenders import Contender, Field, Unavailable
from pyzsl._bench.results import Result, Timing

# Long enough for a turn to outlast the scheduler's hiccups.
_TURN_SECONDS = 0.05


def admit(check: Checker, name: str) -> Contender:
    """A contender that is warmed up and has given the right answer. Raises `Unavailable`."""
    contender = check.field.contender(name)
    check(name, contender.call())
    return contender


def _prepare(case: Case, names: Sequence[str]) -> tuple[dict[str, Contender], dict[str, str]]:
    """The contenders that can run, and the reason for each that cannot."""
    check = Checker(Field(case))
    ready, skipped = {}, {}
    for name in names:
        try:
            ready[name] = admit(check, name)
        except Unavailable as reason:
            skipped[name] = str(reason)
        except torch.OutOfMemoryError:
            skipped[name] = "the GPU ran out of memory"
    return ready, skipped


def peak_bytes(case: Case, name: str, contender: Contender) -> int | None:
    """Memory beyond the inputs: the answer, scratch, and buffers kept between calls."""
    if name == "mm":
        return None
    call = contender.call
    peak = memory.peak_extra(call) if case.on_cpu else memory.peak_extra_on_gpu(call, case.device)
    if peak is None or contender.tiling is None:
        return peak
    return peak + contender.tiling.held_bytes


def _time(ready: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    calls = {name: contender.call for name, contender in ready.items()}
    return clock.interleave(calls, rounds, _TURN_SECONDS)


def measure(case: Case, *, rounds: int, with_compile: bool = True) -> Result:
    names = [name for name in contenders.names(case) if with_compile or name != "compiled"]
    ready, skipped = _prepare(case, names)
    times = _time(ready, rounds)
    # Weighing comes last: it hands pages back to the system, and the next call pays to refault.
    timings = {
        name: Timing(times[name], peak_bytes(case, name, contender), contender.setting)
        for name, contender in ready.items()
    }
    return Result(case, timings, skipped)


def speedup(shape: tuple[int, int, int, int], device: torch.device = CPU) -> dict[str, float]:
    """How many times as fast the float32 gate is as "chunked" PyTorch at its best, and "eager"."""
    case = Case("gate", Shape(*shape), device=device)
    rivals = [name for name in contenders.names(case) if name.startswith("chunked")]
    ready, _ = _prepare(case, ["pyzsl", "eager", *rivals])
    seconds = {name: Timing(rounds).seconds for name, rounds in _time(ready, rounds=3).items()}
    seconds["chunked"] = min(seconds[name] for name in rivals if name in seconds)
    return {
        name: seconds[name] / seconds["pyzsl"] for name in ("chunked", "eager") if name in ready
    }
