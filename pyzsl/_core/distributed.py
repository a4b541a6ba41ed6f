"""The processes that train one model together. Each holds the whole training set."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import parameters_to_vector

T = TypeVar("T")


class ProcessGroup(NamedTuple):
    rank: int = 0
    size: int = 1

    @classmethod
    def of_default_group(cls) -> "ProcessGroup":
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "distributed=True needs a process group: start with torchrun, and call "
                "torch.distributed.init_process_group first"
            )
        return cls(dist.get_rank(), dist.get_world_size())

    def require_same(self, what: str, value: object) -> None:
        if self.size > 1:
            values: list[object] = [None] * self.size
            dist.all_gather_object(values, value)
            if any(other != value for other in values):
                raise ValueError(f"every process must be given the same {what}")

    def broadcast(self, compute: Callable[[], T]) -> T:
        """The first process computes for all, since rounding on unlike CPUs could part them."""
        if self.size == 1:
            return compute()
        message: list[Any] = [compute(), torch.get_rng_state()] if self.rank == 0 else [None, None]
        dist.broadcast_object_list(message, src=0)
        torch.set_rng_state(message[1])
        result: T = message[0]
        return result

    def shard(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self.size)[self.rank]

    def all_reduce(self, losses: Tensor, parameters: Iterable[Tensor]) -> Tensor:
        """Sums the gradients over the processes, in place, and returns the sums of the losses."""
        if self.size == 1:
            return losses
        gradients = [p.grad for p in parameters if p.grad is not None]
        flat = parameters_to_vector([losses, *gradients])
        dist.all_reduce(flat)
        losses, *totals = flat.split([len(losses), *(g.numel() for g in gradients)])
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total.view_as(gradient))
        return losses


ALONE = ProcessGroup()
