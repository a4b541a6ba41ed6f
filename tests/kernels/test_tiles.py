"""The tiles that a GPU takes, and the waves and lanes that are made of them."""

from math import nan

import pytest
import torch

from pyzsl import ops
from pyzsl.kernels import _tuning
from pyzsl.ops import _triton
from tests.kernels.spaces import ARITHMETICS, PRODUCTS
from tests.ops.compare import (
    assert_identical,
    check_all,
    check_distance,
    check_gate,
    check_loss,
    check_topk_gate,
)
from tests.ops.support import integers, make_inputs, make_seen, normal, with_gradients

pytestmark = pytest.mark.usefixtures("real_tiles")

TILES = sorted(
    {
        (module, tile)
        for module in PRODUCTS
        for name in ARITHMETICS
        for tile in getattr(module.SPACE, name)
    },
    key=str,
)
GRADIENTS = {
    "distance": ["x", "bias"],
    "hidden_gradient": ["sample_hidden", "class_hidden"],
    "weight_gradient": ["weight"],
}


def use_tile(monkeypatch, module, tile):
    monkeypatch.setattr(module, "SPACE", _tuning.Space(module.SPACE.name, *[(tile,)] * 3))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["grouped", "flat", "whole blocks"])
@pytest.mark.parametrize(
    ("module", "tile"), TILES, ids=[f"{module.SPACE.name}{tuple(tile)}" for module, tile in TILES]
)
def test_every_tile_matches_float64(monkeypatch, module, tile, layout):
    """Each axis takes two tiles. The other products take one, which keeps the interpreter quick."""
    dtype = torch.bfloat16 if tile in module.SPACE.narrow else torch.float32
    if torch.get_default_device().type == "cpu":
        for other in PRODUCTS:
            use_tile(
                monkeypatch, other, tile._replace(samples=16, slots=32, hidden=256, outputs=512)
            )
    use_tile(monkeypatch, module, tile)
    samples, slots, extra = {
        "grouped": (tile.samples + 1, tile.slots + 3, 3),
        "flat": (1, 2 * tile.flat().slots - 3, 3),
        "whole blocks": (2, 5, 0),
    }[layout]
    monkeypatch.setattr("pyzsl.kernels._tiling.groups_samples", lambda shape: layout != "flat")
    widths = [side + (extra or side) for side in (tile.hidden, tile.outputs)]
    inputs = make_inputs(samples, slots, *widths, dtypes=[torch.float32] * 3 + [dtype] * 2)
    candidates = integers(-1, slots, samples, slots) if layout == "whole blocks" else None
    names = GRADIENTS[module.SPACE.name]
    check_distance("triton", inputs, names=names, candidates=candidates, slack=2e-6)


def test_every_operation_matches_float64():
    """The contract tests hold Triton to much more, but none of their cases for it is quick."""
    check_all("triton", make_inputs(), slack=2e-6)
    check_topk_gate("triton", normal(3, 41), make_seen(41))


@pytest.fixture
def smallest_waves(monkeypatch):
    """16 samples by 16 slots."""
    for name in ("_FORWARD_BYTES", "_BACKWARD_BYTES", "_LOGITS_AT_ONCE"):
        monkeypatch.setattr(_triton, name, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("smallest_waves")
@pytest.mark.parametrize("slots", [None, 18], ids=["dense", "candidates"])
def test_waves_add_up(slots):
    inputs, target = make_inputs(17, 19, 5, 3), integers(0, 19, 17)
    target[[0, -1]] = 18
    options = {"candidates": slots and integers(-1, 19, 17, slots), "slack": 2e-6}
    check_distance("triton", inputs, **options)
    check_loss("triton", inputs, target, **options)
    check_gate("triton", inputs, make_seen(19), k=3, **options)


@pytest.mark.usefixtures("smallest_waves")
def test_cosine_adds_up_over_blocks_of_outputs_and_waves():
    inputs, target = make_inputs(2, 19, 5, 67), torch.tensor([18, 3])
    check_loss("triton", inputs, target, hidden_activation="sigmoid", metric="cosine", slack=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("k", [3, 16, 17, 128, 129])
def test_lanes_and_waves_of_logits_are_merged(monkeypatch, k):
    monkeypatch.setattr(_triton, "_LOGITS_AT_ONCE", 1600)
    logits = integers(-300, 0, 1, 2500) / 8
    check_topk_gate("triton", logits, make_seen(2500), k=k, margin=0.01)


@pytest.mark.slow
def test_more_lanes_than_one_tile_holds_are_merged(monkeypatch):
    tile = _tuning.Tile(1, 2, warps=1)
    monkeypatch.setattr("pyzsl.kernels._reduction.row_tile", lambda shape: tile)
    logits = normal(2, 19)
    logits[1, 9] = nan
    check_topk_gate("triton", logits, make_seen(19), k=3)
    check_loss("triton", make_inputs(2, 19, 5, 3), torch.tensor([1, 9]), slack=2e-6)


def test_sample_without_candidates_keeps_its_nan_from_the_gradients():
    candidates = torch.tensor([[3, -1], [-1, -1]])

    def gradients(value):
        inputs = make_inputs(2)
        inputs.x[1] = inputs.sample_hidden[1] = value
        return with_gradients(
            lambda *a: ops.counterfactual_distance(*a, candidates=candidates, backend="triton"),
            inputs,
        )

    assert_identical(gradients(nan), gradients(0.0))


def test_backward_pass_sees_the_forward_passes_logits(monkeypatch):
    """Each timing would pick another tile, and the two passes cut their waves differently."""
    rounds = iter([1, 0] + [0, 1] * 100)
    monkeypatch.setattr(_tuning, "_milliseconds", lambda run, tile: next(rounds))
    monkeypatch.setattr(_tuning, "_LEAST_TUNED", 0)
    monkeypatch.setattr(_triton, "_BACKWARD_BYTES", 1)
    inputs = make_inputs(8, 30, 20, 100)
    nearest = ops.counterfactual_distance(*inputs, backend="torch").argmin(1)
    # At this scale, one rounding's difference turns a probability of 1 into 0 or infinity.
    found = with_gradients(
        lambda *a: ops.counterfactual_loss(*a, nearest, scale=1e8, backend="triton"), inputs, ["x"]
    )
    assert found["result"] == 0
    assert_identical(found["x"], torch.zeros_like(inputs.x))
