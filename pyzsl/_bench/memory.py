"""Memory on a GPU as torch sees it, and on the CPU as the operating system does.

Torch's profiler misses what the CPU kernels allocate. The GPU kernels allocate through torch.
"""

import ctypes
import gc
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _read_bytes(path: Path, field: str) -> int:
    return 1024 * int(path.read_text().partition(f"{field}:")[2].split()[0])


def available() -> int:
    """The bytes that this process can still take."""
    try:
        room = _read_bytes(Path("/proc/meminfo"), "MemAvailable")
    except (OSError, IndexError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for limit in _CGROUP_LIMITS:
        # In a container, meminfo describes the host.
        with suppress(OSError, ValueError):
            room = min(room, int(Path(limit).read_text()) - _read_bytes(_STATUS, "VmRSS"))
    return room


def shortage(needed: int, device: torch.device) -> str | None:
    """Why so many bytes cannot be had, or None if they can."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available()
    if needed <= room:
        return None
    return f"needs about {needed >> 20:,} MiB of memory, and {room >> 20:,} MiB is free"


def _reset_peak() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_extra_on_gpu(call: Callable[[], object], device: torch.device) -> int:
    """How far allocated memory rises during a call, in bytes."""
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    call()
    return torch.accelerator.max_memory_allocated(device) - before


def peak_extra(call: Callable[[], object]) -> int | None:
    """How far resident memory rises during a call, in bytes; None without Linux and glibc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim") or not _reset_peak():
        return None
    # Freed blocks stay resident, and a call that reused them would seem to need nothing.
    # malloc_trim misses the top of a worker thread's heap: only that thread's next free trims it.
    libc.mallopt(_M_TRIM_THRESHOLD, 0)
    try:
        call()
        gc.collect()
        libc.malloc_trim(0)
        _reset_peak()
        before = _read_bytes(_STATUS, "VmRSS")
        call()
        return max(0, _read_bytes(_STATUS, "VmHWM") - before)
    finally:
        # Once told a threshold, glibc stops raising its own. These are where they would end.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
