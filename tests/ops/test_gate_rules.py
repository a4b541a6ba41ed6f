"""The rules of the decision, which both gates share."""

from dataclasses import FrozenInstanceError
from math import exp, inf, log, nan

import pytest
import torch
from torch.utils import _pytree as pytree

from pyzsl.ops import GateOutput, counterfactual_gate, topk_gate
from tests.ops.compare import assert_identical
from tests.ops.support import make_seen, normal


@pytest.fixture(params=["topk_gate", "counterfactual_gate"])
def gate(request, backend):
    """Gates one sample whose class c lies `offsets[c]` away, with the logit -offsets[c] ** 2.

    `sides` has an "s" for each seen class and a "u" for each unseen one.
    """

    def run(offsets, sides, **options):
        offsets = torch.tensor(offsets, dtype=torch.float32)
        seen = torch.tensor([side == "s" for side in sides], dtype=torch.bool)
        if request.param == "topk_gate":
            return topk_gate(-offsets[None].square(), seen, backend=backend, **options)
        zero = torch.zeros(1, 1)
        inputs = (zero, zero, offsets[:, None], zero + 1, None)
        return counterfactual_gate(*inputs, seen, activation="identity", backend=backend, **options)

    return run


def test_lists_are_best_first_and_padded(gate):
    out = gate([3, 1, 2, 4, 0], "sussu", k=4)
    assert out.seen_classes.tolist() == [[2, 0, 3, -1]]
    assert out.seen_logits.tolist() == [[-4, -9, -16, -inf]]
    assert out.unseen_classes.tolist() == [[4, 1, -1, -1]]
    assert out.unseen_logits.tolist() == [[0, -1, -inf, -inf]]


@pytest.mark.parametrize("classes", [12, 10_000])
def test_ties_go_to_the_lower_index(gate, classes):
    out = gate([2] * (classes - 2) + [1, 1], "su" * (classes // 2), k=3)
    assert out.seen_classes.tolist() == [[classes - 2, 0, 2]]
    assert out.unseen_classes.tolist() == [[classes - 1, 1, 3]]


def test_log_odds_compare_the_means_of_the_best_probabilities(gate):
    out = gate([0, 2, 1, 1, 2, 3], "sssuuu", k=2)
    expected = log((exp(0) + exp(-1)) / (exp(-1) + exp(-4)))
    assert out.log_odds.item() == pytest.approx(expected, rel=1e-6)


def test_label_follows_the_side_and_not_the_best_class(gate):
    out = gate([0, 9, 0.5, 0.5], "ssuu", k=2)
    assert (out.label.item(), out.is_seen.item()) == (2, False)


@pytest.mark.parametrize(("sides", "sign"), [("suuuu", 1), ("ussss", -1)])
def test_both_sides_count_the_same_number_of_classes(gate, sides, sign):
    assert gate([1, 2, 2, 2, 3], sides, k=4).log_odds.item() == 3 * sign


@pytest.mark.parametrize(("margin", "is_seen"), [(2.999, True), (3, False), (3.001, False)])
def test_tie_with_the_margin_is_unseen(gate, margin, is_seen):
    out = gate([1, 2], "su", margin=margin)
    assert (out.is_seen.item(), out.label.item()) == (is_seen, 0 if is_seen else 1)


def test_equal_sides_are_unseen_by_default(gate):
    assert gate([1, 2, 2, 1], "ssuu").label.item() == 3


@pytest.mark.parametrize("margin", [0, 1e30, 1e300, inf])
def test_empty_unseen_side_always_loses(gate, margin):
    out = gate([90, 80], "ss", margin=margin)
    assert (out.label.item(), out.is_seen.item(), out.log_odds.item()) == (1, True, inf)


@pytest.mark.parametrize("margin", [0, -1e30, -1e300, -inf])
def test_empty_seen_side_always_loses(gate, margin):
    out = gate([90, 80], "uu", margin=margin)
    assert (out.label.item(), out.is_seen.item(), out.log_odds.item()) == (1, False, -inf)


@pytest.mark.parametrize(("margin", "label"), [(inf, 1), (-inf, 0)])
def test_infinite_margin_forces_a_side(gate, margin, label):
    assert gate([1, 1], "su", margin=margin).label.item() == label


def test_class_with_an_infinitely_low_logit_is_absent(gate):
    out = gate([inf, 1, 2, 2], "ssuu", k=2)
    assert out.seen_classes.tolist() == [[1, -1]]
    assert out.log_odds.item() == 3


@pytest.mark.parametrize(("offsets", "sides"), [([], ""), ([inf, inf], "su")])
def test_sample_without_classes_has_no_label(gate, offsets, sides):
    out = gate(offsets, sides, normalize=True)
    assert (out.label.item(), out.is_seen.item(), out.log_normalizer.item()) == (-1, False, -inf)
    assert out.log_odds.isnan().all()


@pytest.mark.parametrize("place", [0, 17, 9999])
def test_one_nan_logit_takes_the_label_away(gate, place):
    offsets = [1] * 10_000
    offsets[place] = nan
    out = gate(offsets, "su" * 5000, normalize=True)
    assert (out.label.item(), out.is_seen.item()) == (-1, False)
    assert out.log_odds.isnan().all()
    assert out.log_normalizer.isnan().all()


def test_normalizer_covers_every_class_and_changes_nothing_else(gate):
    plain, normalized = (vars(gate([1, 2, 0], "ssu", k=1, normalize=n)) for n in (False, True))
    assert plain.pop("log_normalizer") is None
    expected = log(exp(-1) + exp(-4) + 1)
    assert normalized.pop("log_normalizer").item() == pytest.approx(expected, rel=1e-6)
    assert_identical(normalized, plain)


def test_output_is_frozen():
    with pytest.raises(FrozenInstanceError):
        topk_gate(normal(2, 5), make_seen(5)).label = None


@pytest.mark.parametrize("normalize", [False, True])
def test_output_is_a_pytree(normalize):
    logits, seen = normal(2, 5), make_seen(5)
    first = pytree.tree_map(lambda t: t[:1], topk_gate(logits, seen, normalize=normalize))
    assert isinstance(first, GateOutput)
    torch.testing.assert_close(vars(first), vars(topk_gate(logits[:1], seen, normalize=normalize)))
