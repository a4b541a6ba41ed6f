"""The cells of a huge catalogue's shortlist, on a catalogue that counts as huge here."""

import copy

import pytest
import safetensors.torch
import torch

from pyzsl.nn import _cells
from pyzsl.nn._answers import trial
from pyzsl.nn._cells import Cells
from pyzsl.nn._settings import NO_RULE
from tests.nn.many import World, Z, assert_ranks, assert_same

CLASSES = 4000
kinds = pytest.mark.parametrize("tuned", [False, True], ids=["fixed", "tuned"])


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    monkeypatch.setattr(_cells, "_LEAST_CLASSES", 1000)
    monkeypatch.setattr(_cells, "_SIZE", 16)


def world(samples=40):
    return World(CLASSES, hidden=24, outputs=20, samples=samples)


def divided(w, tuned, classes=slice(None), **options):
    gate = w.gate(classes, **{"k": 3} | options)
    gate.fit_shortlist(torch.randn(100, Z), 32, centres=2, components=20)
    if tuned:
        rule = NO_RULE._replace(deviations=4)
        gate._change(lambda old: old.with_settings(shortlist_rule=rule))
    return gate


def cells_of(gate):
    return gate._snapshot.shortlist().cells


def estimated(gate, x, z):
    """How many classes each sample scanned, by the cells alone."""
    _, unresolved, work = trial(gate._snapshot, x, z)
    assert unresolved.float().mean() < 0.2
    return work[:, 4]


def assert_as_exact(gate, x, z, **options):
    """The labels, the lists' lengths, and the logit and the side of each listed class."""
    full = copy.copy(gate)
    full.clear_shortlist()
    out, expected = gate(x, z, **options), full(x, z, **options)
    assert torch.equal(out.label, expected.label)
    full.k = 1024
    every = full(x, z, **options)
    for side in ("seen", "unseen"):
        classes, logits = (getattr(out, f"{side}_{name}") for name in ("classes", "logits"))
        assert torch.equal(classes >= 0, getattr(expected, f"{side}_classes") >= 0)
        assert all(len(set(row) - {-1}) == len(row) - row.count(-1) for row in classes.tolist())
        same = classes[:, :, None] == getattr(every, f"{side}_classes")[:, None]
        assert same.any(2).all()
        known = getattr(every, f"{side}_logits").gather(1, same.int().argmax(2))
        torch.testing.assert_close(logits, known, atol=1e-4, rtol=1e-4)


@kinds
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "dot"])
def test_a_small_part_of_the_catalogue_gives_the_exact_labels(tuned, metric):
    w = world()
    gate = divided(w, tuned, metric=metric, scale=100.0)
    assert_as_exact(gate, w.x, w.z)
    assert estimated(gate, w.x, w.z).mean() < CLASSES / 3


def test_a_shortlist_with_room_for_a_whole_side_opens_all_of_its_cells():
    w = world()
    gate = w.gate(k=3)
    gate.fit_shortlist(w.z, 2048, centres=2, components=20)
    assert cells_of(gate) is not None
    assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen)


@kinds
def test_a_sample_near_no_class_opens_more_cells(tuned):
    w = world()
    w.attributes *= 8 / w.attributes.norm(dim=1, keepdim=True)
    usual, strange = (w.generate(w.z, size * w.attributes[w.labels]) for size in (1, 0.1))
    gate = divided(w, tuned, scale=100.0)
    assert_as_exact(gate, strange, w.z)
    assert estimated(gate, strange, w.z).mean() > 1.1 * estimated(gate, usual, w.z).mean()


@kinds
def test_follows_removals_sides_priors_and_masks(tuned):
    w = world()
    gate = divided(w, tuned, scale=100.0)
    cells = cells_of(gate)
    gate(w.x, w.z)
    gate.set_seen(torch.arange(CLASSES), False)
    gate.set_seen(torch.tensor([5, 3000]), True)
    assert_as_exact(gate, w.x, w.z)
    gate.remove_classes(w.labels.unique())
    assert_as_exact(gate, w.x, w.z)
    for count in (2, 7, 200):
        assert_as_exact(gate, w.x, w.z, allowed=torch.randperm(CLASSES) < count)
    gate.prior = torch.zeros(CLASSES).index_fill(0, torch.tensor([11, 2222]), 1e4)
    assert_as_exact(gate, w.x, w.z)
    assert set(gate(w.x, w.z).label.tolist()) == {11, 2222}
    gate.prior = torch.where(torch.arange(CLASSES) % 800 == 1, 0, -torch.inf)
    assert_as_exact(gate, w.x, w.z)
    assert cells_of(gate) is cells


