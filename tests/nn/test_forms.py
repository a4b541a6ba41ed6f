"""What holds for a gate however it was made: metrics, priors, masks, changes and saving."""

import copy
import pickle
from functools import cache

import pytest
import safetensors.torch
import torch
from torch import nn

from pyzsl.nn import CounterfactualGate
from pyzsl.ops._metrics import METRICS
from tests.nn.forms import FORMS, MODES, Form
from tests.nn.many import assert_ranks, assert_same
from tests.tiers import every


@cache
def _made(name):
    form = Form(name)
    return form, form.gate()


def made(name, **options):
    """Reading a module takes longer than all the rest, so each is read once."""
    form, gate = _made(name)
    gate = copy.copy(gate)
    for option, value in options.items():
        setattr(gate, option, value)
    return form, gate


def tolerance(name, precision):
    """Other forms score their finalists in float32."""
    once = name in ("layers", "two layers", "convolutional", "function")
    return 0.03 if precision == "bfloat16" and once else 1e-4


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("name", "precision"), MODES)
def test_lists_are_those_of_float64(small_tiles, name, precision, metric):
    f, gate = made(name, precision=precision, metric=metric, scale=3.0)
    logits, close = 3 * f.logits(metric), tolerance(name, precision)
    assert_ranks(gate(f.x, f.z), logits, f.seen, close)
    gate.prior = prior = f.prior.index_fill(0, f.labels[:2], -torch.inf)
    for normalize in (False, True):
        out = gate(f.x, f.z, normalize=normalize)
        assert_ranks(out, logits + prior, f.seen, close)
    expected = (logits + prior).logsumexp(1).float()
    torch.testing.assert_close(out.log_normalizer, expected, rtol=close, atol=close)
    assert_ranks(gate(f.x), 3 * f.logits(metric, 0 * f.z) + prior, f.seen, close)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", FORMS)
def test_a_shortlist_finds_the_best_classes_with_their_priors(name, metric):
    f, gate = made(name, metric=metric, k=1, scale=10.0)
    gate.fit_shortlist(f.z, 40, centres=9, components=48)
    gate.prior = prior = (10 * f.prior).index_fill(0, torch.tensor([5]), 1e3)
    assert_ranks(gate(f.x, f.z), 10 * f.logits(metric) + prior, f.seen)
    gate.prior = None
    assert_ranks(gate(f.x, f.z), 10 * f.logits(metric), f.seen)


@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize(("name", "precision"), MODES)
def test_catalogue_changes_and_masks(name, precision, budget):
    f, gate = made(name, precision=precision, memory_budget=budget)
    close, gone = tolerance(name, precision), torch.arange(200, 300)
    gate.remove_classes(gone)
    new = gate.add_classes(f.attributes[gone], ~f.seen[gone], prior=f.prior[gone])
    gate.set_seen(new, f.seen[gone])
    logits, seen = f.logits(), torch.cat([f.seen, f.seen[gone]])
    logits = torch.cat([logits.index_fill(1, gone, -torch.inf), (logits + f.prior)[:, gone]], 1)
    assert_ranks(gate(f.x, f.z), logits, seen, close)

    masks = torch.rand(9, 400) < torch.tensor([0.9, 0.5, 0.1, 0.01, 0, 1, 0.5, 0.5, 0.5])[:, None]
    masks[7] = masks[1]
    for allowed in (masks[0], masks[2], masks):
        out = gate(f.x, f.z, allowed=allowed)
        assert_ranks(out, logits.where(allowed, -torch.inf), seen, close)
    assert out.label[4] == -1
    gate.fit_shortlist(f.z, 64, centres=2)
    out = gate(f.x, f.z, allowed=masks[2])
    assert_ranks(out, logits.where(masks[2], -torch.inf), seen, close)


def test_a_mask_answers_as_removing_the_other_classes_would():
    f = Form("layers", samples=80)
    f.x += torch.randn_like(f.x)
    gate, allowed = f.gate(), f.seen | (torch.arange(300) % 20 == 0)
    gate.fit_margin(f.x, f.z, f.labels)
    fewer = copy.copy(gate)
    fewer.remove_classes((~allowed).nonzero()[:, 0])
    assert fewer.margin != gate.margin
    for mask in (allowed, allowed.expand(80, -1), allowed.tolist()):
        assert_same(gate(f.x, f.z, allowed=mask), fewer(f.x, f.z))
    assert_same(fewer(f.x, f.z, allowed=torch.ones_like(allowed)), fewer(f.x, f.z))
    fixed = copy.copy(fewer)
    fixed.margin = gate.margin
    assert not torch.equal(fixed(f.x, f.z).is_seen, fewer(f.x, f.z).is_seen)


