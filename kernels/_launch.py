"""Declaring and launching a kernel."""

import os
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
import torch
import triton

from ._interpreter import INTERPRETED

# Triton compiles again when an integer becomes 1 or a multiple of 16. That pays for widths and
# their strides, whose loads it vectorises. These change with the batch, and must not cause it.
_COUNTS = [
    *("samples", "slots", "first_slot", "parts", "lanes", "k", "keep"),
    *("candidate_stride", "part_stride", "row_stride", "normalizer_stride"),
]
kernel = triton.jit(do_not_specialize=_COUNTS)

_interpreter_lock = Lock()
os.register_at_fork(after_in_child=lambda: globals().update(_interpreter_lock=Lock()))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # enough for the interpreter to split and merge
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch(function: Any, programs: int, **arguments: Any) -> None:
    """Runs on the tensors' device. The grid has one axis, because the other two end at 65,535."""
    if programs == 0:
        return
    arguments.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change
    if INTERPRETED:
        # The interpreter has global state, and NumPy warns of infinities that a GPU just computes.
        with _interpreter_lock, np.errstate(all="ignore"):
            function[(programs,)](**arguments)
    else:
        with torch.cuda.device_of(next(filter(torch.is_tensor, arguments.values()))):
            function[(programs,)](**arguments)
