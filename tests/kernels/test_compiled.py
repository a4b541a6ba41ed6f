"""Every tile compiles for Ampere and Hopper, to the instructions that it was designed for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.spaces import ARITHMETICS, PRODUCTS

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
LEAST_SHARED_BYTES = 99 << 10  # sm_86, sm_89 and sm_120
MATRIX_INSTRUCTION = {80: "mma.sync", 90: "wgmma.mma_async"}


def compile_everything(architecture):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.ahead_of_time", str(architecture)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def uses(kernel, *prefixes):
    return [name for name in kernel["instructions"] if name.startswith(prefixes)]


def check_product(kernel, architecture):
    assert uses(kernel, "cp.async"), f"its loads are not pipelined: {kernel}"
    if kernel["default"]:
        assert kernel["shared"] <= LEAST_SHARED_BYTES, kernel
    if kernel["arithmetic"] == "ieee":
        assert not uses(kernel, *MATRIX_INSTRUCTION.values()), f"not true float32: {kernel}"
        return
    operand = "tf32" if kernel["arithmetic"] == "tf32" else "bf16" if kernel["grouped"] else "f16"
    (instruction,) = uses(kernel, MATRIX_INSTRUCTION[architecture])
    assert f".f32.{operand}.{operand}" in instruction, kernel
    if architecture == 90:
        assert max(kernel["wgmma_waits"]) > 0, f"each product is waited for at once: {kernel}"
        assert kernel["stack"] == 0, f"it spills registers: {kernel}"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90], ids="sm_{}".format)
def test_every_configuration_fits_the_card_and_uses_its_tensor_cores(architecture):
    kernels = compile_everything(architecture)
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[architecture], kernel
        assert not uses(kernel, "atom", "red"), f"its results would not repeat: {kernel}"

    products = [kernel for kernel in kernels if "tile" in kernel]
    tiles = sum(len(getattr(module.SPACE, name)) for module in PRODUCTS for name in ARITHMETICS)
    assert len(products) == 2 * tiles
    for kernel in products:
        check_product(kernel, architecture)

    sources = Path(PRODUCTS[0].__file__).parent.glob("*.py")
    declared = sum(source.read_text().count("\n@kernel\n") for source in sources)
    assert len({kernel["name"] for kernel in kernels}) == declared
