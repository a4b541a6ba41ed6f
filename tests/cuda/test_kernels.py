"""The paths through the CUDA kernels that the contract tests of tests/ops do not pin down."""

from math import inf, nan

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.testing import assert_close

from pyzsl import ops
from pyzsl._checks import MAX_K
from pyzsl.ops import _backends, _cuda
from tests.ops import reference
from tests.ops.compare import (
    assert_identical,
    check_distance,
    check_gate,
    check_loss,
    check_topk_gate,
)
from tests.ops.support import DTYPES, NARROW, integers, make_inputs, make_seen, normal, require

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]


def distance(inputs, **options):
    return ops.counterfactual_distance(*inputs, backend="cuda", **options)


@pytest.fixture
def set_width(device, monkeypatch):
    """Tiles of this many outputs, even where they would not fill the device."""
    return lambda width: monkeypatch.setattr(_cuda._kernels, "tile_width", lambda *_: width)


@pytest.fixture
def tf32():
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    yield
    settings.fp32_precision = before


def whole_numbers(shape, dtype):
    """Inputs whose every sum and product is exact, so that no tolerance can hide a lost term."""
    inputs = make_inputs(*shape).map(torch.sign)
    return inputs._replace(weight=inputs.weight.to(dtype))


def check_exactly(inputs, **options):
    options |= {"activation": "identity", "negative_slope": 0.5}
    expected = reference.distance(*inputs.map(torch.Tensor.double), **options)
    assert_identical(distance(inputs, **options).double(), expected)


@pytest.mark.parametrize("hidden", [1, 32, 64, 96, 128, 161, 290], ids="{} units".format)
@pytest.mark.parametrize(
    ("dtype", "width"), [(float32, 128), *((d, w) for d in NARROW for w in (128, 256))], ids=str
)
def test_every_tile_is_exact_at_every_depth_of_the_pipeline(set_width, dtype, width, hidden):
    set_width(width)
    check_exactly(whole_numbers((5, 30, hidden, 300), dtype))


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("hidden", [1, 161])
def test_tf32_tiles_are_exact(hidden):
    check_exactly(whole_numbers((5, 30, hidden, 150), float32))


@pytest.mark.parametrize("samples", [1, 2, 31, 32, 33, 70])
@pytest.mark.parametrize("listed", [False, True], ids=["dense", "candidates"])
def test_any_batch_is_dealt_to_quads(samples, listed):
    candidates = integers(-1, 9, samples, 7) if listed else None
    check_exactly(whole_numbers((samples, 9, 8, 5), bfloat16), candidates=candidates)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("offset", "hidden", "stride"), [(0, 72, 72), (0, 70, 72), (0, 70, 71), (1, 68, 72), (2, 4, 8)]
)
def test_class_terms_are_read_where_they_lie(dtype, offset, hidden, stride):
    inputs = whole_numbers((3, 10, hidden, 9), bfloat16)
    rows = torch.full((10, stride), nan, dtype=dtype)[:, offset : offset + hidden]
    check_exactly(inputs._replace(class_hidden=rows.copy_(inputs.class_hidden)))


@pytest.mark.parametrize(("offset", "stride"), [(0, 96), (1, 96), (0, 65)])
def test_operands_that_need_no_padding_may_still_be_misaligned(offset, stride):
    def moved(tensor):
        return tensor.new_zeros(len(tensor), stride)[:, offset : offset + 64].copy_(tensor)

    inputs = whole_numbers((3, 10, 64, 128), bfloat16)
    check_exactly(
        inputs._replace(weight=moved(inputs.weight), sample_hidden=moved(inputs.sample_hidden))
    )


def test_padded_outputs_add_nothing_to_an_infinite_hidden_unit():
    inputs = make_inputs(1, 2, 1, 3)
    inputs.class_hidden[0] = inf
    assert_close(distance(inputs), reference.distance(*inputs))


def hidden_as_multiplied(values, dtype):
    """The size of each value as the product sees it."""
    zero = torch.zeros(1, 1)
    inputs = zero, zero, values[:, None], torch.ones(1, 1, dtype=dtype), None
    return distance(inputs, activation="identity", negative_slope=1.0)[0].sqrt()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hidden_rows_are_rounded_as_torch_rounds_them(dtype):
    ties = 1 + torch.arange(1, 8) * torch.finfo(dtype).eps / 2
    values = torch.cat([ties, normal(300) * 10 ** (3 * normal(300, seed=1)).clamp(-8, 6)])
    assert_close(
        hidden_as_multiplied(values, dtype), values.to(dtype).float().abs(), rtol=3e-7, atol=0
    )


