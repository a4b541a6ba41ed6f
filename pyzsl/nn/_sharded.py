"""A gate whose classes are spread over the processes of a `torch.distributed` group."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pyzsl import _checks
from pyzsl._problem import Ranking
from pyzsl.nn import _answers as answers
from pyzsl.nn import _arguments as arguments
from pyzsl.nn._duplicates import levelled
from pyzsl.nn._gate import CounterfactualGate
from pyzsl.nn._settings import Settings
from pyzsl.nn._snapshot import snapshot_of
from pyzsl.ops import GateOutput
from pyzsl.ops._gate import decide, padded
from pyzsl.ops._merge import best_of, joined, renumbered
from pyzsl.ops._metrics import METRICS

_SETTINGS = ("batch size", "k", "normalize", "scale", "margin", "metric")


class ShardedGate(nn.Module):
    """Gives every process the answer that one gate with all the classes would give.

    Each process calls it with the same samples. Only the top-K lists and normalisers travel.

    Args:
        gate: this process's gate, which holds its share of the classes.
        classes: int64, the index in the whole catalogue of each class in `gate`. They must rise,
            and no two processes may share one. Assign it again after `gate.add_classes`.
        group: by default, all processes. A call raises if one has died, or has not answered within
            the group's timeout.
    """

    classes: Tensor

    def __init__(
        self,
        gate: CounterfactualGate,
        classes: Tensor,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        if not isinstance(gate, CounterfactualGate):
            raise TypeError(f"gate must be a CounterfactualGate, not {type(gate).__name__}")
        self.gate, self._group = gate, group
        self.register_buffer("classes", torch.as_tensor(classes, device=gate.seen.device).clone())
        self._checked: Tensor | None = None
        self._classes(len(gate.seen))

    def _classes(self, count: int) -> Tensor:
        classes = self.classes
        _checks.tensor("classes", classes, "C", (torch.int64,))
        _checks.sizes("classes", len(classes), "entries", "gate", count, "its classes")
        if classes is not self._checked:
            if (classes.diff(prepend=classes.new_tensor([-1])) <= 0).any():
                raise ValueError("classes must rise, from 0 or more")
            self._checked = classes
        return classes

    def _gather(self, values: Tensor) -> Tensor:
        parts = [torch.empty_like(values) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(parts, values, self._group)
        return torch.stack(parts)

    def _agree(self, x: Tensor, settings: Settings, normalize: bool, length: int) -> int:
        """The longest of the processes' lists. Lists of unlike sizes would abort the process."""
        size = x.detach().double().nan_to_num(0, 0, 0).abs().sum()
        metric = METRICS.index(settings.metric)
        own = [len(x), settings.k, normalize, settings.scale, settings.margin, metric, length]
        *columns, lengths, sizes = (
            self._gather(torch.cat([size.new_tensor(own), size[None]])).cpu().T
        )
        for name, column in zip(_SETTINGS, columns, strict=True):
            if (column != column[0]).any():
                raise ValueError(f"the processes differ in their {name}: {column.tolist()}")
        if not torch.allclose(sizes, sizes[0], rtol=1e-4):
            raise ValueError("the processes were given different samples; each needs the same x")
        return int(lengths.max())

    def _exchange(self, *fields: Tensor) -> list[list[Tensor]]:
        """Every process's fields. They travel together, as the bits of 64-bit numbers."""
        wide = [field.double() if field.is_floating_point() else field for field in fields]
        gathered = self._gather(torch.cat([field.flatten().view(torch.int64) for field in wide]))
        return [
            [
                bits.view(sent.dtype).view(field.shape).to(field.dtype)
                for bits, sent, field in zip(
                    row.split([f.numel() for f in fields]), wide, fields, strict=True
                )
            ]
            for row in gathered
        ]

    def forward(
        self,
        x: Tensor,
        z: Tensor | None = None,
        *,
        normalize: bool = False,
        allowed: Tensor | None = None,
    ) -> GateOutput:
        """As `CounterfactualGate`, with indices and `allowed` over the whole catalogue."""
        snapshot = snapshot_of(self.gate)
        catalogue, settings = snapshot.catalogue, snapshot.settings
        classes = self._classes(len(catalogue))
        if allowed is not None:
            allowed = arguments.allowed(allowed, x, classes.device, None)
            if len(classes) and (last := int(classes[-1])) >= allowed.shape[-1]:
                raise ValueError(
                    f"allowed has {allowed.shape[-1]} classes but this process holds class {last}"
                )
            allowed = allowed[..., classes]
        logits, local, normalizer = answers.rank(
            snapshot, x, z, bool(normalize), allowed, decides=False
        )
        length = self._agree(x, settings, bool(normalize), logits.shape[2])
        logits, local = padded(logits, local, length)
        own = renumbered(Ranking(logits, local, normalizer), classes)
        parts = self._exchange(*own, catalogue.prints[local] if len(catalogue) else local)

        every = joined([Ranking(*part[:3]) for part in parts])
        listed = torch.cat(every.classes.unbind(), dim=1).sort().values
        if ((listed.diff() == 0) & (listed[:, 1:] >= 0)).any():
            raise ValueError("classes: more than one process holds the same class")
        # Two processes may round the same attributes differently.
        every = every._replace(logits=levelled(every, torch.cat([part[3] for part in parts], 2)))
        return decide(*best_of(every, settings.k), settings.margin, settings.k)
