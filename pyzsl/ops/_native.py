"""Loads the compiled module, and applies the instruction set that PYZSL_ISA names."""

import os
from importlib.util import find_spec
from pathlib import Path

import torch  # noqa: F401  (first, so that the kernels share its OpenMP runtime)

if find_spec("pyzsl._C") is None:
    raise ImportError(
        f"pyzsl was imported from {Path(__file__).parents[1]}, and its compiled kernels are not "
        "built for this Python. Run `pip install .` in the checkout."
    )

from pyzsl import _C as native

if requested := os.environ.get("PYZSL_ISA"):
    try:
        native.set_instruction_set(requested.lower())
    except ValueError as error:
        raise ValueError(f"PYZSL_ISA: {error}") from None

__all__ = ["native"]
