"""The gate as one operator, for `torch.compile` and `torch.export`.

The search decides much from the data, which a graph cannot. So a compiled call reaches the gate
itself, by a handle, and follows its changes. An exported program holds the gate's state instead,
and prepares a gate from it at its first call.
"""

import io
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pyzsl.nn import _answers as answers
from pyzsl.nn import _saving as saving
from pyzsl.nn._recording import is_exported, is_recorded
from pyzsl.nn._snapshot import Snapshot, snapshot_of
from pyzsl.ops import GateOutput
from pyzsl.ops._library import operator

_gates: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
# By the storage of an exported state, and then by device.
_prepared = WeakIdKeyDictionary()


def new_handle(gate: nn.Module) -> Tensor:
    """A tensor, so that all gates share one graph. Random, so that no other process has it."""
    number = secrets.randbits(63)
    _gates[number] = gate
    return torch.tensor([number], device="cpu")


def answer(
    snapshot: Snapshot,
    handle: Tensor,
    x: Tensor,
    z: Tensor | None,
    normalize: bool,
    allowed: Tensor | None,
) -> GateOutput:
    """`answers.answer`, in a way that whatever is recording this call can keep."""
    if not is_recorded():
        return answers.answer(snapshot, x, z, normalize, allowed)
    if not is_exported():
        call, which = torch.ops.pyzsl.live_gate, handle
    elif snapshot.plan.source != "generator":
        call, which = torch.ops.pyzsl.saved_gate, _state_of(snapshot)
    elif allowed is None:  # a function is no data, so its operations go into the graph
        return answers.answer(snapshot, x, z, normalize)
    else:
        raise ValueError("to export a call with allowed=, make the gate with from_module")
    z = None if z is None else z.detach()
    found = call(which, x.detach(), z, allowed, snapshot.settings.k, normalize)
    return GateOutput(*found)


def _state_of(snapshot: Snapshot) -> Tensor:
    def as_bytes() -> Tensor:
        saved, file = saving.pickled(snapshot), io.BytesIO()
        if saved["generate"] is not None:
            raise ValueError(
                f"the gate cannot be exported, since its generator cannot: {snapshot.plan}"
            )
        torch.save(saved, file)
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()

    # On the exporting thread, every new tensor would be one without values.
    with ThreadPoolExecutor(1) as other:
        return other.submit(as_bytes).result()


# What `torch.compiler.assume_constant_result` does, without the second that its import takes.
_state_of._dynamo_marked_constant = True  # type: ignore[attr-defined]  # noqa: SLF001


def _fields(
    snapshot: Snapshot, x: Tensor, z: Tensor | None, allowed: Tensor | None, k: int, normalize: bool
) -> list[Tensor]:
    if k != snapshot.settings.k:  # assigned since the graph was made
        snapshot = snapshot.with_settings(k=k)
    out = answers.answer(snapshot, x, z, normalize, allowed)
    found = (getattr(out, field.name) for field in fields(out))
    # An operator's results may not share memory.
    return [t.clone(memory_format=torch.contiguous_format) for t in found if t is not None]


def _live(handle: Tensor, *call: Any) -> list[Tensor]:
    if (gate := _gates.get(int(handle))) is None:
        raise RuntimeError(
            "the gate that this graph was made with is gone; torch.export makes one that holds it"
        )
    return _fields(snapshot_of(gate), *call)


def _saved(state: Tensor, x: Tensor, *call: Any) -> list[Tensor]:
    by_device = _prepared.setdefault(state.untyped_storage(), {})
    if x.device not in by_device:
        file = io.BytesIO(state.numpy(force=True).tobytes())
        saved = torch.load(file, map_location=x.device, weights_only=True)
        by_device[x.device] = saving.unpickled(saved)
    return _fields(by_device[x.device], x, *call)


def _fake(
    which: Tensor, x: Tensor, z: Tensor | None, allowed: Tensor | None, k: int, normalize: bool
) -> list[Tensor]:
    each, lists = [x.shape[0]], [x.shape[0], k]
    layout = [(each, torch.int64), (each, torch.bool), (each, torch.float32)]
    layout += 2 * [(lists, torch.int64), (lists, torch.float32)]
    layout += normalize * [(each, torch.float32)]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in layout]


_CALL = "Tensor x, Tensor? z, Tensor? allowed, SymInt k, bool normalize) -> Tensor[]"
# A CUDA graph would replay the tables that the gate had when it was captured.
operator("live_gate", f"(Tensor handle, {_CALL}", _live, _fake, torch.Tag.cudagraph_unsafe)
operator("saved_gate", f"(Tensor state, {_CALL}", _saved, _fake, torch.Tag.cudagraph_unsafe)
