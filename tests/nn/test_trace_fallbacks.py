"""Modules that do not fuse, and modules that are refused."""

import random
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from pyzsl.nn import _trace
from pyzsl.nn._copied import Copied
from pyzsl.nn._program import Call, Program, Value
from pyzsl.nn._trace import trace
from tests.nn import generators
from tests.nn.tracing import INDICES, A, Net, Z, assert_close, checked, in_float64, net, outputs
from tests.tiers import every


def assigned(m, z, a):
    hidden = m.joined(z, a)
    hidden[:, :3] = 0
    return m.last(hidden).tanh()


@pytest.mark.parametrize(
    ("forward", "reason", "ending"),
    every(
        2,
        [
            (
                lambda m, z, a: m.last((h := m.joined(z, a).relu()) + m.middle(h).relu()).sigmoid(),
                "add in forward needs an earlier hidden layer",
                "sigmoid",
            ),
            (
                lambda m, z, a: m.last(
                    functional.layer_norm(m.joined(z, a).view(-1, 2, 5), [5]).flatten(1)
                ),
                "layer_norm in forward",
                "identity",
            ),
            (lambda m, z, a: m.last(m.joined(z, a).clamp(0, 1e9)), "clamp in forward", "identity"),
            (lambda m, z, a: functional.normalize(m.plain(z, a)), "normalize in forward", None),
            (lambda m, z, a: m.plain(z, a).tanh().flip(1), "cut, joined or reordered", None),
            (assigned, "__setitem__ in forward", "tanh"),
        ],
    ),
)
def test_other_graphs_become_programs(forward, reason, ending):
    plan = checked(net(forward))
    assert isinstance(plan.body, Program)
    assert reason in str(plan)
    assert (None if plan.head is None else plan.activation) == ending


@pytest.fixture(scope="module")
def decoder():
    case = generators.case("convolutional")
    return case, trace(case.module, case.latents(1), case.attributes(5))


def test_a_plan_names_the_layer_that_prevents_fusion(decoder):
    assert str(decoder[1]) == (
        "Not fused: layer 'decoder.0' (ConvTranspose2d) reads both the sample and the class, "
        "and has no fused form."
    )


@pytest.mark.parametrize("rows", [0, 1, 7, 300])
def test_a_program_takes_any_rows_with_any_strides(decoder, rows):
    case, plan = decoder
    z, attributes = case.latents(1), case.attributes(300).T.contiguous().T
    found = plan(z.expand(rows, -1), attributes[:rows])
    assert_close(found, case.generated(z, attributes)[0, :rows])


@pytest.mark.slow
def test_a_program_follows_autocast_and_compiles_whole(decoder):
    case, plan = decoder
    z, attributes = case.latents(5), case.attributes(5)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert torch.equal(plan.body(z, attributes), case.module(z, attributes).flatten(1))

    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.plan = plan

        def forward(self, z, attributes):
            return self.plan(z, attributes)

    compiled = torch.compile(Holder(), fullgraph=True, backend="eager", dynamic=True)
    assert torch.equal(compiled(z, attributes), plan(z, attributes))


def test_a_program_frees_what_it_no_longer_needs():
    results, alive = [], []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten.sin.default:
                results.append(weakref.ref(result))
                alive.append(sum(earlier() is not None for earlier in results))
            return result

    program = Program(1, [], [Call("sin.default", [Value(i)], {}) for i in range(5)], 4)
    with Counting():
        program(Z)
    assert alive == [1, 2, 2, 2, 2]


def test_a_fusion_that_is_slightly_wrong_gives_way(monkeypatch):
    def with_the_other_gelu(graph, fold_branches, fused=_trace.fused):
        plan = fused(graph, fold_branches)
        return replace(plan, steps=(*plan.steps[:2], plan.steps[2]._replace(operation="gelu_tanh")))

    monkeypatch.setattr(_trace, "fused", with_the_other_gelu)
    plan = checked(net(lambda m, z, a: m.last(functional.gelu(m.joined(z, a)))))
    assert isinstance(plan.body, Program)


