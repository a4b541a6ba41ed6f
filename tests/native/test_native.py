"""Builds test_kernels.cpp, and runs it under sanitizers and on emulated CPUs."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pyzsl.ops._native import native

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Parses the standard headers once. Each instruction set still has an object file of its own.
UNITY = {"CMAKE_UNITY_BUILD": "ON", "CMAKE_UNITY_BUILD_BATCH_SIZE": 0}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        stop = pytest.fail if os.environ.get("PYZSL_REQUIRE_TOOLS") else pytest.skip
        stop(f"needs {', '.join(missing)}")


def run(*command):
    # The program runs more threads than there may be cores, where spinning wastes time slices.
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=900, check=False
    )
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


def build(folder, **settings):
    require("cmake", "ninja", settings.get("CMAKE_CXX_COMPILER", "c++"))
    options = [f"-D{name}={value}" for name, value in settings.items()]
    run("cmake", "-S", ROOT, "-B", folder, "-GNinja", "-DPYZSL_NATIVE_TESTS=ON", *options)
    run("cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))
    return folder / "test_kernels"


def sets_that_pass(*command):
    return set(re.findall(r"^(\w+): [1-9]\d* checks, 0 failures$", run(*command), re.MULTILINE))


@pytest.fixture(scope="module")
def host_program(tmp_path_factory):
    require("qemu-x86_64")
    return build(tmp_path_factory.mktemp("host"), CMAKE_BUILD_TYPE="Release")


def test_kernels_are_clean_under_sanitizers(tmp_path):
    flags = "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    program = build(tmp_path, CMAKE_CXX_FLAGS=flags, **UNITY)
    assert sets_that_pass(program) == set(native.instruction_sets())


@on_x86
def test_neon_kernels_are_right(tmp_path):
    require("qemu-aarch64")
    program = build(
        tmp_path,
        CMAKE_BUILD_TYPE="Release",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
        **UNITY,
    )
    libc = Path(run("aarch64-linux-gnu-g++", "-print-file-name=libc.so.6").strip()).resolve()
    for cpu in ("cortex-a53", "cortex-a76"):  # only the second has the integer dot product
        found = sets_that_pass("qemu-aarch64", "-cpu", cpu, "-L", libc.parents[1], program)
        assert found == {"neon", "portable"}


@on_x86
@pytest.mark.parametrize(
    ("cpu", "sets"), [("Nehalem", {"portable"}), ("Haswell", {"avx2", "portable"})]
)
def test_older_cpu_meets_no_instruction_that_it_lacks(host_program, cpu, sets):
    assert sets_that_pass("qemu-x86_64", "-cpu", cpu, host_program) == sets
