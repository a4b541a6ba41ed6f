"""Searches shortlists on a second device, with Triton's interpreter, as a CUDA graph would.

A graph replays the launches that it saw, so they must not depend on any value, and the host must
neither read from the device nor copy to it.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from copy import copy
from itertools import product
from math import inf, nan
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from pyzsl.nn._settings import Rule
from pyzsl.ops import _library, _triton
from tests.conftest import patching_once
from tests.device.elsewhere import DEVICE, Elsewhere, Held, aten, is_elsewhere
from tests.nn.forms import MODES, Form

SIZE = 32
READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Waited(AssertionError):
    pass


class Launch(NamedTuple):
    name: str
    arguments: str  # every number, and each tensor's shape and dtype


def _waits(func, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    on_host = any(tensor.dim() and not isinstance(tensor, Held) for tensor in tensors)
    if not any(isinstance(tensor, Held) for tensor in tensors):
        return on_host and any(map(is_elsewhere, leaves))
    if on_host or kwargs.get("device") == torch.device("cpu"):
        return True
    if func.overloadpacket in INDEXING:  # a mask is counted on the host
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(READS & set(func.tags))


class Graph(Elsewhere):
    """Notes every operator and kernel, also within pyzsl's operators, and raises at a wait."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def note(self, name, arguments):
        described = tree_map_only(torch.Tensor, lambda t: (*t.shape, t.dtype), arguments)
        self.launches.append(Launch(name, repr(described)))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "pyzsl":
            return self.within(func, args, kwargs)
        if _waits(func, args, kwargs):
            raise Waited(func)
        if not func.is_view:
            self.note(str(func), (args, kwargs))
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextmanager
def captured():
    """Gives the list of launches. Triton takes every operator."""
    graph, interpret = Graph(), InterpretedFunction.run

    def launch(kernel, **arguments):
        graph.note(f"triton.{kernel.__name__}", arguments)
        with _disable_current_modes():
            interpret(kernel, **tree_map_only(Held, lambda held: held.inner, arguments))

    def read(*_, **__):
        raise Waited("a copy to Python")

    with (
        patch.object(InterpretedFunction, "run", launch),
        patch.object(_library, "choose", lambda *_: _triton),
        patch.multiple(Held, tolist=read, numpy=read),
        graph,
    ):
        yield graph.launches


def check_that_waits_are_noticed():
    with Elsewhere():
        x = torch.ones(3, device=DEVICE)
    for wait in [
        lambda: x[0].item(),
        lambda: bool(x.any()),
        lambda: torch.equal(x, x),
        lambda: x[x > 0],
        lambda: x[torch.arange(2)],
        lambda: x.repeat_interleave(x.long()),
        lambda: torch.ones(3).to(DEVICE),
        lambda: torch.empty(3).copy_(x),
        x.nonzero,
        x.unique,
        lambda: x.tolist(),
        x.cpu,
    ]:
        with pytest.raises(Waited), captured():
            wait()


def moved(gate, form):
    """The gate on the device, after the one call that may come before a graph."""
    with Elsewhere():
        there = copy(gate).to(DEVICE)
        there(form.x.to(DEVICE), form.z.to(DEVICE))
    return there


def search(gate, x, z):
    """The answer, on the CPU, and the launches."""
    with Elsewhere():
        x, z = x.to(DEVICE), z.to(DEVICE)
    with captured() as launches:
        out = gate(x, z)
    return tree_map_only(Held, lambda held: held.inner, vars(out)), launches


def shortlisted(form, prior=False, rule=None, **options):
    gate = form.gate(prior=form.prior if prior else None, **options)
    gate.remove_classes(form.labels[:1])
    gate.fit_shortlist(form.z, SIZE, centres=2, components=8)
    gate._change(lambda old: old.with_settings(shortlist_rule=rule))
    return gate


def with_twins(name, **sizes):
    form = Form(name, **sizes)
    form.attributes[1] = form.attributes[form.labels[1]]
    return form


def check(name, precision, **options):
    form = with_twins(name, classes=150, samples=4)
    here = shortlisted(form, precision=precision, **options)
    there = moved(here, form)
    # An easy sample, one that resembles no class, one with NaN, and one with a far latent.
    x, z = form.x.flip(0), form.z.flip(0)
    x[1], x[2, 0], z[3] = 100 * torch.randn_like(x[1]), nan, 1e3
    (found, launches), (odd, again) = search(there, form.x, form.z), search(there, x, z)
    assert again == launches
    assert odd["label"][[0, 2]].tolist() == [found["label"][-1], -1]

    expected = vars(here(form.x, form.z))
    if precision != "bfloat16":
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
    # In bfloat16 the two devices round at different steps, which may move a shortlist's edge.
    for field in ("seen_logits", "unseen_logits"):
        assert_close(found[field][:, 0], expected[field][:, 0], rtol=0.02, atol=0.02)

    names = [launch.name for launch in launches]
    assert counted(with_twins(name, classes=1500, samples=4), precision, **options) == names
    kernels = Counter(name for name in names if name.startswith("triton."))
    assert kernels["triton.scan"] == kernels["triton.merge"] in (1, 2)
    print(name, precision, options, len(names), "launches, with", dict(kernels))


def counted(form, precision="float32", **options):
    """The names of the launches. No kernel is interpreted, which would take minutes."""

    def skip(kernel, best_classes=None, **_):
        if best_classes is not None:
            best_classes.zero_()

    there = moved(shortlisted(form, precision=precision, **options), form)
    with patch.object(InterpretedFunction, "run", skip):
        return [launch.name for launch in search(there, form.x, form.z)[1]]


def check_many_classes():
    """They have more scores than the CPU forms at once. Nor does a tuned gate's rule add any."""
    few, many = (Form("layers", classes, samples=128) for classes in (300, 40_000))
    assert counted(few) == counted(many) == counted(few, rule=Rule(3, inf, inf, inf))


def check_far_classes():
    """They are tried beside the shortlist, and a removed one is not."""
    form = Form("layers", samples=4)
    form.attributes[-3:] *= 1e4
    with torch.no_grad():
        form.x[:2] = form.module(form.z[:2], form.attributes[-2:])
    here = shortlisted(form)
    here.remove_classes(torch.tensor([299]))
    found, launches = search(moved(here, form), form.x, form.z)
    assert found["label"].tolist() == here(form.x, form.z).label.tolist()
    assert found["label"][[0, 2, 3]].tolist() == [298, *form.labels[2:]]
    (product,) = (launch for launch in launches if launch.name == "triton._distance")
    assert f"'slots': {SIZE + 3}," in product.arguments


def usual():
    check_that_waits_are_noticed()
    check("layers", "bfloat16")
    check("deep", "int8")
    check_many_classes()
    check_far_classes()


def extended():
    for (name, precision), prior in product(MODES, (False, True)):
        if name != "function":  # which its user moves, and which runs as "convolutional" does
            check(name, precision, prior=prior)
    for name, metric in product(
        ("layers", "deep", "convolutional", "prototypes"), ("cosine", "dot")
    ):
        check(name, "bfloat16", metric=metric)
    check("layers", "float32", memory_budget=0)
    check("deep", "int8", memory_budget=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with patching_once():
        {"usual": usual, "extended": extended}[sys.argv[1]]()
    print("agreed", file=sys.stderr)
