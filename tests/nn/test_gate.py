import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import leaky_relu

from pyzsl.nn import CounterfactualGate, Generator
from pyzsl.ops._native import native

B, C, Z, A, H, D = 9, 23, 5, 7, 70, 37
SEEN = torch.arange(C) % 3 > 0
ACTIVATIONS = {"sigmoid": torch.sigmoid, "identity": lambda v: v, "relu": torch.relu}


class Setup:
    def __init__(self, seed=0, bias=True):
        torch.manual_seed(seed)
        self.fc1, self.fc2 = nn.Linear(Z + A, H, bias=bias), nn.Linear(H, D, bias=bias)
        self.attributes = 2 * torch.randn(C, A)
        self.x, self.z = torch.rand(B, D), torch.randn(B, Z)

    def gate(self, **options):
        return CounterfactualGate(self.fc1, self.fc2, self.attributes, SEEN, **options)

    @torch.no_grad()
    def generate(self, z, attributes_first=False, activation="sigmoid", negative_slope=0.2):
        parts = z[:, None].expand(-1, C, -1), self.attributes.expand(len(z), -1, -1)
        inputs = torch.cat(parts[::-1] if attributes_first else parts, dim=-1).double()
        fc1, fc2 = (copy.deepcopy(layer).double() for layer in (self.fc1, self.fc2))
        return ACTIVATIONS[activation](fc2(leaky_relu(fc1(inputs), negative_slope)))

    def logits(self, z, **form):
        return -(self.generate(z, **form) - self.x[:, None]).square().sum(-1)


def assert_ranks(out, logits, k, rtol=1e-5):
    for side, found, values in [
        (SEEN, out.seen_classes, out.seen_logits),
        (~SEEN, out.unseen_classes, out.unseen_logits),
    ]:
        best = logits.masked_fill(~side, -torch.inf).topk(k).values
        torch.testing.assert_close(values.double(), best, rtol=rtol, atol=0)
        torch.testing.assert_close(logits.gather(1, found), best, rtol=2 * rtol, atol=0)
        assert side[found].all()


