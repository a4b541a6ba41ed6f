from contextlib import ExitStack
from typing import NamedTuple

import pytest
import torch

from pyzsl.ops._native import native
from tests.ops.support import instruction_set, threads


class Runner(NamedTuple):
    backend: str
    device: str = "cpu"
    instruction_set: str | None = None


# Every contract test runs on each of these. A GPU back end needs only an entry here.
RUNNERS = [Runner("torch"), *(Runner("cpu", "cpu", name) for name in native.instruction_sets())]


@pytest.fixture(params=RUNNERS, ids=lambda runner: runner.instruction_set or runner.backend)
def backend(request):
    """A back end's name. During the test, new tensors are made on its device."""
    runner = request.param
    with ExitStack() as stack:
        if runner.instruction_set:
            stack.enter_context(instruction_set(runner.instruction_set))
        if runner.device != "cpu":
            stack.enter_context(torch.device(runner.device))
        yield runner.backend


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are tiny, and on a busy machine waking a thread takes longer than the work.

    Tests that are about threads ask for them.
    """
    with threads(1):
        yield
