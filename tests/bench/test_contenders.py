import os
import signal
from functools import partial

import pytest
import torch

from pyzsl import ops
from pyzsl._bench import Case, Shape, chunked, contenders, inputs, measure, memory, run, search
from pyzsl._bench.apart import Unavailable, WrongAnswer
from pyzsl._bench.cases import DTYPES, OPS
from pyzsl._bench.check import Checker
from pyzsl._bench.contenders import Contender, Field

SHAPE = Shape(5, 37, 19, 11)
LAYOUTS = [chunked.AS_STORED, chunked.TRANSPOSED, chunked.ONEDNN]


@pytest.mark.parametrize("rows", [1, 40, 1000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunked_distance_matches_float64_with_ragged_tiles(rows, layout):
    if layout == chunked.ONEDNN and not contenders._has_onednn(torch.float32):
        pytest.skip("this torch has no oneDNN")
    operands = inputs.operands(Case("distance", SHAPE))
    exact = ops.counterfactual_distance(*operands.to(torch.float64))
    torch.testing.assert_close(chunked.Distance(operands, rows, layout)()[0], exact.float())


@pytest.mark.parametrize("rows", [1, 80, 1000])
def test_chunked_loss_has_all_five_gradients(rows):
    case = Case("loss", SHAPE)
    operands, target = inputs.operands(case), inputs.target(case)
    leaves = [tensor.double().requires_grad_() for tensor in operands]
    losses = ops.counterfactual_loss(*leaves, target, scale=operands.scale, reduction="none")
    exact = (losses, *torch.autograd.grad(losses.sum(), leaves))
    answer = chunked.Loss(operands, rows, chunked.AS_STORED, target=target)()
    torch.testing.assert_close(answer, exact, check_dtype=False, atol=1e-5, rtol=1e-5)


def test_mm_multiplies_one_row_for_each_pair(monkeypatch):
    product = chunked.Product(inputs.operands(Case("distance", SHAPE)), 40, chunked.AS_STORED)
    rows = []
    monkeypatch.setattr(torch, "mm", lambda left, right, out: rows.append(len(left)))
    product()
    assert sum(rows) == SHAPE.samples * SHAPE.classes


def test_search_returns_the_fastest_setting_on_the_whole_problem(monkeypatch):
    def cost(trial, repeats):
        return abs(trial.rows - 1000) + (trial.layout == chunked.AS_STORED)

    monkeypatch.setattr(search, "_seconds_a_pair", cost)
    operands = inputs.operands(Case("distance", Shape(8, 1000, 256, 256)))
    rival = search.fastest(chunked.Distance, operands, LAYOUTS[:2])
    assert (rival.rows, rival.layout) == (1000, chunked.TRANSPOSED)
    assert rival.operands is operands


@pytest.mark.parametrize("shape", [SHAPE, Shape(1, 1, 1, 1), Shape(40, 3, 2, 70)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_every_contender_passes_the_check(op, dtype, shape):
    case = Case(op, shape, dtype)
    names = [name for name in contenders.names(case) if name != "compiled"]
    ready, skipped = run._prepare(case, names)
    assert "pyzsl" in ready
    assert all("on this CPU" in reason for reason in skipped.values())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "index"), [("distance", 0), *(("loss", i) for i in range(6)), ("gate", 0), ("gate", 3)]
)
@pytest.mark.parametrize("spoil", [partial(torch.flip, dims=[-1]), torch.zeros_like])
def test_any_wrong_part_of_an_answer_is_caught(op, index, dtype, spoil):
    field = Field(Case(op, SHAPE, dtype))
    check, answer = Checker(field), list(field.contender("pyzsl").call())
    check("right", answer)
    answer[index] = spoil(answer[index])
    with pytest.raises(WrongAnswer, match="spoilt"):
        check("spoilt", answer)


def test_nan_answer_stops_the_run(monkeypatch):
    broken = Contender(lambda: (torch.full(SHAPE[:2], torch.nan),))
    monkeypatch.setattr(Field, "contender", lambda self, name: broken)
    with pytest.raises(WrongAnswer, match="distances of pyzsl"):
        measure(Case("distance", SHAPE), rounds=1)


@pytest.mark.slow
def test_slow_bfloat16_leaves_float32_as_the_rival(monkeypatch):
    monkeypatch.setattr(contenders, "_bfloat16_slowdown", lambda: 40)
    result = measure(Case("distance", SHAPE, "bfloat16"), rounds=1, with_compile=False)
    assert list(result.timings) == ["pyzsl", "chunked-float32", "mm"]
    assert result.rival == "chunked-float32"
    assert "40 times slower" in result.skipped["chunked"]


def test_eager_is_skipped_when_it_would_not_fit(monkeypatch):
    field = Field(Case("distance", SHAPE))
    monkeypatch.setattr(memory, "available", lambda: 10_000)
    with pytest.raises(Unavailable, match="MiB of memory"):
        field.contender("eager")
    field.contender("chunked")


@pytest.mark.slow
def test_compiled_reports_a_missing_compiler(monkeypatch, tmp_path):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    check = Checker(Field(Case("distance", SHAPE)))
    with (
        config.patch({"cpp.cxx": (str(tmp_path / "c++"),)}),
        pytest.raises(Unavailable, match=r"torch.compile failed: .*compiler"),
    ):
        run.admit(check, "compiled")


def fatal(case):
    """It passes for a contender, until it is timed."""
    return Contender(lambda: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.slow
def test_rivals_that_raise_or_kill_their_process_lose_only_their_rows(monkeypatch):
    monkeypatch.setattr(run, "_compiled", fatal)
    monkeypatch.setattr(run, "_TURN_SECONDS", 0)
    monkeypatch.setattr(chunked.Product, "__call__", lambda self: 1 / 0)
    result = measure(Case("distance", SHAPE), rounds=2)
    assert result.skipped["compiled"] == "it crashed, and its process died"
    assert "ZeroDivisionError" in result.skipped["mm"]
    assert [len(result.timings[name].rounds) for name in ("pyzsl", "eager", "chunked")] == [2] * 3


def test_our_own_failure_stops_the_run(monkeypatch):
    monkeypatch.setattr(ops, "counterfactual_distance", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        measure(Case("distance", SHAPE), rounds=1)


@pytest.mark.slow
def test_compiled_is_checked_timed_and_weighed_in_its_own_process():
    result = measure(Case("loss", SHAPE), rounds=1)
    assert result.speedup("compiled") > 0
