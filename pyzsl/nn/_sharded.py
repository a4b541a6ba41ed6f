"""A gate whose classes are spread over the processes of a `torch.distributed` group."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pyzsl.nn._gate import CounterfactualGate
from pyzsl.ops import GateOutput, _checks
from pyzsl.ops._gate import decide
from pyzsl.ops._merge import merge, renumbered
from pyzsl.ops._problem import Ranking

_SETTINGS = ("batch size", "k", "normalize", "scale", "margin")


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
        self._check_classes()

    def _check_classes(self) -> None:
        classes = self.classes
        _checks.tensor("classes", classes, "C", (torch.int64,))
        _checks.sizes(
            "classes", len(classes), "entries", "gate", len(self.gate.seen), "its classes"
        )
        if classes is not self._checked:
            if (classes.diff(prepend=classes.new_tensor([-1])) <= 0).any():
                raise ValueError("classes must rise, from 0 or more")
            self._checked = classes

    def _gather(self, values: Tensor) -> Tensor:
        parts = [torch.empty_like(values) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(parts, values, self._group)
        return torch.stack(parts)

    def _check_call(self, x: Tensor, normalize: bool) -> None:
        """Before the lists travel, because lists of unlike sizes would abort the process."""
        gate, size = self.gate, x.detach().double().nan_to_num(0, 0, 0).abs().sum()
        settings = size.new_tensor([len(x), gate.k, normalize, gate.scale, gate.margin])
        *columns, sizes = self._gather(torch.cat([settings, size[None]])).cpu().T
        for name, column in zip(_SETTINGS, columns, strict=True):
            if (column != column[0]).any():
                raise ValueError(f"the processes differ in their {name}: {column.tolist()}")
        if not torch.allclose(sizes, sizes[0], rtol=1e-4):
            raise ValueError("the processes were given different samples; each needs the same x")

    def forward(self, x: Tensor, z: Tensor | None = None, *, normalize: bool = False) -> GateOutput:
        """As `CounterfactualGate`, with indices into the whole catalogue."""
        self._check_classes()
        own = renumbered(self.gate._rank(x, z, normalize), self.classes)
        self._check_call(x, bool(normalize))
        # float64 holds both the logits and the indices exactly.
        gathered = self._gather(torch.cat([field.double().flatten() for field in own]))
        fields = gathered.split([field.numel() for field in own], dim=1)
        parts = [
            Ranking(
                *(
                    f[rank].to(like.dtype).view(like.shape)
                    for f, like in zip(fields, own, strict=True)
                )
            )
            for rank in range(len(gathered))
        ]
        listed = torch.cat([side for part in parts for side in part.classes], dim=1).sort().values
        if ((listed.diff() == 0) & (listed[:, 1:] >= 0)).any():
            raise ValueError("classes: more than one process holds the same class")
        return decide(*merge(parts), _checks.margin(self.gate.margin))