def hidden_branch(m, z, a):
    try:
        large = bool(z.abs().max() > 1e6)
    except Exception:
        large = False
    return m.plain(z.sign() if large else z, a)


def guarded(m, z, a):
    assert a.abs().max() < 1e9
    output = m.plain(z, a)
    return output.nan_to_num() if output.isnan().any() else output


def assigned_data(m, z, a):
    z.data = z.data.clamp(-1e6, 1e6)
    return m.plain(z, a)


# The forward, a part of the reason, and whether a sample's classes may share a call.
COPIED = {
    "a branch on z": (
        lambda m, z, a: m.plain(z / 2 if z.abs().max() > 1.5 else z, a),
        "(test_trace_fallbacks.py, line",
        True,
    ),
    "a branch on the class": (
        lambda m, z, a: m.plain(z, a / 2 if a.abs().max() > 1.5 else a),
        "branches on the data",
        False,
    ),
    "a branch on classes yet to come": (
        lambda m, z, a: m.plain(z, a / 2 if a.abs().max() > 100 else a),
        "one pair at a time",
        False,
    ),
    "a branch that no probe takes": (
        lambda m, z, a: m.last((h := m.joined(z, a)) / (2 if h.max() > 1e9 else 1)),
        "one pair at a time",
        False,
    ),
    "guards": (guarded, "branches on the data", True),
    "classes mixed in NumPy": (
        lambda m, z, a: m.plain(z, a / max(100, a.numpy().max())),
        "one pair at a time",
        False,
    ),
    "NumPy": (lambda m, z, a: m.plain(torch.from_numpy(np.tanh(z.numpy())), a), "NumPy", True),
    "one row": (lambda m, z, a: m.plain(z, a) * (1 + (len(z) == 1)), "not always", False),
    "many rows": (lambda m, z, a: m.plain(z, a) * (1 + (len(z) > 100)), "batch size", False),
    "very many rows": (lambda m, z, a: m.plain(z, a) * (1 + (len(z) > 280)), "batch size", True),
    "a loop": (lambda m, z, a: m.plain(torch.stack([row.sin() for row in z]), a), "by row", True),
    "another path for export": (
        lambda m, z, a: m.plain(z, a) * (1 + torch.compiler.is_exporting()),
        "not always",
        True,
    ),
    "an unlisted operation": (lambda m, z, a: m.plain(torch.fft.fft(z).abs(), a), "fft", True),
    "a branch that hides its failure": (hidden_branch, "branches on the data", True),
    "an assignment to data": (assigned_data, "cannot follow", True),
}


@pytest.mark.parametrize("name", every(4, COPIED))
def test_without_a_graph_each_pair_gets_the_answer_that_it_would_get_alone(name):
    forward, reason, together = COPIED[name]
    module = net(forward)
    plan = checked(module)
    assert isinstance(plan.body, Copied)
    assert reason in plan.reason
    assert (plan.body.most_rows > 1) == together
    z, a = Z[[1] * 300 + [2] * 12], A.repeat(26, 1)
    assert_close(outputs(plan, z, a), in_float64(module, z, a))
    assert plan(Z[:0], A[:0]).shape == (0, 8)


def test_a_copied_module_is_called_once_for_each_sample():
    sizes = []
    module = net(lambda m, z, a: m.plain(z, a.squeeze()) if z.numpy().size else None)
    module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    plan = trace(module, Z, A)
    sizes.clear()
    z = torch.cat([Z[[0] * 5 + [1]], torch.full((6, 4), torch.nan)])
    assert_close(outputs(plan, z)[:6], in_float64(net(), z)[:6])
    assert sizes == [5, 2, 6]  # it fails on a single row


def test_a_copy_does_not_reach_the_original_through_a_closure():
    module = net(COPIED["NumPy"][0])
    module.last.register_forward_hook(lambda layer, inputs, output: output * module.middle.bias[0])
    expected = module(Z, A).detach()
    plan = trace(module, Z, A)
    module.middle.bias.data.zero_()
    assert_close(outputs(plan), expected)


