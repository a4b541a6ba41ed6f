"""Every setting of an explainer. Their names are public, and docs/explanations.md explains each."""

from dataclasses import dataclass
from typing import NamedTuple

from pyzsl._core import Settings, bounded


class Variant(NamedTuple):
    sample: bool  # whether the generator reads the sample
    label: bool  # and its class
    reward: bool  # whether the sentence classifier rewards it
    guided: bool = False  # whether a listener and a grounder guide the search for its sentences


VARIANTS = {
    "grounded": Variant(True, True, True, True),
    "explanation": Variant(True, True, True),
    "explanation-label": Variant(True, True, False),
    "explanation-dis": Variant(True, False, True),
    "description": Variant(True, False, False),
    "definition": Variant(False, True, False),
}


@dataclass(frozen=True)
class Text(Settings):
    least_count: int = 5
    most_words: int = 10_000
    longest: int = bounded(40, most=1000)


@dataclass(frozen=True)
class Networks(Settings):
    embed_classes: bool = False
    components: int = bounded(128, most=8192)
    input_noise: float = 0.3
    attribute_noise: float = 1.0
    word_size: int = bounded(128, most=8192)
    hidden_size: int = bounded(192, most=8192)
    dropout: float = bounded(0.1, most=0.95)
    classifier_size: int = bounded(192, most=8192)
    classifier_dropout: float = bounded(0.3, most=0.95)


@dataclass(frozen=True)
class Schedule(Settings):
    description_epochs: int = 4
    relevance_epochs: int = 5
    classifier_epochs: int = 4
    reward_epochs: int = 6
    listener_epochs: int = 8
    grounding_epochs: int = 30
    least_steps: int = bounded(200, least=0)
    most_steps: int | None = 4000
    batch_size: int = 128
    rate: float = 1e-2
    reward_rate: float = 1e-3
    mixed_precision: bool | None = None


@dataclass(frozen=True)
class LossOptions(Settings):
    relevance_weight: float = bounded(1.0, least=1e-9)
    class_weight: float = 70.0
    cider_weight: float = 0.0
    length_penalty: float = 0.5
    draws: int = bounded(4, least=2, most=1000)


@dataclass(frozen=True)
class Search(Settings):
    search_width: int = bounded(16, most=256)
    listener_weight: float = bounded(17.0, most=100)
    phrase_weight: float = bounded(17.0, most=100)
    grounding_weight: float = bounded(10.0, most=100)
    word_bonus: float = bounded(1.5, most=100)


@dataclass(frozen=True)
class Config(Settings):
    text: Text = Text()
    networks: Networks = Networks()
    schedule: Schedule = Schedule()
    losses: LossOptions = LossOptions()
    search: Search = Search()


EPOCHS = [name for name in Schedule().flat() if name.endswith("_epochs")]
PRESETS = {
    "fast": Config(),
    "cub": Config(
        Text(least_count=1, longest=20),
        Networks(
            components=1000,
            input_noise=0.0,
            word_size=1000,
            hidden_size=1000,
            dropout=0.0,
            classifier_size=1000,
            classifier_dropout=0.75,
        ),
        Schedule(
            description_epochs=5, classifier_epochs=10, most_steps=None, rate=1e-3, reward_rate=2e-4
        ),
        LossOptions(relevance_weight=20.0, class_weight=110.0, length_penalty=0.0),
    ),
}


def config_of(preset: str, variant: str) -> Config:
    if VARIANTS[variant].guided and preset == "fast":  # the search does a reward's work
        return PRESETS[preset].changed({"class_weight": 0})
    lighter = (preset, variant) == ("cub", "explanation-dis")
    return PRESETS[preset].changed({"class_weight": 80.0} if lighter else {})
