"""Every tile compiles for Ampere and Hopper, to the instructions that it was designed for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.hazards import overwritten_operands
from tests.kernels.spaces import ARITHMETICS, PRODUCTS
from tests.ops.support import VARIANTS

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
LEAST_SHARED_BYTES = 99 << 10  # sm_86, sm_89 and sm_120
MATRIX_INSTRUCTION = {80: "mma.sync", 90: "wgmma.mma_async"}


def compile_everything(architecture, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.ahead_of_time", str(architecture), *arguments],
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


def check_kernel(kernel, architecture):
    assert kernel["shared"] <= SHARED_BYTES[architecture], kernel
    assert not uses(kernel, "atom", "red"), f"its results would not repeat: {kernel}"
    assert not kernel["overwritten_operands"], f"it races with the tensor cores: {kernel}"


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
        assert max(kernel["products_between_waits"]) > 1, f"its products are serialised: {kernel}"
        assert kernel["stack"] == 0, f"it spills registers: {kernel}"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90], ids="sm_{}".format)
def test_every_configuration_fits_the_card_and_uses_its_tensor_cores(architecture):
    kernels = compile_everything(architecture)
    for kernel in kernels:
        check_kernel(kernel, architecture)

    products = [kernel for kernel in kernels if "tile" in kernel]
    tiles = sum(len(getattr(module.SPACE, name)) for module in PRODUCTS for name in ARITHMETICS)
    assert len(products) == 2 * tiles
    for kernel in products:
        check_product(kernel, architecture)

    sources = Path(PRODUCTS[0].__file__).parent.glob("*.py")
    declared = sum(source.read_text().count("\n@kernel\n") for source in sources)
    assert len({kernel["name"] for kernel in kernels}) == declared


@pytest.mark.slow
def test_every_activation_and_metric_compiles_to_a_pipelined_product():
    kernels = compile_everything(90, "functions")
    for kernel in kernels:
        check_kernel(kernel, 90)
    names = {f"_{module.SPACE.name}" for module in PRODUCTS}
    products = [kernel for kernel in kernels if kernel["name"] in names]
    assert len(products) > 2 * len(VARIANTS)
    for kernel in products:
        check_product(kernel | {"default": True, "arithmetic": "narrow", "grouped": True}, 90)


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["MOV R14, R1"])])
def test_operand_overwritten_in_the_next_step_is_found(pending, found):
    loop = f"""
        /*0000*/ MOV R8, R1 ;
        /*0010*/ MOV R14, R1 ;
        /*0020*/ HGMMA.64x64x16.F32 R24, R8, gdesc[UR8], R24, gsb0 ;
        /*0030*/ HGMMA.64x64x16.F32 R24, R12, gdesc[UR8], R24, gsb0 ;
        /*0040*/ WARPGROUP.DEPBAR.LE gsb0, {pending:#x} ;
        /*0050*/ @P0 BRA 0x0 ;
        /*0060*/ EXIT ;
    """
    assert overwritten_operands(loop) == found
