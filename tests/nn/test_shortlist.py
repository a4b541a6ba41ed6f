import pytest
import torch

from pyzsl.nn._index import k_means
from tests.nn.many import World, Z, assert_ranks, assert_same
from tests.tiers import every

engines = pytest.mark.parametrize(
    "options",
    every(4, [{}, {"memory_budget": 0}, {"precision": "int8"}, {"prune": False}, {"tiled": True}]),
    ids=str,
)


@engines
def test_agrees_with_the_full_search_and_says_how_well(small_tiles, options):
    w = World(classes=1500, samples=100)
    gate = w.gate(k=3, **options)
    full, logits = gate(w.x, w.z), w.logits(w.z)
    shares = []
    for size, components in [(2, 1), (40, 16)]:
        gate.fit_shortlist(torch.randn(500, Z), size, components=components)
        out = gate(w.x, w.z)
        shares.append(gate.shortlist_agreement(w.x, w.z))
        assert shares[-1] == pytest.approx((out.label == full.label).double().mean())
        found = out.seen_classes[:, :1]
        torch.testing.assert_close(
            out.seen_logits[:, :1].double(), logits.gather(1, found), atol=1e-4, rtol=1e-4
        )
    assert shares[0] < 0.5
    assert shares[1] > 0.97
    gate.clear_shortlist()
    assert_same(gate(w.x, w.z), full)


def test_centres_beat_one_prototype_where_the_latent_matters():
    w = World(classes=1500, samples=200)
    w.z *= 40
    w.x = w.generate(w.z, w.attributes[w.labels])
    gate, shares = w.gate(k=1), []
    for centres in (1, 64):
        gate.fit_shortlist(40 * torch.randn(2000, Z), 4, centres=centres, components=32)
        shares.append(gate.shortlist_agreement(w.x, w.z))
    assert shares[1] > shares[0] + 0.15


@pytest.mark.parametrize(
    ("seen", "expected"), [(350, [6, 7]), (2, [2, 11]), (699, [12, 1]), (0, [0, 13])]
)
def test_size_counts_both_sides_and_a_short_side_leaves_room(seen, expected):
    w = World()
    w.seen = torch.arange(700) < seen
    gate = w.gate(k=20)
    gate.fit_shortlist(w.z, size=13)
    out = gate(w.x, w.z)
    counts = [
        (classes >= 0).sum(1).unique().item() for classes in (out.seen_classes, out.unseen_classes)
    ]
    assert counts == expected


@engines
def test_follows_added_and_removed_classes(options):
    w = World()
    gate = w.gate(k=1, **options)
    gate.fit_shortlist(torch.randn(200, Z), size=16)
    gate.remove_classes(w.labels)
    assert not torch.isin(gate(w.x, w.z).label, w.labels).any()
    fresh = 3 * torch.randn(len(w.z), 6)
    added = gate.add_classes(fresh, False)
    assert torch.equal(gate(w.generate(w.z, fresh), w.z).label, added)


def test_components_are_fitted_again_once_the_classes_have_doubled():
    w = World()
    grown, new = w.gate(slice(3), k=4), w.gate(k=4)
    for gate in (grown, new):
        gate.fit_shortlist(w.z, size=8, centres=1, components=4)
    grown.add_classes(w.attributes[3:], w.seen[3:])
    torch.testing.assert_close(vars(grown(w.x, w.z)), vars(new(w.x, w.z)))


def test_refresh_rebuilds_it():
    w, later = World(), World(seed=1)
    later.attributes, later.seen = w.attributes, w.seen
    later.x = later.generate(later.z, w.attributes[later.labels])
    gate = w.gate(k=1)
    gate.fit_shortlist(torch.randn(200, Z), size=16)
    gate.refresh(later.fc1, later.fc2)
    assert "shortlist=16" in repr(gate)
    assert torch.equal(gate(later.x, later.z).label, later.labels)


@engines
def test_nan_spoils_only_its_sample_and_a_batch_may_be_empty(options):
    w = World()
    gate = w.gate(**options)
    gate.fit_shortlist(w.z, size=1400)
    assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen)
    clean = gate(w.x, w.z).label
    w.x[1, 70] = w.z[4, 0] = torch.nan
    out = gate(w.x, w.z)
    assert torch.equal(out.label, clean.index_fill(0, torch.tensor([1, 4]), -1))
    assert out.unseen_logits[[1, 4]].isnan().all()
    assert gate(w.x[:0], w.z[:0]).label.shape == (0,)


def test_k_means_finds_clusters_and_leaves_the_random_state_alone():
    points = torch.tensor([[0.0], [1.0], [100.0], [103.0]]).repeat(5, 1)
    before = torch.get_rng_state()
    assert k_means(points, 2).flatten().sort().values.tolist() == [0.5, 101.5]
    assert k_means(points, 9).flatten().sort().values.tolist() == [0, 1, 100, 103]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g, w: g.fit_shortlist(w.z, size=1), ValueError, "size must be from 2"),
        (lambda g, w: g.fit_shortlist(w.z[:0]), ValueError, "at least one row"),
        (lambda g, w: g.fit_shortlist(w.z / 0), ValueError, "finite"),
        (lambda g, w: g.fit_shortlist(w.x), ValueError, "z_examples has 75 columns"),
        (lambda g, w: g.shortlist_agreement(w.x, w.z), RuntimeError, "fit_shortlist first"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    w = World()
    with pytest.raises(error, match=message):
        call(w.gate(), w)
