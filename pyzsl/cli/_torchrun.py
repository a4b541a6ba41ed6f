"""Joins the other processes of a job that `torchrun` started, if there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from pyzsl._runtime.device import resolve


class Job(NamedTuple):
    device: torch.device
    distributed: bool
    leads: bool


@contextmanager
def joined(device: str | None) -> Iterator[Job]:
    place = resolve(device)
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield Job(place, distributed=False, leads=True)
        return
    if place.type == "cuda":
        place = resolve(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(place)
    dist.init_process_group("nccl" if place.type == "cuda" else "gloo")
    try:
        yield Job(place, distributed=True, leads=dist.get_rank() == 0)
    finally:
        dist.destroy_process_group()
