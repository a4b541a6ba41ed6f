"""An nvcc that cannot be used leaves a package without CUDA."""

import os
import shutil

import pytest

from tests.native.test_native import ROOT, require, run

pytestmark = pytest.mark.slow

PROJECT = f"""
cmake_minimum_required(VERSION 3.18)
project(probe LANGUAGES CXX)
add_library(_C MODULE {ROOT}/csrc/module.cpp)
include({ROOT}/csrc/cuda/cuda.cmake)
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "refused", ["*", "*sm_90*"], ids=["rejects the host compiler", "too old for sm_90"]
)
def test_unusable_nvcc_is_passed_over(tmp_path, monkeypatch, refused):
    require("cmake", "ninja")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\ncase "$*" in {refused}) exit 1;; esac\nexec nvcc "$@"\n')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDACXX", os.fspath(nvcc))
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    assert "Building without CUDA" in run("cmake", "-GNinja", "-S", tmp_path, "-B", tmp_path / "b")
    assert "bindings.cpp" not in (tmp_path / "b" / "build.ninja").read_text()
