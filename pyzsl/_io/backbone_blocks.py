"""A backbone that is cut before its last blocks, so that those can be trained."""

from collections.abc import Sequence
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from pyzsl._io.image_families import Family, Inputs

# What the first of the last blocks reads, in place of what the layers before it give.
_HIDDEN: ContextVar[Tensor] = ContextVar("hidden")


class _Reached(Exception):
    """Ends a pass, and carries what the next block would have read."""


class _Stop(nn.Module):
    def forward(self, hidden: Tensor, *others: Any, **options: Any) -> None:
        raise _Reached(hidden)


def _substitute(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return _HIDDEN.get(), *arguments[1:]


def _blocks(network: nn.Module) -> nn.ModuleList:
    """The list that holds most of the weights, in the half for photos if there are two."""
    network = getattr(network, "vision_model", network)
    lists = [own for own in network.modules() if isinstance(own, nn.ModuleList)]
    return max(lists, key=lambda own: sum(p.numel() for p in own.parameters()))


class SplitBackbone:
    """`tail(trunk(photos))` are the backbone's features. It takes the network over."""

    def __init__(self, name: str, network: Any, family: Family, card: Inputs, count: int) -> None:
        self._trunk, self._family, self._card = network, family, card
        whole: Any = family.features(network, card)
        try:
            if count > (most := len(_blocks(network))):
                raise ValueError(f"it has {most}")
            self._tail = deepcopy(network)
            del _blocks(self._tail)[:-count]
            _blocks(self._tail)[0].register_forward_pre_hook(_substitute)
            blocks = _blocks(network)
            del blocks[-count:]
            blocks.append(_Stop())
            hidden = self.trunk(card)
            self.shape = hidden.shape[1:]
            torch.testing.assert_close(self.tail(self._tail, hidden), whole.flatten(1))
        except Exception as error:  # each architecture fails in its own way
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{name}: its last {count} blocks cannot be tuned ({cause})"
            ) from error

    @property
    def weights(self) -> list[Tensor]:
        """Of the last blocks, as they were published."""
        return [*_blocks(self._tail).parameters()]

    def trunk(self, photos: Inputs) -> Tensor:
        try:
            self._family.features(self._trunk, photos)
        except _Reached as reached:
            hidden: Tensor = reached.args[0]
            return hidden
        raise ValueError("it does not run its blocks in turn")

    def tail_with(self, weights: Sequence[nn.Parameter]) -> nn.Module:
        """A network for `tail`, whose blocks have these very parameters."""
        theirs = {id(old): new for old, new in zip(self.weights, weights, strict=True)}
        network: nn.Module = deepcopy(self._tail, theirs)
        return network

    def tail(self, network: nn.Module, hidden: Tensor) -> Tensor:
        # The network's own pass gives the blocks their other arguments, and pools their output.
        photos = {key: own.expand(len(hidden), *own.shape[1:]) for key, own in self._card.items()}
        token = _HIDDEN.set(hidden)
        try:
            features = self._family.features(network, photos)
        finally:
            _HIDDEN.reset(token)
        assert features is not None
        return features.flatten(1)
