"""Modules that fuse, and what their plans look like."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from pyzsl.nn import Generator
from pyzsl.nn._plan import Linear, Plan, Step
from pyzsl.nn._program import Program
from pyzsl.nn._trace import trace
from tests.nn import generators
from tests.nn.tracing import (
    INDICES,
    TOKENS,
    A,
    Z,
    assert_close,
    checked,
    in_float64,
    net,
    operations,
    outputs,
)
from tests.tiers import every

SUM = "load sample, add class"
FILM = "multiply class, add class"
PAPERS = {
    "f-CLSWGAN": f"{SUM}, leaky_relu | relu",
    "f-VAEGAN-D2": f"{SUM}, leaky_relu | sigmoid",
    "TF-VAEGAN": f"{SUM}, leaky_relu | sigmoid",
    "CE-GZSL": f"{SUM}, leaky_relu, linear, relu | relu",
    "FREE": f"{SUM}, leaky_relu | sigmoid",
    "CADA-VAE": "load sample, multiply class, linear, add class, relu | identity",
    "FiLM": f"load sample, {FILM}, silu, linear, {FILM}, silu | identity",
    "Embedding": f"{SUM}, leaky_relu, linear, leaky_relu | tanh",
}


def fused_plan(case):
    plan = trace(case.module, case.latents(2), case.attributes(30))
    assert plan.fused, plan
    z, attributes = case.latents(3, seed=2), case.attributes(20, seed=3)
    rows = attributes.reshape(20, -1).float()
    found = torch.stack([plan(latent.expand(20, -1), rows) for latent in z])
    assert_close(found, case.generated(z, attributes))
    return plan


@pytest.mark.parametrize("name", every(3, generators.FUSED))
def test_published_generators_fuse(name):
    plan = fused_plan(generators.case(name))
    assert operations(plan) == PAPERS[name]
    assert isinstance(plan.sample_branch, Linear)
    assert isinstance(plan.class_branch, Program if name in ("CADA-VAE", "Embedding") else Linear)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 100))]
)
def test_random_stacks_fuse(seed):
    fused_plan(generators.random_stack(seed))


def test_two_layers_keep_their_very_weights():
    with generators.seeded():
        module = Generator(4, 5, 8, hidden_size=10)
    plan = checked(module)
    assert operations(plan) == f"{SUM}, leaky_relu | sigmoid"
    assert (plan.source, plan.latent_shape, plan.attribute_shape) == ("module", (4,), (5,))
    first = torch.cat([plan.sample_branch.weight, plan.class_branch.weight], 1)
    assert torch.equal(first, module.fc1.weight)
    assert torch.equal(plan.sample_branch.bias, module.fc1.bias)
    assert torch.equal(plan.head.weight, module.fc2.weight)
    assert str(plan).splitlines() == [
        "Fused:",
        "  each sample: Linear(4, 10)",
        "  each class:  Linear(5, 10)",
        "  each pair:   load sample, add class, leaky_relu(0.2), Linear(10, 8), sigmoid",
    ]


def test_a_table_of_prototypes_prints_as_one():
    assert "prototype" in str(Plan("prototypes", steps=(Step("load", 3, "class"),)))


def written_through_a_view(m, z, a):
    hidden = m.joined(z, a)
    image = hidden.view(-1, 2, 5)
    hidden.relu_()
    return m.last(image.flatten(1))


def written_through_dropout(m, z, a):
    hidden = m.joined(z, a)
    functional.dropout(hidden, training=False).relu_()
    return m.last(hidden)


def inputs_in_place(m, z, a):
    z *= 2
    return m.plain(z, a.sub_(1))


RELU = f"{SUM}, relu | identity"
SPELLINGS = {
    "one layer": (lambda m, z, a: m.joined(z, a).sigmoid(), f"{SUM}, sigmoid"),
    "no activation": (lambda m, z, a: m.last(m.middle(m.joined(z, a))), SUM),
    "many pieces": (
        lambda m, z, a: m.last(m.first(torch.hstack([a[:, 3:], z.flip(1), a[:, :3]])).relu()),
        RELU,
    ),
    "a difference": (lambda m, z, a: m.last((m.of_z(z) - m.of_a(a) / 3).clamp(min=0)), RELU),
    "a quotient": (lambda m, z, a: m.last(m.joined(z, a).relu()) / 4, RELU),
    "a product of matrices": (
        lambda m, z, a: torch.addmm(
            m.last.bias, 2 * m.joined(z, a).relu() @ m.middle.weight.data, m.last.weight.T, alpha=3
        ),
        RELU,
    ),
    "an image": (
        lambda m, z, a: m.plain(z, a).unflatten(1, (2, 2, 2)).tanh(),
        f"{SUM}, relu | tanh",
    ),
    "half of the outputs": (lambda m, z, a: m.plain(z, a).chunk(2, 1)[1], RELU),
    "a scaled ending": (
        lambda m, z, a: 0.5 - m.plain(z, a).tanh() * 2,
        f"{SUM}, relu, linear, tanh, multiply constant, add constant",
    ),
    "another ending": (
        lambda m, z, a: functional.gelu(m.plain(z, a), approximate="tanh"),
        f"{SUM}, relu, linear, gelu_tanh",
    ),
    "swish": (
        lambda m, z, a: m.last((h := m.joined(z, a)) * h.sigmoid()),
        f"{SUM}, silu | identity",
    ),
    "FiLM by addcmul": (
        lambda m, z, a: m.last(torch.addcmul(m.of_a(a), m.joined(z, a).relu(), m.of_z(z)).tanh()),
        f"{SUM}, relu, multiply sample, add class, tanh | identity",
    ),
    "FiLM as a residual": (
        lambda m, z, a: m.last((h := m.joined(z, a).relu()) + h * m.of_a(a).expand_as(h)),
        f"{SUM}, relu, multiply class | identity",
    ),
    "a divisor for each class": (
        lambda m, z, a: m.last(m.joined(z, a).relu() / a.norm(dim=1, keepdim=True)),
        f"{SUM}, relu, multiply class | identity",
    ),
    "the inputs again": (
        lambda m, z, a: m.last(m.middle(torch.cat([m.joined(z, a).relu()[:, :1], z, a], 1)).relu()),
        f"{SUM}, relu, linear, add sample, add class, relu | identity",
    ),
    "a constant for each row": (
        lambda m, z, a: m.plain(torch.cat([z[:, 1:], a.new_ones(len(a), 1)], 1), a),
        RELU,
    ),
    "no latent": (lambda m, z, a: m.last(m.of_a(a).relu()), "load class"),
    "written through a view": (written_through_a_view, RELU),
    "written through dropout": (written_through_dropout, RELU),
    "inputs in place": (inputs_in_place, RELU),
}


@pytest.mark.parametrize("name", every(4, SPELLINGS))
def test_spellings(name):
    function, expected = SPELLINGS[name]
    assert operations(checked(net(function))) == expected


def test_normalisation_folds_into_the_next_layer():
    def layers():
        return nn.Sequential(
            nn.BatchNorm1d(10), nn.PReLU(), nn.Dropout(), nn.LayerNorm(10, 0.1), nn.BatchNorm1d(10)
        )

    plan = checked(net(lambda m, z, a: m.last(m.layers(m.joined(z, a))), layers=layers))
    assert operations(plan) == f"{SUM}, leaky_relu, normalize | identity"


def test_hooks_and_subclasses_are_read_as_they_run():
    class Doubled(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    module = net(last=lambda: Doubled(10, 8))
    module.first.register_forward_hook(lambda layer, inputs, output: output.tanh())
    module.register_forward_pre_hook(lambda layer, inputs: (inputs[0].sin(), inputs[1]))
    assert operations(checked(module)) == f"{SUM}, tanh, relu | identity"


def test_weights_that_are_computed_fold_away():
    def forward(m, z, a):
        return m.last(m.middle(m.joined(z, a) + m.of_a(a)).relu())

    module = net(forward)
    with warnings.catch_warnings(action="ignore"), generators.seeded():
        nn.utils.weight_norm(module.first).weight_g.data.mul_(2)
        nn.utils.spectral_norm(module.middle)
        parametrizations.spectral_norm(module.of_a)
    prune.l1_unstructured(module.last, "weight", 0.5)
    module.train()(Z, A)  # which leaves weights that `deepcopy` refuses
    plan = trace(module.eval(), Z, A)
    assert operations(plan) == RELU
    assert_close(outputs(plan), module(Z, A).detach())


def test_an_exact_offset_of_the_attributes_stays_exact():
    assert checked(net(lambda m, z, a: m.plain(z, (a - 2000) / 1.3)), a=A + 2000).fused


def text_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Embedding(12, 8), layer, nn.Flatten(), nn.Linear(40, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "classes"),
    [
        (lambda: nn.Embedding(12, 5, max_norm=1.0), INDICES),
        (lambda: nn.Sequential(nn.Embedding(12, 5), nn.Flatten()), INDICES[:, None].int()),
        (text_encoder, TOKENS),
    ],
)
def test_classes_may_be_indices(encoder, classes):
    plan = checked(net(lambda m, z, a: m.plain(z, m.encoder(a)), encoder=encoder), a=classes)
    assert operations(plan) == RELU
    assert (plan.attribute_shape, plan.attribute_dtype) == (classes.shape[1:], classes.dtype)


@pytest.mark.parametrize("forward", [lambda m, z, a: m.of_z(z) + m.of_a(a), SPELLINGS["swish"][0]])
def test_integer_attributes_leave_room_for_fractions(forward):
    module = net(forward)
    plan = trace(module, Z, TOKENS)
    assert plan.attribute_dtype == torch.float32
    assert_close(outputs(plan), in_float64(module))


def test_a_squeeze_does_not_lose_a_single_row():
    module = net(lambda m, z, a: m.plain(z.squeeze(), a.squeeze()))
    plan = trace(module, torch.zeros(1, 4, 1, 1), A[:1, None])
    assert (plan.fused, plan.latent_shape, plan.attribute_shape) == (True, (4, 1, 1), (1, 5))
    assert_close(plan(Z[:1, :, None, None], A[:1]), in_float64(net())[:1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_dtypes_give_float32(dtype):
    assert checked(net().to(dtype), Z.to(dtype).float()).head.weight.dtype == torch.float32


def test_the_callers_modes_do_not_matter():
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        plan = trace(nn.DataParallel(net()), Z.clone(), A.clone())
    assert not plan.head.weight.is_inference()
    assert not plan.head.weight.requires_grad
    assert_close(outputs(plan), in_float64(net()))


def test_the_module_and_the_plan_leave_each_other_alone():
    module = net(lambda m, z, a: m.last(m.norm(m.joined(z, a))), norm=lambda: nn.BatchNorm1d(10))
    module.train().norm.eval()
    before = copy.deepcopy(module)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]
    plan = trace(module, Z, A)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[2])
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad for weight in module.parameters())
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_close(outputs(plan), in_float64(before))
