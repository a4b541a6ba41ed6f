"""Generators and samples on which the gate's search modes are timed."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import cycle
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, one_hot

from pyzsl._bench import clock
from pyzsl._bench.inputs import K
from pyzsl.nn import CounterfactualGate, Generator

BATCH = 32
# Hangul's initials, vowels and finals, its share of seen classes, and its model's widths.
_PARTS, _SEEN = (19, 21, 28), 0.21
_LATENTS, _HIDDEN, _FEATURES = 16, 256, 128
# Samples to tune on, and to report on.
KNOWN, TESTED = 2560, 2048
_STEPS, _STEP_BATCH = 400, 256
# Parts that resemble each other, and ways of laying a class out.
_FAMILIES, _LAYOUTS = 6, 3
# The noise on the features and on the latents. With these about as many labels are right as for
# the default model of real Hangul.
_NOISE, _LATENT_NOISE = 1.5, 0.5


class Samples(NamedTuple):
    x: Tensor
    z: Tensor

    def part(self, rows: slice) -> "Samples":
        return Samples(self.x[rows], self.z[rows])

    def batches(self, size: int) -> list["Samples"]:
        return list(map(Samples, self.x.split(size), self.z.split(size)))

    def in_turns(self, call: Callable[[Tensor, Tensor], object], size: int) -> Callable[[], object]:
        """Each call takes the next whole batch."""
        batches = cycle(self.batches(size)[: max(1, len(self.x) // size)])
        return lambda: call(*next(batches))

    def labelled(
        self, label: Callable[[Tensor, Tensor], Tensor], size: int, most_seconds: float = inf
    ) -> tuple[list[int], list[float]]:
        """The labels of as many first samples as the time allows, and each batch's seconds."""
        labels: list[int] = []
        times: list[float] = []
        end = clock.now() + most_seconds
        for batch in self.batches(size):
            start = clock.now()
            found = label(*batch)
            times.append(clock.now() - start)
            labels += found.tolist()
            if clock.now() > end:
                break
        return labels, times


@dataclass(frozen=True)
class Task:
    description: str
    generator: nn.Module  # called as generator(z, attributes)
    attributes: Tensor
    seen: Tensor
    known: Samples  # for fitting and tuning
    tested: Samples  # others, for all that is reported
    scale: float = 1.0
    margin: float = 0.0

    def gate(self, **options: Any) -> CounterfactualGate:
        g, classes = self.generator, (self.attributes, self.seen)
        options |= {"k": K, "scale": self.scale, "margin": self.margin}
        if isinstance(g, Generator):
            return CounterfactualGate(g.fc1, g.fc2, *classes, activation=g.activation, **options)
        return CounterfactualGate.from_module(g, *classes, self.known.z[:BATCH], **options)

    def to(self, device: torch.device) -> "Task":
        return replace(
            self,
            generator=deepcopy(self.generator).to(device),
            attributes=self.attributes.to(device),
            seen=self.seen.to(device),
            known=Samples(*(tensor.to(device) for tensor in self.known)),
            tested=Samples(*(tensor.to(device) for tensor in self.tested)),
        )


class _World:
    """A class has a part in each of three places, and its second part lays all of them out.

    A sample's style stretches and shifts its features, and its latent is that style, with noise.
    """

    def __init__(self) -> None:
        parts = torch.cartesian_prod(*map(torch.arange, _PARTS))
        self.attributes = torch.cat(list(map(one_hot, parts.T, _PARTS)), dim=1).float()
        count = sum(_PARTS)
        places = torch.arange(len(_PARTS)).repeat_interleave(torch.tensor(_PARTS))
        families = _FAMILIES * places + torch.randint(_FAMILIES, (count,))
        shapes = torch.randn(_FAMILIES * len(_PARTS), _FEATURES)[families]
        shapes += 0.5 * torch.randn_like(shapes)
        bends = torch.randn(_LAYOUTS, _FEATURES, _FEATURES) * 0.5 / _FEATURES**0.5
        laid_out = self.attributes @ (shapes + shapes @ bends)
        self.classes = laid_out[parts[:, 1] % _LAYOUTS, torch.arange(len(parts))]
        self.stretch, self.shift = torch.randn(2, _LATENTS, _FEATURES) / _LATENTS**0.5
        # As in the principal components of images, the variance falls from one to the next.
        self.spread = torch.arange(1, _FEATURES + 1) ** -0.25

    def samples(self, labels: Tensor) -> Samples:
        style = torch.randn(len(labels), _LATENTS)
        x = self.classes[labels] * (1 + 0.5 * (style @ self.stretch).tanh()) + style @ self.shift
        x += _NOISE * torch.randn_like(x) * (0.3 * torch.randn(len(x), 1)).exp()
        return Samples(x * self.spread, style + _LATENT_NOISE * torch.randn_like(style))


def _trained(world: _World, classes: Tensor) -> Generator:
    generator = Generator(
        _LATENTS, sum(_PARTS), _FEATURES, hidden_size=_HIDDEN, activation="identity"
    )
    optimizer = torch.optim.Adam(generator.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, _STEPS, pct_start=0.1)
    for labels in classes[torch.randint(len(classes), (_STEPS, _STEP_BATCH))]:
        x, z = world.samples(labels)
        optimizer.zero_grad()
        with torch.enable_grad():
            mse_loss(generator(z, world.attributes[labels]), x).backward()
        optimizer.step()
        schedule.step()
    return generator.eval().requires_grad_(False)


def composed() -> Task:
    """Made-up classes of parts, and a generator that is trained on the seen ones in a second."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        world = _World()
        count = len(world.attributes)
        seen = torch.rand(count) < _SEEN
        generator = _trained(world, seen.nonzero()[:, 0])
        labels = torch.randint(count, (TESTED,))
        tested, known = world.samples(labels), world.samples(torch.randint(count, (KNOWN,)))
    task = Task("", generator, world.attributes, seen, known, tested)
    some = slice(16 * BATCH)
    accuracy = (task.gate()(*tested.part(some)).label == labels[some]).double().mean()
    description = (
        f"{count:,} made-up classes of three parts each, and samples with style and noise. A "
        f"two-layer generator (hidden {_HIDDEN}, D {_FEATURES}) has just been trained on the "
        f"{int(seen.sum()):,} seen classes, and the exact gate labels {accuracy:.0%} rightly. "
        "A real generator may need longer shortlists than this one."
    )
    return replace(task, description=description)
