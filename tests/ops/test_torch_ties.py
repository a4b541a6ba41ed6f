"""The "torch" back end keeps the tie rule, however its products round."""

import pytest
import torch

from pyzsl.ops import _torch, counterfactual_distance, counterfactual_gate


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("k", [1, 7])
def test_equal_class_terms_tie_and_the_lower_index_wins(monkeypatch, dtype, listed, k):
    torch.manual_seed(0)
    shapes = (5, 9), (5, 12), (30, 12), (9, 12)
    x, sample_hidden, distinct, weight = (torch.randn(shape, dtype=dtype) for shape in shapes)
    distinct[1:5, :-1] = distinct[0, :-1]  # alike, but no twins
    x[4] = torch.nan
    origin, seen = torch.randint(30, (70,)), torch.rand(70) < 0.5
    distance = counterfactual_distance(x, sample_hidden, distinct, weight, None)[:, origin]
    tried = torch.rand(5, 70) < (0.7 if listed else 1)
    candidates = torch.arange(70).where(tried, -1) if listed else None

    def rounded_at_random(*arguments, product=_torch._product):
        exact = product(*arguments)
        return exact * (1 + 4 * torch.finfo(dtype).eps * torch.randn_like(exact))

    monkeypatch.setattr(_torch, "_product", rounded_at_random)
    five = x, sample_hidden, distinct[origin], weight, None
    out = counterfactual_gate(*five, seen, k=k, candidates=candidates, backend="torch")
    for side, classes in (seen, out.seen_classes), (~seen, out.unseen_classes):
        expected = distance.where(side & tried, torch.inf).argsort(stable=True)[:, :k]
        assert torch.equal(classes[:4], expected[:4])
    assert out.label[4] == -1
    assert out.log_odds[4].isnan()
    classes = origin[torch.cat([out.seen_classes, out.unseen_classes], 1)[:4]]
    logits = torch.cat([out.seen_logits, out.unseen_logits], 1)[:4]
    assert torch.equal(logits[..., None] == logits[:, None], classes[..., None] == classes[:, None])
