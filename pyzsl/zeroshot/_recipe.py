"""Every setting of a method. The names are public: `settings=` and `--set` take them."""

from dataclasses import dataclass, fields
from typing import ClassVar, Literal, Self

from pyzsl._core.settings import Changeable


@dataclass(frozen=True)
class Inference(Changeable):
    """How a trained generative model labels samples."""

    _LEAST: ClassVar = {
        "least_steps": 0,
        "least_samples": 0,
        "classifier_steps": 0,
        "kl_ramp_epochs": 0,
        "scale": 1e-9,
    }
    _MOST: ClassVar = {"latent_size": 4096, "k": 4096, "hidden_size": 1 << 16, "beta1": 0.999}

    gate: Literal["distance", "joint", "classifier", "discriminant"] = "distance"
    classifier: Literal["distance", "joint", "two-stage"] = "distance"
    k: int = 10
    synthetic: int = 300
    least_samples: int = 0
    transform: Literal["none", "hidden", "both"] = "none"
    classifier_rate: float = 1e-3
    classifier_epochs: int = 3
    classifier_steps: int = 200
    gate_epochs: int = 5

    @property
    def staged(self) -> bool:
        """Whether anything but counterfactual distance takes part."""
        return (self.gate, self.classifier) != ("distance", "distance")


@dataclass(frozen=True)
class Recipe(Inference):
    """docs/methods.md gives each setting's meaning. A loss of weight 0 has no networks."""

    space: Literal["whitened", "components", "min-max"] = "whitened"
    compositional: bool = False
    calibrated: bool = True

    hidden_size: int | None = None
    latent_size: int | None = 32
    conditional_encoder: bool = False
    noise: float = 1.0

    vae_weight: float = 1.0
    kl_weight: float = 1.0
    kl_ramp_epochs: int = 0
    target_noise: float = 0.0

    contrastive_weight: float = 0.0
    scale: float = 2.56
    negatives: int = 64
    hard_negatives: bool = True

    critic_weight: float = 0.0
    unlabeled_weight: float | None = 50.0
    critic_steps: int = 2
    penalty_weight: float = 1.0
    adaptive_penalty: bool = False
    fakes: Literal["reconstructions", "prior", "counterfactuals"] = "reconstructions"
    classification_weight: float = 0.0

    decoder_weight: float = 0.0
    weighted_l1: bool = False
    frozen_decoder: bool = False

    feedback: Literal["none", "decoder", "critic"] = "none"
    feedback_schedule: Literal["alternate", "two-stage"] = "alternate"
    feedback_strength: float = 1.0
    synthesis_strength: float = 1.0

    epochs: int = 8
    least_steps: int = 0
    most_steps: int | None = None
    batch_size: int = 128
    encoder_rate: float = 1e-3
    generator_rate: float = 2e-4
    critic_rate: float = 1.5e-2
    decoder_rate: float = 1e-3
    feedback_rate: float = 2e-4
    beta1: float = 0.9
    weight_decay: float = 0.0
    one_cycle: bool = True
    mixed_precision: bool | None = None

    @property
    def inference(self) -> Inference:
        return Inference(**{field.name: getattr(self, field.name) for field in fields(Inference)})

    def check(self) -> Self:
        if not (self.vae_weight or self.critic_weight or self.contrastive_weight):
            raise ValueError("one of vae_weight, critic_weight and contrastive_weight must be set")
        needs = [
            (self.feedback == "decoder", "feedback from the decoder", "decoder_weight"),
            (self.transform != "none", "transform", "decoder_weight"),
            (self.feedback == "critic", "feedback from the critic", "critic_weight"),
            (self.feedback != "none", "feedback", "feedback_strength"),
            (self.conditional_encoder, "conditional_encoder", "vae_weight"),
            (self.space != "min-max", f"the {self.space} space", "noise"),
        ]
        for applies, what, setting in needs:
            if applies and not getattr(self, setting):
                raise ValueError(f"{what} needs {setting} above 0")
        return self
