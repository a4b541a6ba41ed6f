"""Changes of the classes, and class terms above the memory budget."""

import gc
import io
import pickle
import weakref

import pytest
import torch

from pyzsl.nn import _centred
from tests.nn.many import A, World, assert_ranks, assert_same

KINDS = {
    "pruned": {},
    "dense": {"prune": False},
    "int8": {"precision": "int8"},
    "formed": {"memory_budget": 0},
    "formed int8": {"memory_budget": 0, "precision": "int8"},
    "outgrown": {"memory_budget": 4 * 70 * 500},
    "tiled": {"tiled": True, "tile_size": 500},
}
kinds = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


@kinds
@pytest.mark.parametrize("shortlist", [False, True])
def test_a_changed_gate_ranks_like_a_new_one(small_tiles, options, shortlist):
    w = World()
    gate = w.gate(slice(20), **options)
    gate(w.x)
    if shortlist:
        gate.fit_shortlist(w.z, size=700)
    for start, end in [(20, 400), (400, 400), (400, 410)]:
        added = gate.add_classes(w.attributes[start:end], w.seen[start:end])
        assert added.tolist() == list(range(start, end))
    removed = torch.cat([w.labels[w.labels < 400], torch.arange(100, 130)])
    gate.remove_classes(removed)
    gate.add_classes(w.attributes[410:].numpy(), False)
    moved = w.labels[w.labels >= 410]
    gate.set_seen(moved.tolist(), True)
    w.seen[410:] = False
    w.seen[moved] = True

    for z in (w.z, None):
        logits = w.logits(0 * w.z if z is None else z).index_fill(1, removed, -torch.inf)
        assert_ranks(gate(w.x, z), logits, w.seen)
        out = gate(w.x, z, normalize=True)
        assert_ranks(out, logits, w.seen)
        torch.testing.assert_close(
            out.log_normalizer, logits.logsumexp(1).float(), atol=1e-4, rtol=0
        )


@kinds
def test_saving_keeps_the_classes_and_the_shortlist(options):
    w = World()
    gate = w.gate(slice(500), k=4, **options)
    gate.fit_shortlist(w.z, size=10, centres=2, components=3)
    gate.add_classes(w.attributes[500:], w.seen[500:])
    gate.remove_classes(w.labels[:5])
    file = io.BytesIO()
    torch.save(gate.state_dict(), file)
    assert file.tell() < 4 * 700 * 70 / 2  # half of the class terms
    file.seek(0)
    other = w.gate(slice(3), **options)
    other.load_state_dict(torch.load(file, weights_only=True))
    for copy in (other, pickle.loads(pickle.dumps(gate))):
        torch.testing.assert_close(vars(copy(w.x, w.z)), vars(gate(w.x, w.z)))
        assert copy.add_classes(w.attributes[:1], True).tolist() == [700]
    other.load_state_dict(w.gate(**options).state_dict())
    assert_same(other(w.x, w.z), w.gate(**options)(w.x, w.z))


@kinds
@pytest.mark.parametrize("shortlist", [False, True])
def test_a_gate_may_start_or_become_empty(options, shortlist):
    w = World(classes=40)
    gate = w.gate(slice(0), **options)
    if shortlist:
        gate.fit_shortlist(w.z)
    assert (gate(w.x, w.z).label == -1).all()
    gate.add_classes(w.attributes, w.seen)
    assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen)
    gate.remove_classes(range(40))
    for z in (w.z, None):
        assert (gate(w.x, z).label == -1).all()


def test_a_change_touches_only_its_classes(monkeypatch):
    w = World()
    gate, rows, class_terms = w.gate(), [], _centred.Centred.class_terms
    gate.fit_shortlist(w.z)
    monkeypatch.setattr(
        _centred.Centred, "class_terms", lambda s, a: (rows.append(len(a)), class_terms(s, a))[1]
    )
    places = gate.attributes.data_ptr(), gate._snapshot.engine._terms.rows.data_ptr()
    gate.add_classes(w.attributes[:3], False)
    gate.remove_classes([5])
    gate.set_seen([6], True)
    assert max(rows) == 3
    assert places == (gate.attributes.data_ptr(), gate._snapshot.engine._terms.rows.data_ptr())


def test_the_budget_decides_whether_class_terms_are_kept():
    w = World()
    gate = w.gate(memory_budget=4 * 70 * 701)
    gate.add_classes(w.attributes[:1], False)
    assert gate._snapshot.engine._terms.rows.shape == (701, 70)
    gate.add_classes(w.attributes[:1], False)
    assert gate._snapshot.engine._terms.rows is None


def test_refreshing_frees_the_old_tables_at_once():
    w = World()
    gate = w.gate()
    gate.fit_shortlist(w.z)
    gate(w.x)
    own = gate._snapshot
    tables = own.engine._terms, own.cache.shortlist.table, own.cache.prototypes.table
    old = [weakref.ref(table.kept) for table in tables]
    del own, tables
    gc.disable()
    try:
        gate.refresh(w.fc1, w.fc2)
        assert [part() for part in old] == [None] * 3
    finally:
        gc.enable()


def test_the_callers_tensors_are_never_changed_or_followed():
    w = World()
    seen = w.seen.clone()
    with torch.inference_mode():
        gate = w.gate()
        gate.add_classes(w.attributes, w.seen)
    gate.set_seen(range(1400), True)
    before = gate(w.x, w.z)
    w.attributes.zero_()
    assert torch.equal(w.seen, seen)
    assert_same(gate(w.x, w.z), before)
    assert gate.attributes.any()
    unchanged = w.gate()
    w.seen.logical_not_()
    assert torch.equal(unchanged.seen, seen)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda g: g.remove_classes([1, 700]), IndexError, "indices holds class 700"),
        (lambda g: g.remove_classes([1, -1]), IndexError, "indices holds class -1"),
        (lambda g: g.remove_classes([1, 9]), IndexError, "class 9, which has been removed"),
        (lambda g: g.set_seen([9], True), IndexError, "class 9, which has been removed"),
        (lambda g: g.remove_classes(g.seen), TypeError, "indices must be int64, not bool"),
        (lambda g: g.set_seen([1, 2], [True]), ValueError, "seen has 1 classes but indices has 2"),
        (lambda g: g.set_seen([1], 1), TypeError, "seen must be bool"),
        (
            lambda g: g.add_classes(torch.ones(2, A + 1), True),
            ValueError,
            "attributes has 7 columns",
        ),
        (lambda g: g.add_classes(torch.ones(A), True), ValueError, r"shape \[C, A\]"),
        (lambda g: g.add_classes(torch.ones(2, A), [True]), ValueError, "seen has 1 classes"),
    ],
)
def test_a_refused_change_leaves_the_gate_as_it_was(change, error, message):
    w = World()
    gate = w.gate()
    gate.remove_classes(9)
    before = gate.state_dict()
    with pytest.raises(error, match=message):
        change(gate)
    torch.testing.assert_close(gate.state_dict(), before)


def test_fit_margin_follows_a_grown_unseen_side():
    w = World(classes=3000, samples=300)
    w.seen = torch.arange(3000) < 200
    labels = torch.arange(300)
    x = w.generate(w.z, w.attributes[labels] + torch.randn(300, A))
    gate = w.gate(slice(300))
    before = gate.fit_margin(x, w.z, labels)
    gate.add_classes(w.attributes[300:], False)
    assert gate.fit_margin(x, w.z, labels) < before
