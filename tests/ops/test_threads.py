from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyzsl.ops import counterfactual_distance, topk_gate
from tests.ops.compare import assert_identical
from tests.ops.support import integers, make_inputs, make_seen, normal, run_everything, threads


def rounds(backend, count):
    """Triton's interpreter is slow, and has no race to expose: it runs one program at a time."""
    return 1 if backend == "triton" and torch.get_default_device().type == "cpu" else count


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("listed", [False, True], ids=["dense", "candidates"])
def test_results_repeat_bit_for_bit(backend, count, listed):
    # Several tasks in each phase, and many pairs that add to the same rows of each gradient.
    arguments = make_inputs(9, 17, 70, 270), integers(0, 17, 9), make_seen(17)
    options = {"candidates": integers(-1, 17, 9, 20) if listed else None, "backend": backend}
    with threads(count):
        first = run_everything(*arguments, **options)
        for _ in range(rounds(backend, 25)):
            assert_identical(run_everything(*arguments, **options), first)


def test_sample_split_among_threads_repeats_bit_for_bit(backend):
    logits, seen = normal(1, 13_001), make_seen(13_001)
    with threads(3):
        runs = [
            topk_gate(logits, seen, normalize=True, backend=backend)
            for _ in range(1 + rounds(backend, 100))
        ]
    for run in runs:
        assert_identical(vars(run), vars(runs[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cpu_distance_does_not_depend_on_batch_candidates_or_threads(dtype):
    inputs, candidates = make_inputs(19, 45, 530, 270, dtypes=dtype), integers(0, 45, 1, 7)
    with threads(1):
        whole = counterfactual_distance(*inputs, backend="cpu")
    last = inputs._replace(x=inputs.x[-1:], sample_hidden=inputs.sample_hidden[-1:])
    with threads(3):
        assert_identical(counterfactual_distance(*inputs, backend="cpu"), whole)
        found = counterfactual_distance(*last, candidates=candidates, backend="cpu")
    assert_identical(found, whole[-1][candidates])


def test_python_threads_do_not_disturb_each_other(backend):
    jobs = [
        (make_inputs(5 + i, 17, 70, 130, seed=i), integers(0, 17, 5 + i), make_seen(17))
        for i in range(4)
    ]

    def run(job):
        with job[0].x.device:
            return run_everything(*job, backend=backend)

    count = rounds(backend, 5)
    with ThreadPoolExecutor(1) as pool:
        expected = list(pool.map(run, jobs))
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(run, jobs * count)), expected * count)
