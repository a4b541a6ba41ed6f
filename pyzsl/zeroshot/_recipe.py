"""Every setting of a method. The names are public: `settings=` and `--set` take them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, Literal, Self, get_args, get_origin

import numpy as np

from pyzsl.ops._checks import choice, integer, number

_MOST = {"latent_size": 4096, "k": 4096, "hidden_size": 1 << 16, "beta1": 0.999}
_MAY_BE_ZERO = ("least_steps", "classifier_steps", "kl_ramp_epochs")


@dataclass(frozen=True)
class Inference:
    """How a trained generative model labels samples."""

    gate: Literal["distance", "joint", "classifier", "discriminant"] = "distance"
    classifier: Literal["distance", "joint", "two-stage"] = "distance"
    k: int = 10
    synthetic: int = 300
    transform: Literal["none", "hidden", "both"] = "none"
    classifier_rate: float = 1e-3
    classifier_epochs: int = 3
    classifier_steps: int = 200
    gate_epochs: int = 5

    @property
    def staged(self) -> bool:
        """Whether anything but counterfactual distance takes part."""
        return (self.gate, self.classifier) != ("distance", "distance")

    def changed(self, settings: Mapping[str, Any]) -> Self:
        kinds = {field.name: field.type for field in fields(self)}
        for name in settings:
            if name not in kinds:
                near = get_close_matches(str(name), kinds, n=1)
                hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(kinds)}"
                raise ValueError(f"there is no setting {name!r}; {hint}")
        return replace(self, **{n: _checked(n, value, kinds[n]) for n, value in settings.items()})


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


def _checked(name: str, value: Any, kind: Any) -> Any:
    if get_origin(kind) is Literal:
        choice(name, value, get_args(kind))
        return value
    base, *optional = get_args(kind) or [kind]
    if optional and (value is None or value == "none"):
        return None
    if base is bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be true or false, not {value!r}")
        return bool(value)
    most = _MOST.get(name, 10**9)
    if base is int:
        return integer(name, value, int(name not in _MAY_BE_ZERO), int(most))
    least = 1e-9 if name == "scale" else 0
    return number(name, value, least, most, f"from {least} to {most}")
