"""Ranks prototypes on a second device, without waiting for it, and compares with float64."""

import sys

import torch

from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._prototypes import Prototypes
from pyzsl.ops._metrics import METRICS
from tests.device.elsewhere import DEVICE, Elsewhere, Held, aten
from tests.nn.test_prototypes import EDITS, Case, K, lists_of, settings_of

WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.is_nonzero, aten.masked_select)


class WithoutWaiting(Elsewhere):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not (func.overloadpacket in WAITING and isinstance(args[0], Held)), func
        return super().__torch_dispatch__(func, types, args, kwargs)


def check(case):
    prior, allowed = torch.randn(len(case.seen)) / 1000, torch.rand(len(case.seen)) < 0.8
    here = case.catalogue.with_prior(prior).among(allowed)
    logits = case.logits(here)
    best, classes = lists_of(logits, here, K)
    with Elsewhere():
        tensors = case.table, case.seen, allowed, prior
        there = Catalogue.of(*(tensor.to(DEVICE) for tensor in tensors))
        engine, case.x = Prototypes.of(there, settings_of(case.metric)), case.x.to(DEVICE)
    for normalize in (False, True):
        with WithoutWaiting():
            found = engine.rank(there, case.query(normalize=normalize))
        torch.testing.assert_close(found.logits.inner, best, rtol=2e-7, atol=0)
        assert torch.equal(found.classes.inner, classes)
    torch.testing.assert_close(found.normalizer.inner.sum(0), logits.logsumexp(1).float())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for metric in METRICS:
        for name in ("plain", "a common mean", "two far groups", "a far class", "huge", "tiny"):
            check(Case(metric, EDITS[name]))
    print("agreed", file=sys.stderr)
