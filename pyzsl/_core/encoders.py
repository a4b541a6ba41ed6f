"""A learned encoder of samples and one of classes, which meet in one space."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyzsl._core.adapter import Adapter
from pyzsl._core.image_encoder import ImageEncoder
from pyzsl._core.inputs import full_precision, plain_torch
from pyzsl._core.part_encoder import Layout, PartEncoder, vocabulary_of
from pyzsl._core.sample_encoders import usual_scaling
from pyzsl._io.parts import Parts

# Samples whose intermediate results stay in the cache, and classes that are encoded together.
_SAMPLES, _CLASSES = 128, 2048
_DEPTH = 32  # numbers in each cell of a map
# A kind has a `grid`, and the methods of `ImageEncoder`.
_KINDS: dict[str, Any] = {"convolutional": ImageEncoder, "adapter": Adapter}


class Sizes(NamedTuple):
    """All that is needed to build `Encoders` for saved weights."""

    kind: str  # of the samples' encoder
    shape: Sequence[int]  # of a sample
    depth: int
    attributes: int
    vocabulary: Sequence[Sequence[str]] | None  # of the parts
    details: dict[str, Any]  # what else that kind of encoder takes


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

    def __init__(self, sizes: Sizes, grid: Sequence[int]) -> None:
        super().__init__()
        self.parts = None
        if sizes.vocabulary is not None:
            self.parts = PartEncoder(sizes.vocabulary, grid, sizes.depth)
        size = grid[0] * grid[1] * sizes.depth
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
        self.samples = _KINDS[sizes.kind](sizes.shape, sizes.depth, **sizes.details)
        self.classes = ClassEncoder(sizes, self.samples.grid)
        self.float()

    @classmethod
    def initial(
        cls,
        kind: str,
        shape: Sequence[int],
        width: int,
        x: Tensor,
        labels: Tensor,
        attributes: Tensor,
        seen_parts: Parts | None,
    ) -> "Encoders":
        details: dict[str, Any] = {"width": width}
        if kind == "adapter":
            shape = x.shape[1:]
            details = {"scaling": usual_scaling(x), "components": Adapter.components(x)}
        vocabulary = seen_parts and vocabulary_of(seen_parts)
        new = cls(Sizes(kind, [*shape], _DEPTH, attributes.shape[1], vocabulary, details))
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

    def features(self, x: Tensor) -> Tensor:
        """[N, size], on the CPU. A sample with NaN gives NaN."""
        if not len(x):
            return x.new_empty(0, self.size)
        with full_precision(self.device):
            blocks = (self.samples.prepared(rows.to(self.device)) for rows in x.split(_SAMPLES))
            found = torch.cat([normalize(self.samples(block)).cpu() for block in blocks])
        return found.masked_fill_(x.sum(1, keepdim=True).isnan(), torch.nan)

    def samples_of(self, features: Tensor, x: Tensor) -> Tensor:
        """[N, M, D]: what would have the features [N, M, size], in the style of each of `x`."""
        with full_precision(self.device):
            x, features = x.to(self.device), normalize(features.to(self.device), dim=-1)
            drawn = self.samples.redrawn(features, self.samples.prepared(x))
            samples: Tensor = self.samples.unprepared(drawn, x)
        return samples
