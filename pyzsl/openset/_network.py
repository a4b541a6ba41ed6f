"""What the recogniser needs of a network, whether it reads images or feature vectors."""

from collections.abc import Mapping
from math import ceil
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pyzsl._core import BatchSampler, Context, Stage, Terms, Trainer, step_count
from pyzsl._runtime.device import has_bfloat16

# Large images come in smaller batches, since each is redrawn several times.
_BATCH_NUMBERS = 1 << 20


class ModelOutput(NamedTuple):
    """A network's account of a batch."""

    logits: Tensor  # [B, C], the classifier's
    embedding: Tensor  # in which neighbours are sought
    class_part: Tensor  # y, of which each class has a Gaussian
    reconstruction: Tensor  # [B], the squared error
    counterfactual: Tensor  # [B], that of the nearest counterfactual
    nearest: Tensor  # [B], its class
    detail: Tensor  # [B], in proportion to the error that such a sample has in any case
    discarded: Mapping[str, Tensor] = {}  # [B] each, squared sizes that the network does not see


class Schedule(NamedTuple):
    epochs: int
    least_steps: int
    most_steps: int
    batch_size: int
    weight_decay: float


class Network(nn.Module):
    """Takes samples in the user's own units, on its device. `sizes` rebuild it."""

    kind: ClassVar[str]
    schedule: ClassVar[Schedule]
    # The weights of the combined rule, for scores of unit spread among known samples.
    combination: ClassVar[dict[str, float]]
    sizes: dict[str, Any]
    shape: tuple[int, ...]  # of a sample

    def parts(self) -> dict[str, tuple[nn.Module, float]]:
        """The parts that train, and their learning rates."""
        raise NotImplementedError

    def prepare(self, samples: Tensor) -> Tensor:
        """As `losses` takes them, row for row."""
        return samples

    def losses(self, x: Tensor, labels: Tensor) -> Terms:
        raise NotImplementedError

    def infer(self, samples: Tensor, labels: Tensor | None = None) -> ModelOutput:
        """With `labels`, a sample is redrawn as its own class alone."""
        raise NotImplementedError

    def counterfactuals(self, samples: Tensor, classes: Tensor) -> Tensor:
        """[N, len(classes), ...], in the samples' units."""
        raise NotImplementedError

    def trainer(self, x: Tensor, labels: Tensor, epochs: int | None, context: Context) -> Trainer:
        """Without `epochs`, the schedule decides."""
        schedule, device, x = self.schedule, context.device, self.prepare(x)
        epoch = ceil(len(x) / min(schedule.batch_size, max(4, _BATCH_NUMBERS // x[0].numel())))
        usual = step_count(schedule.epochs, epoch, schedule.least_steps, schedule.most_steps)
        rows = BatchSampler(context.seed, epoch, lambda: torch.randperm(len(x)).tensor_split(epoch))
        return Trainer(
            Stage("final", "Training"),
            self.to(device).parts(),
            lambda step: self.losses(x[rows[step]].to(device), labels[rows[step]].to(device)),
            context,
            steps=usual if epochs is None else epochs * epoch,
            epoch=epoch,
            weight_decay=schedule.weight_decay,
            mixed=self.kind == "images" and has_bfloat16(device),
        )
