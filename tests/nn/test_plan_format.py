"""A plan's saved form."""

import copy
import json
import pickle
from functools import cache

import pytest
import safetensors.torch
import torch
from torch import nn

from pyzsl.nn._plan import Plan, Step
from pyzsl.nn._plan_format import flattened, unflattened
from pyzsl.nn._trace import trace
from tests.nn.tracing import INDICES, A, Z, assert_close, in_float64, net, outputs

CPU, META = torch.device("cpu"), torch.device("meta")


def deep(m, z, a):
    return m.last(m.middle(m.norm(m.joined(z, a)).relu()).tanh()).sigmoid()


def indexed(m, z, a):
    return m.plain(z, m.table(torch.arange(12).flip(0)[a]))


def masked(m, z, a):
    scores = m.joined(z, a).masked_fill(torch.arange(10) > 7, -torch.inf)
    return m.last((scores + torch.tensor([0.0, -torch.inf] * 5)).softmax(1))


def branching(m, z, a):
    return m.last(m.norm(m.joined(z / 2 if z.max() > 1 else z, a)))


KINDS = {
    "deep": lambda: net(deep, norm=lambda: nn.LayerNorm(10)),
    "indexed": lambda: net(indexed, table=lambda: nn.Embedding(12, 5)),
    "masked": lambda: net(masked),
    "branching": lambda: net(branching, norm=lambda: nn.BatchNorm1d(10)),
}


def classes(kind):
    return INDICES if kind == "indexed" else A


@cache
def plan_of(kind):
    return trace(KINDS[kind](), Z, classes(kind))


def saved(plan):
    """As it comes back from files."""
    description, tensors = flattened(plan)
    text = json.dumps(description, allow_nan=False, sort_keys=True)
    return json.loads(text), safetensors.torch.load(safetensors.torch.save(tensors))


@pytest.mark.parametrize("kind", KINDS)
def test_plans_survive_files_copies_and_pickles(kind):
    plan, a = plan_of(kind), classes(kind)
    description, tensors = saved(plan)
    loaded = unflattened(description, tensors, CPU, plan.body)
    for tensor in tensors.values():
        tensor.zero_()
    for twin in (loaded, copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert str(twin) == str(plan)
        assert flattened(twin)[0] == flattened(plan)[0]
        assert_close(outputs(twin, a=a), in_float64(KINDS[kind](), a=a))


@pytest.mark.parametrize("kind", KINDS)
def test_plans_move_between_devices(kind):
    plan, a = plan_of(kind), classes(kind)
    moved = unflattened(*flattened(plan), META, plan.body)
    assert all(tensor.is_meta for tensor in flattened(moved)[1].values())
    if kind != "branching":
        assert outputs(moved, Z.to(META), a.to(META)).shape == (12, 8)
    with pytest.raises(ValueError, match="meta device"):
        unflattened(*flattened(moved), CPU, moved.body)
    back = unflattened(*flattened(plan), CPU, moved.body)
    assert torch.equal(outputs(back, a=a), outputs(plan, a=a))


def test_a_copied_module_is_filled_with_the_saved_weights():
    plan, other = plan_of("branching"), KINDS["branching"]()
    for tensor in other.state_dict().values():
        tensor.add_(1)
    description, tensors = saved(trace(other, Z, A))
    assert_close(outputs(unflattened(description, tensors, CPU, plan.body)), in_float64(other))
    assert_close(outputs(plan), in_float64(KINDS["branching"]()))
    with pytest.raises(ValueError, match="only its weights were saved"):
        unflattened(description, tensors, CPU)
    other.extra = nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match=r"differ in extra\.weight"):
        unflattened(*saved(trace(other, Z, A)), CPU, plan.body)


def test_plans_without_tensors():
    prototypes = Plan("prototypes", steps=(Step("load", 5, "class"),))
    assert torch.equal(outputs(unflattened(*flattened(prototypes), CPU)), A)
    called = Plan("generator", body=lambda z, a: a + 1, reason="it is a function")
    assert torch.equal(outputs(unflattened(*flattened(called), CPU, called.body)), A + 1)
    with pytest.raises(ValueError, match="from_generator"):
        unflattened(*flattened(called), CPU)


