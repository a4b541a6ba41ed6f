from math import inf, nan

import pytest
import torch

from pyzsl.ops import topk_gate
from tests.ops.compare import assert_identical, check_topk_gate
from tests.ops.support import DTYPES, NARROW, integers, make_seen, normal, threads


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("k", [1, 10, 400])
def test_matches_a_full_sort(backend, dtype, k):
    check_topk_gate(backend, (5 * normal(9, 301)).to(dtype), make_seen(301), k=k, margin=0.3)


def test_float64_gives_float64():
    check_topk_gate("auto", normal(9, 301).double() / 3, make_seen(301))


@pytest.mark.parametrize("direction", [1, -1])
def test_sorted_logits_are_ranked(backend, direction):
    check_topk_gate(backend, direction * torch.arange(5000.0)[None], make_seen(5000))


def test_extreme_logits_are_ranked(backend):
    limit = torch.finfo(torch.float32).max
    logits = torch.tensor([[-limit, -inf, -limit, 0.0], [-limit, -inf, inf, limit]])
    check_topk_gate(backend, logits, torch.tensor([True, True, False, False]))


@pytest.mark.parametrize("samples", [1, 2])
def test_sample_split_among_threads_is_merged(backend, samples):
    logits = integers(-3000, 0, samples, 20_011).float() / 64
    logits[:, :7000] = -inf
    with threads(3):
        check_topk_gate(backend, logits, make_seen(20_011), k=25, margin=0.01)


@pytest.mark.slow
def test_best_classes_are_found_across_several_waves(backend):
    samples, classes = 17, 1_100_003
    logits = torch.full((1, classes), -30.0)
    best = [classes - 1, 0, classes // 2, 300_001]
    logits[0, best] = torch.tensor([4.0, 3, 3, 1])
    seen = torch.ones(classes, dtype=torch.bool)
    out = topk_gate(logits.expand(samples, -1), seen, k=5, normalize=True, backend=backend)
    assert out.seen_classes.tolist() == [[*best, 1]] * samples
    torch.testing.assert_close(out.log_normalizer, logits.logsumexp(1).expand(samples))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_narrow_number_is_read_exactly(backend, dtype):
    logits = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    out = topk_gate(logits, torch.tensor([True]), k=1, backend=backend)
    assert_identical(out.seen_logits, logits.float())


def test_nan_takes_the_label_from_its_own_sample_only(backend):
    logits = normal(5, 301)
    logits[1, 0] = logits[3, 300] = nan
    check_topk_gate(backend, logits, make_seen(301))


def test_output_carries_no_gradients(backend):
    out = topk_gate(normal(2, 5).requires_grad_(), make_seen(5), normalize=True, backend=backend)
    assert not any(field.requires_grad for field in vars(out).values())


def test_infinity_on_both_sides_gives_no_label(backend):
    out = topk_gate(torch.tensor([[inf, inf]]), torch.tensor([True, False]), backend=backend)
    assert out.log_odds.isnan().all()
    assert out.label.tolist() == [-1]
