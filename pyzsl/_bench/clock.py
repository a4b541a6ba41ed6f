"""Timing calls against each other."""

from collections.abc import Callable, Mapping
from math import ceil
from time import perf_counter
from typing import TypeVar

import torch

Key = TypeVar("Key")


def _now() -> float:
    """The time at which all work that was given to the current GPU has ended."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = _now()
    for _ in range(repeats):
        call()
    return (_now() - start) / repeats


def turn(call: Callable[[], object], least_seconds: float) -> float:
    """Seconds a call. A short call is repeated, since its first run finds the caches cold."""
    first = seconds(call)
    return first if first >= least_seconds else seconds(call, ceil(least_seconds / first))


def interleave(
    calls: Mapping[Key, Callable[[], object]], rounds: int, least_seconds: float
) -> dict[Key, list[float]]:
    """Every call takes a turn in each round, so that a drift in the machine's speed hits all."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    order = list(calls)
    for _ in range(rounds):
        for key in order:
            times[key].append(turn(calls[key], least_seconds))
        order = order[1:] + order[:1]
    return times
