"""The methods, as recipes: our fast ones, and those of the authors' code."""

from dataclasses import replace
from typing import Any

from pyzsl._checks import choice
from pyzsl.zeroshot._recipe import Recipe

# Features of a pretrained network have had most nuisance removed, and few classes are there to
# learn from: the generator does best when it stays near the prototypes.
GENTLE = Recipe(least_steps=100, most_steps=2000, contrastive_weight=300.0)
# In pixels, style changes how a class looks. The latent models it, so it is not whitened away.
FREE = Recipe(
    space="components",
    compositional=True,
    epochs=30,
    least_steps=400,
    most_steps=5000,
    encoder_rate=5e-3,
    generator_rate=5e-3,
    weight_decay=0.1,
    kl_weight=0.25,
    contrastive_weight=100.0,
    scale=12.8,
    negatives=32,
)
_FAST_TF_VAEGAN = Recipe(
    gate="joint",
    classifier="joint",
    k=1,
    least_samples=3000,
    transform="both",
    critic_weight=1.0,
    unlabeled_weight=10.0,
    decoder_weight=1.0,
    feedback="decoder",
    beta1=0.5,
    generator_rate=4e-4,
    least_steps=100,
    most_steps=1000,
)

_TF_VAEGAN = Recipe(
    gate="joint",
    classifier="joint",
    k=1,
    transform="both",
    classifier_epochs=25,
    classifier_steps=0,
    space="min-max",
    calibrated=False,
    hidden_size=4096,
    latent_size=None,
    conditional_encoder=True,
    noise=0.0,
    unlabeled_weight=None,
    critic_steps=5,
    penalty_weight=10.0,
    adaptive_penalty=True,
    weighted_l1=True,
    feedback="decoder",
    batch_size=64,
    decoder_rate=1e-4,
    beta1=0.5,
    one_cycle=False,
)


def _tf_vaegan(
    epochs: int,
    rate: float,
    feedback_rate: float,
    critic_weight: float,
    strengths: tuple[float, float],
    decoder_weight: float,
    synthetic: int,
    **others: Any,
) -> Recipe:
    return replace(
        _TF_VAEGAN,
        epochs=epochs,
        encoder_rate=rate,
        generator_rate=rate,
        critic_rate=rate,
        feedback_rate=feedback_rate,
        critic_weight=critic_weight,
        feedback_strength=strengths[0],
        synthesis_strength=strengths[1],
        decoder_weight=decoder_weight,
        synthetic=synthetic,
        **others,
    )


_PUBLISHED = {
    "cub": _tf_vaegan(300, 1e-4, 1e-5, 10.0, (1.0, 1.0), 0.01, 300),
    "awa2": _tf_vaegan(120, 1e-5, 1e-4, 10.0, (0.01, 0.01), 0.1, 1800, frozen_decoder=True),
    "sun": _tf_vaegan(400, 1e-3, 1e-4, 1.0, (0.1, 0.01), 0.01, 400, classifier_rate=5e-4),
    "flo": _tf_vaegan(500, 1e-4, 1e-5, 10.0, (0.5, 0.5), 0.01, 1200, fakes="prior"),
    "apy": _tf_vaegan(150, 1e-5, 1e-5, 10.0, (0.01, 0.01), 0.1, 1800),
}
_GCM_CF: dict[str, Any] = {
    "gate": "classifier",
    "classifier": "two-stage",
    "conditional_encoder": False,
    "kl_weight": 6.0,
    "kl_ramp_epochs": 80,
    "target_noise": 0.2,
    "contrastive_weight": 1.0,
    "scale": 500.0,
    "negatives": 30,
    "hard_negatives": False,
}
_GCM_CF_ON: dict[str, dict[str, Any]] = {
    "awa2": {"epochs": 160, "kl_ramp_epochs": 40},
    "sun": {"epochs": 200, "kl_weight": 4.0},
    "apy": {
        "kl_ramp_epochs": 40,
        "contrastive_weight": 0.0,
        "target_noise": 0.0,
        "conditional_encoder": True,
    },
}
PRESETS = ("fast", *_PUBLISHED)

_NO_DECODER = {"decoder_weight": 0.0, "feedback": "none", "transform": "none"}
_CLSWGAN = {
    "vae_weight": 0.0,
    "conditional_encoder": False,
    "classification_weight": 0.01,
    "critic_weight": 1.0,
    "feedback": "none",
}
# TF-VAEGAN and its relatives, by how they differ from it.
RELATIVES: dict[str, dict[str, Any]] = {
    "tf-vaegan": {},
    "f-vaegan-d2": _NO_DECODER,
    "f-clswgan": _CLSWGAN | _NO_DECODER,
    "f-clswgan-decoder": _CLSWGAN,
    "feedback-only": {"transform": "none"},
    "transform-only": {"feedback": "none"},
    "critic-feedback": {"feedback": "critic"},
    "two-stage-feedback": {"feedback_schedule": "two-stage"},
}


def recipes_of(method: str, preset: str) -> dict[str, Recipe]:
    """By name. Held-out classes choose among several, and the first is the default."""
    choice("preset", preset, PRESETS)
    if method != "gcm-cf":
        base = _FAST_TF_VAEGAN if preset == "fast" else _PUBLISHED[preset]
        return {preset: replace(base, **RELATIVES[method])}
    if preset == "fast":
        return {"gentle": GENTLE, "free": FREE}
    return {preset: replace(_PUBLISHED[preset], **_GCM_CF | _GCM_CF_ON.get(preset, {}))}
