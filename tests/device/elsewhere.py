"""A second device for machines without one. Its tensors hold CPU tensors, and mix with none.

Registering it cannot be undone, so it is for a process of its own.
"""

import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten


class Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


_setup_privateuseone_for_python_backend("elsewhere", Module())
DEVICE = torch.device("elsewhere:0")
# Its autocast changes no dtype.
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        held = cls._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=DEVICE,
        )
        held.inner = inner
        return held

    def tolist(self):
        return self.inner.tolist()

    def numpy(self, *, force=False):
        assert force, "NumPy cannot read another device's memory"
        return self.inner.numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def is_elsewhere(value):
    return isinstance(value, torch.device) and value.type == DEVICE.type


def run(func, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    held = any(isinstance(leaf, Held) for leaf in leaves)
    if not held and not any(map(is_elsewhere, leaves)):
        return func(*args, **kwargs)
    # As on a GPU, only scalars, indices and the source of a copy may come from the CPU.
    indexing = func.overloadpacket in (aten.index, aten.index_put_, aten._index_put_impl_)
    if held and func is not aten.copy_.default:
        strict = tree_leaves((args[0], args[2:]) if indexing else (args, kwargs))
        strays = [t for t in strict if isinstance(t, torch.Tensor) and not isinstance(t, Held)]
        assert not any(t.dim() for t in strays), f"{func} mixes two devices"

    def on_cpu(value):
        if isinstance(value, Held):
            return value.inner
        return torch.device("cpu") if is_elsewhere(value) else value

    out = func(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
    if kwargs.get("device") == torch.device("cpu"):
        return out
    if func is aten.copy_.default:
        return args[0]
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Held, out))


class Elsewhere(TorchDispatchMode):
    def within(self, func, args, kwargs):
        """Runs an operator that is written in Python on this device's tensors, as a GPU would."""
        with self:
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "pyzsl::live_gate":  # what a gate's call becomes under any mode
            return self.within(func, args, kwargs or {})
        return run(func, args, kwargs or {})


def lstm_cell(x, state, *weights):
    i, f, g, o = (linear(x, *weights[::2]) + linear(state[0], *weights[1::2])).chunk(4, 1)
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def lstm(self, x):
    states = [(x.new_zeros(len(x), self.hidden_size),) * 2]
    for word in x.unbind(1):
        states.append(lstm_cell(word, states[-1], *self.parameters()))
    return torch.stack([hidden for hidden, _ in states[1:]], 1), None


def with_plain_lstms():
    """Off the CPU, torch calls a fused cell that the CPU lacks."""
    torch.lstm_cell, torch.nn.LSTM.forward = lstm_cell, lstm
