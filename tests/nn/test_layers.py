"""The gate computes what calling its layers computes, or refuses them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, spectral_norm, weight_norm

from pyzsl.nn import CounterfactualGate
from tests.nn.many import World, assert_ranks, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class LowRank(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down, self.up = nn.Linear(inputs, 2), nn.Linear(2, outputs)
        self.dropout = nn.Dropout()

    def forward(self, x):
        return super().forward(x) + 3 * self.up(self.down(self.dropout(x)))


class Rounding(nn.Linear):
    """Rounds its weights, and keeps a record of its inputs as a quantiser's observer does."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(x.abs().max() + 0 * torch.rand(()))
        return nn.functional.linear(x, (16 * self.weight).round() / 16, self.bias)


def hooked(register, hook):
    def make(*sizes):
        layer = nn.Linear(*sizes)
        getattr(layer, register)(hook)
        return layer

    return make


def patched(*sizes):
    layer = nn.Linear(*sizes)
    layer.forward = lambda x: -nn.Linear.forward(layer, x)
    return layer


def pruned(*sizes):
    return prune.l1_unstructured(
        prune.l1_unstructured(nn.Linear(*sizes), "weight", 0.3), "bias", 0.5
    )


AFFINE = {
    "weight_norm": lambda *sizes: weight_norm(nn.Linear(*sizes)),
    "parametrised weight_norm": lambda *sizes: parametrizations.weight_norm(nn.Linear(*sizes)),
    "spectral_norm": lambda *sizes: spectral_norm(nn.Linear(*sizes)),
    "parametrised spectral_norm": lambda *sizes: parametrizations.spectral_norm(nn.Linear(*sizes)),
    "pruned": pruned,
    "low rank": LowRank,
    "rounded weights": Rounding,
    "hook": hooked("register_forward_hook", lambda _, x, y: 2 * y + 1),
    "pre-hook": hooked("register_forward_pre_hook", lambda _, x: (x[0] - 0.5).flip(-1)),
    "patched": patched,
}


def logits_by_calling(w, dtype=torch.float32):
    w.fc1.eval(), w.fc2.eval()
    pairs = w.z[:, None].expand(-1, len(w.seen), -1), w.attributes.expand(len(w.z), -1, -1)
    return -(w.generate(*(t.to(dtype) for t in pairs)).double() - w.x[:, None]).square().sum(-1)


@pytest.mark.parametrize("make", AFFINE.values(), ids=AFFINE)
def test_freshly_loaded_layers_are_read_as_they_compute_and_left_alone(make):
    w = World(classes=60)
    refreshed = w.gate()
    w.fc1, w.fc2 = make(9, 70), make(70, 75)
    both = nn.ModuleList([w.fc1, w.fc2])
    both.load_state_dict(state := nn.ModuleList([make(9, 70), make(70, 75)]).state_dict())
    random = torch.get_rng_state()
    with torch.autocast("cpu"):
        gate = w.gate()
    refreshed.refresh(w.fc1, w.fc2)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(module.training for module in both.modules())
    torch.testing.assert_close(both.state_dict(), state, rtol=0, atol=0)
    assert_ranks(gate(w.x, w.z), logits_by_calling(w), w.seen)
    assert_same(refreshed(w.x, w.z), gate(w.x, w.z))


@pytest.mark.parametrize("name", ["weight_norm", "low rank"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_layers_may_have_any_floating_dtype(name, dtype):
    w = World(classes=60)
    w.fc1, w.fc2 = AFFINE[name](9, 70).to(dtype), AFFINE[name](70, 75).to(dtype)
    out, tolerance = w.gate()(w.x, w.z), max(1e-4, 4 * torch.finfo(dtype).eps)
    assert_ranks(out, logits_by_calling(w, dtype), w.seen, tolerance)


def test_a_lazy_layer_is_taken_once_it_has_weights():
    w = World(classes=60)
    expected, state, w.fc1 = w.gate()(w.x, w.z), w.fc1.state_dict(), nn.LazyLinear(70)
    with pytest.raises(ValueError, match="fc1 is a lazy layer"):
        w.gate()
    w.fc1.load_state_dict(state)
    assert_same(w.gate()(w.x, w.z), expected)


def with_weight(value, dtype=torch.float32):
    layer = nn.Linear(70, 75, dtype=dtype)
    layer.weight.data[3, 4] = value
    return layer


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: hooked("register_forward_hook", lambda _, x, y: y.relu())(70, 75),
            ValueError,
            "from_module",
        ),
        (
            lambda: hooked("register_forward_hook", lambda _, x, y: y.clamp(-9, 9))(70, 75),
            ValueError,
            "must compute",
        ),
        (
            lambda: hooked("register_forward_hook", lambda _, x, y: y - y.mean(0))(70, 75),
            ValueError,
            "must compute",
        ),
        (
            lambda: hooked("register_forward_pre_hook", lambda _, x: (64 * x[0]).round() / 64)(
                70, 75
            ),
            ValueError,
            "must compute",
        ),
        (
            lambda: hooked("register_forward_hook", lambda _, x, y: (y, y))(70, 75),
            TypeError,
            "must return a tensor",
        ),
        (lambda: with_weight(torch.nan), ValueError, "fc2 must be finite"),
        (lambda: weight_norm(with_weight(torch.inf)), ValueError, "fc2 must be finite"),
        (lambda: with_weight(1e39, torch.float64), ValueError, "fc2 must be finite"),
        (lambda: with_weight(1, torch.complex64), TypeError, "real floating-point"),
    ],
)
def test_other_layers_are_refused(make, error, message):
    w = World(classes=60)
    gate, w.fc2 = w.gate(), make()
    before = gate(w.x, w.z)
    for call in (w.gate, lambda: gate.refresh(w.fc1, w.fc2)):
        with pytest.raises(error, match=message):
            call()
    assert_same(gate(w.x, w.z), before)


def test_a_layer_that_is_affine_only_for_small_inputs_is_refused():
    fc1, grams = nn.Linear(5, 8), 5000 * torch.rand(10, 3)
    fc1.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(max=2000))
    with pytest.raises(ValueError, match="from_module"):
        CounterfactualGate(fc1, nn.Linear(8, 4), grams, torch.arange(10) < 5)
