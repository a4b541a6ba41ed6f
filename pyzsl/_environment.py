"""What pyzsl is running on, for bug reports and beside every timing."""

import platform

import numpy as np
import torch

import pyzsl
from pyzsl.ops import _backends
from pyzsl.ops._native import native


def describe() -> dict[str, object]:
    """Versions, the CPU and the back ends, as values that JSON can hold."""
    probe = torch.empty(0, dtype=torch.float32, device="cpu")
    obstacles = {
        name: _backends.obstacle(name, probe) for name in _backends.NAMES if name != "auto"
    }
    return {
        "pyzsl": pyzsl.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "instruction_set": native.instruction_set(),
        "instruction_sets": native.instruction_sets(),
        "backends": {
            name: f"unavailable: {obstacle}" if obstacle else "available"
            for name, obstacle in obstacles.items()
        },
    }
