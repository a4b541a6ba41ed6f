"""`tune`, and the shortlist that follows the sample."""

import copy
import pickle
from functools import cache
from math import inf

import pytest
import torch
from scipy.stats import beta

from pyzsl.nn import _answers, _index, _native_shortlist, _tune
from pyzsl.nn._settings import Rule
from pyzsl.ops._metrics import METRICS
from pyzsl.ops._native import native
from tests.nn.forms import Form
from tests.nn.many import assert_ranks, assert_same
from tests.ops.support import instruction_set, threads
from tests.tiers import every


@pytest.fixture(autouse=True)
def shortlists_win(monkeypatch):
    """No test depends on a clock."""

    def seconds(snapshots, *_):
        return [1.0 if len(snapshot.centres) else 100.0 for snapshot in snapshots]

    monkeypatch.setattr(_tune, "_seconds", seconds)


def noisy(name, samples):
    f = Form(name, classes=800, samples=samples)
    f.x += 0.5 * f.x.std(0).mean() * torch.randn_like(f.x)
    return f


@cache
def _tuned():
    f = noisy("deep", 1200)
    gate = f.gate()
    return f, gate, gate.tune(f.x[:600], f.z[:600], 0.98)


def tuned():
    f, gate, result = _tuned()
    return f, copy.copy(gate), result


def with_rule(f, deviations, **options):
    gate = f.gate(**options)
    gate.fit_shortlist(f.z.nan_to_num(), 20, centres=2, components=8)
    rule = Rule(deviations, inf, inf, inf)
    gate._change(lambda old: old.with_settings(shortlist_rule=rule))
    return gate


@pytest.mark.parametrize(("differing", "samples"), [(0, 1), (0, 299), (3, 800), (40, 5000)])
def test_the_bound_is_that_of_clopper_and_pearson(differing, samples):
    expected = beta.ppf(0.05, samples - differing, differing + 1)
    assert _tune.least_agreement(differing, samples) == pytest.approx(expected, abs=1e-6)


def test_the_agreement_holds_on_new_samples_and_after_changes():
    f, gate, result = tuned()
    assert (result.mode, result.samples) == ("shortlist", 450)
    assert result.agreement > result.least_agreement >= 0.98
    assert 16 <= result.classes_tried < 200
    assert "450 held-out samples" in str(result)
    x, z = f.x[600:], f.z[600:]
    assert gate.shortlist_agreement(x, z) >= 0.98
    for _ in range(2):  # the second time, the catalogue has doubled
        gate.add_classes(f.attributes[:500] + 0.5 * torch.randn(500, 6), False)
        gate.remove_classes(gate.present.nonzero()[:50, 0])
        assert gate.shortlist_agreement(x[:300], z[:300]) >= 0.97


@pytest.mark.parametrize("shift", ["latents", "noise", "nothing like a class"])
def test_unusual_samples_get_more_work_and_no_worse_answer(shift):
    f, gate, result = tuned()
    x, z = f.x[600:800], f.z[600:800]
    if shift == "latents":
        z = 4 * z + 2
        x = f.module(z, f.attributes[f.labels[600:800]]).detach() + 0.1 * torch.randn_like(x)
    else:
        x = x + torch.randn_like(x) if shift == "noise" else torch.rand_like(x)
    _, unresolved, work = _answers.trial(gate._snapshot, x, z)
    assert work[:, 0].masked_fill(unresolved, 800).mean() > 1.5 * result.classes_tried
    assert gate.shortlist_agreement(x, z) >= 0.98


def test_the_samples_that_place_the_centres_are_not_held_out(monkeypatch):
    gaps = []

    def shortlists(tuner, examples):
        gaps.extend(torch.cdist(z, examples).min() for _, z in tuner.batches)
        return []

    monkeypatch.setattr(_tune._Tuner, "shortlists", shortlists)
    f = noisy("layers", 40)
    f.gate().tune(f.x, f.z, 0.8)
    assert min(gaps) > 0.01


def test_an_agreement_that_is_seen_but_not_proved_is_not_enough():
    f = noisy("layers", 200)
    gate = f.gate()
    labels = gate(f.x, f.z).label

    def mode():
        return _tune.tuned(gate._snapshot, f.x, f.z, 0.97, 32, labels)[1].mode

    assert mode() == "shortlist"
    labels[::50] = -5  # at most 4 of the 150 that are held out, which is under 3%
    assert mode() == "exact"


def test_exactness_is_not_given_up_for_a_small_gain(monkeypatch):
    def seconds(snapshots, *_):
        return [1.0 if len(snapshot.centres) else 1.05 for snapshot in snapshots]

    monkeypatch.setattr(_tune, "_seconds", seconds)
    f = noisy("layers", 40)
    result = f.gate().tune(f.x, f.z, 0.8)
    assert (result.mode, result.precision, result.speedup) == ("exact", "float32", 1)


