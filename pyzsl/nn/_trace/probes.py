"""Calls a copy of a module on chosen inputs, to see how it behaves and whether a plan agrees."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyzsl.nn._copied import Copied
from pyzsl.nn._plan import Plan
from pyzsl.nn._trace.decisions import Decisions
from pyzsl.nn._trace.graph import Graph

_ROWS = 8
# The factors on the latents and on the attributes of each probe after the first.
_SIZES = (1, 1), (0, 1), (2**-6, 2**-6), (2**4, 1), (1, 2**4), (2**8, 2**8)
# The most rows with which a module that has no graph is tried, and so the most that it ever gets.
_MOST_ROWS = 256
# In roundings of the largest output: for the same sums, for reordered sums, and for a refusal.
_SAME, _REORDERED, _GROSS = 2**4, 2**11, 2**15
# How many times the module's own rounding error a plan may be off.
_ERRORS = 16
_LARGEST_INDEX = 2**24


class Probe(NamedTuple):
    z: Tensor
    attributes: Tensor

    def rows(self, index: Tensor | slice) -> "Probe":
        return Probe(self.z[index], self.attributes[index])

    def copied(self, dtype: torch.dtype) -> "Probe":
        """For a module to write to. Indices keep their dtype."""
        return Probe(*(x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for x in self))

    def cycled(self, count: int) -> "Probe":
        return self.rows(torch.arange(count, device=self.z.device) % len(self.z))


def _joined(*probes: Probe) -> Probe:
    return Probe(*map(torch.cat, zip(*probes, strict=True)))


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)


def _classes(attributes: Tensor) -> Tensor:
    """Those with the highest, the lowest and the smallest attributes, and others from all over."""
    if len(attributes) == 0:
        attributes = attributes.new_zeros(1, *attributes.shape[1:])
    flat = attributes.reshape(len(attributes), -1)
    high, low = flat.amax(1).float(), flat.amin(1).float()
    extremes = torch.stack([high.argmax(), low.argmin(), high.maximum(-low).argmin()])
    count = 2 * _ROWS - len(extremes)
    spread = torch.arange(count, device=flat.device) * (len(flat) - 1) // (count - 1)
    chosen = attributes[torch.cat([extremes, spread[::2], spread[1::2]])]
    if chosen.is_floating_point():
        if not (chosen := chosen.float()).isfinite().all():
            raise ValueError("attributes must be finite in float32, but holds NaN or infinity")
    elif (largest := int(chosen.long().abs().max())) > _LARGEST_INDEX:
        raise ValueError(
            f"integer attributes are kept in float32, which holds them up to {_LARGEST_INDEX}, "
            f"not {largest}"
        )
    return chosen


def probes_of(example_z: Tensor, attributes: Tensor) -> list[Probe]:
    """The examples as they are, others like them, and then larger and smaller ones."""
    classes = _classes(attributes)
    rows = torch.arange(_ROWS, device=example_z.device) * len(example_z) // _ROWS
    z = example_z[rows].to(classes.device, torch.float32)
    size = float(z.square().mean().sqrt()) or 1.0
    # Whole numbers may be indices, even among floats.
    whole = (classes == classes.float().round()).all(0)
    probes, others = [Probe(z, classes[:_ROWS])], classes[_ROWS:]
    for seed, (latent, attribute) in enumerate(_SIZES):
        scaled = others.where(whole, others * attribute) if others.is_floating_point() else others
        probes.append(Probe(latent * (z + size * _noise(z, seed)), scaled))
    return probes


class OutputError(ValueError):
    """The module ran, but gave something else than samples."""


def output_of(module: nn.Module, probe: Probe, dtype: torch.dtype) -> Tensor:
    """[N, D] in float32."""
    output = module(*probe.copied(dtype))
    if not isinstance(output, Tensor):
        found = f"a {type(output).__name__}"
    elif not output.is_floating_point():
        found = f"one of {output.dtype}"
    elif output.dim() < 2 or len(output) != len(probe.z) or output.numel() == 0:
        found = f"the shape {list(output.shape)} for {len(probe.z)} rows"
    else:
        return output.detach().flatten(1).to(probe.z.device, torch.float32, copy=True)
    raise OutputError(
        f"generator(z, a) must return one floating-point tensor [N, ...] with a sample for each "
        f"row, not {found}; wrap it in a module that returns the samples alone"
    )


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())


def _gap(found: Tensor, expected: Tensor) -> float:
    """Where the module itself overflows, or is undefined, anything goes."""
    if found.shape != expected.shape:
        return torch.inf
    gaps = (found - expected).abs().nan_to_num(torch.inf, torch.inf)
    return float(gaps.where(expected.isfinite(), 0).max())


class Subject:
    """A copy of the module, with those probes that it accepts. It must accept the first."""

    def __init__(self, module: nn.Module, probes: list[Probe], dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype
        self.probes, self.outputs = [probes[0]], [output_of(module, probes[0], dtype)]
        for probe in probes[1:]:
            if (output := self.tried(probe)) is not None:
                self.probes.append(probe)
                self.outputs.append(output)
        self._scale = max(map(_largest, self.outputs[:2]))

    def tried(self, probe: Probe) -> Tensor | None:
        """None if the module rejects these inputs, which the user never asked it to take."""
        with suppress(Exception):
            return output_of(self.module, probe, self.dtype)
        return None

    def close(self, found: Tensor, expected: Tensor, roundings: float = _SAME) -> bool:
        tolerance = roundings * torch.finfo(torch.float32).eps
        if self.dtype.itemsize < 4:
            tolerance = max(tolerance, 4 * torch.finfo(self.dtype).eps)
        return _gap(found, expected) <= tolerance * max(self._scale, _largest(expected))

    def repeats(self, outputs: list[Tensor]) -> bool:
        """Whether calling the module again gives these outputs."""
        again = map(self.tried, self.probes)
        return len(outputs) == len(self.probes) and all(
            found is not None and self.close(found, expected)
            for found, expected in zip(again, outputs, strict=True)
        )

    def _differs(self, probe: Probe, rows: slice, expected: Tensor, roundings: float) -> bool:
        found = self.tried(probe)
        return found is not None and not self.close(found[rows], expected, roundings)

    def mixes_rows(self) -> bool:
        """Whether a row's output depends on its neighbours, or on its place among them."""
        own, expected = self.probes[0], self.outputs[0]
        front, back = slice(_ROWS // 2), slice(_ROWS // 2, None)
        for other in self.probes[1:]:
            before = _joined(own.rows(front), other.rows(back))
            behind = _joined(other.rows(front), own.rows(back))
            for batch, rows in (before, front), (behind, back):
                if self._differs(batch, rows, expected[rows], _SAME):
                    return True
        swapped = _joined(own.rows(back), own.rows(front))
        return self._differs(swapped, front, expected[back], _GROSS)

    def counts_rows(self) -> bool:
        """Whether a row's output depends on how many rows there are."""
        return self._differs(
            self.probes[0].cycled(3 * _ROWS), slice(_ROWS), self.outputs[0], _GROSS
        )

    def _decides_on_classes(self) -> bool:
        for probe in self.probes:
            z, attributes = probe.copied(self.dtype)
            with suppress(Exception), Decisions(attributes) as decisions:
                self.module(z, attributes)
            if decisions.on_the_class:
                return True
        return False

    def _mixes_classes(self, least_rows: int) -> bool:
        """Whether a class's output depends on the other classes, or on how many there are."""
        classes = _joined(*self.probes[:2], self.probes[-1]).attributes
        for place, probe in enumerate(self.probes):
            batch = Probe(probe.z[:1].expand(len(classes), *probe.z.shape[1:]), classes)
            if (together := self.tried(batch)) is None:
                return True
            for row in range(place % 3, min(len(classes), 2 * _ROWS), 3 if place else 1):
                pair, own = batch.rows(slice(row, row + 1)), slice(row, row + 1)
                if self._differs(pair.cycled(len(classes)), own, together[own], _SAME):
                    return True
            if place > 0:
                continue
            for count in (least_rows, 2, 3, _MOST_ROWS):
                found, shared = self.tried(batch.cycled(count)), min(count, _ROWS)
                if found is None or not self.close(found[:shared], together[:shared], _REORDERED):
                    return True
        return False

    def as_body(self, module: nn.Module) -> Copied | None:
        """A way to call `module`, which is another copy. None if it insists on a batch size."""
        for least_rows in (1, 2):
            if self.tried(self.probes[0].cycled(least_rows)) is not None:
                alone = self._decides_on_classes() or self._mixes_classes(least_rows)
                most_rows = 1 if alone else _MOST_ROWS
                return Copied(module, self.outputs[0].shape[1], most_rows, least_rows, self.dtype)
        return None


class Check:
    """Holds plans to a module's outputs, within a multiple of its own rounding error."""

    def __init__(self, subject: Subject, graph: Graph) -> None:
        self._subject, self._graph = subject, graph

    @cached_property
    def _errors(self) -> list[float]:
        """For each probe, how far float32 is from float64 there and nearby."""
        program = self._graph.program(self._graph.output)
        wide, errors = program.in_float64(), []
        for probe in self._subject.probes:
            # A few outputs may carry all the error, and one rounding of them can be lucky.
            z, attributes = probe.cycled(4 * _ROWS)
            z[_ROWS:] *= 1 + 2**-10 * _noise(z[_ROWS:], 0)
            given = [
                x.cpu().double() if x.is_floating_point() else x.cpu() for x in (z, attributes)
            ]
            try:
                errors.append(_largest(program(z, attributes).cpu() - wide(*given)))
            except (RuntimeError, IndexError):  # an operator or a cast that lacks float64
                errors.append(0.0)
        return errors

    def _cases(self) -> Iterator[tuple[int, Probe, Tensor]]:
        subject = self._subject
        for place, probe in enumerate(subject.probes):
            yield place, probe, subject.outputs[place]
        place = min(1, len(subject.probes) - 1)
        for count in (1, 2, 3, 32):
            probe = subject.probes[place].cycled(count)
            if (expected := subject.tried(probe)) is not None:
                yield place, probe, expected

    def passes(self, plan: Plan) -> bool:
        for place, (z, attributes), expected in self._cases():
            try:
                found = plan(z, attributes.reshape(len(z), -1).float())
            except (RuntimeError, IndexError):
                return False
            close = self._subject.close(found, expected)
            if not close and _gap(found, expected) > _ERRORS * self._errors[place]:
                return False
        return True
