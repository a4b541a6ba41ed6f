import copy
import pickle

import pytest
import torch

from pyzsl.metrics.gzsl import best_margin, scores
from pyzsl.nn import CounterfactualGate
from pyzsl.nn._outputs import outcome_of

RANDOM = torch.Generator().manual_seed(0)
MEANS = torch.randn(4200, 24, generator=RANDOM)


def itself(z, attributes):
    return attributes


def samples(classes):
    return MEANS[classes] + 0.8 * torch.randn(len(classes), 24, generator=RANDOM), None, classes


@pytest.fixture
def gate():
    RANDOM.manual_seed(1)
    seen = torch.arange(220) < 200
    gate = CounterfactualGate.from_generator(itself, MEANS[:220], seen, scale=3.0, latent_size=1)
    gate.fit_margin(
        *samples(torch.cat([torch.arange(200).repeat(10), torch.arange(200, 220).repeat(100)]))
    )
    return gate


@pytest.mark.parametrize("seen", [False, True])
def test_it_stays_near_the_best_when_a_side_grows(gate, seen):
    stale = gate.margin
    gate.add_classes(MEANS[220:], seen)
    x, _, labels = samples(torch.cat([torch.arange(220).repeat(20), torch.arange(220, 4200)]))
    outcome = outcome_of(gate(x), labels, gate.seen)
    before, now, best = (
        scores(outcome, m)["harmonic"] for m in (stale, gate.margin, best_margin(outcome))
    )
    assert before < best - 1
    assert best - now < (best - before) / 3


@pytest.mark.parametrize(("scale", "k"), [(1e-3, 1), (1.0, 1), (1e3, 1), (1e3, 10)])
def test_clear_samples_keep_their_labels_at_any_scale(scale, k):
    means, labels = MEANS[:, :8] / 10, torch.arange(200)
    x = means[:200] + 1e-3 * MEANS[:200, 8:16]
    gate = CounterfactualGate.from_generator(
        itself, means[:200], labels % 2 == 0, k=k, scale=scale, latent_size=1
    )
    gate.fit_margin(x, None, labels)
    gate.add_classes(means[200:], False)
    assert (gate(x).label == labels).float().mean() > 0.95


def test_it_depends_on_the_sides_alone(gate):
    fitted = gate.margin
    added = gate.add_classes(MEANS[220:400], False)
    grown = gate.margin
    gate.set_seen(added, True)
    assert grown < fitted < gate.margin
    gate.remove_classes(added)
    assert gate.margin == fitted


def test_it_goes_on_following_once_saved_and_stops_once_assigned(gate):
    loaded = CounterfactualGate.from_generator(itself, MEANS[:1], True)
    loaded.load_state_dict(gate.state_dict())
    unpickled, fixed, fitted = pickle.loads(pickle.dumps(gate)), copy.copy(gate), gate.margin
    fixed.margin = fixed.margin
    for each in gate, loaded, unpickled, fixed:
        each.add_classes(MEANS[220:], False)
    assert gate.margin == loaded.margin == unpickled.margin < fitted == fixed.margin

    loaded.load_state_dict(fixed.state_dict())
    loaded.remove_classes(torch.arange(220, 4200))
    assert loaded.margin == fitted


def test_a_damaged_fit_is_refused(gate):
    state = gate.state_dict()
    state["_extra_state"][-5] = torch.nan
    with pytest.raises(RuntimeError, match="a fitted margin must be finite"):
        gate.load_state_dict(state)


@pytest.mark.parametrize("seen", [False, True])
def test_it_follows_where_the_scale_is_so_small_that_lists_are_averaged(gate, seen):
    gate.scale = 0.01
    stale = gate.fit_margin(*samples(torch.arange(220).repeat(10)))
    gate.add_classes(MEANS[220:], seen)
    x, _, labels = samples(torch.cat([torch.arange(220).repeat(20), torch.arange(220, 4200)]))
    outcome = outcome_of(gate(x), labels, gate.seen)
    before, now, best = (
        scores(outcome, m)["harmonic"] for m in (stale, gate.margin, best_margin(outcome))
    )
    assert before < best - 20
    assert best - now < (best - before) / 4
