"""Every setting of an explainer. The names are public: `settings=` and `--set` take them."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pyzsl._core.settings import Changeable


class Variant(NamedTuple):
    sample: bool  # whether the generator reads the sample
    label: bool  # and its class
    reward: bool  # whether the sentence classifier rewards it


VARIANTS = {
    "explanation": Variant(True, True, True),
    "explanation-label": Variant(True, True, False),
    "explanation-dis": Variant(True, False, True),
    "description": Variant(True, False, False),
    "definition": Variant(False, True, False),
}


@dataclass(frozen=True)
class Recipe(Changeable):
    """docs/explanations.md gives each setting's meaning."""

    _LEAST: ClassVar = {"least_steps": 0, "draws": 2, "relevance_weight": 1e-9}
    _MOST: ClassVar = {
        **dict.fromkeys(("hidden_size", "word_size", "classifier_size", "components"), 8192),
        **dict.fromkeys(("dropout", "classifier_dropout"), 0.95),
        "longest": 1000,
        "draws": 1000,
    }

    least_count: int = 5
    most_words: int = 10_000
    longest: int = 40

    embed_classes: bool = False
    components: int = 128
    input_noise: float = 0.3
    attribute_noise: float = 1.0
    word_size: int = 128
    hidden_size: int = 192
    dropout: float = 0.1
    classifier_size: int = 192
    classifier_dropout: float = 0.3

    description_epochs: int = 4
    relevance_epochs: int = 5
    classifier_epochs: int = 4
    reward_epochs: int = 6
    least_steps: int = 200
    most_steps: int | None = 4000
    batch_size: int = 128
    rate: float = 1e-2
    reward_rate: float = 1e-3

    relevance_weight: float = 1.0
    class_weight: float = 70.0
    cider_weight: float = 6.5
    length_penalty: float = 0.5
    draws: int = 4
    mixed_precision: bool | None = None


EPOCHS = ("description_epochs", "relevance_epochs", "classifier_epochs", "reward_epochs")
PRESETS = {
    "fast": Recipe(),
    "cub": Recipe(
        least_count=1,
        longest=20,
        components=1000,
        input_noise=0.0,
        word_size=1000,
        hidden_size=1000,
        dropout=0.0,
        classifier_size=1000,
        classifier_dropout=0.75,
        description_epochs=5,
        relevance_epochs=5,
        classifier_epochs=10,
        most_steps=None,
        rate=1e-3,
        reward_rate=2e-4,
        relevance_weight=20.0,
        class_weight=110.0,
        cider_weight=0.0,
        length_penalty=0.0,
    ),
}


def recipe_of(preset: str, variant: str) -> Recipe:
    if not VARIANTS[variant].reward:
        # On its own, the CIDEr reward ends in one template for all samples.
        return PRESETS[preset].changed({"cider_weight": 0})
    lighter = (preset, variant) == ("cub", "explanation-dis")
    return PRESETS[preset].changed({"class_weight": 80.0} if lighter else {})
