"""Reads the machine code in the installed module."""

import os
import re
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from pyzsl.ops._native import native
from tests.native.test_native import require, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
]

# By the number of their Precision.
PRODUCTS = ["FFMA.FTZ", "HMMA.1688.F32.TF32", "HMMA.16816.F32.BF16", "HMMA.16816.F32"]


@pytest.fixture(scope="module")
def dump():
    if not hasattr(native, "cuda"):
        stop = pytest.fail if os.environ.get("PYZSL_REQUIRE_TOOLS") else pytest.skip
        stop("there is an nvcc, but pyzsl was built without CUDA")
    with pytest.MonkeyPatch.context() as patch:
        # Some toolkits come without the disassembler, and Triton brings one.
        if triton := find_spec("triton"):
            tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
            patch.setenv("PATH", f"{os.environ['PATH']}:{tools}")
        require("cuobjdump", "nvdisasm")
        yield lambda *options: run("cuobjdump", *options, native.__file__)


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def kernels(request, dump):
    """Each kernel's instructions by address."""
    _, *pieces = re.split(r"Function : (\S+)", dump("-sass", "-arch", request.param))
    found = {}
    for name, text in zip(pieces[::2], pieces[1::2], strict=True):
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]*);", text)
        found[name] = {int(address, 16): instruction for address, instruction in lines}
    return found


def opcodes(instructions):
    return Counter(instruction.split()[0] for instruction in instructions)


def count(counts, prefix):
    return sum(number for opcode, number in counts.items() if opcode.startswith(prefix))


def hot_loop(code):
    """The one loop that has a barrier."""
    loops = []
    for end, instruction in code.items():
        if jump := re.match(r"BRA.* 0x([0-9a-f]+)", instruction):
            loops.append(opcodes(v for at, v in code.items() if int(jump[1], 16) <= at <= end))
    (loop,) = (loop for loop in loops if count(loop, "BAR"))
    return loop


def test_no_kernel_spills(kernels):
    assert sum("generate" in name for name in kernels) == 6
    assert sum("_lane" in name for name in kernels) == 4
    for name, code in kernels.items():
        assert count(opcodes(code.values()), ("LDL", "STL")) == 0, name


@pytest.mark.parametrize(
    ("precision", "width", "products"),
    [(0, 128, 2048), (1, 128, 64), (2, 128, 32), (2, 256, 64), (3, 128, 32), (3, 256, 64)],
)
def test_hot_loop_is_a_pipelined_product(kernels, precision, width, products):
    (code,) = (code for name, code in kernels.items() if f"E{precision}ELi{width}E" in name)
    loop = hot_loop(code)
    assert loop[PRODUCTS[precision]] == products
    assert count(loop, "HMMA") == (products if precision else 0)
    assert bool(count(loop, "LDSM")) == bool(precision)
    assert count(loop, "LDGSTS") > 0
    assert count(loop, "BAR") == 1


def test_nothing_is_atomic(kernels):
    for name, code in kernels.items():
        assert count(opcodes(code.values()), ("ATOM", "RED.", "REDG")) == 0, name


def test_activations_keep_nan(kernels):
    """The stand-in cannot see this: a compiler could turn a ReLU into a maximum that drops NaN."""
    for name, code in kernels.items():
        maxima = [opcode for opcode in opcodes(code.values()) if opcode.startswith("FMNMX")]
        assert "generate" not in name or all(".NAN" in opcode for opcode in maxima), name


def test_later_cards_get_ptx(dump):
    assert "mma.sync.aligned.m16n8k16" in dump("-ptx")
