"""The screen before the pruned search changes no bit of an answer."""

import pytest
import torch
from torch import nn
from torch.nn.functional import leaky_relu

from pyzsl.nn import CounterfactualGate, _runner
from pyzsl.nn._screen import screen_of, spectral_bound
from pyzsl.ops._native import native
from pyzsl.ops._search import Network, Search
from tests.nn.many import A, World, Z, assert_ranks
from tests.ops.support import instruction_set, threads

# Enough that each sample gets an order of its own.
CLASSES = 2100


@pytest.fixture(params=native.instruction_sets())
def screened(request, monkeypatch):
    """On each instruction set, repeats every screened search without its screen, and lists them."""
    calls, run = [], Search.run

    def both(search, network, k):
        found = run(search, network, k)
        if network.screen is not None and search.rest is None:
            calls.append((search, network))
            assert_equal(found, run(search, network._replace(screen=None), k))
        return found

    monkeypatch.setattr(_runner, "searches_faster_in_torch", lambda weight: False)
    monkeypatch.setattr(Search, "run", both)
    with instruction_set(request.param):
        yield calls


def assert_equal(one, other):
    torch.testing.assert_close(one[:2], other[:2], rtol=0, atol=0, equal_nan=True)


class Stack(nn.Sequential):
    def forward(self, z, attributes):
        return super().forward(torch.cat([z, attributes], 1))


