"""Whether this thread's calls are being recorded as a graph.

`torch.compiler.is_compiling` and `is_exporting` answer for the whole process, in which another
thread may be reading a module into a plan.
"""

import torch


def is_recorded() -> bool:
    """By `torch.compile`, by an export, or by anything else that watches the operators."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0  # noqa: SLF001


def is_exported() -> bool:
    """Tensors then hold no values."""
    return torch.compiler.is_exporting() and is_recorded()