CALL = "body", "calls", 0


@pytest.mark.parametrize(
    ("kind", "path", "value", "message"),
    [
        ("deep", ["version"], 2, "version 2"),
        ("deep", ["source"], "elsewhere", "source must be one of"),
        ("deep", ["activation"], "gelu", "activation must be one of"),
        ("deep", ["attribute_dtype"], "torch.load", "attribute_dtype must be one of"),
        ("deep", ["latent_shape"], [5], "size mismatch for sample_branch.weight"),
        ("deep", ["steps"], [], "either steps or a body"),
        ("deep", ["steps", 0], {}, "lacks 'operation'"),
        ("deep", ["steps", 0, "operation"], "add", "first step"),
        ("deep", ["steps", 1, "operation"], "load", "first step"),
        ("deep", ["steps", 1, "operation"], "exp", "operation must be one of"),
        ("deep", ["steps", 1, "start"], 1, "up to term 11 of the class, which has 10"),
        ("deep", ["steps", 1, "start"], -1, "start must be from 0"),
        ("deep", ["steps", 1, "width"], 9, "width 9"),
        ("deep", ["steps", 1, "width"], "10", "must be an integer"),
        ("deep", ["steps", 2, "parameter"], -1, "parameter of steps.2"),
        ("deep", ["steps", 2, "source"], "class", "cannot read the class"),
        ("indexed", ["class_branch", "width"], 9, "which has 9"),
        ("masked", [*CALL, 0], "from_file.default", "safe, functional"),
        ("masked", [*CALL, 0], "as_strided.default", "safe, functional"),
        ("masked", [*CALL, 0], "relu_.default", "safe, functional"),
        ("masked", [*CALL, 0], "add.out", "safe, functional"),
        ("masked", [*CALL, 0], "rand_like.default", "safe, functional"),
        ("masked", [*CALL, 0], "__class__.__init__", "safe, functional"),
        ("masked", [*CALL, 0], "no::such thing", "safe, functional"),
        ("masked", CALL, ["batch_norm.default", [{"value": 0}] * 5 + [True], {}], "functional"),
        ("masked", [*CALL, 1], [{"value": 99}], "before it exists"),
        ("masked", [*CALL, 1], [{"file": "x"}], "no known kind"),
        ("masked", CALL, "cat", "must be .operator, args, kwargs."),
        ("masked", ["body", "width"], 3, "size mismatch for head.weight"),
    ],
)
def test_a_damaged_description_is_refused(kind, path, value, message):
    description, tensors = saved(plan_of(kind))
    fields = description
    for key in path[:-1]:
        fields = fields[key]
    fields[path[-1]] = value
    with pytest.raises((ValueError, TypeError), match=message):
        unflattened(description, tensors, CPU)


@pytest.mark.parametrize("kind", KINDS)
def test_every_damaged_tensor_is_refused(kind):
    plan = plan_of(kind)
    description, tensors = saved(plan)
    for name, tensor in tensors.items():
        damaged = [tensor[None], tensor.to(torch.int8), tensor.tolist()]
        if tensor.dim() > 0:
            damaged.append(tensor[..., :0])
        if tensor.is_floating_point() and tensor.isfinite().all():
            damaged += [tensor * torch.nan, tensor.double() + 1e300]
        rest = {other: value for other, value in tensors.items() if other != name}
        for state in [rest, *(rest | {name: value} for value in damaged)]:
            with pytest.raises((ValueError, TypeError), match=name):
                unflattened(description, state, CPU, plan.body)
    with pytest.raises(ValueError, match="no use for the tensors spare"):
        unflattened(description, tensors | {"spare": Z}, CPU, plan.body)


def test_a_program_never_gives_another_width_than_it_states():
    description, tensors = saved(plan_of("indexed"))
    description["class_branch"]["width"] = 20
    with pytest.raises(RuntimeError, match="invalid for input"):
        unflattened(description, tensors, CPU).class_terms(INDICES[:, None].float())
