"""A pretrained network that turns photos into features."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from pyzsl._io.backbone_blocks import SplitBackbone
from pyzsl._io.checkpoint import Checkpoint, pinned, running
from pyzsl._io.convert import Floats
from pyzsl._io.image_families import Inputs, family_of, uniform_family
from pyzsl._io.photo_reader import PhotoReader
from pyzsl._io.pretrained import Pooling, place_of, pooling_of

# What a network sees of a photo, where its own preprocessing would cut out the middle. The whole
# does better on held-out classes. Release 0.1 took the middle, and what it saved must keep to that.
View = Literal["whole", "middle"]

# The last two tell SigLIP 2 where a photo's patches lie.
_INPUTS = ("pixel_values", "pixel_attention_mask", "spatial_shapes")
# Numbers in a backbone's signature, and how far another device's rounding may move them.
_SIGNATURE, _TOLERANCE = 16, 0.02


class Backbone(PhotoReader):
    def __init__(
        self, name: str, device: torch.device, pooling: Pooling = "declared", view: View = "whole"
    ) -> None:
        (self._name, self._revision), self._device, self._pooling = pinned(name), device, pooling
        self.place = place_of(self._name, self._revision, None)
        self._checkpoint = checkpoint = Checkpoint(self.place if self._revision else name)
        self._family = (
            family_of(checkpoint) if pooling == "declared" else uniform_family(checkpoint)
        )
        self._prepare = checkpoint.image_processor()
        self._view, self._squeezed = view, self._cropped_size() if view == "whole" else None
        self._network = checkpoint.network(self._family.architecture, device)
        # A test card's features tell whether the weights or their preprocessing have changed.
        colours = np.random.RandomState(0).randint(256, size=(6, 8, 3)).astype(np.uint8)
        card = [self.inputs(Image.fromarray(colours).resize((400, 300)))]
        checkpoint.check_weights(lambda: self._features(card), pooling)
        features = self._embed(card)[0]
        self.size = len(features)
        mixing = np.random.RandomState(0).randn(_SIGNATURE, len(features))
        self._signature = (mixing @ features).round(4).tolist()

    @classmethod
    def like(cls, saved: Mapping[str, Any], device: torch.device) -> "Backbone":
        """The one that `record` described."""
        place = place_of(saved["name"], saved.get("revision"), saved.get("local_copy"))
        place = saved.get("moved_to", place)
        backbone = cls(place, device, pooling_of(saved), saved.get("view", "middle"))
        if not cls.alike(backbone.record, saved):
            raise ValueError(
                f"{backbone._name}: gives other features than {saved['name']} did for training; "
                "--backbone, or backbone= in pyzsl.load, can name a copy of that one"
            )
        return backbone

    @staticmethod
    def alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        if len(one["signature"]) != len(other["signature"]):
            return False
        gap = np.subtract(one["signature"], other["signature"])
        return bool(np.linalg.norm(gap) <= _TOLERANCE * np.linalg.norm(other["signature"]))

    @property
    def record(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "revision": self._revision,
            "signature": self._signature,
            "pooling": self._pooling,
            "view": self._view,
        }

    def _cropped_size(self) -> tuple[int, int] | None:
        """Width and height. None if the preprocessing cuts nothing off."""
        if not any(getattr(self._prepare, own, None) for own in ("do_center_crop", "crop_pct")):
            return None
        with running(self._name, "photos"):
            prepared = self._prepare(Image.new("RGB", (400, 300)), return_tensors="pt")
        height, width = prepared["pixel_values"].shape[-2:]
        return width, height

    def inputs(self, image: Image.Image) -> Inputs:
        options: dict[str, bool] = {}
        if self._squeezed is not None:
            image = image.resize(self._squeezed, Image.Resampling.BICUBIC)
            options = {"do_resize": False, "do_center_crop": False}
        with running(self._name, "photos"):
            prepared = self._prepare(image, return_tensors="pt", **options)
        return {key: prepared[key] for key in _INPUTS if key in prepared}

    def batch(self, photos: Sequence[Inputs]) -> Inputs:
        return {key: torch.cat([p[key] for p in photos]).to(self._device) for key in photos[0]}

    def split(self, example: Image.Image, blocks: int) -> SplitBackbone:
        """For photos of the example's size. This backbone is of no use afterwards."""
        card = self.batch([self.inputs(example)])
        return SplitBackbone(self._name, self._network, self._family, card, blocks)

    def _features(self, photos: Sequence[Inputs]) -> torch.Tensor:
        # Some preprocessing keeps a photo's shape, and padding would change its features.
        if len({photo["pixel_values"].shape for photo in photos}) > 1:
            return torch.cat([self._features([photo]) for photo in photos])
        with running(self._name, "photos"):
            features = self._family.features(self._network, self.batch(photos))
        if features is None:
            raise ValueError(f"{self._name}: has no layer that pools its patches into features")
        return features.flatten(1)

    def _embed(self, photos: Sequence[Inputs]) -> Floats:
        features: Floats = self._checkpoint.finite(self._features(photos)).float().cpu().numpy()
        return features.copy()
