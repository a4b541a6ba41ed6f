"""The first-use check and the race, with stand-in back ends and the CPU posing as a GPU."""

import time
import warnings
from math import nan

import pytest
import torch

from pyzsl import ops
from pyzsl.ops import _backends, _gpu_choice, _torch, _trials


class StandIn:
    """Plain PyTorch, which can be slow, wrong or broken. It notes the samples of each call."""

    def __init__(self, *, delay=0.0, spoil=None, error=None, obstacle=None):
        self.delay, self.spoil, self.error, self.reason = delay, spoil, error, obstacle
        self.calls = []

    def obstacle(self, tensor):
        return self.reason

    def __getattr__(self, op):
        def call(work, *rest):
            self.calls.append((op, work.shape[0]))
            if self.error:
                raise self.error
            time.sleep(self.delay)
            getattr(_torch, op)(work, *rest)
            if self.spoil:
                self.spoil(op, rest[-1])

        return call


@pytest.fixture
def install(monkeypatch):
    """Takes the stand-ins for "cuda" and "triton". The race goes by their delays."""

    def install(cuda, triton, *, torch_delay=1.0):
        def seconds(op, backend, work, k):
            timed.append(backend)
            return torch_delay if backend is _torch else backend.delay

        timed = []
        monkeypatch.setattr(_backends, "_is_on_gpu", lambda tensor: True)
        monkeypatch.setattr(_backends, "_gpu_backend", {"cuda": cuda, "triton": triton}.get)
        monkeypatch.setattr(_trials, "seconds", seconds)
        for name, empty in [("_faults", {}), ("_warned", set()), ("_winners", {})]:
            monkeypatch.setattr(_gpu_choice, name, empty)
        return timed

    return install