def test_another_metric_ends_the_tuning():
    _, gate, _ = tuned()
    gate.metric = "sqeuclidean"
    assert "shortlist=tuned" in repr(gate)
    gate.metric = "cosine"
    assert "shortlist=tuned" not in repr(gate)


def test_the_choice_is_saved():
    f, gate, _ = tuned()
    other = Form("deep", classes=5, seed=1).gate()
    other.load_state_dict(gate.state_dict())
    for each in (other, copy.deepcopy(gate), pickle.loads(pickle.dumps(gate))):
        assert "shortlist=tuned" in repr(each)
        assert_same(each(f.x[:100], f.z[:100]), gate(f.x[:100], f.z[:100]))


@pytest.mark.parametrize(("samples", "agreement"), [(1, 0.5), (300, 0.99), (600, 1.0)])
def test_too_few_samples_for_the_agreement_leave_the_search_exact(samples, agreement):
    f, gate, _ = tuned()
    gate.precision = "int8"
    result = gate.tune(f.x[:samples], f.z[:samples], agreement)
    assert (result.mode, result.precision, result.agreement) == ("exact", "float32", 1)
    assert_same(gate(f.x[:50], f.z[:50]), f.gate()(f.x[:50], f.z[:50]))


@pytest.mark.parametrize(
    "name", every(4, ["layers", "residual", "convolutional", "function", "prototypes"])
)
def test_every_form_is_tuned(name):
    f = noisy(name, 200)
    gate = f.gate()
    assert gate.tune(f.x[:100], f.z[:100], 0.95).mode == "shortlist"
    assert gate.shortlist_agreement(f.x[100:], f.z[100:]) >= 0.95


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", ["layers", "one layer", "deep"])
def test_the_native_call_does_what_the_plain_definition_does(monkeypatch, name, metric):
    monkeypatch.setattr(_native_shortlist, "_bytes_suffice", lambda index: False)
    f = noisy(name, 40)
    gate = with_rule(f, 2.0, metric=metric, scale=3.0, margin=0.2, prior=f.prior / 8)
    gate.remove_classes(f.labels[:3])
    found = _answers.trial(gate._snapshot, f.x, f.z)
    with threads(3):
        decided_apart = gate(f.x, f.z, allowed=gate.present)
    torch.testing.assert_close(vars(gate(f.x, f.z)), vars(decided_apart))
    monkeypatch.setattr(_answers, "_native", lambda *_: None)
    expected = _answers.trial(gate._snapshot, f.x, f.z)
    assert torch.equal(found[0], expected[0])
    assert (found[2][:, 0] == expected[2][:, 0]).float().mean() >= 0.9
    assert found[2][:, 0].max() > 16 or name != "deep"
    torch.testing.assert_close(found[2][:, 1:], expected[2][:, 1:], rtol=1e-2, atol=1e-4)


@pytest.mark.slow
def test_the_scored_classes_teach_the_estimates(monkeypatch):
    """The table is made at other latents than the samples', so it errs in an orderly way."""
    monkeypatch.setattr(_native_shortlist, "_bytes_suffice", lambda index: False)
    f = noisy("deep", 200)
    gate = f.gate()
    gate.fit_shortlist(3 + f.z, 20, centres=1, components=16)
    snapshot = gate._snapshot.with_settings(shortlist_rule=Rule(5.0, inf, inf, inf))

    def tried():
        label, unresolved, work = _answers.trial(snapshot, f.x, f.z)
        assert ((label == f.gate()(f.x, f.z).label) | unresolved).float().mean() >= 0.98
        return work[:, 0]

    def no_lesson(points, errors, given):
        mean = errors.where(given, 0).sum(1, keepdim=True) / given.sum(1, keepdim=True)
        return torch.zeros_like(points[:, 0]), errors - mean

    natively = tried()
    monkeypatch.setattr(_answers, "_native", lambda *_: None)
    plainly = tried()
    assert plainly.max() > 16 + 2 * (12 + 24)  # a third later round
    assert (natively == plainly).float().mean() >= 0.97
    monkeypatch.setattr(_index, "ridge", no_lesson)
    assert plainly.mean() < 0.7 * tried().mean()


