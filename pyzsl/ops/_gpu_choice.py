"""Which back end runs a call on a GPU: one that has given right answers, and then the fastest."""

import os
import warnings
from collections.abc import Hashable, Mapping
from threading import RLock
from typing import NamedTuple

import torch

from pyzsl._problem import Problem, Work, operand_of
from pyzsl.ops import _torch, _trials
from pyzsl.ops._calls import Backend


class Fault(NamedTuple):
    cause: str
    wrong: bool  # whether it ran and gave a wrong answer


_faults: dict[Hashable, Fault | None] = {}
_warned: set[Hashable] = set()
_winners: dict[Hashable, Backend] = {}
# A loss and its backward pass, which may run in another thread, must get the same winner.
_lock = RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=RLock()))


def _capturing(work: Work) -> bool:
    """Nothing may wait for the device while a CUDA graph is recorded."""
    return operand_of(work).is_cuda and torch.cuda.is_current_stream_capturing()


def _kind(op: str, work: Work) -> Hashable:
    """What decides which kernels run."""
    operand = operand_of(work)
    variant = (work.functions, work.candidates is None) if isinstance(work, Problem) else None
    return op, operand.device, operand.dtype, variant


def fault(name: str, backend: Backend, op: str, work: Work) -> Fault | None:
    """What is wrong with a back end, by a check that runs once for each kind of call."""
    key = name, _kind(op, work)
    if key not in _faults:
        if _capturing(work):
            return Fault("it needs one call before a CUDA graph is captured", wrong=False)
        try:
            cause = _trials.mismatch(op, backend, work)
            _faults[key] = Fault(cause, wrong=True) if cause else None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler or a driver can fail in any way
            _faults[key] = Fault(f"{type(error).__name__}: {error}", wrong=False)
    return _faults[key]


def _sound(backends: Mapping[str, Backend], op: str, work: Work) -> list[Backend]:
    """Those that pass the check. After a wrong answer, none is trusted."""
    faults = {name: fault(name, backend, op, work) for name, backend in backends.items()}
    device = operand_of(work).device
    for name, found in faults.items():
        if found and (name, device) not in _warned:
            _warned.add((name, device))
            action = 'uses "torch"' if found.wrong else "goes on without it"
            warnings.warn(
                f'backend="{name}" failed its check on {device}, so "auto" {action}: {found.cause}',
                RuntimeWarning,
                stacklevel=2,
            )
    if any(found and found.wrong for found in faults.values()):
        return []
    return [backend for name, backend in backends.items() if not faults[name]]


def fastest(backends: Mapping[str, Backend], op: str, work: Work, k: int) -> Backend:
    """Races these and "torch" once for each kind of call, with sizes rounded to powers of two."""
    sizes = (*work.shape, *work.weight.shape) if isinstance(work, Problem) else tuple(work.shape)
    if 0 in sizes:
        return _torch
    key = _kind(op, work), tuple((size - 1).bit_length() for size in (*sizes, k))
    with _lock:
        if key not in _winners:
            field: list[Backend] = [*_sound(backends, op, work), _torch]
            if len(field) > 1 and not _capturing(work):
                field.sort(key=lambda backend: _trials.seconds(op, backend, work, k))
            _winners[key] = field[0]
        return _winners[key]