def test_a_forward_that_insists_on_float64_keeps_it():
    plan = checked(net(lambda m, z, a: m.plain(z.double(), a.double())).double())
    assert plan.reason == "forward runs only in torch.float64"


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (lambda: nn.Dropout(1e-6), r"'layer' \(Dropout\)"),
        (lambda: nn.BatchNorm1d(8), r"'layer' \(BatchNorm1d\)"),
        (lambda: parametrizations.spectral_norm(nn.Linear(8, 8)), ""),
    ],
)
def test_training_mode_is_refused_where_it_matters(layer, named):
    module = net(lambda m, z, a: m.layer(m.plain(z, a)), layer=layer).train()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(ValueError, match=f"training mode.*{named}.*eval"):
        trace(module, Z, A)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def counting(m, z, a):
    m.calls = getattr(m, "calls", 0) + 1
    return m.plain(z, a) * (1 + (m.calls > 10**6))


def averaging(m, z, a):
    m.mean = getattr(m, "mean", 0) + 1e-12 * z.abs().mean()
    return m.plain(z + m.mean, a)


def initialising(m, z, a):
    if m.last.bias.any():
        m.last.bias.data.zero_()
    return m.plain(z, a)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, z, a: m.plain(z + 1e-12 * torch.randn_like(z), a), "draws random"),
        (lambda m, z, a: functional.dropout(m.plain(z, a), 0.1), "draws random"),
        (lambda m, z, a: m.plain(z, a) * (random.random() < 2), "draws random"),
        (lambda m, z, a: m.plain(z, a) * (np.random.rand() < 2), "draws random"),
        (lambda m, z, a: m.plain(z, a) * m.own.random(), "different outputs"),
        (counting, r"own state \(calls\)"),
        (averaging, r"own state \(mean\)"),
        (initialising, r"own state \(last.bias\).*call it once"),
        (lambda m, z, a: m.plain(z - z.mean(0), a), "mixes or counts the rows"),
        (lambda m, z, a: (h := m.plain(z, a)) + 1e-4 * h.tanh().roll(1, 0), "mixes or counts"),
        (lambda m, z, a: m.plain(z, a) + torch.arange(len(z))[:, None], "mixes or counts"),
        (lambda m, z, a: m.plain(z, a) / len(z), "mixes or counts"),
        (lambda m, z, a: (m.plain(z, a), z), "not a tuple"),
        (lambda m, z, a: m.plain(z, a).long(), "not one of torch.int64"),
        (lambda m, z, a: m.plain(z, a)[:1], r"not the shape \[1, 8\]"),
        (lambda m, z, a: m.plain(z, a) / 0, "gives NaN or infinity"),
        (lambda m, z, a: m.plain(z, z), r"fails for z of shape \[8, 4\] and a of shape \[8, 5\]"),
    ],
)
def test_what_is_no_function_of_one_pair_is_refused(forward, message):
    module = net(forward, own=lambda: random.Random(0))
    states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
    with pytest.raises(ValueError, match=message):
        trace(module, Z, A)
    assert states == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2])


def overflowing():
    module = net().double()
    module.last.weight.data[0, 0] = 1e300
    return module


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda: (Net.plain, Z, A), TypeError, "from_generator"),
        (lambda: (net(lock=threading.Lock), Z, A), TypeError, "cannot be copied.*from_generator"),
        (lambda: (net(last=lambda: nn.LazyLinear(8)), Z, A), ValueError, "last.weight is lazy"),
        (lambda: (net().to("meta"), Z, A), ValueError, "meta device"),
        (lambda: (overflowing(), Z, A), ValueError, "last.weight must be finite"),
        (lambda: (net(), Z[:0], A), ValueError, "at least one latent"),
        (lambda: (net(), Z.long(), A), TypeError, "example_z must be floating"),
        (lambda: (net(), Z, A.numpy()), TypeError, "attributes must be a tensor"),
        (lambda: (net(), Z, A.log()), ValueError, "attributes must be finite"),
        (lambda: (net(), Z, INDICES + 2**24), ValueError, "up to 16777216"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        trace(*arguments())
