"""Pruning and int8."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyzsl.nn import _runner
from pyzsl.ops import _search
from pyzsl.ops._native import native
from tests.nn.many import World, assert_ranks, assert_same
from tests.ops.support import instruction_set, threads


@pytest.fixture(params=native.instruction_sets())
def searches(request, monkeypatch):
    """Runs a test on each instruction set, and lists the precisions of its pruned searches."""
    calls, run = [], _search.Search.run
    monkeypatch.setattr(_runner, "searches_faster_in_torch", lambda weight: False)
    monkeypatch.setattr(
        _search.Search, "run", lambda *args: (calls.append(args[1].precision), run(*args))[1]
    )
    with instruction_set(request.param):
        yield calls


@pytest.mark.parametrize("activation", ["identity", "sigmoid", "relu"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_finds_the_nearest_classes(searches, activation, precision):
    w = World(activation=activation)
    assert_ranks(w.gate(precision=precision)(w.x, w.z), w.logits(w.z), w.seen)
    assert searches == [precision]


def test_bfloat16_gives_the_dense_answer_at_that_precision(searches, monkeypatch):
    monkeypatch.setattr("pyzsl.ops._backends._torch_is_faster", lambda problem: False)
    w = World()
    pruned, dense = (w.gate(precision="bfloat16", prune=p)(w.x, w.z) for p in (True, False))
    assert searches == ["bfloat16"]
    torch.testing.assert_close(vars(pruned), vars(dense), rtol=1e-5, atol=1e-5)
    assert not torch.allclose(pruned.seen_logits, w.gate()(w.x, w.z).seen_logits, rtol=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(st.integers(130, 400), st.integers(1, 140), st.integers(33, 140)),
    samples=st.integers(1, 35),
    k=st.integers(1, 4),
    slope=st.sampled_from([0.2, 0.0, -0.5, 1.5]),
)
def test_pruning_changes_nothing_on_any_shape(sizes, samples, k, slope):
    w = World(*sizes, samples=samples)
    pruned, dense = (w.gate(k=k, negative_slope=slope, prune=p)(w.x, w.z) for p in (True, False))
    for name in ("seen_logits", "unseen_logits"):
        torch.testing.assert_close(
            getattr(pruned, name), getattr(dense, name), rtol=1e-4, atol=1e-5
        )


def test_classes_are_really_dropped_early():
    """The last output is NaN, and no class reaches it when the floor is high."""
    w = World(activation="identity")
    gate = w.gate(k=2)
    plan, expected = gate.plan, gate(w.x, w.z)
    terms = plan.sample_terms(w.z), plan.class_terms(w.attributes)
    search, bias = _search.Search(w.x, *terms, w.seen, 1.0), plan.head.bias.clone()
    bias[-1] = torch.nan
    spoilt = _search.Network.of(plan.steps, (plan.head.weight, bias), "identity", None, "float32")
    assert search.run(spoilt, 2).logits.isnan().all()
    floor = torch.stack([expected.seen_logits[:, 0], expected.unseen_logits[:, 0]]) / 100
    assert (search._replace(floor=floor).run(spoilt, 2).logits == -torch.inf).all()


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_ties_go_to_the_lower_index_with_any_threads(searches, small_tiles, precision, budget):
    w = World(classes=750)
    w.attributes, w.seen = w.attributes[:15].repeat(50, 1), w.seen[:15].repeat(50)
    gate = w.gate(precision=precision, memory_budget=budget)
    out = gate(w.x, w.z)
    for classes in (out.seen_classes, out.unseen_classes):
        assert torch.equal(classes, classes[:, :1] % 15 + 15 * torch.arange(10))
    with threads(3):
        assert torch.equal(gate(w.x, w.z).seen_classes, out.seen_classes)


def test_a_scale_that_merges_logits_keeps_the_dense_order(searches):
    w = World()
    w.x += 1000
    pruned, dense = (w.gate(scale=3e38, prune=p)(w.x, w.z) for p in (True, False))
    assert_same(pruned, dense)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_nan_is_never_pruned_away(searches, small_tiles, precision, budget):
    w = World()
    options = {"precision": precision, "memory_budget": budget}
    gate = w.gate(**options)
    clean = gate(w.x, w.z).label
    for column in range(0, 75, 5):
        x, z = w.x.clone(), w.z.clone()
        x[2, column] = z[11, 0] = torch.nan
        out = gate(x, z)
        assert torch.equal(out.label, clean.index_fill(0, torch.tensor([2, 11]), -1))
        assert out.seen_logits[[2, 11]].isnan().all()
    # Only a state of version 1 can bring in such a class.
    state = gate.state_dict()
    state["attributes"][600, 1] = torch.nan
    gate.load_state_dict(state | {"_extra_state": state["_extra_state"][1:7]})
    assert (gate(w.x, w.z).label == -1).all()
    gate.remove_classes([600])
    assert torch.equal(gate(w.x, w.z).label, clean)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_normalize_visits_every_class(precision):
    w = World()
    gate, logits = w.gate(precision=precision), w.logits(w.z)
    gate.fit_shortlist(w.z, size=4)
    out, tolerance = gate(w.x, w.z, normalize=True), 0.03 if precision == "bfloat16" else 1e-4
    assert_ranks(out, logits, w.seen, tolerance)
    torch.testing.assert_close(
        out.log_normalizer.double(), logits.logsumexp(1), atol=tolerance, rtol=0
    )


def test_int8_copes_with_hidden_units_of_unlike_sizes(searches):
    w = World()
    size = 10 ** torch.linspace(-3, 3, 70)
    w.fc1.weight.data *= size[:, None]
    w.fc1.bias.data *= size
    w.fc2.weight.data /= size
    assert_ranks(w.gate(precision="int8")(w.x, w.z), w.logits(w.z), w.seen)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("seen", [0, 3, 700])
def test_a_side_may_be_short_or_empty(precision, seen):
    w = World()
    w.seen = torch.arange(700) < seen
    gate = w.gate(precision=precision)
    assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen)
    assert gate(w.x[:0], w.z[:0]).label.shape == (0,)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("shortlist", [False, True])
def test_compiles_as_one_graph_and_follows_the_catalogue(precision, shortlist):
    torch.compiler.reset()
    w = World()
    gate = w.gate(slice(600), precision=precision)
    if shortlist:
        gate.fit_shortlist(w.z, size=40)
    compiled = torch.compile(gate, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(vars(compiled(w.x, w.z)), vars(gate(w.x, w.z)))
    gate.add_classes(w.attributes[600:], w.seen[600:])
    gate.remove_classes(w.labels[:3])
    torch.testing.assert_close(vars(compiled(w.x, w.z)), vars(gate(w.x, w.z)))