@pytest.mark.usefixtures("tf32")
def test_tf32_rounds_to_the_nearest_once_torch_allows_it():
    values = 1 + torch.tensor([0.25, 0.75, 1.25]) / 1024
    assert hidden_as_multiplied(values, float32).tolist() == [1, 1 + 1 / 1024, 1 + 1 / 1024]


@pytest.mark.parametrize("slots", [None, 45], ids=["dense", "candidates"])
@pytest.mark.parametrize("k", [3, 130], ids=["shared lists", "global lists"])
def test_small_waves_add_up(monkeypatch, slots, k):
    monkeypatch.setattr(_cuda, "_WAVE_PARTS", 200)
    inputs = make_inputs(5, 71, 6, 130)
    options = {"candidates": slots and integers(-1, 71, 5, slots), "slack": 1e-6}
    check_distance("cuda", inputs, **options)
    check_loss("cuda", inputs, integers(0, 71, 5), scale=0.1, **options)
    check_gate("cuda", inputs, make_seen(71), k=k, scale=0.1, **options)


@pytest.mark.parametrize("k", [1, 32, 33, 128, 129])
@pytest.mark.parametrize("wave", [7001, 1 << 20], ids=["resumed", "at once"])
def test_lanes_are_merged(monkeypatch, k, wave):
    monkeypatch.setattr(_cuda, "_WAVE_LOGITS", wave)
    logits = integers(-3000, 0, 1, 15_001).float() / 64
    assert _cuda._kernels.lane_count(1, 7001, k, logits.get_device()) > 2
    check_topk_gate("cuda", logits, make_seen(15_001), k=k, margin=0.01)


def test_more_lanes_than_a_warp_has_threads_are_merged(monkeypatch):
    monkeypatch.setattr(_cuda._kernels, "lane_count", lambda *_: 70)
    logits = normal(3, 17_000) * 5
    logits[1, 16_999] = nan
    logits[2, :9000] = -inf
    check_topk_gate("cuda", logits, make_seen(17_000))


def test_k_may_reach_its_limit():
    logits = torch.tensor([[1.0, 3.0, 0.0, 2.0]])
    out = ops.topk_gate(logits, logits[0] > 0, k=MAX_K, backend="cuda")
    assert out.seen_classes[0, :4].tolist() == [1, 3, 0, -1]
    assert (out.seen_classes >= 0).sum() + (out.unseen_classes >= 0).sum() == 4


def test_equal_classes_tie_across_tiles_and_waves(monkeypatch):
    monkeypatch.setattr(_cuda, "_WAVE_PARTS", 1500)
    inputs = make_inputs(1, 1, 40, 600, dtypes=bfloat16)
    found = distance(inputs._replace(class_hidden=inputs.class_hidden.expand(700, -1)))
    assert len(found.unique()) == 1


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("backward", ["torch", "triton"])
def test_loss_gradients_survive_a_large_scale(monkeypatch, device, dtype, backward):
    if backward == "triton" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    require(backward, device)
    monkeypatch.setattr(_cuda, "_differentiator", lambda p, op: _backends.choose(backward, p, op))
    # Two equal classes each have probability 1/2, unless the normaliser is of other logits.
    inputs = make_inputs(6, 1, dtypes=[float32, float32, float32, dtype, float32])
    leaves = inputs._replace(class_hidden=inputs.class_hidden.repeat(2, 1)).leaves()
    target, scale = torch.zeros(6, dtype=torch.int64), 1e5
    loss = ops.counterfactual_loss(*leaves, target, scale=scale, reduction="sum", backend="cuda")
    found = torch.autograd.grad(loss / scale, leaves.class_hidden)[0]
    halves = reference.distance(*leaves) @ torch.tensor([0.5, -0.5])
    expected = torch.autograd.grad(halves.sum(), leaves.class_hidden)[0]
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_scratch_does_not_grow_with_the_classes(monkeypatch):
    def largest_allocation(classes):
        inputs, seen = make_inputs(4, classes, 33, 2, dtypes=float16), make_seen(classes)
        with torch.profiler.profile(profile_memory=True) as profile:
            ops.counterfactual_gate(*inputs, seen, normalize=True, backend="cuda")
            ops.counterfactual_loss(*inputs, integers(0, classes, 4), backend="cuda")
        events = profile.events()
        return max(max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in events)

    monkeypatch.setattr(_cuda, "_WAVE_PARTS", 8192)
    largest_allocation(2048)  # on a GPU, the first-use check allocates too
    assert largest_allocation(8192) == largest_allocation(2048) == 4 * 8192
