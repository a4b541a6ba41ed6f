"""The four ways of making a gate: the plan that each gives, and the engine that runs it."""

from typing import Any

import torch
from torch import Tensor, nn

from pyzsl import _checks
from pyzsl.nn import _arguments as arguments
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Engine, Generate
from pyzsl.nn._fused import Fused
from pyzsl.nn._layers import Layers
from pyzsl.nn._plan import Plan, Step
from pyzsl.nn._prototypes import Prototypes
from pyzsl.nn._settings import Settings
from pyzsl.nn._tiled import Tiled
from pyzsl.nn._trace import trace
from pyzsl.nn._two_layer import TwoLayer

# Each value of `Plan.source`, as an error names it. It is saved as its place here.
MADE = {
    "layers": "from layers",
    "generator": "by from_generator",
    "module": "by from_module",
    "prototypes": "by from_prototypes",
}
# How many arguments `refresh` takes for each, and which.
_REFRESHED_WITH = {
    "layers": ((2,), "with its two layers, fc1 and fc2"),
    "generator": ((0,), "without layers"),
    "module": ((1, 2), "with its module, of which it holds only a copy"),
    "prototypes": ((1,), "with a table"),
}
# Latents on which a module is checked again, when none are given.
_EXAMPLES = 8


def plan_of_callable(generate: Generate) -> Plan:
    reason = "from_generator calls a function without reading it, as from_module would"
    return Plan("generator", body=generate, reason=reason)


def plan_of_prototypes(width: int) -> Plan:
    return Plan("prototypes", steps=(Step("load", width, "class"),), latent_shape=(0,))


def plan_of_module(generator: nn.Module, example_z: Tensor, attributes: Tensor) -> Plan:
    if isinstance(example_z, Tensor) and example_z.dim() == 1:
        raise ValueError(
            f"example_z must have a row for each latent, as in [N, Z], not {list(example_z.shape)}"
        )
    return trace(generator, example_z, attributes)


def read_again(
    plan: Plan, catalogue: Catalogue, settings: Settings, given: tuple[Any, ...]
) -> tuple[Layers | Plan, Catalogue]:
    """The generator and the classes of a gate that is refreshed with what is `given`."""
    counts, expected = _REFRESHED_WITH[plan.source]
    if len(given) not in counts:
        raise TypeError(f"a gate made {MADE[plan.source]} is refreshed {expected}")
    rows = catalogue.attributes
    if plan.source == "layers":
        return Layers.of(given[0], given[1], rows, settings.attributes_first), catalogue
    if plan.source == "module":
        assert plan.latent_shape is not None
        random = torch.Generator("cpu").manual_seed(0)
        z = torch.randn(_EXAMPLES, *plan.latent_shape, generator=random, device="cpu")
        # A class may have been removed because the generator cannot take it.
        classes = plan.as_given(rows[catalogue.live()] if any(catalogue.sides) else rows)
        return plan_of_module(given[0], given[1] if given[1:] else z, classes), catalogue
    if plan.source == "prototypes":
        table = arguments.rows("table", given[0], rows.device)
        _checks.sizes("table", len(table), "rows", "the gate", len(rows), "the number of classes")
        catalogue = Catalogue.of(table, catalogue.seen, catalogue.present, catalogue.prior)
        return plan_of_prototypes(table.shape[1]), catalogue
    return plan, catalogue


def engine_of(plan: Plan, catalogue: Catalogue, settings: Settings) -> Engine:
    if plan.source == "prototypes":
        return Prototypes.of(catalogue, settings)
    if settings.metric == "sqeuclidean" and Layers.within(plan) is not None:
        return TwoLayer(plan, catalogue, settings)
    if plan.fused or plan.head is not None:
        return Fused(plan, catalogue, settings)
    if settings.precision == "int8":
        raise ValueError(
            "precision must be 'float32' or 'bfloat16' here: int8 needs a generator that "
            "from_module has read, and that ends in an nn.Linear followed by "
            "just a sigmoid, ReLU, tanh or nothing"
        )
    assert plan.body is not None
    function = plan.body if plan.source == "generator" else plan
    return Tiled.of(function, settings.tile_size, catalogue, settings.precision == "bfloat16")
