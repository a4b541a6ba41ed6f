"""Picks the fastest way of searching that keeps a stated share of the exact labels."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, exp, fsum, inf, lgamma, log
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl._runtime.device import has_bfloat16
from pyzsl.nn import _answers as answers
from pyzsl.nn._native_shortlist import is_dear, scoring_precision
from pyzsl.nn._settings import NO_RULE, PRECISIONS, Rule
from pyzsl.nn._snapshot import Snapshot

# The chance that a setting passes although its agreement is below what was asked.
_RISK = 0.05
# The most samples that place the centres. The others are held out, up to those in which so many
# labels may differ.
_MOST_EXAMPLES, _DIFFERING = 512, 20
# What is tried, from the cheapest on. Wide tables are not tried on a catalogue of this size.
_COMPONENTS, _HUGE = (128, 64), 50_000
# More centres spare pairs and cost cache, so they pay where a pair is dear. Each needs examples.
_CENTRES, _MORE_CENTRES, _EXAMPLES_EACH = 16, 64, 3
# With fewer, a sample whose estimates are worse than usual would get too little more work.
_DEVIATIONS = (2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 10, 12, 16)
_MORE_RUNGS = 3  # that bfloat16 is tried on
_SIZES = (32, 48, 64, 96, 128, 192, 256, 512, 1024)
# A sample is unlike the others if it lies this far beyond the farthest, as a share of that one's
# lead over the median.
_BEYOND = 0.5
# No precision makes the full search faster than this.
_MOST_GAIN = 6
# Rounds of timing, the least seconds in each, and the gain that is worth giving up exactness for.
_ROUNDS, _SECONDS, _WORTHWHILE = 3, 0.02, 1.1
# A few hard samples can take most of the time, so a round has so many batches unless it gets long.
_TIMED_BATCHES, _LONG = 16, 0.5
_CHUNK = 256


@dataclass(frozen=True)
class Tuning:
    """What `CounterfactualGate.tune` chose and measured.

    Attributes:
        mode: "shortlist", or "exact" for the search of every class.
        precision: the arithmetic in which it scores classes.
        components: the numbers that stand for a class in the shortlist's table, or None.
        classes_tried: the mean number of classes that were scored for a held-out sample.
        agreement: the share of the held-out samples that kept the label of float32's full search.
        least_agreement: its lower bound on new samples, at 95% confidence.
        samples: how many were held out.
        seconds: the time for one batch.
        speedup: how many times as fast it is as float32's full search, timed beside it.
    """

    mode: str
    precision: str
    components: int | None
    classes_tried: float
    agreement: float
    least_agreement: float
    samples: int
    seconds: float
    speedup: float

    def __str__(self) -> str:
        if (self.mode, self.precision) == ("exact", "float32"):
            return f"exact search: nothing faster reached the agreement on {self.samples} samples"
        return (
            f"{self.mode} search in {self.precision}, {self.classes_tried:.0f} classes a sample: "
            f"{self.speedup:.1f} times as fast as exact search in float32, with "
            f"{self.agreement:.2%} of its labels on {self.samples} held-out samples "
            f"(at least {self.least_agreement:.2%} on new ones)"
        )


def least_agreement(differing: int, samples: int) -> float:
    """The one-sided bound of Clopper and Pearson (Biometrika 26, 1934)."""

    def chance(share: float) -> float:
        """Of so few differing labels, at this agreement."""
        return fsum(
            exp(
                lgamma(samples + 1) - lgamma(count + 1) - lgamma(samples - count + 1)
                + count * log(1 - share) + (samples - count) * log(share)
            )
            for count in range(differing + 1)
        )  # fmt: skip

    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if chance(middle) < _RISK else (low, middle)
    return low


class _Choice(NamedTuple):
    snapshot: Snapshot
    differing: int
    tried: float


class _Tuner:
    def __init__(
        self, exact: Snapshot, x: Tensor, z: Tensor, agreement: float, labels: Tensor | None
    ) -> None:
        self.exact, self.agreement = exact, agreement
        self.batches = list(zip(x.split(_CHUNK), z.split(_CHUNK), strict=True))
        self.samples, self.classes = len(x), sum(exact.catalogue.sides)
        if labels is None:
            labels = torch.cat([answers.answer(exact, *batch).label for batch in self.batches])
        self.labels = labels.split(_CHUNK)

    def passes(self, differing: int) -> bool:
        few = differing <= (1 - self.agreement) * self.samples
        return few and least_agreement(differing, self.samples) >= self.agreement

    def tried(self, snapshot: Snapshot) -> _Choice | None:
        """None as soon as too many labels differ."""
        differing, tried = 0, 0.0
        for batch, labels in zip(self.batches, self.labels, strict=True):
            found, unresolved, work = answers.trial(snapshot, *batch)
            differing += int(((found != labels) & ~unresolved).sum())
            tried += float(work[:, 0].masked_fill(unresolved, self.classes).sum())
            if not self.passes(differing):
                return None
        return _Choice(snapshot, differing, tried / self.samples)

    def first_to_pass(self, ladder: Iterator[Snapshot]) -> _Choice | None:
        """A rung scores more than the one before, so the ladder risks little more than one test."""
        return next(filter(None, map(self.tried, ladder)), None)

    def of_fixed_size(self, indexed: Snapshot) -> _Choice | None:
        least = 2 * indexed.settings.k
        sizes = [size for size in _SIZES if least <= size <= self.classes // 2]
        return self.first_to_pass(indexed.with_settings(shortlist_size=size) for size in sizes)

    def as_needed(self, indexed: Snapshot) -> _Choice | None:
        open_ended = indexed.with_settings(shortlist_rule=NO_RULE._replace(deviations=0))
        work = torch.cat([answers.trial(open_ended, *batch)[2] for batch in self.batches])
        most, usual = work.nan_to_num(0, 0, 0).amax(0), work.nanmedian(0).values.nan_to_num(0, 0, 0)
        limits = (most + _BEYOND * (most - usual))[1:4].tolist()
        rules = (Rule(deviations, *limits) for deviations in _DEVIATIONS)
        return self.first_to_pass(indexed.with_settings(shortlist_rule=rule) for rule in rules)

    def in_bfloat16(self, passed: Snapshot) -> _Choice | None:
        """From the rung that has passed. The native call leaves the full search in float32."""
        native, rule = passed.cache.native is not None, passed.settings.shortlist_rule
        rounding = passed if native else passed.with_settings(precision="bfloat16")
        if rule is None:
            return self.tried(rounding)
        rules = (
            rule._replace(deviations=deviations, bfloat16_classes=native * len(passed.catalogue))
            for deviations in _DEVIATIONS[_DEVIATIONS.index(rule.deviations) :][:_MORE_RUNGS]
        )
        return self.first_to_pass(rounding.with_settings(shortlist_rule=rule) for rule in rules)

    def shortlists(self, examples: Tensor) -> Iterator[_Choice | None]:
        exact, on_cpu = self.exact, self.exact.device.type == "cpu"
        if self.classes < 2 * _SIZES[0] or self.classes < 8 * exact.settings.k:
            return
        counts = _COMPONENTS[1:] if self.classes > _HUGE else _COMPONENTS
        centres = _CENTRES
        if self.classes <= _HUGE and is_dear(exact.plan):
            centres = max(centres, min(_MORE_CENTRES, len(examples) // _EXAMPLES_EACH))
        widest = exact.with_shortlist(examples, _checks.MAX_K, centres, counts[0])
        for count in counts:
            indexed = widest.with_components(count)
            choice = self.as_needed(indexed) if on_cpu else self.of_fixed_size(indexed)
            yield choice
            if choice is not None and has_bfloat16(exact.device):
                yield self.in_bfloat16(choice.snapshot)


def _seconds(snapshots: list[Snapshot], x: Tensor, z: Tensor, batch_size: int) -> list[float]:
    """For a batch. They take turns, so that a busy moment cannot favour one."""
    batches = list(zip(x.split(batch_size), z.split(batch_size), strict=True))
    batches, best = batches[:-1] or batches, [inf] * len(snapshots)
    enough = min(len(batches), _TIMED_BATCHES)
    for _ in range(_ROUNDS):
        for place, snapshot in enumerate(snapshots):
            if _MOST_GAIN**2 * min(best) < best[place] < inf:
                continue  # out of the running, and a million classes take seconds
            start, done = time.perf_counter(), 0
            while done == 0 or time.perf_counter() - start < (
                _SECONDS if done >= enough else _LONG
            ):
                label = answers.answer(snapshot, *batches[done % len(batches)]).label
                label.cpu()  # which waits for a GPU
                done += 1
            best[place] = min(best[place], (time.perf_counter() - start) / done)
    return best


def tuned(
    old: Snapshot,
    x: Tensor,
    z: Tensor | None,
    agreement: float,
    batch_size: int,
    labels: Tensor | None = None,
) -> tuple[Snapshot, Tuning]:
    """`labels` are those of float32's full search, if the caller has them already."""
    agreement = _checks.number("agreement", agreement, 0.5, 1, "from 0.5 to 1")
    batch_size = _checks.integer("batch_size", batch_size, 1, 1 << 31)
    x, z = answers.samples(old, x, z)
    if z is None:
        raise ValueError("tune needs the samples' latents z; gate(x) has nothing to tune")
    if len(x) == 0 or not (x.isfinite().all() and z.isfinite().all()):
        raise ValueError("x and z must have at least one row, and be finite")
    order = torch.randperm(len(x), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    examples, held_out = order.tensor_split([min(_MOST_EXAMPLES, len(x) // 4)])
    held_out = held_out[: ceil(_DIFFERING / max(1 - agreement, 1 / len(x)))]
    examples, x, z = z[examples], x[held_out], z[held_out]
    labels = None if labels is None else labels[held_out]

    exact = old.without_shortlist().with_settings(precision="float32")
    choices = [_Choice(exact, 0, sum(exact.catalogue.sides))]
    tuner = (
        _Tuner(exact, x, z, agreement, labels) if least_agreement(0, len(x)) >= agreement else None
    )
    if tuner is not None and len(examples):
        choices += filter(None, tuner.shortlists(examples))
    seconds = _seconds([choice.snapshot for choice in choices], x, z, batch_size)
    if tuner is not None and seconds[0] < _MOST_GAIN * min(seconds):
        precisions = PRECISIONS[1:] if exact.plan.fused or exact.plan.head else PRECISIONS[1:2]
        choices += filter(
            None, (tuner.tried(exact.with_settings(precision=name)) for name in precisions)
        )
        seconds = _seconds([choice.snapshot for choice in choices], x, z, batch_size)

    place = seconds.index(min(seconds)) if _WORTHWHILE * min(seconds) < seconds[0] else 0
    new, differing, tried = choices[place]
    listed = len(new.centres) > 0
    rounds = scoring_precision(new.settings, new.catalogue) == "bfloat16"
    if tuner is not None and new.settings.shortlist_rule is not None:
        # For a GPU, whose lists cannot follow the sample. If no size will do, it tries every class.
        fixed = tuner.of_fixed_size(new.with_settings(shortlist_rule=None))
        new = new.with_settings(
            shortlist_size=(fixed.snapshot if fixed else new).settings.shortlist_size
        )
    return new, Tuning(
        mode="shortlist" if listed else "exact",
        precision="bfloat16" if rounds else new.settings.precision,
        components=new.settings.shortlist_components if listed else None,
        classes_tried=tried,
        agreement=1 - differing / len(x),
        least_agreement=least_agreement(differing, len(x)) if place else 1.0,
        samples=len(x),
        seconds=seconds[place],
        speedup=seconds[0] / seconds[place],
    )
