"""Every setting of a method. Their names are public, and docs/settings.md explains each."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pyzsl._core import Settings, bounded
from pyzsl._io.pretrained import BACKBONE


@dataclass(frozen=True)
class Representation(Settings):
    """The encoder that learns the features, before the generative model is fitted to them."""

    feature_encoder: Literal["auto", "none", "convolutional", "backbone", "adapter"] = "auto"
    feature_width: int = bounded(48, most=1024)
    backbone: str = BACKBONE
    tuned_blocks: int = 2
    augmentation: float = bounded(1.0, most=10)
    feature_epochs: int = 30
    feature_least_steps: int = bounded(400, least=0)
    feature_most_steps: int | None = 4000
    feature_batch_size: int = bounded(128, least=2)
    feature_rate: float = 4e-3

    def encoder_for(self, has_images: bool, has_parts: bool) -> str | None:
        if self.feature_encoder == "auto":
            return "convolutional" if has_images else "adapter" if has_parts else None
        if self.feature_encoder in ("convolutional", "backbone") and not has_images:
            raise ValueError(
                f"the {self.feature_encoder} encoder needs images [N, channels, height, width]; "
                "`pyzsl extract --pixels` makes them from photos"
            )
        if self.feature_encoder == "none" and has_parts:
            raise ValueError("classes that are made of parts need a feature_encoder")
        return None if self.feature_encoder == "none" else self.feature_encoder


@dataclass(frozen=True)
class Networks(Settings):
    """The generative model, and the space that it works in."""

    space: Literal["whitened", "components", "min-max"] = "whitened"
    compositional: bool = False
    hidden_size: int | None = bounded(None, most=1 << 16)
    latent_size: int | None = bounded(32, most=4096)
    conditional_encoder: bool = False
    noise: float = 1.0
    feedback: Literal["none", "decoder", "critic"] = "none"
    feedback_strength: float = 1.0
    synthesis_strength: float = 1.0


@dataclass(frozen=True)
class Weights(Settings):
    """Of the losses in `_objective`. A loss of weight 0 is left out, and so are its networks."""

    vae_weight: float = 1.0  # L_Z, or L_V
    contrastive_weight: float = 0.0  # L_Y
    critic_weight: float = 0.0  # L_F, or L_W
    decoder_weight: float = 0.0  # L_R
    classification_weight: float = 0.0  # L_CLS
    unlabeled_weight: float | None = 50.0  # L_W of unlabelled samples; None is critic_weight

    @property
    def of_unlabeled(self) -> float:
        return self.critic_weight if self.unlabeled_weight is None else self.unlabeled_weight


@dataclass(frozen=True)
class LossOptions(Settings):
    # L_Z
    kl_weight: float = 1.0
    kl_ramp_epochs: int = bounded(0, least=0)
    target_noise: float = 0.0
    # L_Y
    scale: float = bounded(2.56, least=1e-9)
    negatives: int = 64
    hard_negatives: bool = True
    # L_W
    penalty_weight: float = 1.0
    adaptive_penalty: bool = False
    fakes: Literal["reconstructions", "prior", "counterfactuals"] = "reconstructions"
    # L_R
    weighted_l1: bool = False


@dataclass(frozen=True)
class Schedule(Settings):
    """How long training takes, and which networks learn in a step."""

    epochs: int = 8
    least_steps: int = bounded(0, least=0)
    most_steps: int | None = None
    batch_size: int = 128
    critic_steps: int = 2
    frozen_decoder: bool = False
    feedback_schedule: Literal["alternate", "two-stage"] = "alternate"


@dataclass(frozen=True)
class Optimizer(Settings):
    encoder_rate: float = 1e-3
    generator_rate: float = 2e-4
    critic_rate: float = 1.5e-2
    decoder_rate: float = 1e-3
    feedback_rate: float = 2e-4
    beta1: float = bounded(0.9, most=0.999)
    weight_decay: float = 0.0
    one_cycle: bool = True
    mixed_precision: bool | None = None


@dataclass(frozen=True)
class Inference(Settings):
    """How a trained generative model labels samples."""

    gate: Literal["distance", "prototypes", "joint", "classifier", "discriminant"] = "distance"
    classifier: Literal["distance", "joint", "two-stage"] = "distance"
    k: int = bounded(10, most=4096)
    synthetic: int = 300
    least_samples: int = bounded(0, least=0)
    transform: Literal["none", "hidden", "both"] = "none"
    classifier_rate: float = 1e-3
    classifier_epochs: int = 3
    classifier_steps: int = bounded(200, least=0)
    gate_epochs: int = 5

    @property
    def by_distance(self) -> bool:
        """Whether distance alone decides, to counterfactuals or prototypes, with no classifier."""
        return self.gate == "prototypes" or self.gate == self.classifier == "distance"


@dataclass(frozen=True)
class Pins(Settings):
    """What `fit` chooses on held-out classes, unless it is given."""

    recipe: Literal["auto", "gentle", "free"] = "auto"
    feature_scaling: Literal["auto", "root", "unit", "standard", "plain"] = "auto"
    shrinkage: float | None = bounded(None, most=1)
    width: int | None = bounded(None, most=4096)
    attribute_scaling: Literal["auto", "soft", "standard", "plain"] = "auto"
    sharpness: float | None = bounded(None, least=1e-6)
    ridge: float | None = bounded(None, least=1e-6)
    residuals: bool | None = None
    gate_scale: float | None = bounded(None, least=1e-9)
    margin: float | None = bounded(None, least=-(10**9))

    @property
    def preprocessing(self) -> dict[str, Any]:
        """Those fields of `Preprocessing` that are given."""
        own = replace(self, recipe="auto", gate_scale=None, margin=None).flat()
        return {name: value for name, value in own.items() if value not in ("auto", None)}


@dataclass(frozen=True)
class Config(Settings):
    representation: Representation = Representation()
    networks: Networks = Networks()
    weights: Weights = Weights()
    losses: LossOptions = LossOptions()
    schedule: Schedule = Schedule()
    optimizer: Optimizer = Optimizer()
    inference: Inference = Inference()
    calibrated: bool = True
    fallback: bool = True  # to the prototypes, if they do better on held-out classes
    pins: Pins = Pins()

    @property
    def of_training(self) -> "Config":
        """Without the settings that leave the trained networks as they are."""
        pins = Pins().changed(self.pins.preprocessing)
        return replace(self, inference=Inference(), calibrated=True, fallback=True, pins=pins)

    def check(self) -> Self:
        networks, weights, values = self.networks, self.weights, self.flat()
        if not (weights.vae_weight or weights.critic_weight or weights.contrastive_weight):
            raise ValueError("one of vae_weight, critic_weight and contrastive_weight must be set")
        needs = [
            (networks.feedback == "decoder", "feedback from the decoder", "decoder_weight"),
            (self.inference.transform != "none", "transform", "decoder_weight"),
            (networks.feedback == "critic", "feedback from the critic", "critic_weight"),
            (networks.feedback != "none", "feedback", "feedback_strength"),
            (networks.conditional_encoder, "conditional_encoder", "vae_weight"),
            (networks.space != "min-max", f"the {networks.space} space", "noise"),
        ]
        if self.inference.gate == "prototypes" and networks.space == "min-max":
            raise ValueError("the min-max space has no prototypes")
        if networks.space == "min-max" and (pinned := self.pins.preprocessing):
            raise ValueError(f"{min(pinned)} does not apply to the min-max space")
        if self.pins.gate_scale is not None and not self.inference.by_distance:
            raise ValueError("gate_scale applies to a model that labels by distance alone")
        for applies, what, setting in needs:
            if applies and not values[setting]:
                raise ValueError(f"{what} needs {setting} above 0")
        return self