@kinds
def test_new_classes_are_found_before_and_after_they_get_cells(tuned):
    w = world()
    gate, divisions = divided(w, tuned, slice(900), scale=100.0), []
    for start, end in [(900, 990), (990, 1500), (1500, 1501), (1501, 1580), (1580, 1700)]:
        added = gate.add_classes(w.attributes[start:end], w.seen[start:end])[:40]
        z = w.z[: len(added)]
        x = w.generate(z, w.attributes[added])
        assert_as_exact(gate, x, z)
        divisions.append(cells_of(gate) and len(cells_of(gate).classes))
    assert divisions == [None, 1500, 1500, 1500, 1700]


@kinds
def test_nan_spoils_only_its_sample(tuned):
    w = world()
    gate = divided(w, tuned)
    clean = gate(w.x, w.z).label
    w.x[1, 7] = w.z[4, 0] = torch.nan
    assert torch.equal(gate(w.x, w.z).label, clean.index_fill(0, torch.tensor([1, 4]), -1))


@kinds
def test_classes_that_coincide_or_lie_far_away(tuned):
    w = world()
    w.attributes[:2000], w.seen[:2000] = w.attributes[0].clone(), False
    w.attributes[-3:] *= torch.tensor([[3.0], [30.0], [1e6]])
    gate, z = divided(w, tuned, scale=100.0), w.z[:5]
    labels = torch.tensor([0, 2500, 3997, 3998, 3999])
    assert torch.equal(gate(w.generate(z, w.attributes[labels]), z).label, labels)


@pytest.mark.slow
def test_tuning_keeps_its_agreement_with_cells():
    w = world(samples=1000)
    gate = w.gate(k=3, scale=100.0)
    assert gate.tune(w.x[:400], w.z[:400], agreement=0.97).mode == "shortlist"
    assert gate.shortlist_agreement(w.x[400:], w.z[400:]) >= 0.97
    assert estimated(gate, w.x, w.z).mean() < CLASSES / 4


def test_cells_are_saved_and_a_state_without_them_gets_them(monkeypatch):
    w = world()
    gate, loaded = divided(w, True), w.gate(slice(5))
    state = safetensors.torch.load(safetensors.torch.save(gate.state_dict()))
    loaded.load_state_dict({name: t for name, t in state.items() if ".cells." not in name})
    assert_same(loaded(w.x, w.z), gate(w.x, w.z))
    monkeypatch.setattr(_cells, "_divided", None)
    loaded.load_state_dict(state)
    assert torch.equal(estimated(loaded, w.x, w.z), estimated(gate, w.x, w.z))

    for name, place, value, message in [
        ("classes", 0, CLASSES, "each of the first classes once"),
        ("classes", 0, -1, "each of the first classes once"),
        ("classes", 0, state["shortlist.cells.classes"][1], "each of the first classes once"),
        ("starts", 1, 0, "must rise"),
        ("starts", -1, CLASSES + 1, "must rise"),
    ]:
        damaged = copy.deepcopy(state)
        damaged[f"shortlist.cells.{name}"][place] = value
        with pytest.raises(RuntimeError, match=message):
            loaded.load_state_dict(damaged)


def test_cells_keep_to_clusters_and_leave_the_random_state_alone():
    torch.manual_seed(0)
    groups = torch.randint(4, (CLASSES,))
    points, before = 100 * torch.eye(4)[groups] + torch.randn(CLASSES, 4), torch.get_rng_state()
    classes, starts = Cells.of(points, None)
    assert torch.equal(classes.sort().values, torch.arange(CLASSES))
    assert all(len(groups[cell].unique()) == 1 for cell in classes.split(starts.diff().tolist()))
    assert 8 < starts.diff().float().mean() < 32
    assert torch.equal(torch.get_rng_state(), before)
