"""What pyzsl is running on, for bug reports and beside every timing."""

import platform

import numpy as np
import torch

import pyzsl
from pyzsl._runtime.device import Device, resolve
from pyzsl.ops import BACKENDS, native, obstacle


def describe(device: Device = None) -> dict[str, object]:
    """Versions, the hardware and the back ends, as values that JSON can hold."""
    place = resolve(device)
    obstacles = {
        name: obstacle(
            name, torch.empty(0, dtype=torch.float32, device="cpu" if name == "cpu" else place)
        )
        for name in BACKENDS
        if name != "auto"
    }
    return {
        "pyzsl": pyzsl.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "gpu": torch.cuda.get_device_name(place) if place.type == "cuda" else None,
        "threads": torch.get_num_threads(),
        "instruction_set": native.instruction_set(),
        "instruction_sets": native.instruction_sets(),
        "backends": {
            name: f"unavailable: {reason}" if reason else "available"
            for name, reason in obstacles.items()
        },
    }
