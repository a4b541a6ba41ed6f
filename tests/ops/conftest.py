from contextlib import ExitStack, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from pyzsl.ops._native import native
from tests.cuda.emulator import emulated
from tests.ops.support import GPU_BACKENDS, instruction_set, require, threads

# NumPy's, in which Triton's interpreter multiplies. A GPU's tests need neither.
BLAS = None
if find_spec("threadpoolctl"):
    BLAS = import_module("threadpoolctl").ThreadpoolController().select(user_api="blas")


class Runner(NamedTuple):
    backend: str
    device: str = "cpu"
    instruction_set: str | None = None

    def param(self):
        """The GPU's kernels are slow to compile, to interpret and to emulate."""
        marks = [] if self.backend in ("torch", "cpu") else [pytest.mark.slow]
        if self.device == "cpu":
            return pytest.param(self, id=self.instruction_set or self.backend, marks=marks)
        return pytest.param(self, id=f"{self.backend}_on_gpu", marks=[pytest.mark.gpu, *marks])


# Every contract test runs on each of these.
RUNNERS = [Runner("torch"), *(Runner("cpu", "cpu", name) for name in native.instruction_sets())]
if torch.cuda.is_available():
    RUNNERS += [Runner(name, "cuda") for name in GPU_BACKENDS]
else:
    RUNNERS += [Runner("triton")]  # in its interpreter
    RUNNERS += [Runner("cuda")]  # emulated


@pytest.fixture(params=[runner.param() for runner in RUNNERS])
def backend(request):
    """A back end's name. During the test, new tensors are made on its device."""
    runner = request.param
    with ExitStack() as stack:
        if runner.instruction_set:
            stack.enter_context(instruction_set(runner.instruction_set))
        if runner.device != "cpu":
            stack.enter_context(torch.device(runner.device))
        elif runner.backend == "cuda":
            stack.enter_context(emulated())
        require(runner.backend, runner.device)
        yield runner.backend


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are tiny, and on a busy machine waking a thread takes longer than the work.

    Tests that are about threads ask for them.
    """
    with threads(1), BLAS.limit(limits=1) if BLAS else nullcontext():
        yield
