"""What would be launched and allocated on an H100, found by a dry run on meta tensors."""

import weakref
from itertools import count

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.errors import OutOfResources

from pyzsl._problem import Problem, Ranking
from pyzsl.kernels import _distance, _tuning
from pyzsl.ops import _triton
from tests.ops.support import matmul_precision

MULTIPROCESSORS = 132
WIDTHS = {"cub": (4096, 2048), "hangul": (1024, 1024), "embed": (256, 128)}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The name, the count of programs and the settings of each launch."""
    log = []

    def launch(function, programs, **arguments):
        settings = {name: value for name, value in arguments.items() if name.isupper()}
        log.append((function.fn.__name__, programs, settings))

    for name in (
        "distance",
        "cosine",
        "output_gradient",
        "hidden_gradient",
        "weight_gradient",
        "loss_gradient",
        "reduction",
    ):
        monkeypatch.setattr(f"pyzsl.kernels._{name}.launch", launch)
    for name in ("weight_gradient", "reduction"):
        monkeypatch.setattr(f"pyzsl.kernels._{name}.multiprocessors", lambda _: MULTIPROCESSORS)
    monkeypatch.setattr("pyzsl.kernels._tiling.INTERPRETED", False)
    monkeypatch.setattr(_tuning, "_chosen", {})
    monkeypatch.setattr(_tuning, "do_bench", lambda run, **_: 1.0)  # the default tile wins a tie
    with torch.device("meta"):
        yield log


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not any(output.alias_info for output in function._schema.returns):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                storage = tensor.untyped_storage()
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result


def make_problem(samples, classes, hidden, outputs, slots=None, dtype=torch.bfloat16):
    shapes = [
        (samples, outputs),
        (samples, hidden),
        (classes, hidden),
        (outputs, hidden),
        (outputs,),
    ]
    candidates = slots and torch.empty(samples, slots, dtype=torch.int64)
    return Problem(*(torch.empty(s, dtype=dtype) for s in shapes), candidates, None, "sigmoid", 0.2)


def rank(problem):
    seen = torch.empty(len(problem.class_hidden), dtype=torch.bool)
    _triton.rank_counterfactuals(problem, seen, 1.0, Ranking.empty(problem.x, 10, True))


@pytest.mark.parametrize(
    ("shape", "metric"),
    [
        ((1, 5 * 10**6, 256, 128), "sqeuclidean"),
        ((3000, 3000, 1024, 1024), "sqeuclidean"),
        ((1, 2 * 10**6, 256, 128), "cosine"),
    ],
    ids=str,
)
def test_gate_scratch_is_bounded(shape, metric):
    problem = make_problem(*shape)._replace(metric=metric)
    with PeakMemory() as memory:
        rank(problem)
    assert 2**20 < memory.peak < _triton._FORWARD_BYTES + 2**21


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(
    ("samples", "classes", "slots"),
    [(1, 200_000, None), (2, 99_000, None), (90, 2000, None), (9000, 10**6, 3)],
)
def test_backward_scratch_is_bounded(samples, classes, slots, widths):
    problem = make_problem(samples, classes, *WIDTHS[widths], slots)
    target, grad = torch.empty(samples, dtype=torch.int64), torch.empty(samples)
    normalizer, out = torch.empty(2, samples), problem.new_gradients([True] * 5)
    with PeakMemory() as memory:
        _triton.loss_backward(problem, target, 1.0, normalizer, grad, out)
    assert 2**20 < memory.peak < _triton._BACKWARD_BYTES + 4 * problem.weight.numel()


def test_batch_of_one_fills_the_device(launches):
    rank(make_problem(1, 11_172, *WIDTHS["hangul"]))
    _triton.rank_logits(
        torch.empty(1, 10**6),
        torch.empty(10**6, dtype=torch.bool),
        Ranking.empty(torch.empty(1), 10, True),
    )
    assert [name for name, programs, _ in launches if programs >= MULTIPROCESSORS] == [
        "_distance",
        "scan",
    ]


def test_fastest_tile_is_kept_for_similar_batches(monkeypatch, launches):
    timings = count(100, -1)  # each tile is faster than the one before
    monkeypatch.setattr(_tuning, "do_bench", lambda run, **_: next(timings))
    for samples in (128, 129, 300, 1000):
        rank(make_problem(samples, 200, *WIDTHS["cub"]))
    tiles = _distance.SPACE.narrow
    assert next(timings) == 100 - len(tiles)
    widths = {settings["BLOCK_OUTPUTS"] for name, _, settings in launches if name == "_distance"}
    assert widths == {tiles[-1].outputs}


def test_tile_that_does_not_fit_the_card_is_passed_over(monkeypatch, launches):
    def do_bench(run, **_):
        run()
        width = launches[-1][2]["BLOCK_OUTPUTS"]
        if width > 128:
            raise OutOfResources(width, 128, "shared memory")
        return 1 / width

    monkeypatch.setattr(_tuning, "do_bench", do_bench)
    _triton.distance(make_problem(32, 200, *WIDTHS["cub"]), torch.empty(32, 200))
    assert launches[-1][2]["BLOCK_OUTPUTS"] == 128


@pytest.mark.parametrize(("setting", "precision"), [("high", "tf32"), ("highest", "ieee")])
def test_float32_follows_torchs_setting(launches, setting, precision):
    with matmul_precision(setting):
        rank(make_problem(2, 3, 4, 5, dtype=torch.float32))
    assert launches[0][2]["PRECISION"] == precision
