"""Gates for the generators that people write, against the module itself in float64."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from pyzsl.nn import CounterfactualGate
from pyzsl.ops._metrics import METRICS
from tests.nn import generators
from tests.nn.forms import A, D, Form, H, Joined, Z
from tests.nn.many import assert_ranks, assert_same
from tests.nn.test_search import searches  # noqa: F401
from tests.tiers import every


def form_of(case):
    f = Form("module", module=lambda: case.module, given=(case.latents(9), case.attributes(300)))
    return f, f.gate()


def assert_ranks_in_every_mode(f, gate, metric):
    gate.metric, logits = metric, f.logits(metric)
    for precision, prune in [("float32", True), ("float32", False), ("int8", True)]:
        gate.precision, gate.prune = precision, prune
        assert_ranks(gate(f.x, f.z), logits, f.seen)


@pytest.mark.slow
@pytest.mark.parametrize("name", generators.FUSED)
def test_the_papers_generators_are_fused(name):
    f, gate = form_of(generators.case(name))
    assert gate.plan.fused
    assert torch.equal(gate.attributes, f.attributes)
    assert_ranks_in_every_mode(f, gate, "sqeuclidean")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_stacks_are_fused(seed):
    f, gate = form_of(generators.random_stack(seed))
    assert gate.plan.fused
    assert_ranks_in_every_mode(f, gate, METRICS[seed % 3])


@pytest.mark.parametrize("name", every(2, ["deep", "residual"]))
def test_the_search_runs_at_the_precision_that_was_asked_for(searches, name):  # noqa: F811
    f = Form(name, classes=200)
    gate = f.gate()
    for precision in ("float32", "bfloat16", "int8"):
        gate.precision = precision
        searches.clear()
        assert_ranks(gate(f.x, f.z), f.logits(), f.seen)
        assert searches[0] == precision


@pytest.mark.parametrize("precision", every(2, ["bfloat16", "int8"]))
@pytest.mark.parametrize("metric", METRICS)
def test_float32_takes_over_where_an_offset_hides_the_classes(precision, metric):
    def offset():
        layers = nn.Linear(Z + A, H), nn.GELU(), nn.Linear(H, H), nn.GELU(), nn.Linear(H, D)
        layers[0].bias.data[:2] += 2000
        layers[2].weight.data[:, 1] = -layers[2].weight.data[:, 0]
        return Joined(*layers)

    f = Form("module", module=offset)
    assert_ranks(
        f.gate(precision=precision, metric=metric)(f.x, f.z), f.logits(metric), f.seen, 1e-3
    )


@pytest.mark.slow
def test_the_gate_holds_copies_until_it_is_refreshed():
    f = Form("deep")
    gate, before = f.gate(), f.logits()
    gate.fit_shortlist(f.z, 200, centres=2)
    f.module.film.weight.data.normal_(0, 0.3)
    assert_ranks(gate(f.x, f.z), before, f.seen)
    gate.refresh(f.module)
    assert_ranks(gate(f.x, f.z), f.logits(), f.seen)
    f.module = Form("residual").module
    gate.refresh(f.module, example_z=f.z)
    assert not gate.plan.fused
    assert_ranks(gate(f.x, f.z), f.logits(), f.seen)


def test_classes_that_an_embedding_lacks_are_refused():
    f, gate = form_of(generators.case("Embedding"))
    for attributes, error in [([generators.VOCABULARY], IndexError), ([0.5], ValueError)]:
        with pytest.raises(error):
            gate.add_classes(torch.tensor(attributes), False)
    assert gate.add_classes(f.attributes[:2], False).tolist() == [300, 301]


class ByDirection(Joined):
    def forward(self, z, a):
        return super().forward(z, a / a.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("between", every(2, [nn.ELU(), nn.Softplus()]), ids=["fused", "tiled"])
def test_a_class_that_the_generator_turns_into_nan_is_refused(between):
    f = Form("module", module=lambda: ByDirection(nn.Linear(Z + A, H), between, nn.Linear(H, D)))
    with pytest.raises(ValueError, match="NaN or infinity of row 1"):
        f.gate().add_classes(torch.eye(2, A).index_fill(0, torch.tensor(1), 0), False)
    f.attributes[77] = 0
    with pytest.raises(ValueError, match="NaN or infinity of row 77"):
        f.gate()


def test_a_class_that_overflows_is_refused():
    with pytest.raises(ValueError, match="NaN or infinity of row 0"):
        Form("deep").gate().add_classes(torch.full((1, A), 3e38), False)


class Branching(Joined):
    def forward(self, z, a):
        return super().forward(-z if z.sum() > 0 else z, a)


def test_a_branch_on_the_data_gives_each_sample_its_own_answer():
    f = Form("module", module=lambda: Branching(nn.Linear(Z + A, D)))
    gate = f.gate()
    assert not gate.plan.fused
    assert_ranks(gate(f.x, f.z), f.logits(), f.seen)
    other = Form("module", seed=1, module=lambda: Branching(nn.Linear(Z + A, D))).gate()
    other.load_state_dict(gate.state_dict())
    compiled = torch.compile(gate, fullgraph=True, backend="eager")
    for each in (other, compiled, copy.deepcopy(gate), pickle.loads(pickle.dumps(gate))):
        assert_same(each(f.x, f.z), gate(f.x, f.z))
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(gate, (f.x, f.z))


@pytest.mark.parametrize("name", every(2, ["deep", "function"]))
def test_calls_go_on_while_another_thread_reads_a_module(name):
    f, other = Form(name), Form("gelu")
    gate, encoder = f.gate(precision="bfloat16"), nn.Sequential(nn.Identity(), nn.Linear(Z, Z))
    expected, answers = gate(f.x, encoder(f.z)), []

    def call_elsewhere(*_):
        if torch.compiler.is_exporting():
            answers.append(pool.submit(lambda: copy.copy(gate)(f.x, encoder(f.z))).result())

    other.module.register_forward_pre_hook(call_elsewhere)
    with ThreadPoolExecutor(1) as pool:
        assert other.gate().plan.fused
    assert answers
    for answer in answers:
        assert_same(answer, expected)


def made(f, z=None, **options):
    z = f.z if z is None else z
    return CounterfactualGate.from_module(f.module, f.attributes, f.seen, z, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: made(f, f.z[0]), ValueError, r"example_z must have a row.*\[3\]"),
        (lambda f: made(f, f.z[:0]), ValueError, "at least one latent"),
        (lambda f: made(f, 3), TypeError, "example_z must be a tensor, not int"),
        (lambda f: made(f, k=0), ValueError, "k must be"),
        (lambda f: made(f, precision="int8"), ValueError, "ends in an nn.Linear"),
        (lambda f: made(f)(f.x, f.z[:, 1:]), ValueError, r"shape \[2\] but example_z had \[3\]"),
        (lambda f: made(f)(f.x[:, 1:], f.z), ValueError, "x has 47 numbers"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(Form("convolutional", classes=20))
