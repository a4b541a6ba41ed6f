"""A rival that fails loses its row, and not the run."""

import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, Self, TypeVar

import torch

T = TypeVar("T")

# OpenMP's idle threads spin for some milliseconds, and would slow the other process.
_SETTLING_SECONDS = 0.02


class Unavailable(Exception):
    """A contender cannot run here, for the reason given."""


class WrongAnswer(RuntimeError):
    """A contender does not compute what the others do."""


@contextmanager
def forgiven(kind: type[Exception] = Exception) -> Iterator[None]:
    """Turns an error of this kind into `Unavailable`."""
    try:
        yield
    except (Unavailable, WrongAnswer):
        raise
    except torch.OutOfMemoryError:
        raise Unavailable("the GPU ran out of memory") from None
    except kind as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(f"it crashed with {type(error).__name__}: {cause}") from error


_held: Any = None  # in the other process


def _build(threads: int, recipe: bytes) -> None:
    global _held
    torch.set_num_threads(threads)
    with forgiven():
        build, arguments = pickle.loads(recipe)
        _held = build(*arguments)


def _apply(function: Callable[..., T], *arguments: Any) -> T:
    with forgiven():
        return function(_held, *arguments)


class Apart:
    """Holds a rival in a process of its own, since compiled code can kill the one that runs it."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def build(self, build: Callable[..., object], *arguments: Any) -> None:
        # The pool's own pickler would move tensors to shared memory, which containers keep small.
        self._run(_build, torch.get_num_threads(), pickle.dumps((build, arguments)))

    def ask(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(what was built, *arguments)`. Like `build`, it may raise `Unavailable`."""
        time.sleep(_SETTLING_SECONDS)
        answer: T = self._run(_apply, function, *arguments)
        time.sleep(_SETTLING_SECONDS)
        return answer

    def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise Unavailable("it crashed, and its process died") from None
