"""Strides change nothing."""

import pytest
import torch
from torch.testing import assert_close

from pyzsl.ops import counterfactual_distance, counterfactual_loss, topk_gate
from tests.ops.compare import assert_identical
from tests.ops.support import integers, make_inputs, make_seen, normal, run_everything


def transposed(tensor):
    return tensor.t().contiguous().t()


def every_other(tensor):
    return torch.stack([tensor, torch.ones_like(tensor)], -1)[..., 0]


def padded(tensor):
    """Adjacent columns, in rows that are misaligned and far apart."""
    return torch.cat([tensor[..., :1], tensor, tensor], -1)[..., 1 : 1 + tensor.shape[-1]]


def rows_expanded(tensor):
    return tensor[:1].expand_as(tensor)


def columns_expanded(tensor):
    return tensor[..., :1].expand_as(tensor)


def negated_lazily(tensor):
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


every_layout = pytest.mark.parametrize(
    "layout", [transposed, every_other, padded, rows_expanded, columns_expanded, negated_lazily]
)


def dense(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


@every_layout
@pytest.mark.parametrize("listed", [False, True], ids=["dense", "candidates"])
@pytest.mark.parametrize("shape", [(7, 13, 37, 21), (3, 2, 1, 1)], ids=str)
def test_inputs_may_have_any_strides(backend, layout, listed, shape):
    samples, classes = shape[:2]

    def run(arrange):
        return run_everything(
            make_inputs(*shape).map(arrange),
            arrange(integers(0, classes, samples)),
            arrange(make_seen(classes)),
            candidates=arrange(integers(-1, classes, samples, 5, seed=1)) if listed else None,
            backend=backend,
        )

    found, expected = run(layout), run(lambda tensor: dense(layout(tensor)))
    for out in (found, expected):
        # Equal classes tie, and a vendor's product may round a tie either way.
        for name in ("label", "is_seen", "seen_classes", "unseen_classes"):
            del out["gate"][name]
    assert_close(found, expected, equal_nan=True)


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logits_may_have_any_strides(backend, layout, dtype):
    logits, seen = layout(normal(7, 41).to(dtype)), layout(make_seen(41))
    expected = topk_gate(dense(logits), dense(seen), backend=backend)
    assert_identical(vars(topk_gate(logits, seen, backend=backend)), vars(expected))


@every_layout
def test_arriving_gradients_may_have_any_strides(backend, layout):
    leaves, target = make_inputs().leaves(), integers(0, 13, 7)
    for result in (
        counterfactual_distance(*leaves, backend=backend),
        counterfactual_loss(*leaves, target, reduction="none", backend=backend),
    ):
        arriving = layout(normal(*result.shape))
        found = torch.autograd.grad(result, leaves, arriving, retain_graph=True)
        assert_close(found, torch.autograd.grad(result, leaves, dense(arriving)))


def test_inputs_are_left_unchanged(backend):
    def arguments():
        return make_inputs(), integers(0, 13, 7), make_seen(13), integers(-1, 13, 7, 5)

    inputs, target, seen, candidates = used = arguments()
    for listed in (None, candidates):
        run_everything(inputs, target, seen, candidates=listed, backend=backend)
    topk_gate(inputs.class_hidden.T, seen, normalize=True, backend=backend)
    assert_identical(used, arguments())


def far_apart(tensor):
    """The last row starts past element 2^31. Only the rows' own pages are ever touched."""
    rows, columns = tensor.shape
    try:
        spread = tensor.new_empty_strided(tensor.shape, (2**31 // (rows - 1) + columns, 1))
    except RuntimeError:
        pytest.skip("cannot reserve 2^31 elements")
    return spread.copy_(tensor)


@pytest.mark.parametrize("name", ["x", "sample_hidden", "class_hidden", "weight"])
def test_row_offsets_are_64_bit(backend, name):
    dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.bfloat16, torch.float32]
    inputs, target, seen = make_inputs(dtypes=dtypes), integers(0, 13, 7), make_seen(13)
    spread = inputs._replace(**{name: far_apart(getattr(inputs, name))})
    found = run_everything(spread, target, seen, backend=backend)
    assert_close(found, run_everything(inputs, target, seen, backend=backend), rtol=0.02, atol=0.02)


def test_logit_offsets_are_64_bit(backend):
    logits, seen = normal(3, 41).bfloat16(), make_seen(41)
    found = topk_gate(far_apart(logits), seen, backend=backend)
    assert_identical(vars(found), vars(topk_gate(logits, seen, backend=backend)))
