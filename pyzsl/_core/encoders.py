"""A learned encoder of samples and one of classes, which meet in one space."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyzsl._core.adapter import Adapter
from pyzsl._core.backbone_encoder import BackboneEncoder
from pyzsl._core.decoder import Decoder
from pyzsl._core.image_encoder import ImageEncoder
from pyzsl._core.inputs import full_precision, plain_torch
from pyzsl._core.part_encoder import Layout, PartEncoder, vocabulary_of
from pyzsl._core.sample_network import SampleNetwork
from pyzsl._io.parts import Parts

# Samples whose intermediate results stay in the cache, and classes that are encoded together.
_SAMPLES, _CLASSES = 128, 2048
_KINDS: dict[str, Callable[..., SampleNetwork]] = {
    "convolutional": ImageEncoder,
    "backbone": BackboneEncoder,
    "adapter": Adapter,
}


class Sizes(NamedTuple):
    """All that is needed to build `Encoders` for saved weights."""

    kind: str  # of the samples' encoder
    shape: Sequence[int]  # of a sample
    details: dict[str, Any]  # what else that kind of encoder takes
    width: int = 48  # of the decoder's layers
    attributes: int = 0
    vocabulary: Sequence[Sequence[str]] | None = None  # of the parts

    def sample_network(self) -> SampleNetwork:
        return _KINDS[self.kind](self.shape, **self.details).float()


class Described(NamedTuple):
    """Classes as `Encoders` reads them."""

    attributes: Tensor  # [C, A], and A may be 0
    layout: Layout | None

    def rows(self, rows: Tensor | slice) -> "Described":
        return Described(self.attributes[rows], self.layout and self.layout.rows(rows))


class ClassEncoder(nn.Module):
    """Gives maps [C, cells * depth]. Attributes enter linearly, so that those which never came
    together in training still add up.
    """

    mean: Tensor
    divisor: Tensor

    def __init__(self, sizes: Sizes, grid: Sequence[int], depth: int) -> None:
        super().__init__()
        self.parts = None
        if sizes.vocabulary is not None:
            self.parts = PartEncoder(sizes.vocabulary, grid, depth)
        size = grid[0] * grid[1] * depth
        self.weights = nn.Parameter(0.02 * torch.randn(sizes.attributes, size))
        self.register_buffer("mean", torch.zeros(sizes.attributes))
        self.register_buffer("divisor", torch.ones(()))

    def fit_scale(self, attributes: Tensor) -> None:
        self.mean = attributes.double().mean(0).float()
        spread = (attributes.double() - self.mean).square().sum(1).mean().sqrt()
        self.divisor = spread.float().where(spread > 0, 1)

    def forward(self, classes: Described) -> Tensor:
        attributes = classes.attributes.to(self.mean.device)
        maps = (attributes - self.mean) / self.divisor @ self.weights
        if self.parts is not None and classes.layout is not None:
            maps = maps + self.parts(classes.layout)
        return maps.float()


class Encoders(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.samples = sizes.sample_network()
        self.classes = ClassEncoder(sizes, self.samples.grid, self.samples.depth)
        self.decoder = Decoder(sizes.shape, self.size, sizes.width)
        self.float()

    @classmethod
    def initial(
        cls, sizes: Sizes, x: Tensor, labels: Tensor, attributes: Tensor, seen_parts: Parts | None
    ) -> "Encoders":
        """`x` has been through `SampleNetwork.frozen`, and `sizes` describe only the samples."""
        if sizes.kind == "adapter":
            sizes = sizes._replace(shape=[*x.shape[1:]], details=Adapter.details(x))
        vocabulary = seen_parts and vocabulary_of(seen_parts)
        new = cls(sizes._replace(attributes=attributes.shape[1], vocabulary=vocabulary))
        new.samples.fit_scale(x, labels)
        new.classes.fit_scale(attributes)
        return new

    def with_parts_of(self, seen: Parts | None) -> "Encoders":
        """A copy that has a vector for each of their parts, and that gives the same for now."""
        new, tensors = (
            Encoders(self.sizes._replace(vocabulary=seen and vocabulary_of(seen))),
            self.state_dict(),
        )
        if self.classes.parts is not None and new.sizes.vocabulary is not None:
            tensors["classes.parts.vectors"] = self.classes.parts.vectors_for(new.sizes.vocabulary)
        new.load_state_dict(tensors)
        return new

    @property
    def device(self) -> torch.device:
        return self.classes.weights.device

    @property
    def size(self) -> int:
        """Of the features, and of the embeddings."""
        return self.classes.weights.shape[1]

    def unknown(self, parts: Parts) -> list[str]:
        """The symbols that no seen class has."""
        return [] if self.classes.parts is None else self.classes.parts.unknown(parts)

    def described(self, attributes: Tensor, parts: Parts | None) -> Described:
        own = self.classes.parts
        layout = None if own is None or parts is None else own.layout(parts)
        return Described(attributes, layout)

    def embeddings(self, attributes: Tensor, parts: Parts | None) -> Tensor:
        """[C, size], one for each class, on the CPU."""
        classes = self.described(attributes, parts)
        blocks = (classes.rows(slice(n, n + _CLASSES)) for n in range(0, len(attributes), _CLASSES))
        with full_precision(self.device):
            return torch.cat([normalize(self.classes(block)).cpu() for block in blocks])

    def terms(self, attributes: Tensor, parts: Sequence[str]) -> tuple[list[str], Tensor]:
        """What adds up to one class's embedding: a row for each attribute, then for each of the
        parts and groups, whose names come too.
        """
        own = self.classes
        assert own.parts is not None
        with plain_torch(self.device):
            cover, vectors = own.parts.factors(own.parts.layout((tuple(parts),)))
            scaled = (attributes.to(self.device) - own.mean) / own.divisor
            terms = torch.cat(
                [
                    scaled[:, None] * own.weights,
                    (cover[0, :, :, None] * vectors[0, :, None]).flatten(1),
                ]
            )
        return own.parts.names(parts), (terms / terms.sum(0).norm()).cpu()

    def features(self, x: Tensor, *, is_frozen: bool = False) -> Tensor:
        """[N, size], on the CPU. A sample with NaN gives NaN."""
        if not len(x):
            return x.new_empty(0, self.size)
        network = self.samples

        def of(rows: Tensor) -> Tensor:
            rows = rows if is_frozen else network.frozen(rows)
            return normalize(network(network.prepared(rows.to(self.device)))).cpu()

        with full_precision(self.device):
            found = torch.cat([*map(of, x.split(_SAMPLES))])
        return found.masked_fill_(x.sum(1, keepdim=True).isnan().cpu(), torch.nan)

    def samples_of(self, features: Tensor, x: Tensor) -> Tensor:
        with full_precision(self.device):
            samples: Tensor = self.decoder(features.to(self.device), x.to(self.device))
        return samples
