"""The `device` argument of the models and the benchmarks."""

import torch

Device = str | torch.device | None


def resolve(device: Device) -> torch.device:
    """None is a GPU where there is one. The result has its index, as a tensor's device has."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a string or a torch.device, not {type(device).__name__}")
    try:
        probe = torch.zeros(1, device=str(device).lower())
        probe.cpu()
    except (AssertionError, ImportError, RuntimeError) as error:  # torch raises each of these
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"device {str(device)!r} cannot be used: {cause}") from None
    return probe.device


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16, and does not merely store it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    flags = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(flags.get, ("avx512_bf16", "amx_bf16", "bf16")))
