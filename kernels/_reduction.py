"""The softmax and the top-K lists of logits that arrive in waves."""

import torch
from torch import Tensor

from ._keys import MAX_CLASSES
from ._launch import ceil_div, launch, multiprocessors
from ._logits import Logits
from ._merge import merge
from ._scan import scan
from ._tiling import row_tile

# The lengths of list that the kernels are compiled for. Lists live in registers.
_PLACES = (16, 128)


def holds_lists(classes: int, k: int) -> bool:
    return k <= _PLACES[-1] and classes <= MAX_CLASSES


class Reduction:
    """Each sample's slots are dealt out to lanes, which keep a state each until the end.

    With `target` it gives the losses, and with `seen` and `k` the lists.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        device: torch.device,
        *,
        target: Tensor | None = None,
        seen: Tensor | None = None,
        k: int = 0,
    ) -> None:
        self._tile, self._target, self._k = row_tile(shape), target, k
        self._seen = None if seen is None else seen.view(torch.uint8)
        self._places = next(places for places in _PLACES if places >= k)
        # Enough lanes to fill the device, as long as each has a few tiles.
        sample_tiles, slot_tiles = self._tile.counts(shape)
        room = ceil_div(16 * multiprocessors(device), max(1, sample_tiles))
        self._lanes = min(room, ceil_div(slot_tiles, 2))
        # A lane's peak, its sum, and the target's logit if it met that.
        self._sums = torch.empty(shape[0], 3, self._lanes, dtype=torch.float32, device=device)
        self._lists = torch.empty(shape[0], 2, self._lanes, k, dtype=torch.int64, device=device)

    def add(self, logits: Logits) -> None:
        """A sample's first wave starts at slot 0."""
        launch(
            scan,
            ceil_div(logits.parts.shape[1], self._tile.samples) * self._lanes,
            target=None if self._target is None else self._target[logits.rows],
            seen=self._seen,
            sums=self._sums[logits.rows],
            lists=self._lists[logits.rows] if self._k else None,
            lanes=self._lanes,
            k=self._k,
            **logits.arguments(),
            **self._tile.arguments(),
            BLOCK_PLACES=self._places,
        )

    def finish(
        self,
        normalizer: Tensor,
        *,
        losses: Tensor | None = None,
        logits: Tensor | None = None,
        classes: Tensor | None = None,
    ) -> None:
        """Fills the losses, [B], or the fields of a `Ranking`."""
        samples = self._sums.shape[0]
        tile = row_tile((samples, self._lanes * max(1, self._k)))
        launch(
            merge,
            ceil_div(samples, tile.samples),
            sums=self._sums,
            lists=self._lists if self._k else None,
            normalizer=normalizer if len(normalizer) else None,
            losses=losses,
            best_logits=logits,
            best_classes=classes,
            samples=samples,
            lanes=self._lanes,
            k=self._k,
            **tile.arguments(),
            BLOCK_PLACES=self._places,
        )