@pytest.mark.parametrize("name", FORMS)
def test_equal_classes_tie_unless_their_priors_differ(name):
    f, gate = made(name)
    own = f.labels[:1]
    twins = gate.add_classes(f.attributes[own].expand(2, -1), f.seen[own].expand(2))
    lists = "seen_classes" if f.seen[own] else "unseen_classes"
    assert getattr(gate(f.x, f.z), lists)[0].tolist() == [own, *twins]
    gate.prior = torch.zeros(302).index_fill(0, twins[1:], 1e-3)
    assert getattr(gate(f.x, f.z), lists)[0].tolist() == [twins[1], own, twins[0]]


@pytest.mark.parametrize(("name", "precision"), every(2, MODES))
def test_nan_spoils_its_own_sample_alone_and_a_batch_may_be_empty(name, precision):
    f, gate = made(name, precision=precision)
    x = f.x.clone()
    x[2, -1] = torch.nan
    for metric in METRICS:
        gate.metric = metric
        expected = gate(f.x, f.z).label.index_fill(0, torch.tensor(2), -1)
        assert torch.equal(gate(x, f.z).label, expected)
        assert gate(x[:0], f.z[:0]).seen_logits.shape == (0, 3)
    gate.remove_classes(torch.arange(300))
    assert (gate(f.x, f.z).label == -1).all()
    gate.prior = f.prior
    assert (gate(f.x, f.z, normalize=True).log_normalizer == -torch.inf).all()


@pytest.mark.parametrize("name", every(4, FORMS))
def test_a_state_a_pickle_and_a_copy_give_the_same_answers(name):
    f, gate = made(name, metric="cosine", scale=5.0, precision="bfloat16")
    gate.prior = nn.Parameter(f.prior)
    gate.remove_classes(f.labels[:2])
    gate.fit_shortlist(f.z, 20, centres=2)
    other = Form(name, classes=5, seed=0 if name == "function" else 1).gate()
    state = safetensors.torch.load(safetensors.torch.save(nn.Sequential(gate).state_dict()))
    nn.Sequential(other).load_state_dict(state)
    for each in (other, copy.deepcopy(gate), pickle.loads(pickle.dumps(gate))):
        torch.testing.assert_close(vars(each(f.x, f.z)), vars(gate(f.x, f.z)))
    other.load_state_dict(made(name)[1].state_dict())
    assert (other.prior, other.metric) == (None, "sqeuclidean")


@pytest.mark.parametrize("name", ["layers", "deep", "function", "prototypes"])
@pytest.mark.parametrize("strict", [True, False])
def test_the_state_of_a_gate_made_in_another_way_is_refused(name, strict):
    f, gate = made(name)
    for other in {"layers", "deep", "function", "prototypes"} - {name}:
        with pytest.raises(RuntimeError, match="it is of a gate made"):
            gate.load_state_dict(made(other)[1].state_dict(), strict=strict)
    assert_ranks(gate(f.x, f.z), f.logits(), f.seen)


def test_a_linear_head_is_a_table_with_priors():
    torch.manual_seed(0)
    head, x, seen = nn.Linear(20, 500), torch.randn(7, 20), torch.arange(500) < 100
    gate = CounterfactualGate.from_prototypes(head.weight, seen, metric="dot", prior=head.bias)
    assert_ranks(gate(x), head(x).detach().double(), seen)
    head.weight.data.normal_()
    gate.refresh(head.weight)
    gate.fit_shortlist(size=200)
    assert_ranks(gate(x), head(x).detach().double(), seen)
    assert gate.shortlist_agreement(x) == 1
    with pytest.raises(TypeError, match="give size= by name"):
        gate.fit_shortlist(512)
    with pytest.raises(TypeError, match="give allowed= by name"):
        gate(x, seen)
    assert gate.plan.fused
    assert not list(gate.parameters())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f, g: setattr(g, "metric", "l2"), ValueError, "metric must be one of"),
        (lambda f, g: setattr(g, "prior", f.prior[1:]), ValueError, "299 entries but seen has 300"),
        (lambda f, g: setattr(g, "prior", f.prior / 0), ValueError, "finite or -inf"),
        (lambda f, g: g.add_classes(f.attributes, True, prior=torch.nan), ValueError, "is nan"),
        (lambda f, g: g(f.x, f.z, allowed=f.seen[1:]), ValueError, "allowed has 299 classes"),
        (lambda f, g: g(f.x, f.z, allowed=f.labels), TypeError, "allowed must be bool"),
        (lambda f, g: g(f.x, f.z, allowed=f.seen[None]), ValueError, "allowed has 1 rows"),
        (lambda f, g: g(f.x[:, 1:], f.z), ValueError, "x has 47 numbers"),
        (lambda f, g: g.add_classes(f.attributes[:, 1:], True), ValueError, "attributes"),
        (lambda f, g: g.refresh(), TypeError, "is refreshed with"),
        (lambda f, g: setattr(g, "activation", "relu"), AttributeError, "has no activation"),
    ],
)
@pytest.mark.parametrize("name", ["deep", "prototypes"])
def test_errors_name_the_cause_and_change_nothing(name, call, error, message):
    f, gate = made(name)
    with pytest.raises(error, match=message):
        call(f, gate)
    assert_ranks(gate(f.x, f.z), f.logits(), f.seen)
