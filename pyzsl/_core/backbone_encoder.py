"""A pretrained backbone whose last blocks are fine-tuned. A model keeps only those."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import dropout

from pyzsl._core.sample_network import SampleNetwork
from pyzsl._io.backbone import Backbone
from pyzsl._io.backbone_blocks import SplitBackbone
from pyzsl._runtime.lazy import lazy

_PHOTOS = 16  # in a pass
# The frozen blocks run only once on each photo, so augmentation drops this share of their output.
_DROPOUT, _MOST_DROPOUT = 0.02, 0.5


def _split(backbone: Backbone, shape: Sequence[int], blocks: int) -> SplitBackbone:
    return backbone.split(Image.new("RGB", (shape[2], shape[1]), "grey"), blocks)


class BackboneEncoder(SampleNetwork):
    """The backbone is loaded at its first use, and must be the one that `record` describes."""

    grid = (1, 1)
    mean: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        record: Mapping[str, Any],
        blocks: int,
        white: int,
        depth: int,
        weights: Sequence[Sequence[int]],
    ) -> None:
        super().__init__()
        self._shape, self._record, self._blocks, self._white = shape, record, blocks, white
        self.depth = depth
        self.weights = nn.ParameterList(torch.zeros(*own) for own in weights)
        self.register_buffer("mean", torch.zeros(depth))

    @staticmethod
    def details(x: Tensor, shape: Sequence[int], name: str, blocks: int) -> dict[str, Any]:
        """The arguments after `shape`."""
        low, high = map(float, x.aminmax())
        if shape[0] not in (1, 3) or low < 0 or high > 255:
            raise ValueError(
                "a backbone takes grey or RGB images from 0 to 1 or to 255, and normalises them "
                f"itself; got {shape[0]} channels from {low:.3g} to {high:.3g}"
            )
        backbone = Backbone(name, torch.device("cpu"))
        return {
            "record": backbone.record,
            "blocks": blocks,
            "white": 1 if high <= 1 else 255,
            "depth": backbone.size,
            "weights": [[*own.shape] for own in _split(backbone, shape, blocks).weights],
        }

    def _load(self) -> tuple[Backbone, SplitBackbone]:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            backbone = Backbone.like(self._record, self.mean.device)
            return backbone, _split(backbone, self._shape, self._blocks)

    @lazy
    def _loaded(self) -> tuple[Backbone, SplitBackbone, nn.Module]:
        backbone, split = self._load()
        return backbone, split, split.tail_with([*self.weights])

    def frozen(self, x: Tensor) -> Tensor:
        (backbone, split, _), found = self._loaded, []
        for rows in x.split(_PHOTOS):
            pixels = (rows.nan_to_num() * (255 / self._white)).round().clamp(0, 255).byte().cpu()
            images = pixels.reshape(-1, *self._shape).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
            photos = [backbone.inputs(Image.fromarray(own)) for own in images.contiguous().numpy()]
            found.append(split.trunk(backbone.batch(photos)).flatten(1).cpu())
        return torch.cat(found)

    def fit_scale(self, x: Tensor, labels: Tensor) -> None:
        for own, published in zip(self.weights, self._loaded[1].weights, strict=True):
            own.copy_(published)
        self.mean = self(x[:: 1 + len(x) // (4 * _PHOTOS)]).mean(0)
        del self._loaded  # it is not on the device that training will use

    def prepared(self, x: Tensor, augmentation: float = 0) -> Tensor:
        return dropout(x, min(_DROPOUT * augmentation, _MOST_DROPOUT)) if augmentation else x

    def forward(self, hidden: Tensor) -> Tensor:
        _, split, tail = self._loaded
        return split.tail(tail, hidden.reshape(-1, *split.shape)).float() - self.mean
