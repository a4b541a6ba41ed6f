"""The engine for a table of prototypes, and `gate(x)`'s, against float64."""

import subprocess
import sys
from math import inf, nan
from pathlib import Path

import pytest
import torch

from pyzsl.nn._at_origin import AtOrigin
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Query
from pyzsl.nn._prototypes import Finalists, Prototypes
from pyzsl.nn._settings import Settings
from pyzsl.ops._metrics import METRICS
from pyzsl.ops._native import native
from tests.ops.support import instruction_set, threads

B, C, D, K = 11, 3000, 37, 3
both_searches = pytest.mark.parametrize("finalists", [False, True], ids=["scan", "finalists"])


def settings_of(metric, **options):
    return Settings(K, 1.0, 0.0, "float32", inf, metric=metric)._replace(**options)


class Case:
    """Samples near the first and the last classes."""

    def __init__(self, metric, edit=None, classes=C, samples=B, width=D):
        torch.manual_seed(0)
        self.metric, self.scale, self.noise = metric, 0.7, 0.3
        self.table, self.seen = torch.randn(classes, width), torch.rand(classes) < 0.4
        if edit is not None:
            edit(self)
        near = self.table[torch.arange(samples) - samples // 2] if classes > samples else 0
        self.x = near + self.noise * torch.randn(samples, width)
        self.catalogue = Catalogue.of(self.table, self.seen, torch.ones_like(self.seen))

    def engine(self, finalists=False, **options):
        if finalists:  # as on other devices
            return Finalists.of(self.catalogue, self.metric, inf)
        return Prototypes.of(self.catalogue, settings_of(self.metric, **options))

    def query(self, k=K, normalize=False, candidates=None):
        return Query(self.x, self.x, k, self.scale, normalize, self.metric, candidates)

    def logits(self, catalogue):
        x, table = self.x.double()[:, None], catalogue.attributes.double()
        if self.metric == "sqeuclidean":
            logits = -(x - table).square().sum(2)
        else:
            logits = (x * table).sum(2)
        if self.metric == "cosine":
            logits = logits / (x.norm(dim=2).clamp(min=1e-12) * table.norm(dim=1).clamp(min=1e-12))
        logits = self.scale * logits + (0 if catalogue.prior is None else catalogue.prior)
        return logits.where(catalogue.present, -inf)

    def check(self, engine, catalogue=None, **options):
        catalogue = self.catalogue if catalogue is None else catalogue
        query, logits = self.query(**options), self.logits(catalogue)
        if query.candidates is not None:
            listed = (query.candidates[..., None] == torch.arange(len(catalogue))).any(1)
            logits = logits.where(listed, -inf)
        found, (best, classes) = engine.rank(catalogue, query), lists_of(logits, catalogue, query.k)
        torch.testing.assert_close(found.logits, best, rtol=2e-7, atol=0, equal_nan=True)
        assert torch.equal(found.classes, classes)
        assert len(found.normalizer) == 2 * query.normalize
        if query.normalize:
            total = logits.float().double().logsumexp(1).float()
            torch.testing.assert_close(found.normalizer.sum(0), total, equal_nan=True)


def lists_of(logits, catalogue, k):
    sides = torch.stack([logits.where(side, -inf) for side in (catalogue.seen, ~catalogue.seen)])
    padded = torch.nn.functional.pad(sides.float(), (0, k), value=-inf)
    best, classes = (part[..., :k] for part in padded.sort(descending=True, stable=True))
    spoilt = logits.isnan().any(1, keepdim=True)
    return best.masked_fill(spoilt, nan), classes.masked_fill(spoilt | (best == -inf), -1)


def scaled(factor):
    def edit(case):
        case.table *= factor
        case.noise *= factor
        case.scale = 1.0 if case.metric == "cosine" else min(max(factor**-2, 1e-37), 1e37)

    return edit


def clustered(case):
    case.table = torch.randn(6, D)[torch.arange(C) % 6] + 0.02 * case.table
    case.noise = 0.01


EDITS = {
    "plain": None,
    "a common mean": lambda c: c.table.add_(5 * torch.randn(D)),
    "two far groups": lambda c: c.table[::2, 0].add_(1e12),
    "tight clusters": clustered,
    "a far class": lambda c: c.table[-1].mul_(1e6),
    "years": lambda c: c.table[:, 0].copy_(torch.randint(1990, 2020, (C,))),
    "huge": scaled(1e25),
    "tiny": scaled(1e-25),
    "zero rows": lambda c: c.table[1::7].zero_(),
    "duplicates": lambda c: c.table.copy_(c.table[torch.arange(C) % 100]),
    "sides in order": lambda c: c.seen.copy_(torch.arange(C) < 2000),
    "two seen classes": lambda c: c.seen.copy_(torch.arange(C) % 1500 == 7),
}


@pytest.fixture(params=METRICS)
def metric(request):
    return request.param


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_lists_are_those_of_float64(metric, edit):
    case = Case(metric, edit)
    for name in native.instruction_sets():
        with instruction_set(name):
            case.check(case.engine())
    case.check(case.engine(), normalize=True)


@pytest.mark.parametrize("width", [1, 2, 3, 64, 515])
def test_no_class_is_lost_to_rounding_at_any_width(metric, width):
    """In few dimensions, an error comes close to its bound."""
    case = Case(metric, samples=8, width=width)
    case.x = torch.randn_like(case.x)
    for name in native.instruction_sets():
        with instruction_set(name):
            case.check(case.engine(), k=20)


def test_large_batches_and_several_threads(metric):
    def some_tight(case):
        case.table[:1000] = case.table[0] + 1e-3 * case.table[:1000]

    case = Case(metric, some_tight, samples=150, width=8)
    with threads(3):
        case.check(case.engine())


@pytest.fixture
def measured(monkeypatch):
    """Lists the share of the pairs that each call measures."""
    shares, rank = [], native.rank_prototypes
    monkeypatch.setattr(native, "rank_prototypes", lambda *a: shares.append(rank(*a) / (B * C)))
    return shares


@pytest.mark.parametrize(
    "name", ["plain", "a common mean", "a far class", "huge", "sides in order"]
)
def test_few_classes_are_measured(metric, name, measured):
    case = Case(metric, EDITS[name])
    case.check(case.engine())
    assert measured[0] < 0.04


@pytest.mark.parametrize("options", [{"prune": False}, {"memory_budget": C * D}], ids=str)
def test_without_the_bytes_every_class_is_measured(options, measured):
    case = Case("dot")
    case.check(case.engine(**options))
    assert measured == [1]


@pytest.mark.slow
def test_a_second_device_gives_the_lists_of_float64():
    command, root = [sys.executable, "-m", "tests.device.prototypes"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.stderr.endswith("agreed\n"), done.stderr


def test_an_absent_class_may_hold_anything(metric):
    case = Case(metric, lambda c: c.table[100:700:3].fill_(nan)[::2].fill_(inf))
    case.catalogue = case.catalogue.among(case.table.isfinite().all(1))
    case.check(case.engine())
    case.check(case.engine(), normalize=True)


def test_samples_of_another_width_are_refused():
    case = Case("dot")
    case.x = case.x[:, 1:]
    with pytest.raises(ValueError, match="x has 36 numbers in a sample but a prototype has 37"):
        case.engine().rank(case.catalogue, case.query())


@both_searches
def test_one_engine_follows_priors_masks_and_sides(metric, finalists):
    case = Case(metric)
    engine, catalogue = case.engine(finalists), case.catalogue
    prior = 2 * torch.randn(C).masked_fill(torch.rand(C) < 0.3, -inf)
    for changed in [
        catalogue.with_prior(prior),
        catalogue.with_prior(prior).among(torch.rand(C) < 0.5),
        catalogue.among(torch.rand(C) < 0.002),
        catalogue.among(torch.zeros(C, dtype=torch.bool)),
        catalogue.moved(torch.arange(C), ~case.seen),
    ]:
        case.check(engine, changed)
        case.check(engine, changed, normalize=True)


@both_searches
def test_only_present_candidates_are_ranked(metric, finalists):
    case = Case(metric)
    candidates = torch.rand(B, C).argsort()[:, :20].masked_fill(torch.rand(B, 20) < 0.2, -1)
    catalogue = case.catalogue.with_prior(torch.randn(C)).among(torch.rand(C) < 0.8)
    case.check(case.engine(finalists), catalogue, candidates=candidates)


@both_searches
def test_a_sample_with_nan_spoils_no_other(metric, finalists):
    case = Case(metric)
    case.x[2, 5] = nan
    case.check(case.engine(finalists))
    case.check(case.engine(finalists), normalize=True)


def test_samples_of_zeros_and_with_infinities(metric):
    case = Case(metric)
    case.x[1], case.x[3, 0], case.x[4, :2] = 0, inf, -inf
    case.check(case.engine())


@pytest.mark.parametrize(("classes", "samples"), [(0, 3), (1, 3), (5, 0), (0, 0), (33, 1)])
@both_searches
def test_small_and_empty_sizes(metric, classes, samples, finalists):
    case = Case(metric, classes=classes, samples=samples)
    case.check(case.engine(finalists))
    case.check(case.engine(finalists), normalize=True)
    case.check(case.engine(finalists), candidates=torch.full((samples, 2), -1))


def test_growing_leaves_each_earlier_engine_valid(metric):
    case = Case(metric)

    def grown(catalogue, engine, rows):
        catalogue = catalogue.extended(rows, torch.rand(len(rows)) < 0.5, None)
        return catalogue, engine.extended(catalogue, rows)

    empty = Catalogue.of(case.table[:0], case.seen[:0], case.seen[:0])
    versions = [(empty, Prototypes.of(empty, settings_of(metric)))]
    for rows in case.table.tensor_split([1, 1700, 1701, 1750, 2990]):
        versions.append(grown(*versions[-1], rows))
    versions.append(grown(*versions[3], case.x.repeat(9, 1) + torch.randn(9 * B, D)))
    for catalogue, engine in versions:
        case.check(engine, catalogue)


def test_the_meta_device_gives_shapes(metric):
    table, seen = torch.empty(C, D, device="meta"), torch.empty(C, dtype=torch.bool, device="meta")
    catalogue, x = Catalogue.of(table, seen, seen), table[:B]
    engine = Prototypes.of(catalogue, settings_of(metric))
    found = engine.rank(catalogue, Query(x, x, K, 1.0, True, metric))
    assert [field.shape for field in found] == [(2, B, K), (2, B, K), (2, B)]
    assert engine.generate(x, table).shape == (B, C, D)


@pytest.mark.parametrize("name", ["plain", "a common mean", "years", "huge", "tiny", "zero rows"])
@pytest.mark.parametrize("budget", [0, inf])
def test_generated_prototypes_follow_the_metric_and_the_prior(metric, name, budget):
    def generate(z, attributes):
        return attributes[None]

    case = Case(metric, EDITS[name])
    logits = case.logits(case.catalogue)
    spread = logits.topk(20).values[:, 10:].std(1).median().float()
    catalogue = case.catalogue.with_prior(spread * torch.randn(C)).among(torch.rand(C) < 0.9)
    prototypes = AtOrigin.of(generate, torch.zeros(1, 0), catalogue, budget, metric)
    found = prototypes.rank(generate, catalogue, case.query())
    best, _ = lists_of(case.logits(catalogue), catalogue, K)
    torch.testing.assert_close(found.logits, best, rtol=2e-3, atol=0)