@pytest.mark.parametrize("name", native.instruction_sets())
@pytest.mark.parametrize("in_bytes", [False, True])
def test_a_wide_rule_gives_the_exact_labels_with_exact_logits(monkeypatch, name, in_bytes):
    monkeypatch.setattr(_native_shortlist, "_bytes_suffice", lambda index: in_bytes)
    monkeypatch.setattr(_native_shortlist, "_DEAR", 1 if in_bytes else inf)
    f = noisy("layers", 37)
    f.x[5, 0] = f.z[9, 1] = torch.nan
    with instruction_set(name):
        gate = with_rule(f, 8.0, classes=slice(700))
        gate(f.x[:1], f.z[:1])
        for start in range(700, 800, 25):
            gate.add_classes(f.attributes[start : start + 25], f.seen[start : start + 25])
            out = gate(f.x, f.z)
        assert torch.equal(gate(f.x[:1], f.z[:1]).seen_classes, out.seen_classes[:1])
    exact, fine = f.gate()(f.x, f.z), out.label >= 0
    assert torch.equal(out.label, exact.label)
    assert int(fine.sum()) == 35
    expected = f.logits()[fine].gather(1, out.unseen_classes[fine]).float()
    torch.testing.assert_close(out.unseen_logits[fine], expected, rtol=1e-4, atol=1e-4)


def rounding_gate(f, **options):
    """As tuning leaves a gate for which bfloat16 was faster."""
    gate = with_rule(f, 8.0, **options)
    rule = gate._snapshot.settings.shortlist_rule._replace(bfloat16_classes=len(gate.seen))
    gate._change(lambda old: old.with_settings(shortlist_rule=rule))
    return gate


@pytest.mark.parametrize("name", every(4, native.instruction_sets()))
@pytest.mark.parametrize("k", [1, 10])
def test_float32_settles_the_close_calls_of_bfloat16(name, k):
    f = noisy("deep", 60)
    f.attributes[400:] = f.attributes[:400] + 1e-3 * torch.randn(400, 6)
    f.seen[400:] = f.seen[:400]
    with instruction_set(name):
        out = rounding_gate(f, k=k)(f.x, f.z)
    assert (out.label == f.gate(k=k)(f.x, f.z).label).float().mean() >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda f, gate: gate.add_classes(f.attributes[:1] + 1, False),
        lambda f, gate: gate.refresh(f.module),
    ],
)
def test_bfloat16_scores_only_what_it_was_tuned_on(change):
    f = noisy("deep", 30)

    def error(gate):
        out = gate(f.x, f.z)
        expected = f.logits().gather(1, out.seen_classes)
        return (out.seen_logits / expected - 1).abs().max()

    gate, loaded = rounding_gate(f), f.gate()
    loaded.load_state_dict(gate.state_dict())
    assert 1e-4 < error(gate) == error(loaded) < 0.05
    change(f, gate)
    assert error(gate) < 1e-4


@pytest.mark.slow
def test_bfloat16_is_chosen_where_it_is_faster(monkeypatch):
    def seconds(snapshots, *_):
        rules = [snapshot.settings.shortlist_rule for snapshot in snapshots]
        return [100 if rule is None else 1 if rule.bfloat16_classes else 2 for rule in rules]

    monkeypatch.setattr(_tune, "_seconds", seconds)
    monkeypatch.setattr(_tune, "has_bfloat16", lambda device: True)
    f = noisy("deep", 600)
    gate = f.gate()
    result = gate.tune(f.x[:300], f.z[:300], 0.95)
    assert (result.mode, result.precision, gate.precision) == ("shortlist", "bfloat16", "float32")
    assert gate.shortlist_agreement(f.x[300:], f.z[300:]) >= 0.95
    assert gate._snapshot.cache.native.queries.precision == "bfloat16"


@pytest.mark.parametrize("name", ["layers", "function"])
@pytest.mark.parametrize("seen", [0, 2, 800])
def test_a_side_may_be_short_or_empty(name, seen):
    f = Form(name, classes=800)
    f.seen = torch.arange(800) < seen
    gate = with_rule(f, 6.0)
    out, exact = gate(f.x, f.z), f.gate()(f.x, f.z)
    assert torch.equal(out.label, exact.label)
    assert torch.equal(out.seen_classes < 0, exact.seen_classes < 0)
    few = torch.arange(800) % 200 == 0
    assert_ranks(gate(f.x, f.z, allowed=few), f.logits().where(few, -inf), f.seen)
    assert gate(f.x[:0], f.z[:0]).label.shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, gate: gate.tune(f.x, f.z, 99), "agreement must be from 0.5 to 1"),
        (lambda f, gate: gate.tune(f.x), "needs the samples' latents"),
        (lambda f, gate: gate.tune(f.x[:0], f.z[:0]), "at least one row"),
        (lambda f, gate: gate.tune(f.x / 0, f.z), "finite"),
    ],
)
def test_errors_name_the_cause_and_change_nothing(call, message):
    f, gate, _ = tuned()
    with pytest.raises(ValueError, match=message):
        call(f, gate)
    assert "shortlist=tuned" in repr(gate)