@pytest.mark.parametrize("activation", ["identity", "sigmoid"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_two_layers(screened, activation, precision):
    w = World(CLASSES, activation=activation, samples=3)
    gate = w.gate(precision=precision)
    with threads(3):
        assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen, 0.03)
    network, linear = screened[0][1], activation == "identity"
    assert network.precision == ("float32" if linear and precision == "int8" else precision)
    assert (network.screen.sieves is not None) == linear


def test_int8_keeps_classes_that_vary_in_many_directions(screened):
    torch.manual_seed(0)
    classes = torch.randn(CLASSES, 100), torch.rand(CLASSES) < 0.5
    layers = nn.Linear(Z + 100, 200), nn.Linear(200, 100)
    gate = CounterfactualGate(*layers, *classes, activation="identity", precision="int8")
    gate(torch.randn(1, 100), torch.randn(1, Z))
    assert (screened[0][1].precision, screened[0][1].screen.sieves) == ("int8", None)


@pytest.mark.parametrize(
    ("precision", "offset", "slope"),
    [("float32", 0, 0.2), ("float32", 2000, -0.2), ("bfloat16", 0, -0.2)],
)
def test_the_bound_saves_classes_that_the_sieve_puts_too_far(screened, precision, offset, slope):
    """The outputs lie on a line, so that the sieve sees whole distances, as the search does.

    A negative slope keeps it in float32. In int16 it adds a wider allowance of its own.
    """
    w = World(CLASSES, samples=40)
    w.fc2.weight.data = torch.outer(w.fc2.weight.data[:, 0], w.fc2.weight.data[0]) * 10
    w.x = w.generate(w.z, w.attributes[w.labels])
    w.gate(precision=precision, negative_slope=slope)(w.x, w.z)
    search, network = screened[0]
    sieves = network.screen.sieves
    search = search._replace(sample_terms=search.sample_terms + offset)
    hidden = leaky_relu(search.sample_terms + search.class_terms[w.labels], slope)
    search = search._replace(x=sieves.head(hidden.double()).float())
    search = search._replace(first=None, floor=search.run(network, 10).logits[..., -1])
    search.run(network, 10)
    careless = network.screen._replace(sieves=sieves._replace(errors=(0, 0)))
    if offset or (precision == "bfloat16" and native.instruction_set() in ("amx", "avx512_bf16")):
        with pytest.raises(AssertionError, match="not equal"):
            search.run(network._replace(screen=careless), 10)


@pytest.mark.parametrize("activation", ["identity", "relu"])
def test_priors_masks_far_classes_and_samples_that_are_not_finite(screened, activation):
    w = World(CLASSES, activation=activation, samples=5)
    w.attributes[::500] *= torch.tensor([0, 1e-25, 1e3, 1e9, 1e19])[:, None]
    w.x[1, -1], w.x[2, 3], w.z[3, 0] = torch.nan, torch.inf, torch.nan
    prior = torch.randn(CLASSES).index_fill(0, w.labels[:1], -torch.inf)
    out = w.gate(prior=prior)(w.x, w.z, allowed=torch.rand(CLASSES) < 0.8)
    assert (out.label >= 0).tolist() == [True, False, False, False, True]
    assert screened


@pytest.mark.parametrize(
    ("between", "rounded"), [(nn.GELU(), 2), (nn.LeakyReLU(-3), 2), (nn.LayerNorm(50), 1)]
)
def test_three_layers(screened, between, rounded):
    w = World(CLASSES, samples=2)
    layers = w.fc1, nn.SiLU(), nn.Linear(70, 50), between, nn.Linear(50, 75), nn.Tanh()
    CounterfactualGate.from_module(Stack(*layers), w.attributes, w.seen, w.z)(w.x, w.z)
    errors = screened[0][1].screen.error_per_step
    assert len(errors) == (rounded if native.has_int16() else 1)


def has_int16(name):
    with instruction_set(name):
        return native.has_int16()


@pytest.mark.parametrize("screened", [*filter(has_int16, native.instruction_sets())], indirect=True)
@pytest.mark.parametrize("middle", [False, True])
def test_the_bound_saves_classes_that_int16_cannot_tell_apart(screened, middle):
    """One large unit sets the step, and the others differ by less."""
    torch.manual_seed(0)
    first, last = nn.Linear(Z + A, 40), nn.Linear(40, 64, bias=False)
    second = nn.Linear(40, 40, bias=False)
    first.bias.data[0] = 3e4
    (second if middle else last).weight.data[:, 0] = 0
    module = Stack(first, nn.ELU(), *([second, nn.ReLU()] if middle else []), last)
    attributes, z = torch.randn(400, A), torch.randn(6, Z)
    gate = CounterfactualGate.from_module(module, attributes, torch.rand(400) < 0.5, z)
    gate(module(z, attributes[:6]).detach(), z)
    search, network = screened[0]
    errors = [0, *network.screen.error_per_step[1:]]
    careless = network._replace(screen=network.screen._replace(error_per_step=errors))
    with pytest.raises(AssertionError, match="not equal"):
        search._replace(first=None).run(careless, 10)


def test_the_screen_keeps_classes_from_the_network():
    """The network gives NaN for any class that reaches it, and none does if the floor is high."""
    w = World(CLASSES, activation="sigmoid")
    gate = w.gate()
    plan, best = gate.plan, gate(w.x, w.z)
    search = Search(w.x, plan.sample_terms(w.z), plan.class_terms(w.attributes), w.seen, 1.0)
    sound, spoilt = (
        Network.of(plan.steps, (plan.head.weight, bias), "sigmoid", None, "float32")
        for bias in (plan.head.bias, plan.head.bias * torch.nan)
    )
    spoilt = spoilt._replace(screen=screen_of(sound, plan, CLASSES))
    assert search.run(spoilt, 2).logits.isnan().all()
    floor = torch.stack([best.seen_logits[:, 0], best.unseen_logits[:, 0]]) / 2
    assert (search._replace(floor=floor).run(spoilt, 2).logits == -torch.inf).all()


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_spectral_bounds_close_in_from_above(size):
    torch.manual_seed(0)
    matrix = size * torch.randn(50, 30)
    norm = float(torch.linalg.matrix_norm(matrix.double(), 2))
    loose, closer, closest = (spectral_bound(matrix, products) for products in range(3))
    assert norm <= closest < closer < loose
    assert closest < 1.3 * norm
