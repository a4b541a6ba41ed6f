"""Runs the CUDA kernels on the host, from their own source, over the stand-in beside this file."""

import fcntl
import hashlib
import sysconfig
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from threading import Lock
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from pyzsl.ops import _cuda, _torch
from tests.native.test_native import ROOT, require, run

SOURCES, STAND_IN = ROOT / "csrc", Path(__file__).parent / "stand_in"
CACHE = ROOT / "build" / "emulator"
# Torch ships pybind11's headers, which a build in isolation does not leave behind.
HEADERS = [
    STAND_IN,
    SOURCES,
    Path(torch.__file__).parent / "include",
    sysconfig.get_path("include"),
]
COMPILER = ["c++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-Wall", "-Wextra"]
UNITS = {
    SOURCES / "cuda" / "distance.cu": KERNEL_FLAGS,
    SOURCES / "cuda" / "rank.cu": KERNEL_FLAGS,
    STAND_IN / "machine.cpp": KERNEL_FLAGS,
    STAND_IN / "module.cpp": [],
}


def _built(suffix, arguments, inputs):
    """Runs the compiler, unless another run or another process has done the same."""
    command = [*COMPILER, *map(str, arguments)]
    digest = hashlib.sha256(repr((command, inputs)).encode()).hexdigest()[:16]
    result = CACHE / f"{digest}{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with result.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            run(*command, "-o", result.with_suffix(".partial"))
            result.with_suffix(".partial").rename(result)
    return result


def _compiled(source, flags):
    arguments = [*flags, *(f"-I{folder}" for folder in HEADERS), "-xc++", source]
    return _built(".o", ["-c", *arguments], run(*COMPILER, "-E", "-P", *arguments))


def _rows_of(tensor):
    """The address, the number of rows, and their stride and length in bytes."""
    matrix, size = torch.atleast_2d(tensor), tensor.element_size()
    return matrix.data_ptr(), len(matrix), matrix.stride(0) * size, matrix.shape[1] * size


class _Guarded:
    """The module, where each call may touch nothing but its own tensors."""

    def __init__(self, module):
        self._module, self._lock = module, Lock()

    def __getattr__(self, name):
        member = getattr(self._module, name)

        def call(*arguments):
            tensors = [t for t in tree_leaves(arguments) if torch.is_tensor(t) and t.numel()]
            with self._lock:
                self._module.allow([_rows_of(tensor) for tensor in tensors])
                return member(*arguments)

        return call if callable(member) else member


@cache
def kernels():
    """The host's build of `pyzsl._C.cuda`."""
    require("c++")
    objects = [_compiled(source, flags) for source, flags in UNITS.items()]
    spec = spec_from_file_location("stand_in", _built(".so", ["-shared", *objects], None))
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return _Guarded(module)


@contextmanager
def emulated():
    """Within this, backend="cuda" takes CPU tensors. Its backward passes go to "torch"."""
    replacements = {
        "_kernels": kernels(),
        "_placement_obstacle": lambda tensor: None if tensor.is_cpu else "only the CPU is emulated",
        "_place_of": lambda tensor: nullcontext((-1, 0)),
        "_differentiator": lambda problem, op: _torch,
    }
    with patch.multiple(_cuda, **replacements):
        yield
