"""What only a GPU can show: streams, graphs, races, several cards and tensors past 2^31."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from pyzsl import ops
from tests.ops.compare import assert_identical, check_distance, check_gate, check_loss
from tests.ops.support import (
    DTYPES,
    GPU_BACKENDS,
    integers,
    make_inputs,
    make_seen,
    matmul_precision,
    normal,
    require,
    setting,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
dense_and_listed = pytest.mark.parametrize("listed", [False, True], ids=["dense", "candidates"])


@pytest.fixture(params=GPU_BACKENDS)
def backend(request):
    require(request.param, "cuda")
    with torch.device("cuda"):
        yield request.param
    torch.cuda.empty_cache()


def make_arguments(listed, dtype=torch.bfloat16, seed=0):
    """Large enough to be tuned, and for every kernel to run many programs."""
    return (
        make_inputs(40, 700, 272, 528, dtypes=dtype, seed=seed),
        integers(0, 700, 40, seed=seed),
        make_seen(700),
        integers(-1, 700, 40, 150, seed=seed) if listed else None,
    )


def everything(backend, inputs, target, seen, candidates):
    """Unlike `run_everything`, it copies nothing from the host."""
    options, leaves = {"candidates": candidates, "backend": backend}, inputs.leaves()
    distance = ops.counterfactual_distance(*leaves, **options)
    loss = ops.counterfactual_loss(*leaves, target, scale=0.1, **options)
    gradients = torch.autograd.grad(loss + distance.clamp(max=1e4).mean(), leaves)
    gate = ops.counterfactual_gate(*inputs, seen, normalize=True, **options)
    logits = inputs.class_hidden.T[:40]
    ranked = [
        vars(ops.topk_gate(logits, seen, k=k, normalize=True, backend=backend)) for k in (10, 300)
    ]
    return distance.detach(), loss.detach(), gradients, vars(gate), ranked


def overwrite(arguments, others):
    for tensor, other in zip(
        (*arguments[0], *arguments[1:]), (*others[0], *others[1:]), strict=True
    ):
        if tensor is not None:
            tensor.copy_(other)


def require_gibibytes(count):
    if torch.cuda.mem_get_info()[0] < count << 30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


@every_dtype
@dense_and_listed
def test_tuned_sizes_match_float64(backend, dtype, listed):
    inputs, target, seen, candidates = make_arguments(listed, dtype)
    options = {"candidates": candidates, "slack": 1e-5}
    check_distance(backend, inputs, **options)
    check_loss(backend, inputs, target, scale=0.1, **options)
    check_gate(backend, inputs, seen, scale=0.1, **options)


def test_float32_is_true_unless_torch_allows_tf32(backend):
    inputs = make_arguments(False, torch.float32)[0]
    exact = ops.counterfactual_distance(*inputs.map(torch.Tensor.double), activation="identity")
    for precision, bound in (("high", 5e-3), ("highest", 5e-6)):
        with matmul_precision(precision):
            found = ops.counterfactual_distance(*inputs, activation="identity", backend=backend)
        assert_close(found.double(), exact, rtol=bound, atol=0)


@every_dtype
@dense_and_listed
def test_results_repeat_bit_for_bit(backend, dtype, listed):
    arguments = make_arguments(listed, dtype)
    first = everything(backend, *arguments)
    for _ in range(50):
        assert_identical(everything(backend, *arguments), first)


@dense_and_listed
def test_host_is_not_synchronised_after_a_warm_up(backend, listed):
    arguments = make_arguments(listed)
    expected = everything(backend, *arguments)
    with setting(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, "error"):
        found = everything(backend, *arguments)
    assert_identical(found, expected)


@dense_and_listed
def test_work_waits_its_turn_on_a_side_stream(backend, listed):
    arguments, later = make_arguments(listed), make_arguments(listed, seed=20)
    expected = everything(backend, *later)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)  # a kernel on another stream would read the old inputs
        overwrite(arguments, later)
        found = everything(backend, *arguments)
    torch.cuda.synchronize()
    assert_identical(found, expected)


@dense_and_listed
def test_graph_replays_on_new_inputs(backend, listed):
    arguments, graph, stream = make_arguments(listed), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        everything(backend, *arguments)
    with torch.cuda.graph(graph, stream=stream):
        found = everything(backend, *arguments)
    for seed in (20, 40):
        later = make_arguments(listed, seed=seed)
        overwrite(arguments, later)
        graph.replay()
        assert_identical(found, everything(backend, *later))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device_and_not_the_current_one(backend):
    arguments = make_arguments(False, torch.float32)
    found = everything(backend, *tree_map_only(torch.Tensor, lambda t: t.to("cuda:1"), arguments))
    assert found[0].device == torch.device("cuda:1")
    assert_close(
        found[:3], everything(backend, *arguments)[:3], rtol=1e-4, atol=1e-4, check_device=False
    )


def test_class_terms_may_pass_two_billion_elements(backend):
    require_gibibytes(32)
    inputs, classes = make_inputs(2, 5, 1024, 32, dtypes=torch.bfloat16), 2**21 + 5
    # Every class is far from the samples, except the last five.
    class_hidden = torch.full((classes, 1024), 64.0, dtype=torch.bfloat16)
    class_hidden[-5:] = inputs.class_hidden
    large, options = (
        inputs._replace(class_hidden=class_hidden),
        {"activation": "identity", "backend": backend},
    )

    def run(inputs, first):
        leaves, seen = inputs.leaves(["class_hidden"]), torch.ones(first + 5, dtype=torch.bool)
        loss = ops.counterfactual_loss(*leaves, torch.tensor([4, 1]) + first, scale=0.1, **options)
        loss.backward()
        listed = torch.tensor([[4, 0], [2, 3]]) + first
        return (
            loss.detach(),
            leaves.class_hidden.grad[first:].float(),
            ops.counterfactual_distance(*inputs, **options)[:, first:],
            ops.counterfactual_distance(*inputs, candidates=listed, **options),
            ops.counterfactual_gate(*inputs, seen, k=5, **options).seen_classes.sort().values
            - first,
        )

    assert_close(run(large, classes - 5), run(inputs, 0), rtol=0.02, atol=1e-3)


def test_distances_and_logits_may_pass_two_billion_elements(backend):
    require_gibibytes(16)
    inputs, seen = make_inputs(2**11 + 1, 2**20, 16, 16), make_seen(2**20)
    last = inputs._replace(x=inputs.x[-1:], sample_hidden=inputs.sample_hidden[-1:])
    distances = ops.counterfactual_distance(*inputs, backend=backend)
    assert_close(distances[-1:], ops.counterfactual_distance(*last, backend="torch"))
    distances[-1] = normal(2**20)
    found = vars(ops.topk_gate(distances, seen, normalize=True, backend=backend))
    expected = vars(ops.topk_gate(distances[-1:].clone(), seen, normalize=True, backend="torch"))
    assert_close({name: field[-1:] for name, field in found.items()}, expected)


def test_scratch_does_not_grow_with_the_classes(backend):
    def peak(classes):
        inputs, seen = make_inputs(64, classes, 256, 256, dtypes=torch.bfloat16), make_seen(classes)
        leaves, target = inputs.leaves(["x", "sample_hidden", "weight"]), integers(0, 9, 64)
        for _ in range(2):  # the first round tunes
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            ops.counterfactual_loss(*leaves, target, backend=backend).backward()
            ops.counterfactual_gate(*inputs, seen, normalize=True, backend=backend)
        return torch.cuda.max_memory_allocated() - before

    assert peak(400_000) < 1.25 * peak(100_000)
