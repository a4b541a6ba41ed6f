"""Timing calls against each other."""

from collections.abc import Callable, Mapping
from functools import partial
from math import ceil
from time import perf_counter
from typing import TypeVar

import torch

from pyzsl._bench.apart import Unavailable

Key = TypeVar("Key")


def now() -> float:
    """The time at which all work that was given to the current GPU has ended."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter()


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats


def turn(call: Callable[[], object], least_seconds: float) -> float:
    """Seconds a call. A short call is repeated, since its first run finds the caches cold."""
    first = seconds(call)
    return first if first >= least_seconds else seconds(call, ceil(least_seconds / first))


def take_turns(
    turns: Mapping[Key, Callable[[], float]], rounds: int
) -> tuple[dict[Key, list[float]], dict[Key, str]]:
    """Each takes a turn in each round, so that a drift in the machine's speed hits all.

    Gives the seconds that the turns return, and the reason for each that became `Unavailable`.
    """
    times: dict[Key, list[float]] = {key: [] for key in turns}
    order, lost = list(turns), {}
    for _ in range(rounds):
        for key in order:
            try:
                times[key].append(turns[key]())
            except Unavailable as reason:
                lost[key] = str(reason)
                del times[key]
        order = [key for key in order[1:] + order[:1] if key in times]
    return times, lost


def interleave(
    calls: Mapping[Key, Callable[[], object]], rounds: int, least_seconds: float
) -> dict[Key, list[float]]:
    turns = {key: partial(turn, call, least_seconds) for key, call in calls.items()}
    return take_turns(turns, rounds)[0]
