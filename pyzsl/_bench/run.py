"""Checks, times and weighs the contenders of a case."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from pyzsl._bench import clock, contenders, memory
from pyzsl._bench.apart import Apart, Unavailable, forgiven
from pyzsl._bench.cases import CPU, Case, Shape
from pyzsl._bench.check import Checker
from pyzsl._bench.contenders import Contender, Field
from pyzsl._bench.results import Result, Timing

# Long enough for a turn to outlast the scheduler's hiccups.
_TURN_SECONDS = 0.05


def admit(check: Checker, name: str) -> Contender:
    """A contender that is warmed up and has given the right answer. Raises `Unavailable`."""
    contender = check.field.contender(name)
    check(name, contender.call())
    return contender


def _guarded(name: str) -> AbstractContextManager[None]:
    """A rival may fail in any way. Our own failures must show, unless memory has run out."""
    return forgiven(torch.OutOfMemoryError if name.startswith("pyzsl") else Exception)


def _prepare(case: Case, names: Sequence[str]) -> tuple[dict[str, Contender], dict[str, str]]:
    """The contenders that can run, and the reason for each that cannot."""
    check = Checker(Field(case))
    ready, skipped = {}, {}
    for name in names:
        try:
            with _guarded(name):
                ready[name] = admit(check, name)
        except Unavailable as reason:
            skipped[name] = str(reason)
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


def _turn(contender: Contender) -> float:
    return clock.turn(contender.call, _TURN_SECONDS)


def _weighed(contender: Contender, case: Case, name: str, rounds: list[float]) -> Timing:
    return Timing(rounds, peak_bytes(case, name, contender), contender.setting)


def _compiled(case: Case) -> Contender:
    check = Checker(Field(case))
    if case.op == "loss":  # whose gradients are held to those of the first contender
        admit(check, "pyzsl")
    return admit(check, "compiled")


def _ask(name: str, contender: Contender, function: Callable[..., Any], *arguments: Any) -> Any:
    """As `Apart.ask` does, but in this process."""
    with _guarded(name):
        return function(contender, *arguments)


def measure(case: Case, *, rounds: int, with_compile: bool = True) -> Result:
    names = contenders.names(case)
    ready, skipped = _prepare(case, [name for name in names if name != "compiled"])
    asks: dict[str, Callable[..., Any]] = {name: partial(_ask, name, ready[name]) for name in ready}
    timings = {}
    with Apart() as apart:
        if with_compile:
            try:
                apart.build(_compiled, case)
                asks["compiled"] = apart.ask
            except Unavailable as reason:
                skipped["compiled"] = str(reason)
        turns = {name: partial(asks[name], _turn) for name in names if name in asks}
        times, lost = clock.take_turns(turns, rounds)
        # Weighing comes last: it hands pages back to the system, and the next call must refault.
        for name, own in times.items():
            try:
                timings[name] = asks[name](_weighed, case, name, own)
            except Unavailable as reason:
                lost[name] = str(reason)
    return Result(case, timings, skipped | lost)


def speedup(shape: tuple[int, int, int, int], device: torch.device = CPU) -> dict[str, float]:
    """How many times as fast the float32 gate is as "chunked" PyTorch at its best, and "eager"."""
    case = Case("gate", Shape(*shape), device=device)
    rivals = [name for name in contenders.names(case) if name.startswith("chunked")]
    ready, _ = _prepare(case, ["pyzsl", "eager", *rivals])
    times = clock.interleave({name: own.call for name, own in ready.items()}, 3, _TURN_SECONDS)
    seconds = {name: Timing(rounds).seconds for name, rounds in times.items()}
    if ran := [seconds[name] for name in rivals if name in seconds]:
        seconds["chunked"] = min(ran)
    return {
        name: seconds[name] / seconds["pyzsl"] for name in ("chunked", "eager") if name in seconds
    }
