"""Offsets and scales that attributes, latents and outputs really have change no answer."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import leaky_relu

from pyzsl.nn import CounterfactualGate
from pyzsl.nn._at_origin import nearest
from pyzsl.ops import _search
from pyzsl.ops._activations import ACTIVATIONS
from tests.tiers import every

B, C, Z, A, H, D = 24, 600, 4, 16, 64, 48
EARLY = 400  # the classes that a growing gate starts with


class Case:
    """Samples near counterfactuals, of which the last 12 are of the last 12 classes."""

    def __init__(self, edit, activation="identity"):
        torch.manual_seed(0)
        self.fc1, self.fc2, self.activation = nn.Linear(Z + A, H), nn.Linear(H, D), activation
        self.a, self.z, self.seen = torch.rand(C, A), torch.randn(B, Z), torch.arange(C) % 3 == 0
        self.labels = torch.cat([torch.randint(C, (B - 12,)), torch.arange(C - 12, C)])
        self.noise = 0.005
        with torch.no_grad():
            edit(self)
        self.x, self.x0 = (self.samples(z) for z in (self.z, 0 * self.z))

    @torch.no_grad()
    def generate(self, z, a, dtype=torch.float32):
        fc1, fc2 = (copy.deepcopy(layer).to(dtype) for layer in (self.fc1, self.fc2))
        hidden = leaky_relu(fc1(torch.cat([z, a], -1).to(dtype)), 0.2)
        return ACTIVATIONS[self.activation](fc2(hidden))

    def samples(self, z):
        clean = self.generate(z, self.a[self.labels], torch.float64)
        return (clean + self.noise * torch.randn(B, D)).float()

    def distances(self, x, z):
        pairs = z[:, None].expand(-1, C, -1), self.a.expand(B, -1, -1)
        return (self.generate(*pairs, torch.float64) - x[:, None]).square().sum(-1)

    def gate(self, count=C, tiled=False, shortlist=False, **options):
        classes = self.a[:count], self.seen[:count]
        if tiled:
            options |= {"latent_size": Z, "tile_size": B * C}
            gate = CounterfactualGate.from_generator(self.generate, *classes, k=1, **options)
        else:
            layers = self.fc1, self.fc2
            gate = CounterfactualGate(*layers, *classes, activation=self.activation, k=1, **options)
        if shortlist:
            gate.fit_shortlist(self.z, 64, centres=4, components=24)
        return gate


def compensated(columns, offset):
    """As training would leave it: the bias takes the offset out again."""

    def edit(case):
        (case.z if columns.start == 0 else case.a).add_(offset)
        case.fc1.bias -= offset * case.fc1.weight[:, columns].sum(1)

    return edit


def tiny(case):
    case.a *= 1e-3
    case.noise *= 1e-3


def tight_newcomers(case):
    case.a[-40:] = case.a[-1] + 0.002 * torch.randn(40, A)
    case.noise *= 0.002


EDITS = {
    "attributes + 100": lambda c: c.a.add_(100),
    "attributes + 1e4": lambda c: c.a.add_(1e4),
    "attributes + 1e4, in the bias": compensated(slice(Z, None), 1e4),
    "latents + 1e3": lambda c: c.z.add_(1e3),
    "latents + 1e3, in the bias": compensated(slice(0, Z), 1e3),
    "one far latent": lambda c: c.z[3].mul_(3e3),
    "hidden bias + 1e3": lambda c: c.fc1.bias.add_(1e3),
    "output bias + 1e4": lambda c: c.fc2.bias.add_(1e4),
    "years": lambda c: c.a[:, 0].copy_(torch.randint(1990, 2020, (C,))),
    "years, later unknown": lambda c: c.a[:-20, 0].copy_(torch.randint(1990, 2020, (C - 20,))),
    "grams": lambda c: c.a[:, 0].copy_(500 * torch.randint(20, (C,))),
    "an early far class": lambda c: c.a[0, 2].fill_(999_999),
    "a late far class": lambda c: c.a[-1, 2].fill_(999_999),
    "two groups": lambda c: c.a[::2, 0].add_(1e4),
    "a late far group": lambda c: c.a[-50:, 0].add_(1e4),
    "a late near group": lambda c: c.a[:-50, 0].add_(1e4),
    "tiny": tiny,
    "tight newcomers": tight_newcomers,
}
MODES = [
    {},
    {"prune": False},
    {"precision": "bfloat16"},
    {"precision": "int8"},
    {"precision": "int8", "memory_budget": 0},
    {"shortlist": True},
    {"shortlist": True, "precision": "bfloat16"},
    {"tiled": True, "precision": "bfloat16"},
    {"tiled": True, "shortlist": True},
]


@pytest.mark.parametrize("activation", ["identity", "relu"])
@pytest.mark.parametrize("edit", every(5, EDITS.values()), ids=EDITS)
def test_every_mode_gives_the_labels_of_float64(edit, activation):
    case, wrong = Case(edit, activation), {}
    labels, labels0 = (
        case.distances(case.x, case.z).argmin(1),
        case.distances(case.x0, 0 * case.z).argmin(1),
    )
    for options in MODES:
        grown = case.gate(EARLY, **options)
        grown(case.x, case.z), grown(case.x0)
        grown.add_classes(case.a[EARLY:-30], case.seen[EARLY:-30])
        for row in range(C - 30, C, 10):
            grown.add_classes(case.a[row : row + 10], case.seen[row : row + 10])
        for name, gate in ("whole", case.gate(**options)), ("grown", grown):
            for call, out, expected in [
                ("z", gate(case.x, case.z), labels),
                ("normalize", gate(case.x, case.z, normalize=True), labels),
                ("no z", gate(case.x0), labels0),
            ]:
                if count := int((out.label != expected).sum()):
                    wrong[str(options), name, call] = count
    assert not wrong


@pytest.mark.parametrize(
    "name",
    [
        "attributes + 1e4, in the bias",
        "latents + 1e3, in the bias",
        "output bias + 1e4",
        "hidden bias + 1e3",
    ],
)
def test_an_offset_costs_the_logits_no_accuracy(name):
    case = Case(EDITS[name])
    best = case.distances(case.x, case.z)[:, case.seen].amin(1)
    found = case.gate()(case.x, case.z).seen_logits[:, 0]
    torch.testing.assert_close(-found.double(), best, rtol=1e-3, atol=0)


@pytest.fixture
def precisions(monkeypatch):
    """Lists the precision and the number of samples of each pruned search."""
    calls, run = [], _search.Search.run
    monkeypatch.setattr("pyzsl.nn._runner.searches_faster_in_torch", lambda weight: False)
    monkeypatch.setattr(
        _search.Search,
        "run",
        lambda s, net, k: (calls.append((net.precision, len(s.x))), run(s, net, k))[1],
    )
    return calls


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", ["attributes + 1e4", "hidden bias + 1e3", "tiny"])
def test_centring_lets_the_precision_that_was_asked_for_run(precisions, precision, name):
    case = Case(EDITS[name])
    case.gate(precision=precision)(case.x, case.z)
    assert precisions == [(precision, B)]


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_float32_runs_only_where_and_while_it_is_needed(precisions, precision):
    case = Case(EDITS["one far latent"], "relu")
    gate = case.gate(precision=precision)
    far = gate.add_classes(case.a[:1] + 1e5, False)
    gate(case.x, case.z)
    gate.remove_classes(far)
    gate(case.x, case.z)
    assert precisions[:2] == [("float32", B), (precision, B)]


@pytest.mark.parametrize("activation", ["identity", "sigmoid"])
@pytest.mark.parametrize("size", [2, 12])
def test_a_few_close_classes_that_the_spacing_misses_are_told_apart(monkeypatch, activation, size):
    def cluster(case):
        case.a[-size:] = case.a[-1] + 3e-4 * torch.randn(size, A)
        case.seen[-size:], case.noise = False, 1e-6

    for module in ("_two_layer", "_tiled"):
        monkeypatch.setattr(f"pyzsl.nn.{module}.spacing", lambda *_: torch.inf)
    case = Case(cluster, activation)
    for options in MODES:
        assert torch.equal(case.gate(**options)(case.x, case.z).label, case.labels), options


def test_a_compiled_generator_gives_way_to_float32_at_its_first_call():
    torch.compiler.reset()
    case = Case(EDITS["attributes + 1e4"])
    layers = nn.Sequential(case.fc1, nn.LeakyReLU(0.2), case.fc2)
    gate = CounterfactualGate.from_generator(
        lambda z, a: layers(torch.cat([z, a], 1)), case.a, case.seen, k=1, precision="bfloat16",
        tile_size=B * C,
    )  # fmt: skip
    compiled = torch.compile(gate, fullgraph=True, backend="eager")
    assert torch.equal(compiled(case.x, case.z).label, case.labels)


def test_a_shortlist_finds_late_far_classes_that_a_sigmoid_keeps_near():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(56, 128), nn.LeakyReLU(0.2), nn.Linear(128, 64), nn.Sigmoid())
    a, z, labels = torch.rand(1000, 40), torch.randn(30, 16), torch.arange(970, 1000)
    a[700:, 0] += 3000
    x = layers(torch.cat([z, a[labels]], 1)).detach()
    gate = CounterfactualGate(layers[0], layers[2], a[:700], torch.arange(700) < 200, k=1)
    gate.fit_shortlist(z, 16)
    gate.add_classes(a[700:], False)
    assert gate.shortlist_agreement(x, z) == 1


def test_one_far_class_leaves_the_others_their_shortlist(precisions):
    case = Case(EDITS["a late far class"])
    case.gate(shortlist=True)(case.x, case.z)
    assert precisions == [("float32", 1)]  # the full search, for the sample of that class


@pytest.mark.parametrize("name", ["two groups", "a late far class", "a late near group"])
def test_nearest_prototypes_are_those_of_float64(name):
    case = Case(EDITS[name])
    prototypes = case.generate(torch.zeros(C, Z), case.a)
    distances = (prototypes.double() - case.x0[:, None]).square().sum(-1)
    found = nearest(case.x0, prototypes, case.seen)
    best = torch.stack(
        [distances.where(side, torch.inf).amin(1) for side in (case.seen, ~case.seen)]
    )
    torch.testing.assert_close(-found.logits[..., 0].double(), best, rtol=1e-2, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "with_z"),
    [
        ("one far latent", {"precision": "int8"}, True),
        ("two groups", {"shortlist": True, "precision": "bfloat16"}, True),
        ("two groups", {}, False),
    ],
    ids=str,
)
def test_a_compiled_gate_falls_back_too(name, options, with_z):
    torch.compiler.reset()
    case = Case(EDITS[name], "relu")
    gate, (x, z) = case.gate(**options), (case.x, case.z) if with_z else (case.x0, None)
    gate.add_classes(case.a[-3:], case.seen[-3:])
    labels = torch.compile(gate, fullgraph=True, backend="aot_eager")(x, z).label
    assert torch.equal(labels, case.distances(x, case.z * with_z).argmin(1))
