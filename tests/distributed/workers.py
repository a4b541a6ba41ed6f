"""What each process of a test's job does. The first argument names the function."""

import os
import sys
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pyzsl
from pyzsl.nn import ShardedGate
from tests import signs
from tests.nn.forms import FORMS, Form
from tests.nn.many import World, assert_ranks
from tests.synthetic import make_dataset


def gate(rank):
    w = World()
    # On a grid, class terms are exact whatever shard forms them, and equal classes truly tie.
    w.attributes, w.fc1.weight.data = (
        (8 * t).round() / 8 for t in (w.attributes, w.fc1.weight.data)
    )
    w.attributes[1::50], w.seen[1::50] = w.attributes[w.labels[0]].clone(), True
    w.x[3, 0] = torch.nan
    everything = torch.arange(700)
    splits = [everything % 3 == 1, w.seen, everything < 4, everything < 0]
    for first in splits:
        mine = everything[first != bool(rank)]
        for options in ({"prune": False}, {}, {"precision": "int8"}, {"tiled": True}):
            sharded = ShardedGate(w.gate(mine, margin=0.5, **options), mine)
            for z, normalize in [(w.z, False), (w.z, True), (None, True)]:
                expected = w.gate(margin=0.5, prune=False)(w.x, z, normalize=normalize)
                found = sharded(w.x, z, normalize=normalize)
                close = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
                torch.testing.assert_close(found.log_normalizer, expected.log_normalizer, **close)
                torch.testing.assert_close(found.log_odds, expected.log_odds, **close)
                torch.testing.assert_close(found.unseen_logits, expected.unseen_logits, **close)
                if z is not None and "prune" in options:  # the same kernel, and so the same bits
                    for name in ("label", "seen_classes", "seen_logits", "unseen_classes"):
                        pair = getattr(found, name), getattr(expected, name)
                        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)

    # The second process holds copies of the first's classes, and rounds them differently.
    w, mine = World(), 700 * rank + everything
    w.fc2.bias.data += 1e-6 * rank
    out = ShardedGate(w.gate(k=2, prune=bool(rank)), mine)(w.x, w.z)
    for classes, logits in (
        (out.seen_classes, out.seen_logits),
        (out.unseen_classes, out.unseen_logits),
    ):
        assert torch.equal(classes[:, 1], classes[:, 0] + 700)
        assert torch.equal(logits[:, 1], logits[:, 0])

    w, mine = World(classes=50), everything[:50].split([45, 5])[rank]
    assert_ranks(ShardedGate(w.gate(mine, k=4096), mine)(w.x, w.z), w.logits(w.z), w.seen)

    w, mine = World(), everything[rank::2]
    sharded = ShardedGate(w.gate(mine[:300]), mine[:300])
    sharded.gate.add_classes(w.attributes[mine[300:]], w.seen[mine[300:]])
    with pytest.raises(ValueError, match="classes has 300 entries but gate has 350"):
        sharded(w.x, w.z)
    sharded.classes = mine
    assert_ranks(sharded(w.x, w.z), w.logits(w.z), w.seen)
    assert sharded(w.x[:0], w.z[:0]).label.shape == (0,)

    with pytest.raises(ValueError, match="differ in their batch size"):
        sharded(w.x[rank:], w.z[rank:])
    with pytest.raises(ValueError, match="different samples"):
        sharded(w.x + rank, w.z)
    with pytest.raises(ValueError, match="must rise"):
        ShardedGate(sharded.gate, mine.flip(0))
    with pytest.raises(ValueError, match="more than one process"):
        ShardedGate(w.gate(), everything)(w.x, w.z)


def forms(rank):
    for name in FORMS:
        f, mine = Form(name), torch.arange(rank, 300, 2)
        sharded = ShardedGate(f.gate(mine, metric="cosine", prior=f.prior[mine]), mine)
        logits, allowed = f.logits("cosine") + f.prior, torch.rand(9, 300) < 0.5
        out = sharded(f.x, f.z, normalize=True)
        torch.testing.assert_close(out.log_normalizer, logits.logsumexp(1).float())
        sharded.gate.fit_shortlist(f.z, size=200, centres=1)
        assert_ranks(sharded(f.x, f.z, allowed=allowed), logits.where(allowed, -torch.inf), f.seen)
    sharded.gate.metric = "dot" if rank else "cosine"
    with pytest.raises(ValueError, match="differ in their metric"):
        sharded(f.x)


def training(rank):
    data = make_dataset()
    arguments = data.train_features, data.train_labels, data.attributes
    models = [
        pyzsl.GCMCF(k=3, epochs=3, device="cpu", distributed=together).fit(*arguments)
        for together in (True, False)
    ]
    together, alone = (model.gate(data.test_features) for model in models)
    np.testing.assert_allclose(together.seen_logits, alone.seen_logits, rtol=1e-3, atol=1e-3)
    assert (together.label == alone.label).all()
    # A critic's fast learning would magnify rounding.
    settings = {"calibrated": False, "critic_rate": 1e-3}
    together, alone = (
        pyzsl.TFVAEGAN(epochs=2, settings=settings, device="cpu", distributed=shared)
        .fit(*arguments, unlabeled=data.test_features)
        .gate(data.test_features)
        for shared in (True, False)
    )
    np.testing.assert_allclose(together.seen_logits, alone.seen_logits, atol=0.02)
    with pytest.raises(ValueError, match="same training data and settings"):
        pyzsl.GCMCF(seed=rank, device="cpu", distributed=True).fit(*arguments)


def images(rank):
    data = signs.signs()
    model = pyzsl.GCMCF(
        settings=signs.QUICK | {"feature_epochs": 12}, distributed=True, device="cpu"
    )
    model.fit(signs.images(data.train_features), data.train_labels, signs.PARTS)
    assert pyzsl.evaluate(model, data, baselines=False)["zsl_top1"] > 70
    both, x = [None, None], data.test_features[:4]
    dist.all_gather_object(both, (model.predict_proba(x), model.counterfactuals(x, [0])))
    for first, second in zip(*both, strict=True):
        np.testing.assert_allclose(first, second, atol=1e-4)


def _gate_without(rank, leave):
    w, mine = World(), torch.arange(rank, 700, 2)
    local = w.gate(mine)
    ShardedGate(local, mine)(w.x, w.z)
    sharded = ShardedGate(local, mine, group=dist.new_group(timeout=timedelta(seconds=4)))
    dist.barrier()
    if rank:
        leave()
    sharded(w.x, w.z)


def death(rank):
    _gate_without(rank, lambda: os._exit(9))


def stall(rank):
    _gate_without(rank, lambda: time.sleep(600))


def death_in_training(rank):
    if rank:
        torch.optim.AdamW.step = lambda self: os._exit(9)
    training(rank)


if __name__ == "__main__":
    name, rank, store = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    globals()[name](int(rank))
    dist.destroy_process_group()
