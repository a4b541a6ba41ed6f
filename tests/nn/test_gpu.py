"""The module on a GPU, against float64 and against the same module on the CPU."""

from copy import copy

import pytest
import torch
from torch.testing import assert_close

from pyzsl.ops._metrics import METRICS
from tests.nn.forms import FORMS, MODES, Form
from tests.nn.many import assert_ranks, assert_same
from tests.ops.support import setting

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def true_float32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def moved(form, gate):
    if form.name == "function":  # which the gate calls, and does not hold
        form.module.to(DEVICE)
    return copy(gate).to(DEVICE), form.x.to(DEVICE), form.z.to(DEVICE)


def on_cpu(out):
    return type(out)(**{name: t if t is None else t.cpu() for name, t in vars(out).items()})


def tolerance_of(precision):
    return 0.03 if precision == "bfloat16" else 1e-3


def assert_replays(gate, x, z):
    """After one call it never waits, and its graph answers for other samples."""
    later, graph = (x.flip(0), z.flip(0)), torch.cuda.CUDAGraph()
    gate(x, z)
    with setting(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, "error"):
        expected = gate(*later)
    with torch.cuda.graph(graph):
        replayed = gate(x, z)
    x.copy_(later[0])
    z.copy_(later[1])
    graph.replay()
    assert_same(replayed, expected)


@pytest.mark.parametrize(("name", "precision"), MODES)
def test_every_form_ranks_as_float64_does(name, precision):
    form = Form(name)
    logits = form.logits()
    gate, x, z = moved(form, form.gate(precision=precision))
    assert_ranks(on_cpu(gate(x, z)), logits, form.seen, tolerance_of(precision))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", FORMS)
def test_metrics_priors_and_masks(name, metric):
    form = Form(name)
    allowed = torch.rand(len(form.seen)) < 0.8
    logits = form.logits(metric) + form.prior
    gate, x, z = moved(form, form.gate(metric=metric, prior=form.prior))
    out = on_cpu(gate(x, z, normalize=True))
    assert_ranks(out, logits, form.seen, 1e-3)
    assert_close(out.log_normalizer.double(), logits.logsumexp(1), rtol=1e-3, atol=1e-3)
    out = on_cpu(gate(x, z, allowed=allowed.to(DEVICE)))
    assert_ranks(out, logits.where(allowed, -torch.inf), form.seen, 1e-3)


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0}], ids=str)
@pytest.mark.parametrize("name", ["layers", "deep", "prototypes"])
def test_the_full_search_replays_in_a_graph(name, options):
    form = Form(name)
    gate = form.gate(**options)
    gate.remove_classes(form.labels[:2])
    assert_replays(*moved(form, gate))


@pytest.mark.parametrize(("name", "precision"), MODES)
def test_a_shortlist_answers_as_on_the_cpu_and_replays_in_a_graph(name, precision):
    form = Form(name)
    here = form.gate(precision=precision)
    here.remove_classes(form.labels[:2])
    here.fit_shortlist(form.z, 64)
    expected, close = here(form.x, form.z), tolerance_of(precision)
    gate, x, z = moved(form, here)
    found = on_cpu(gate(x, z))
    # The devices may differ on a class at the shortlist's edge, which is seldom a side's best.
    for field in ("seen_logits", "unseen_logits"):
        assert_close(vars(found)[field][:, 0], vars(expected)[field][:, 0], rtol=close, atol=close)
    assert_replays(gate, x, z)


@pytest.mark.parametrize("tuned_on", ["cpu", DEVICE])
@pytest.mark.parametrize("name", ["layers", "deep"])
def test_a_tuned_gate_keeps_its_agreement(name, tuned_on):
    form = Form(name, classes=3000, samples=1200)
    exact, gate = form.gate()(form.x[800:], form.z[800:]).label, form.gate().to(tuned_on)
    tuning = gate.tune(form.x[:800].to(tuned_on), form.z[:800].to(tuned_on), agreement=0.98)
    gate, x, z = moved(form, gate)
    assert (gate(x[800:], z[800:]).label.cpu() == exact).double().mean() > 0.96
    if tuning.mode == "shortlist":
        assert_replays(gate, x[:32], z[:32])
