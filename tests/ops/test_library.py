"""The operators inside PyTorch's machinery: opcheck, torch.compile, export and the grad modes."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from pyzsl import ops
from tests.ops.compare import assert_identical
from tests.ops.support import integers, make_inputs, make_seen, normal, with_gradients
from tests.tiers import every


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operator_arguments(backend, sparse):
    """`sparse` takes the other branch of each option: candidates, no bias, narrow, and so on."""
    inputs = make_inputs(3, 5, 6, 4, dtypes=torch.bfloat16 if sparse else torch.float32)
    if sparse:
        inputs = inputs._replace(bias=None)
    candidates = torch.tensor([[0, 1, 4]] * 3) if sparse else None
    # Without its last two arguments, a call is that of a program exported before they existed.
    rest = (candidates, None, *(("tanh", 1.0, "gelu", "cosine") if sparse else ("sigmoid", 0.2)))
    target, seen, grad = torch.tensor([0, 4, 1]), make_seen(5), normal(3, 3 if sparse else 5)
    needs = [True, not sparse, True, True, not sparse]
    normalizer = torch.ops.pyzsl.loss(backend, target, 0.5, *inputs, *rest)[1]
    cases = {
        "distance": (*inputs.leaves(), *rest),
        "distance_backward": (grad, needs, *inputs, *rest),
        "loss": (target, 0.5, *inputs.leaves(), *rest),
        "loss_backward": (target, 0.5, normalizer, normal(3), needs, *inputs, *rest),
        "rank_counterfactuals": (seen, 2, 0.5, sparse, *inputs, *rest),
        "rank_logits": (inputs.class_hidden.T, seen, 2, sparse),
    }
    return {name: (backend, *arguments) for name, arguments in cases.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sparse"), [("cpu", False), ("cpu", True), ("torch", True)])
def test_every_operator_passes_opcheck(name, sparse):
    cases = operator_arguments(name, sparse)
    registered = {op for op in torch._C._dispatch_get_all_op_names() if op.startswith("pyzsl::")}
    registered -= {"pyzsl::live_gate", "pyzsl::saved_gate"}  # see tests/nn/test_graphs.py
    assert registered == {f"pyzsl::{operator}" for operator in cases}
    for operator, arguments in cases.items():
        torch.library.opcheck(getattr(torch.ops.pyzsl, operator).default, arguments)


def everything(inputs, target, seen, backend="auto", k=3, scale=0.5, margin=0.1, **options):
    options["backend"] = backend
    distance = ops.counterfactual_distance(*inputs, **options)
    loss = ops.counterfactual_loss(*inputs, target, scale=scale, **options)
    fused = ops.counterfactual_gate(*inputs, seen, k=k, scale=scale, margin=margin, **options)
    plain = ops.topk_gate(inputs[1] @ inputs[2].T, seen, k=k, normalize=True, backend=backend)
    return loss + distance.clamp(max=100).mean(), fused, plain


def assert_same_as_eager(compiled, samples=7, listed=False, **options):
    inputs, target, seen = make_inputs(samples), integers(0, 13, samples), make_seen(13)
    if listed:
        options["candidates"] = integers(-1, 13, samples, 5)

    def run(function):
        gates = []

        def total(*leaves):
            value, *gates[:] = function(leaves, target, seen, **options)
            return value

        return with_gradients(total, inputs), [vars(gate) for gate in gates]

    assert_close(run(compiled), run(everything), equal_nan=True)


@pytest.mark.parametrize(("name", "listed"), every(2, [("cpu", False), ("torch", True)]))
def test_compiles_to_one_graph_forward_and_backward(name, listed):
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    assert_same_as_eager(compiled, listed=listed, backend=name)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"hidden_activation": "elu"}, {"metric": "cosine"}], ids=str)
def test_compiles_with_other_activations_and_metrics(options):
    assert_same_as_eager(torch.compile(everything, fullgraph=True, backend="aot_eager"), **options)


@pytest.mark.slow
def test_compiles_with_inductor():
    assert_same_as_eager(torch.compile(everything, fullgraph=True), listed=True)


@pytest.mark.slow
def test_one_graph_serves_every_batch_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=counter)
    assert_same_as_eager(compiled, 7, listed=True)
    graphs = counter.frame_count
    for samples in (9, 40):
        assert_same_as_eager(compiled, samples, listed=True)
    assert counter.frame_count == graphs


@pytest.mark.slow
def test_compiled_call_follows_changed_settings():
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for k, scale, margin in [(3, 0.5, 0.1), (4, 2.0, -5.0), (2, 0.1, 5.0)]:
        assert_same_as_eager(compiled, k=k, scale=scale, margin=margin)


@pytest.mark.slow
def test_compiled_call_follows_autocast():
    compiled = torch.compile(ops.counterfactual_distance, fullgraph=True, backend="aot_eager")
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            expected = with_gradients(ops.counterfactual_distance, make_inputs())
            assert_identical(with_gradients(compiled, make_inputs()), expected)


def test_compiled_call_still_checks_class_indices():
    compiled = torch.compile(ops.counterfactual_loss, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match=r"^target holds class 13"):
        compiled(*make_inputs(), torch.full((7,), 13))


def test_gate_can_be_exported():
    class Gate(torch.nn.Module):
        def forward(self, inputs, seen):
            return ops.counterfactual_gate(*inputs, seen)

    program = torch.export.export(Gate(), (tuple(make_inputs()), make_seen(13)))
    arguments = tuple(make_inputs(seed=10)), ~make_seen(13)
    assert_identical(vars(program.module()(*arguments)), vars(Gate()(*arguments)))


def test_meta_tensors_give_shapes():
    inputs = make_inputs().map(lambda tensor: tensor.to("meta"))
    total, fused, plain = everything(
        inputs, integers(0, 13, 7).to("meta"), make_seen(13).to("meta")
    )
    assert total.is_meta
    assert fused.seen_classes.shape == plain.unseen_logits.shape == (7, 3)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_runs_without_autograd(backend, mode):
    def run():
        inputs = make_inputs().leaves()
        total, *gates = everything(inputs, integers(0, 13, 7), make_seen(13), backend=backend)
        return total, *map(vars, gates)

    expected = run()
    with mode():
        found = run()
    assert not found[0].requires_grad
    assert_identical(found, expected)


def test_input_changed_before_the_backward_pass_is_noticed(backend):
    leaves = make_inputs().leaves(["x"])
    distance = ops.counterfactual_distance(*leaves, backend=backend)
    leaves.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        distance.sum().backward()
