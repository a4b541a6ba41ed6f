"""The methods, as settings: our fast ones, and those of the authors' code."""

from typing import Any

from pyzsl._checks import choice
from pyzsl.zeroshot._config import (
    Config,
    Inference,
    LossOptions,
    Networks,
    Optimizer,
    Schedule,
    Weights,
)

# Features of a pretrained network have had most nuisance removed, and few classes are there to
# learn from: the generator does best when it stays near the prototypes.
GENTLE = Config(
    weights=Weights(vae_weight=1.0, contrastive_weight=300.0),
    schedule=Schedule(least_steps=100, most_steps=2000),
)
# In pixels, style changes how a class looks. The latent models it, so it is not whitened away.
FREE = Config(
    networks=Networks(space="components", compositional=True),
    weights=Weights(vae_weight=1.0, contrastive_weight=100.0),
    losses=LossOptions(kl_weight=0.25, scale=12.8, negatives=32),
    schedule=Schedule(epochs=30, least_steps=400, most_steps=5000),
    optimizer=Optimizer(encoder_rate=5e-3, generator_rate=5e-3, weight_decay=0.1),
)
RECIPES = {"gentle": GENTLE, "free": FREE}
_FAST_TF_VAEGAN = Config(
    networks=Networks(feedback="decoder"),
    weights=Weights(vae_weight=1.0, critic_weight=1.0, decoder_weight=1.0, unlabeled_weight=10.0),
    schedule=Schedule(least_steps=100, most_steps=1000),
    optimizer=Optimizer(generator_rate=4e-4, beta1=0.5),
    inference=Inference(
        gate="joint", classifier="joint", k=1, least_samples=3000, transform="both"
    ),
)
_TF_VAEGAN_ON_CUB = Config(
    networks=Networks(
        space="min-max",
        hidden_size=4096,
        latent_size=None,
        conditional_encoder=True,
        noise=0.0,
        feedback="decoder",
    ),
    weights=Weights(vae_weight=1.0, critic_weight=10.0, decoder_weight=0.01, unlabeled_weight=None),
    losses=LossOptions(penalty_weight=10.0, adaptive_penalty=True, weighted_l1=True),
    schedule=Schedule(epochs=300, batch_size=64, critic_steps=5),
    optimizer=Optimizer(
        encoder_rate=1e-4,
        generator_rate=1e-4,
        critic_rate=1e-4,
        decoder_rate=1e-4,
        feedback_rate=1e-5,
        beta1=0.5,
        one_cycle=False,
    ),
    inference=Inference(
        gate="joint",
        classifier="joint",
        k=1,
        transform="both",
        classifier_epochs=25,
        classifier_steps=0,
    ),
    calibrated=False,
)

Changes = dict[str, Any]

# What changes for the feature encoder "backbone", whose weights are good from the start.
FINE_TUNING: Changes = {
    "feature_epochs": 3,
    "feature_least_steps": 0,
    "feature_batch_size": 16,
    "feature_rate": 2e-5,
}


def _rates(rate: float) -> Changes:
    return {"encoder_rate": rate, "generator_rate": rate, "critic_rate": rate}


_APY: Changes = {
    **_rates(1e-5),
    "epochs": 150,
    "feedback_strength": 0.01,
    "synthesis_strength": 0.01,
    "decoder_weight": 0.1,
    "synthetic": 1800,
}
# TF-VAEGAN's published settings, by how they differ from those on CUB.
_DATASETS: dict[str, Changes] = {
    "cub": {},
    "awa2": _APY | {"epochs": 120, "feedback_rate": 1e-4, "frozen_decoder": True},
    "sun": {
        **_rates(1e-3),
        "epochs": 400,
        "feedback_rate": 1e-4,
        "critic_weight": 1.0,
        "feedback_strength": 0.1,
        "synthesis_strength": 0.01,
        "synthetic": 400,
        "classifier_rate": 5e-4,
    },
    "flo": {
        "epochs": 500,
        "feedback_strength": 0.5,
        "synthesis_strength": 0.5,
        "synthetic": 1200,
        "fakes": "prior",
    },
    "apy": _APY,
}
PRESETS = ("fast", *_DATASETS)

# GCM-CF as published, by how it differs from TF-VAEGAN, and then by dataset.
_GCM_CF: Changes = {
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
_GCM_CF_ON: dict[str, Changes] = {
    "awa2": {"epochs": 160, "kl_ramp_epochs": 40},
    "sun": {"epochs": 200, "kl_weight": 4.0},
    "apy": {
        "kl_ramp_epochs": 40,
        "contrastive_weight": 0.0,
        "target_noise": 0.0,
        "conditional_encoder": True,
    },
}

_NO_DECODER: Changes = {"decoder_weight": 0.0, "feedback": "none", "transform": "none"}
_CLSWGAN: Changes = {
    "vae_weight": 0.0,
    "conditional_encoder": False,
    "classification_weight": 0.01,
    "critic_weight": 1.0,
    "feedback": "none",
}
# TF-VAEGAN and its relatives, by how they differ from it.
RELATIVES: dict[str, Changes] = {
    "tf-vaegan": {},
    "f-vaegan-d2": _NO_DECODER,
    "f-clswgan": _CLSWGAN | _NO_DECODER,
    "f-clswgan-decoder": _CLSWGAN,
    "feedback-only": {"transform": "none"},
    "transform-only": {"feedback": "none"},
    "critic-feedback": {"feedback": "critic"},
    "two-stage-feedback": {"feedback_schedule": "two-stage"},
}


def configs_of(method: str, preset: str) -> dict[str, Config]:
    """By name. Held-out classes choose among several, and the first is the default."""
    choice("preset", preset, PRESETS)
    if (method, preset) == ("gcm-cf", "fast"):
        return dict(RECIPES)
    base = _FAST_TF_VAEGAN if preset == "fast" else _TF_VAEGAN_ON_CUB.changed(_DATASETS[preset])
    changes = _GCM_CF | _GCM_CF_ON.get(preset, {}) if method == "gcm-cf" else RELATIVES[method]
    return {preset: base.changed(changes)}


def implied(changes: Changes) -> Changes:
    """A user's changes, with those that follow from them."""
    if changes.keys() & {"backbone", "tuned_blocks"}:
        changes = {"feature_encoder": "backbone"} | changes
    if "epochs" in changes:
        limits = {"least_steps": 0, "most_steps": None, "epochs": changes["epochs"]}
        changes = limits | {f"feature_{name}": own for name, own in limits.items()} | changes
    if changes.get("feature_encoder") == "backbone":
        changes = FINE_TUNING | changes
    if changes.keys() & {"gate", "classifier"}:
        changes = {"fallback": False} | changes
    if changes.get("space") == "min-max":
        changes = {"noise": 0.0} | changes
    return changes


def changed_configs(method: str, preset: str, changes: Changes) -> dict[str, Config]:
    """Those that `fit` chooses among."""
    configs: dict[str, Config] = {}
    for name, config in configs_of(method, preset).items():
        changed = config.changed(implied(changes)).check()
        if changed.pins.recipe in ("auto", name) and changed not in configs.values():
            configs[name] = changed
    if not configs:
        raise ValueError("recipe applies to GCM-CF with the preset fast; the others have just one")
    return configs
