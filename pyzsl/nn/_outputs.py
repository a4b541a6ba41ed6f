"""Joins and scores the gate's outputs."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor

from pyzsl.metrics.gzsl import Outcome
from pyzsl.ops import GateOutput


def concatenate(parts: Sequence[GateOutput]) -> GateOutput:
    if len(parts) == 1:
        return parts[0]
    names = [
        field.name for field in fields(GateOutput) if getattr(parts[0], field.name) is not None
    ]
    return GateOutput(**{name: torch.cat([getattr(p, name) for p in parts]) for name in names})


def on_host(out: GateOutput) -> GateOutput:
    return GateOutput(**{name: t.cpu() for name, t in vars(out).items() if t is not None})


def outcome_of(out: GateOutput, labels: Tensor, seen: Tensor) -> Outcome:
    tensors = labels, seen, out.seen_classes[:, 0], out.unseen_classes[:, 0], out.log_odds
    return Outcome.of(*(tensor.numpy(force=True) for tensor in tensors))
