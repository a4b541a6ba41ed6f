"""Keeps torch and the kernels working in a forked child.

A child inherits OpenMP's record of its parent's threads but not the threads, and would wait for
them for ever. So they are ended before a fork, and each process starts its own when it needs them.
"""

import ctypes
import os
import sys

_OMP_PAUSE_SOFT = 1


def _end_openmp_threads() -> None:
    if (torch := sys.modules.get("torch._C")) is not None:
        # Looked up through torch's library, since a process may hold several OpenMP runtimes.
        ctypes.CDLL(torch.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _restart_torch_pool() -> None:
    """torch leaves this to the child's new threads, and fails an assertion if two try at once."""
    if (torch := sys.modules.get("torch._C")) is not None:
        threads = torch.get_num_threads()
        torch.init_num_threads()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


os.register_at_fork(before=_end_openmp_threads, after_in_child=_restart_torch_pool)