def five(samples=3, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    shapes = (samples, 6), (samples, 8), (20, 8), (6, 8), (6,)
    return [torch.randn(shape, generator=random).to(dtype).requires_grad_() for shape in shapes]


SEEN = torch.arange(20) < 12
LISTED = torch.tensor([[4, 2, -1], [19, 0, 7], [1, 1, 13]])
CALLS = {
    "distance": lambda **kw: ops.counterfactual_distance(*five(), **kw),
    "distance_backward": lambda **kw: ops.counterfactual_distance(*five(), **kw).sum().backward(),
    "loss": lambda **kw: ops.counterfactual_loss(*five(), torch.arange(3), **kw),
    "loss_backward": lambda **kw: ops.counterfactual_loss(
        *five(), torch.arange(3), candidates=LISTED, **kw
    ).backward(),
    "rank_counterfactuals": lambda **kw: ops.counterfactual_gate(*five(), SEEN, **kw),
    "rank_logits": lambda **kw: ops.topk_gate(five()[2].T[:3], SEEN, **kw),
}


def spoiling(which):
    def spoil(op, out):
        if op == which:
            (out if isinstance(out, torch.Tensor) else out[0]).mul_(1.02)

    return spoil


@pytest.mark.parametrize("op", CALLS)
def test_wrong_back_end_warns_once_and_leaves_the_call_to_torch(install, op):
    wrong, right = StandIn(spoil=spoiling(op)), StandIn()
    install(wrong, right)
    with pytest.warns(RuntimeWarning, match='"cuda" failed its check.*uses "torch".*differs'):
        CALLS[op]()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CALLS[op](**({} if op == "rank_logits" else {"activation": "relu"}))
    assert (op, 3) not in wrong.calls + right.calls
    with pytest.raises(RuntimeError, match=r'backend="cuda" cannot run: .*differs'):
        CALLS[op](backend="cuda")
    CALLS[op](backend="triton")
    assert (op, 3) in right.calls


@pytest.mark.parametrize(
    "spoil",
    [
        lambda op, out: out.classes.copy_(out.classes.flip(-1)),
        lambda op, out: out.classes.add_(10**6),
        lambda op, out: out.normalizer[0, 0].fill_(nan),
    ],
)
def test_check_covers_classes_and_normalizer(install, spoil):
    install(StandIn(spoil=spoil), StandIn())
    with pytest.raises(RuntimeError, match="differs"):
        CALLS["rank_counterfactuals"](backend="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ["sigmoid", "identity", "relu"])
def test_rounding_is_no_mismatch(install, dtype, activation):
    install(StandIn(), StandIn())
    for listed in (None, LISTED):
        options = {"activation": activation, "candidates": listed, "backend": "cuda"}
        ops.counterfactual_distance(*five(dtype=dtype), **options).sigmoid().sum().backward()
        ops.counterfactual_loss(*five(dtype=dtype), torch.arange(3), **options).backward()
        assert ops.counterfactual_gate(*five(dtype=dtype), SEEN, **options).label.min() >= 0


def test_back_end_that_cannot_compile_gives_way_to_the_other(install):
    cuda = StandIn(delay=0.001)
    install(cuda, StandIn(error=OSError("no C compiler")))
    with pytest.warns(RuntimeWarning, match='"triton" failed.*OSError: no C compiler'):
        CALLS["distance"]()
    assert ("distance", 3) in cuda.calls


def test_old_card_gets_a_back_end_that_works_without_a_warning(install):
    cuda, triton = StandIn(obstacle="too old"), StandIn()
    install(cuda, triton)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CALLS["distance"]()
    assert cuda.calls == []
    assert ("distance", 3) in triton.calls


@pytest.mark.parametrize(("delays", "winner"), [((1, 2, 3), 0), ((2, 1, 3), 1), ((2, 3, 1), None)])
def test_fastest_runs_forward_and_backward(install, delays, winner):
    backends = [StandIn(delay=delay / 1000) for delay in delays[:2]]
    timed = install(*backends, torch_delay=delays[2] / 1000)
    CALLS["loss_backward"]()
    assert len(timed) == 3  # the backward pass has no race of its own
    for number, backend in enumerate(backends):
        real = [op for op, samples in backend.calls if samples == 3]
        assert real == (["loss", "loss_backward"] if number == winner else [])


def test_similar_batch_is_neither_checked_nor_raced_again(install):
    cuda = StandIn()
    timed = install(cuda, StandIn(delay=0.001))
    for samples in (17, 24, 32):
        ops.counterfactual_distance(*five(samples))
    assert len(timed) == 3
    ops.counterfactual_distance(*five(33))
    assert len(timed) == 6
    assert [samples for _, samples in cuda.calls] == [5, 17, 24, 32, 33]


def test_candidates_are_checked_apart_from_dense_calls(install):
    cuda = StandIn()
    install(cuda, StandIn())
    CALLS["distance"](backend="cuda")
    cuda.spoil = spoiling("distance")
    with pytest.raises(RuntimeError, match="differs"):
        CALLS["distance"](backend="cuda", candidates=LISTED)


@pytest.mark.parametrize("options", [{"hidden_activation": "gelu"}, {"metric": "cosine"}], ids=str)
def test_other_options_are_checked_anew_and_go_past_cuda_without_a_warning(install, options):
    cuda, triton = StandIn(), StandIn(delay=0.001)
    install(cuda, triton)
    CALLS["distance"]()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CALLS["distance"](**options)
    assert [samples for _, samples in cuda.calls] == [5, 3]
    assert [samples for _, samples in triton.calls] == [5, 5, 3]


def test_check_runs_the_options_of_its_call(install):
    class SquaredOnly(StandIn):
        def distance(self, problem, out):
            _torch.distance(problem._replace(metric="sqeuclidean"), out)

    install(StandIn(), SquaredOnly())
    CALLS["distance"](backend="triton")
    with pytest.raises(RuntimeError, match="differs"):
        CALLS["distance"](backend="triton", metric="dot")


def test_nothing_is_tried_out_while_a_graph_is_captured(install, monkeypatch):
    cuda = StandIn()
    timed = install(cuda, StandIn())
    CALLS["distance"]()
    monkeypatch.setattr(_gpu_choice, "_capturing", lambda work: True)
    ops.counterfactual_distance(*five(100))
    assert (len(timed), cuda.calls[-1]) == (3, ("distance", 100))
    with pytest.raises(RuntimeError, match="one call before a CUDA graph"):
        CALLS["loss"](backend="cuda")


def test_check_leaves_the_random_state_alone(install):
    install(StandIn(), StandIn())
    before = torch.get_rng_state()
    CALLS["loss"]()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("op", [op for op in CALLS if op != "loss_backward"])
def test_race_measures_time(op):
    problem = _backends.Problem(*(t.detach() for t in five()), LISTED, None, "sigmoid", 0.2)
    work = problem.x if op == "rank_logits" else problem
    assert 0.01 <= _trials.seconds(op, StandIn(delay=0.01), work, 2) < float("inf")
    assert _trials.seconds(op, StandIn(error=torch.OutOfMemoryError()), work, 2) == float("inf")


@pytest.mark.parametrize("index", [-2, 20, 2**40])
def test_bad_index_spoils_its_sample_alone(install, index):
    install(StandIn(), StandIn())
    listed, target, others = LISTED.clone(), torch.tensor([4, index, 1]), [0, 2]
    listed[1, 1] = index
    distance = ops.counterfactual_distance(*five(), candidates=listed, backend="cuda")
    expected = ops.counterfactual_distance(*five(), candidates=LISTED, backend="torch")
    assert distance[1].isnan().all()
    assert torch.equal(distance[others], expected[others])
    out = ops.counterfactual_gate(*five(), SEEN, candidates=listed, backend="cuda")
    assert (out.label < 0).tolist() == out.log_odds.isnan().tolist() == [False, True, False]
    for candidates in (None, LISTED):
        losses = ops.counterfactual_loss(
            *five(), target, candidates=candidates, reduction="none", backend="cuda"
        )
        assert losses.isnan().tolist() == [False, True, False]
        losses.sum().backward()
