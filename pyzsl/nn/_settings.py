"""The numbers and names that a gate holds beside its tensors."""

from collections.abc import Sequence
from math import inf, isnan
from typing import NamedTuple

from pyzsl import _checks
from pyzsl.nn._fitted_margin import FittedMargin
from pyzsl.ops._activations import check_activation
from pyzsl.ops._metrics import METRICS

PRECISIONS = ("float32", "bfloat16", "int8")
# These apply only to gates whose plans have one of these sources.
SOURCES_WITH = {
    "activation": ("layers",),
    "negative_slope": ("layers",),
    "prune": ("layers", "module", "prototypes"),
    "tile_size": ("module", "generator"),
}


class Rule(NamedTuple):
    """How a tuned shortlist follows the sample. See _shortlist.py. Distances are at scale 1."""

    deviations: float
    most_distance: float
    most_spread: float
    most_latent_distance: float  # from the nearest centre
    # The length of the catalogue on which tuning found that the CPU may score in bfloat16, or 0.
    # Later classes may lie too close together for that.
    bfloat16_classes: float = 0

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "Rule | None":
        if numbers[0] == NO_RULE.deviations:
            return None
        rule = cls(*numbers)
        if not 0 <= rule.deviations < inf or any(map(isnan, rule)):
            raise ValueError(f"a tuned shortlist cannot have {rule}")
        return rule


# Stands for a shortlist of fixed size, where a number must.
NO_RULE = Rule(-1, inf, inf, inf)


class Settings(NamedTuple):
    k: int
    scale: float
    margin: float
    precision: str
    memory_budget: float
    activation: str = "sigmoid"
    negative_slope: float = 0.2
    attributes_first: bool = False
    prune: bool = True
    latent_size: int | None = None
    tile_size: int = 1024
    shortlist_size: int = 0
    shortlist_components: int = 0
    shortlist_classes: int = 0  # how many classes there were when its components were fitted
    fitted_margin: FittedMargin | None = None  # which `margin` then follows
    metric: str = "sqeuclidean"
    shortlist_rule: Rule | None = None  # with which the CPU ignores `shortlist_size`

    def checked(self) -> "Settings":
        _checks.choice("precision", self.precision, PRECISIONS)
        _checks.choice("metric", self.metric, METRICS)
        budget = _checks.number("memory_budget", self.memory_budget, 0, inf, "at least 0")
        latents = self.latent_size
        return self._replace(
            k=_checks.k(self.k),
            scale=_checks.scale(self.scale),
            margin=_checks.margin(self.margin),
            memory_budget=budget,
            negative_slope=check_activation(self.activation, self.negative_slope)[1],
            attributes_first=bool(self.attributes_first),
            prune=bool(self.prune),
            latent_size=None
            if latents is None
            else _checks.integer("latent_size", latents, 0, 1 << 31),
            tile_size=_checks.integer("tile_size", self.tile_size, 1, 1 << 31),
        )
