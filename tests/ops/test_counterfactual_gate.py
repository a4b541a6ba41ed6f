from math import nan

import pytest
import torch

from pyzsl.ops import counterfactual_gate
from tests.ops.compare import assert_identical, check_gate
from tests.ops.reference import ACTIVATIONS
from tests.ops.support import integers, make_inputs, make_seen


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("k", [1, 3, 20])
def test_matches_float64(backend, activation, k):
    options = {"activation": activation, "negative_slope": 0.1, "scale": 0.7, "margin": 0.1}
    check_gate(backend, make_inputs(), make_seen(13), k=k, **options)


def test_bias_is_optional(backend):
    check_gate(backend, make_inputs()._replace(bias=None), make_seen(13))


def test_only_distinct_candidates_take_part(backend):
    candidates = integers(-1, 13, 7, 9)
    candidates[2] = -1
    candidates[3] = 5
    check_gate(backend, make_inputs(), make_seen(13), k=3, candidates=candidates)


@pytest.mark.parametrize("classes", [13, 0])
@pytest.mark.parametrize("slots", [3, 0])
def test_no_candidates_give_no_label(backend, classes, slots):
    inputs, candidates = make_inputs(classes=classes), torch.full((7, slots), -1)
    out = counterfactual_gate(*inputs, make_seen(classes), candidates=candidates, backend=backend)
    assert out.label.tolist() == [-1] * 7


def test_tied_candidates_go_to_the_lower_class_and_not_the_earlier_slot(backend):
    inputs = make_inputs(samples=1)
    inputs.weight.zero_()
    seen, candidates = torch.arange(13) < 6, torch.tensor([[12, 5, 9, 3, 7, 1]])
    out = counterfactual_gate(*inputs, seen, k=2, candidates=candidates, backend=backend)
    assert (out.seen_classes.tolist(), out.unseen_classes.tolist()) == ([[1, 3]], [[7, 9]])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", ["x", "sample_hidden"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_takes_the_label_from_its_own_sample_only(backend, activation, name, dtype):
    inputs, seen = make_inputs(dtypes=dtype), make_seen(13)
    options = {"activation": activation, "normalize": True, "backend": backend}
    clean = counterfactual_gate(*inputs, seen, **options)
    getattr(inputs, name)[2, -1] = nan
    out = counterfactual_gate(*inputs, seen, **options)
    assert out.label[2] == -1
    assert out.log_odds[2].isnan()
    others = torch.arange(7) != 2
    assert_identical(*([field[others] for field in vars(o).values()] for o in (out, clean)))


def test_output_carries_no_gradients(backend):
    inputs = make_inputs().leaves()
    out = counterfactual_gate(*inputs, make_seen(13), normalize=True, backend=backend)
    assert not any(field.requires_grad for field in vars(out).values())
