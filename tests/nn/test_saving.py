"""`state_dict`s and pickles, those of release 0.1.0 among them."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from pyzsl.nn import CounterfactualGate
from pyzsl.nn._index import Index
from tests.nn import saved
from tests.nn.many import World, assert_ranks, assert_same
from tests.tiers import every

RELEASED = Path(__file__).parents[1] / "fixtures" / "gates-v1"


def assert_released_answers(gates):
    known = torch.load(RELEASED / "answers.pt", weights_only=True)
    assert list(gates) == list(known["answers"])
    for name, answers in known["answers"].items():
        for z, expected in zip((known["z"], None), answers.values(), strict=True):
            torch.testing.assert_close(
                vars(gates[name](known["x"], z)), expected, atol=1e-4, rtol=0
            )


def test_released_pickles_give_their_answers_also_when_saved_again():
    gates = torch.load(RELEASED / "pickle.pt", weights_only=False)
    assert_released_answers(gates)
    assert (gates["int8"].precision, gates["int8"].prune) == ("int8", False)
    assert (gates["generator"].tile_size, gates["shortlist"].attributes_first) == (50, True)
    gates.load_state_dict(gates.state_dict())
    assert_released_answers(pickle.loads(pickle.dumps(gates)))


def test_released_state_dicts_load_and_leave_the_settings_that_they_lack():
    given = nn.Linear(7, 12), nn.Linear(12, 9), torch.ones(1, 4), True
    gates = nn.ModuleDict(
        {
            "plain": CounterfactualGate(*given),
            "shortlist": CounterfactualGate(*given, activation="identity", negative_slope=0.1),
            "int8": CounterfactualGate(*given, activation="relu", precision="int8"),
            "generator": CounterfactualGate.from_generator(saved.generate, *given[2:]),
            "removed-nan": CounterfactualGate(*given),
            "float16": CounterfactualGate(*given),
        }
    )
    gates.load_state_dict(torch.load(RELEASED / "state_dict.pt", weights_only=True))
    assert_released_answers(gates)
    assert gates["int8"].precision == "int8"


@pytest.mark.parametrize(
    "options",
    [{"negative_slope": -0.5}, {"attributes_first": True}, {"precision": "bfloat16"}],
    ids=str,
)
def test_a_state_brings_all_that_decides_the_answer(options):
    w, later = World(activation="relu"), World(seed=1)
    gate, other = w.gate(**options), later.gate(precision="int8")
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(gate.state_dict())))
    assert_same(other(w.x, w.z), gate(w.x, w.z))
    for each in (gate, other):
        each.refresh(later.fc1, later.fc2)
    assert_same(other(w.x, w.z), gate(w.x, w.z))


def test_a_generators_state_brings_its_latent_size_and_precision():
    w = World()
    gate = w.gate(tiled=True, precision="bfloat16")
    other = CounterfactualGate.from_generator(w.generate, w.attributes[:1], True)
    other.load_state_dict(gate.state_dict())
    assert_same(other(w.x), gate(w.x))


def extra(state, place, value):
    state["_extra_state"][place] = value


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.pop("weight"), "Missing key.*weight"),
        (lambda s: s.pop("_extra_state"), "Missing key.*_extra_state"),
        (lambda s: s.update(bias=s["bias"][1:]), "size mismatch for bias"),
        (lambda s: s.update(seen=s["seen"][1:]), "size mismatch for seen"),
        (lambda s: s.update(attributes=s["attributes"][:, 1:]), "size mismatch for attributes"),
        (lambda s: s.update(centres=s["centres"][:, 1:]), "3 latents"),
        (lambda s: s.update(weight=None), "weight must be a tensor"),
        (lambda s: s["attributes"][7].fill_(torch.inf), "row 7 has inf"),
        (lambda s: s["weight"][7].fill_(torch.nan), "fc2 must be finite"),
        (lambda s: s["centres"].fill_(torch.nan), "centres must be finite"),
        (lambda s: s.update(_extra_state=s["_extra_state"][:-1]), "has 17 settings, not 18"),
        (lambda s: extra(s, 0, 4), "version 4"),
        (lambda s: extra(s, 1, 0), "k must be"),
        (lambda s: extra(s, 2, torch.nan), "scale must be"),
        (lambda s: extra(s, 6, 1e6), "shortlist's classes"),
        (lambda s: extra(s, 8, 4), "no valid activation"),
        (lambda s: s.pop("prior"), "Missing key.*prior"),
        (lambda s: s.update(prior=torch.ones(59)), "prior has 59 entries"),
        (lambda s: s.pop("shortlist.basis"), "table lacks shortlist.basis"),
        (lambda s: s["shortlist.rows"][7].fill_(torch.nan), "shortlist.rows must be finite"),
        (lambda s: s.update({"shortlist.rows": torch.ones(60, 3)}), "mismatch for shortlist.rows"),
    ],
)
def test_a_refused_state_leaves_the_gate_as_it_was(damage, message, nested):
    w, source = World(50), World(60, seed=1).gate(k=2)
    source.fit_shortlist(w.z, centres=2)
    gate, state = w.gate(), source.state_dict()
    damage(state)
    module = nn.Sequential(gate) if nested else gate
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict({"0." * nested + name: value for name, value in state.items()})
    torch.testing.assert_close(gate.state_dict(), w.gate().state_dict(), rtol=0, atol=0)


def test_a_state_of_the_other_kind_or_with_a_stray_key_changes_nothing():
    w, other = World(50), World(60, seed=1)
    for tiled, state in [
        (True, other.gate().state_dict()),
        (False, other.gate(tiled=True).state_dict()),
        (False, other.gate().state_dict() | {"stray": torch.ones(1)}),
    ]:
        gate = w.gate(tiled=tiled)
        with pytest.raises(RuntimeError, match=r"(Missing|Unexpected) key"):
            gate.load_state_dict(state)
        assert len(gate.seen) == 50


def test_a_part_loads_when_that_is_asked_for():
    w = World()
    gate = w.gate()
    w.fc2.bias.data += 1
    assert "weight" in gate.load_state_dict({"bias": w.fc2.bias}, strict=False).missing_keys
    nn.Sequential(gate).load_state_dict({}, strict=False)
    assert_ranks(gate(w.x, w.z), w.logits(w.z), w.seen)


def test_a_gate_on_the_meta_device_takes_a_state_by_assignment():
    w = World()
    with torch.device("meta"):
        layers = nn.Linear(9, 70), nn.Linear(70, 75)
        gate = CounterfactualGate(*layers, torch.ones(40, 6), True, precision="int8")
    state = w.gate().state_dict()
    gate.load_state_dict(state, assign=True)
    for tensor in state.values():
        tensor.zero_()
    assert_same(gate(w.x, w.z), w.gate()(w.x, w.z))


def test_an_assigned_option_takes_effect_or_is_refused():
    w = World()
    gate = w.gate()
    gate(w.x)
    gate.activation, gate.negative_slope, gate.precision = "relu", 0.5, "bfloat16"
    for name, value, error in [
        ("activation", "gelu", ValueError),
        ("k", 0, ValueError),
        ("latent_size", 4, AttributeError),
        ("attributes_first", True, AttributeError),
        ("tile_size", 9, AttributeError),
        ("seen", ~w.seen, AttributeError),
    ]:
        with pytest.raises(error, match=name):
            setattr(gate, name, value)
    with pytest.raises(AttributeError, match="from_generator has no activation"):
        w.gate(tiled=True).activation = "relu"
    w.activation = "relu"
    for z in (w.z, None):
        assert_same(gate(w.x, z), w.gate(negative_slope=0.5, precision="bfloat16")(w.x, z))


class Owner(nn.Module):
    """Its gate calls one of its methods, and comes before the layers that this uses."""

    def __init__(self, world):
        super().__init__()
        classes = world.attributes, world.seen
        self.gate = CounterfactualGate.from_generator(self.generate, *classes, k=2)
        self.layers = nn.Sequential(world.fc1, nn.LeakyReLU(0.2), world.fc2)

    def generate(self, z, attributes):
        return self.layers(torch.cat([z, attributes], 1))


def test_a_shortlist_follows_a_generator_that_is_restored_after_its_gate():
    w = World()
    owner, loaded, grown = Owner(w), Owner(World(seed=1)), Owner(World(seed=2))
    owner.gate.fit_shortlist(w.z, 16, centres=2, components=12)
    for other in (loaded, grown):
        other.load_state_dict(owner.state_dict())
    grown.gate.add_classes(w.attributes[:1] + 9, False)
    for other in (loaded, grown, copy.deepcopy(owner), pickle.loads(pickle.dumps(owner))):
        assert_same(other.gate(w.x, w.z), owner.gate(w.x, w.z))


def test_a_loaded_generators_shortlist_compiles_before_any_call():
    torch.compiler.reset()
    w = World(classes=100)
    saved, loaded = w.gate(tiled=True), w.gate(tiled=True)
    saved.fit_shortlist(w.z, 8, centres=2, components=4)
    loaded.load_state_dict(saved.state_dict())
    assert_same(torch.compile(loaded, fullgraph=True, backend="eager")(w.x, w.z), saved(w.x, w.z))


def listing(w, **options):
    gate = w.gate(**options)
    gate.fit_shortlist(w.z, 16, centres=2, components=12)
    return gate


def without_table(state):
    return {name: value for name, value in state.items() if not name.startswith("shortlist.")}


@pytest.mark.parametrize("options", every(3, [{}, {"tiled": True}, {"metric": "cosine"}]), ids=str)
def test_a_saved_table_is_not_generated_again(monkeypatch, options):
    w = World()
    gate, loaded = listing(w, **options), w.gate(slice(9), **options)
    gate.add_classes(w.attributes[:40] + 1, False)
    gate.remove_classes(w.labels[:3])
    program = torch.export.export(gate, (w.x, w.z))
    monkeypatch.setattr(Index, "of", None)
    state = safetensors.torch.load(safetensors.torch.save(gate.state_dict()))
    loaded.load_state_dict(state)
    for tensor in state.values():
        tensor.zero_()
    loaded.memory_budget = 1 << 29
    for other in (loaded, copy.deepcopy(gate), program.module()):
        torch.testing.assert_close(vars(other(w.x, w.z)), vars(gate(w.x, w.z)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s["weight"].copy_(s["weight"].flip(0)),
        lambda s: s["attributes"][1:3].copy_(s["attributes"][1:3].flip(0)),
        lambda s: s.update({n: torch.cat([s[n], s[n]]) for n in ("attributes", "seen", "present")}),
        lambda s: s["centres"].add_(1),
        lambda s: s["shortlist.anchored"].zero_(),
        lambda s: s["shortlist.rows"].neg_(),
    ],
)
def test_a_table_that_does_not_fit_the_rest_of_its_state_is_made_again(edit):
    w = World()
    state, gate, afresh = listing(w).state_dict(), w.gate(), w.gate()
    edit(state)
    gate.load_state_dict(state)
    afresh.load_state_dict(without_table(state))
    assert "shortlist.rows" in afresh.state_dict()
    torch.testing.assert_close(gate.state_dict(), afresh.state_dict(), rtol=0, atol=0)