def assert_same(one, other):
    torch.testing.assert_close(vars(one), vars(other), rtol=0, atol=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("attributes_first", [False, True])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("with_z", [True, False])
def test_matches_the_generator_in_float64(activation, attributes_first, bias, with_z):
    s = Setup(bias=bias)
    form = {"attributes_first": attributes_first, "activation": activation, "negative_slope": 0.1}
    out = s.gate(k=4, scale=0.5, **form)(s.x, s.z if with_z else None, normalize=True)
    logits = 0.5 * s.logits(s.z * with_z, **form)
    assert_ranks(out, logits, 4)
    torch.testing.assert_close(out.log_normalizer, logits.logsumexp(1).float())
    assert not out.log_odds.requires_grad


def test_bfloat16_is_close_but_is_really_used():
    s = Setup()
    out = s.gate(k=4, precision="bfloat16")(s.x, s.z)
    assert_ranks(out, s.logits(s.z), 4, rtol=3e-3)
    assert not torch.equal(out.seen_logits, s.gate(k=4)(s.x, s.z).seen_logits)


def test_prototypes_far_from_the_origin_stay_accurate():
    s = Setup()
    s.fc2.bias.data += 100
    s.x += 100
    out = s.gate(k=4, activation="identity")(s.x)
    assert_ranks(out, s.logits(0 * s.z, activation="identity"), 4, rtol=1e-4)


def test_copies_the_layers_until_refreshed():
    s = Setup()
    gate = s.gate(k=4)
    before, before_at_zero = gate(s.x, s.z), gate(s.x)
    for parameter in [*s.fc1.parameters(), *s.fc2.parameters()]:
        parameter.data.normal_(std=0.3)
    assert_same(gate(s.x, s.z), before)
    assert_same(gate(s.x), before_at_zero)
    assert not list(gate.parameters())
    gate.refresh(s.fc1, s.fc2)
    assert_ranks(gate(s.x, s.z), s.logits(s.z), 4)
    assert_ranks(gate(s.x), s.logits(0 * s.z), 4)


def test_casting_the_gate_leaves_the_layers_alone():
    s = Setup()
    gate = s.gate(k=4).half()
    assert s.fc2.weight.dtype == torch.float32
    assert_ranks(gate(s.x.half(), s.z.half()), s.logits(s.z), 4, rtol=2e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_state_dict_moves_to_another_instruction_set(precision):
    s, first = Setup(), native.instruction_set()
    gate = s.gate(k=3, scale=2.0, margin=0.25, precision=precision)
    file = io.BytesIO()
    torch.save(nn.Sequential(gate).state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert {t.dtype for t in state.values()} == {torch.float32, torch.bool, torch.float64}
    assert all(t.shape != (C, H) for t in state.values())
    try:
        native.set_instruction_set(native.instruction_sets()[-2])
        other = Setup(seed=1).gate(precision=precision)
        other(s.x)
        nn.Sequential(other).load_state_dict(state)
        assert (other.k, other.scale, other.margin) == (3, 2.0, 0.25)
        assert_same(other(s.x, s.z), gate(s.x, s.z))
        assert_same(other(s.x), gate(s.x))
    finally:
        native.set_instruction_set(first)


def test_pickles_hold_nothing_prepared():
    s = Setup()
    gate = s.gate()
    gate(s.x), gate(s.x, s.z)
    pickled, ours = pickle.dumps(gate), set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("pyzsl"):
                ours.add(name)
            return super().find_class(module, name)

    Noting(io.BytesIO(pickled)).load()
    assert ours == {"CounterfactualGate"}
    # The smallest thing that is prepared is the table of prototypes, at four bytes a number.
    assert len(pickled) - len(pickle.dumps(s.gate())) < C * D
    assert set(gate.__getstate__()["_snapshot"]["tensors"]) < set(gate.state_dict())
    assert_same(pickle.loads(pickled)(s.x, s.z), gate(s.x, s.z))
    assert_same(copy.deepcopy(gate)(s.x, s.z), gate(s.x, s.z))


def test_moves_to_another_device_and_back():
    s = Setup()
    gate = s.gate().to("meta")
    assert gate(s.x.to("meta"), s.z.to("meta")).label.shape == (B,)
    gate.to_empty(device="cpu").load_state_dict(s.gate().state_dict())
    assert_same(gate(s.x, s.z), s.gate()(s.x, s.z))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(context):
    s = Setup()
    with context():
        gate = s.gate()
        inside = gate(s.x, s.z), gate(s.x)
    gate.load_state_dict(s.gate().state_dict())
    assert_same(inside[0], s.gate()(s.x, s.z))
    assert_same(inside[1], s.gate()(s.x))


@pytest.mark.parametrize("with_z", [True, False])
def test_compiles_as_one_graph(with_z):
    s = Setup()
    z = s.z if with_z else None
    compiled = torch.compile(s.gate(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(vars(compiled(s.x, z)), vars(s.gate()(s.x, z)))


@pytest.mark.parametrize("with_z", [True, False])
def test_nan_spoils_only_its_sample_and_a_batch_may_be_empty(with_z):
    s = Setup()
    gate, z = s.gate(), s.z if with_z else None
    clean = gate(s.x, z).label
    s.x[2, 1] = torch.nan
    assert torch.equal(gate(s.x, z).label, clean.index_fill(0, torch.tensor(2), -1))
    assert gate(s.x[:0], None if z is None else z[:0]).seen_classes.shape == (0, 10)


def test_fit_margin_undoes_a_useless_margin():
    s = Setup()
    labels, z = torch.arange(C), torch.randn(C, Z)
    x = s.generate(z)[labels, labels].float()
    gate = s.gate(k=1, margin=1e6)
    assert not gate(x, z).is_seen.any()
    assert gate.fit_margin(x, z, labels) == gate.margin
    assert torch.equal(gate(x, z).label, labels)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.gate(precision="half"), ValueError, "precision"),
        (lambda s: s.gate(activation="gelu"), ValueError, "activation"),
        (lambda s: s.gate(k=0), ValueError, "k must"),
        (lambda s: s.gate()(s.x[:, 1:], s.z), ValueError, "x has 36 features"),
        (lambda s: s.gate()(s.x, s.z[:, 1:]), ValueError, "z has 4 columns"),
        (lambda s: s.gate()(s.x, s.z[1:]), ValueError, "z has 8 rows"),
        (lambda s: s.gate()(s.x.to("meta")), ValueError, "x is on meta"),
        (lambda s: s.gate().refresh(s.fc1, nn.Linear(3, D)), ValueError, "fc2 has 3 inputs"),
        (lambda s: s.gate().refresh(nn.Linear(3, H), s.fc2), ValueError, "attributes has 7"),
        (lambda s: s.gate().refresh(nn.ReLU(), s.fc2), TypeError, "fc1 must be"),
        (lambda s: CounterfactualGate(s.fc1, s.fc2, s.attributes, SEEN[1:]), ValueError, "seen"),
        (lambda s: CounterfactualGate(s.fc1, s.fc2, s.attributes, 1 * SEEN), TypeError, "seen"),
        (lambda s: s.gate().fit_margin(s.x, s.z, [C] * B), IndexError, "labels"),
        (lambda s: s.gate().fit_margin(s.x, s.z, [1] * B), ValueError, "both seen and unseen"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call(Setup())


def test_generator_is_the_form_that_the_gate_takes():
    s = Setup()
    generator = Generator(Z, A, D, hidden_size=H, activation="relu")
    s.fc1, s.fc2 = generator.fc1, generator.fc2
    expected = s.generate(s.z, activation="relu").float()
    torch.testing.assert_close(generator(s.z[:, None], s.attributes), expected)
