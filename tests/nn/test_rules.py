"""Ties, classes that are not finite, and lists that are longer than the catalogue."""

import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyzsl import ops
from pyzsl.nn import CounterfactualGate
from pyzsl.nn._duplicates import fingerprints
from tests.nn.many import A, World, assert_ranks, assert_same

MODES = [
    {},
    {"prune": False},
    {"precision": "bfloat16"},
    {"precision": "int8"},
    {"memory_budget": 0},
    {"memory_budget": 0, "precision": "int8"},
    {"tiled": True, "tile_size": 997},
]
modes = pytest.mark.parametrize("options", MODES, ids=str)


def assert_originals_win(gate, w, k):
    """Classes 700 + i and 720 + i are copies of class i, and the second is on the other side."""
    rows = torch.arange(len(w.z))
    for z in (w.z, None):
        x = w.generate(w.z * (z is not None), w.attributes[rows]) + 0.02 * torch.randn_like(w.x)
        out, own = gate(x, z), w.seen[rows, None]
        same, other = (out.seen_classes.where(side, out.unseen_classes) for side in (own, ~own))
        assert torch.equal(same[:, :2], torch.stack([rows, 700 + rows], 1)[:, :k])
        assert torch.equal(other[:, 0], 720 + rows)
        logits = out.seen_logits.where(own, out.unseen_logits)[:, :2]
        assert (logits == out.seen_logits[:, :1]).all()
        assert (logits == out.unseen_logits[:, :1]).all()


@modes
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("shortlist", [False, True])
def test_copies_of_a_class_tie_with_it_and_come_after_it(small_tiles, options, k, shortlist):
    w = World()
    gate = w.gate(k=k, **options)
    gate(w.x)
    if shortlist:
        gate.fit_shortlist(w.z, 40, centres=2, components=12)
    for row in range(20):
        gate.add_classes(w.attributes[row : row + 1], w.seen[row])
    gate.add_classes(w.attributes[:20], ~w.seen[:20])
    assert_originals_win(gate, w, k)
    assert_originals_win(pickle.loads(pickle.dumps(gate)), w, k)


@pytest.mark.parametrize("options", MODES[:4], ids=str)
@pytest.mark.parametrize("pruned_later", [False, True])
def test_classes_that_differ_only_in_an_unread_attribute_tie(options, pruned_later):
    w = World()
    gate = w.gate(k=3, **options)
    w.fc1.weight.data[:, -1] = 0
    if not pruned_later:
        gate = w.gate(k=3, **options)
    gate(w.x)
    for sides in (w.seen, ~w.seen):
        for row in range(20):
            gate.add_classes(w.attributes[row : row + 1] + torch.eye(A)[-1], sides[row])
    if pruned_later:
        gate.refresh(w.fc1, w.fc2)
    assert_originals_win(gate, w, 3)


def test_ties_hold_for_a_generator_that_favours_later_rows():
    w = World()

    def generate(z, attributes):
        return w.generate(z, attributes) * (1 + 1e-5 * torch.rand(len(z), 1))

    attributes = torch.cat([w.attributes, w.attributes[:20], w.attributes[:20]])
    seen = torch.cat([w.seen, w.seen[:20], ~w.seen[:20]])
    gate = CounterfactualGate.from_generator(generate, attributes, seen, k=1, latent_size=3)
    assert_originals_win(gate, w, 1)
    gate.remove_classes([0])
    gate.set_seen([1], ~w.seen[1])
    out = gate(w.generate(w.z[:2], w.attributes[:2]), w.z[:2])
    assert sorted(torch.cat([out.seen_classes, out.unseen_classes]).flatten().tolist()) == [
        1,
        700,
        701,
        720,
    ]


def test_fingerprints_tell_apart_rows_that_differ_in_signs_or_order_alone():
    bits = (torch.arange(1 << 16)[:, None] >> torch.arange(16) & 1).float()
    rows = torch.cat([bits, 2 * bits[:-1] - 1, bits[1:] / 2])
    assert len(set(fingerprints(rows).tolist())) == len(rows)
    assert fingerprints(torch.tensor([[0.0, 1]])) == fingerprints(torch.tensor([[-0.0, 1]]))


@pytest.mark.parametrize(
    ("value", "tiled"),
    [
        *((v, tiled) for v in (torch.nan, -torch.inf, 1e39) for tiled in (False, True)),
        (3e38, False),
    ],
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_class_that_is_not_finite_is_refused_when_it_comes(value, tiled, precision):
    w = World(classes=50)
    gate = w.gate(tiled=tiled, precision=precision)
    before, w.attributes = gate(w.x, w.z), w.attributes.double()
    w.attributes[7, 2] = value
    for call in (
        lambda: w.gate(tiled=tiled, precision=precision),
        lambda: gate.add_classes(w.attributes, False),
    ):
        with pytest.raises(ValueError, match=r"must be finite.* row 7 .* column 2"):
            call()
    assert_same(gate(w.x, w.z), before)


@modes
@pytest.mark.parametrize("shortlist", [False, True])
def test_a_class_whose_distances_overflow_is_merely_absent(options, shortlist):
    w = World()
    gate = w.gate(**options)
    if shortlist:
        gate.fit_shortlist(w.z, 1400, centres=2)
    gate.add_classes(torch.full((1, A), 1e30), True)
    assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen)
    assert_ranks(gate(w.x), w.logits(0 * w.z), w.seen, tolerance=0.03)


class Work(TorchDispatchMode):
    """Counts the numbers that operators give."""

    numbers = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.numbers += sum(t.numel() for t in tree_leaves(out) if torch.is_tensor(t))
        return out


def assert_only_the_padding_grows(call, samples):
    with Work() as short_work:
        short = call(50)
    with Work() as long_work:
        long = call(1 << 14)
    assert long_work.numbers - short_work.numbers <= 4 * samples * (1 << 14) + 100
    for name in ("seen_classes", "unseen_classes", "seen_logits", "unseen_logits"):
        own, filler = getattr(short, name), getattr(short, name)[:, -1:].expand(-1, (1 << 14) - 50)
        torch.testing.assert_close(getattr(long, name), torch.cat([own, filler], 1), equal_nan=True)
    torch.testing.assert_close(long.log_odds, short.log_odds, equal_nan=True)


@modes
@pytest.mark.parametrize("form", ["with z", "without z", "shortlist"])
def test_work_follows_the_classes_where_k_is_larger(options, form):
    w = World(classes=50, samples=3)
    gate = w.gate(**options)
    gate(w.x)
    if form == "shortlist":
        gate.fit_shortlist(w.z, 1 << 20)
    w.x[1, 0] = torch.nan

    def call(k):
        gate.k = k
        return gate(w.x, None if form == "without z" else w.z)

    assert_only_the_padding_grows(call, 3)


def test_work_of_the_functions_follows_the_classes_too():
    seen, five = torch.arange(50) < 9, [torch.rand(rows, 4) for rows in (3, 3, 50, 4)] + [None]
    logits = torch.rand(3, 50)
    assert_only_the_padding_grows(lambda k: ops.topk_gate(logits, seen, k=k), 3)
    assert_only_the_padding_grows(lambda k: ops.counterfactual_gate(*five, seen, k=k), 3)
