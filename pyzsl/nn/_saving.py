"""A snapshot as a `state_dict`, and as part of a pickle.

Beside the tensors, `_extra_state` is a float64 vector: a version, and then the settings that decide
the answer. Version 1 has six numbers and does not name its version. A `FittedMargin` follows the
settings, if the gate has one.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Generate
from pyzsl.nn._fitted_margin import FittedMargin
from pyzsl.nn._layers import Layers, copy
from pyzsl.nn._settings import Settings
from pyzsl.nn._snapshot import Snapshot
from pyzsl.ops import _checks

EXTRA = "_extra_state"
_VERSION = 2
_FIRST = "k", "scale", "margin", "shortlist_size", "shortlist_components", "shortlist_classes"
_FIELDS: dict[float, tuple[str, ...]] = {
    1: _FIRST,
    2: (*_FIRST, "precision", "activation", "negative_slope", "attributes_first", "latent_size"),
}
_REAL = "scale", "margin", "negative_slope"
# A name is saved as its place here, so new ones go at the end.
_NAMES = {
    "precision": ("float32", "bfloat16", "int8"),
    "activation": ("sigmoid", "identity", "relu"),
}
_CLASSES = "attributes", "seen", "present", "centres"
# The attributes in which a pickle of version 1 has its settings.
_PICKLED_FIRST = {
    name: name for name in ("k", "scale", "margin", "activation", "negative_slope")
} | {
    "_precision": "precision",
    "_budget": "memory_budget",
    "_attributes_first": "attributes_first",
    "_prune": "prune",
    "_latent_size": "latent_size",
    "_shortlist_size": "shortlist_size",
    "_shortlist_rank": "shortlist_components",
    "_shortlist_classes": "shortlist_classes",
}


def tensors_of(snapshot: Snapshot) -> dict[str, Tensor]:
    """Its own tensors, which nobody may write to."""
    catalogue, generator = snapshot.catalogue, snapshot.generator
    columns = catalogue.attributes, catalogue.seen, catalogue.present, snapshot.centres
    layers = generator._asdict() if isinstance(generator, Layers) else {}
    return dict(zip(_CLASSES, columns, strict=True)) | layers


def _function_of(snapshot: Snapshot) -> Generate | None:
    return None if isinstance(snapshot.generator, Layers) else snapshot.generator


def _assembled(
    settings: Settings,
    function: Generate | None,
    tensors: Mapping[str, Tensor],
    device: torch.device,
) -> Snapshot:
    seen, present = (tensors[name].to(device, torch.bool) for name in ("seen", "present"))
    catalogue = Catalogue.of(
        tensors["attributes"].detach().to(device, torch.float32), seen, present
    )
    generator: Layers | Generate | None = function
    if generator is None:
        generator = Layers(*(copy(tensors[name], device) for name in Layers._fields))
    return Snapshot.of(settings, generator, catalogue, copy(tensors["centres"], device))


def on_device(snapshot: Snapshot, device: torch.device) -> Snapshot:
    tensors = tensors_of(snapshot)
    if snapshot.device.type == "meta":  # `to_empty` gives a gate with no class present
        tensors = {name: torch.zeros_like(t, device=device) for name, t in tensors.items()}
        tensors["centres"] = tensors["centres"][:0]
    return _assembled(snapshot.settings, _function_of(snapshot), tensors, device)


def _encoded(settings: Settings) -> Tensor:
    values = settings._asdict()
    values |= {name: names.index(values[name]) for name, names in _NAMES.items()}
    numbers = [-1 if values[name] is None else values[name] for name in _FIELDS[_VERSION]]
    numbers += settings.fitted_margin.numbers() if settings.fitted_margin else []
    return torch.tensor([_VERSION, *numbers], dtype=torch.float64, device="cpu")


def _decoded(extra: Tensor) -> tuple[int, dict[str, Any]]:
    """The version, and the settings that it holds."""
    _checks.tensor(EXTRA, extra, "N")
    version, *numbers = [1.0, *extra.tolist()] if len(extra) <= len(_FIRST) else extra.tolist()
    if version not in _FIELDS:
        raise ValueError(
            f"{EXTRA} is of version {version:g}, and this pyzsl reads up to {_VERSION}"
        )
    count = len(_FIELDS[version])
    if len(numbers) < count:
        raise ValueError(f"{EXTRA} has {len(numbers)} settings, not {count}")
    values: dict[str, Any] = {"fitted_margin": FittedMargin.from_numbers(numbers[count:])}
    for name, number in zip(_FIELDS[version], numbers[:count], strict=True):
        if name in _REAL:
            values[name] = number
        elif name == "latent_size" and number == -1:
            values[name] = None
        elif number.is_integer() and 0 <= number < (
            len(_NAMES[name]) if name in _NAMES else 1 << 53
        ):
            values[name] = _NAMES[name][int(number)] if name in _NAMES else int(number)
        else:
            raise ValueError(f"{EXTRA} holds {number:g}, which is no valid {name}")
    return int(version), values


def state_of(snapshot: Snapshot) -> dict[str, Tensor]:
    """Copies, without their spare room."""
    tensors = {name: tensor.clone() for name, tensor in tensors_of(snapshot).items()}
    return tensors | {EXTRA: _encoded(snapshot.settings)}


def _check_shapes(own: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """The saved gate may have had other classes, and a shortlist or none."""
    for name in own:
        if not isinstance(state[name], Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(state[name]).__name__}")
    classes = state["attributes"].shape[:1]
    shapes = {name: tensor.shape for name, tensor in own.items()}
    shapes |= {
        "attributes": classes + shapes["attributes"][1:],
        "seen": classes,
        "present": classes,
    }
    shapes["centres"] = state["centres"].shape or torch.Size([0])
    for name, shape in shapes.items():
        if state[name].shape != shape:
            raise ValueError(
                f"size mismatch for {name}: the gate takes {list(shape)}, "
                f"not {list(state[name].shape)}"
            )


def loaded(snapshot: Snapshot, state: Mapping[str, Any], assign: bool) -> Snapshot:
    """With `assign` the result is on the state's device, and otherwise on the snapshot's."""
    _check_shapes(tensors_of(snapshot), state)
    version, values = _decoded(state[EXTRA])
    settings, classes = snapshot.settings._replace(**values), len(state["seen"])
    if len(state["centres"]):
        _checks.integer("the shortlist's size", settings.shortlist_size, 2, _checks.MAX_K)
        _checks.integer("the shortlist's components", settings.shortlist_components, 1, 1024)
        _checks.integer("the shortlist's classes", settings.shortlist_classes, 0, classes)
        if not (state["centres"].is_meta or state["centres"].isfinite().all()):
            raise ValueError("centres must be finite, but holds NaN or infinity")
    device = state["seen"].device if assign else snapshot.device
    made = _assembled(settings, _function_of(snapshot), state, device)
    # Version 1 could be saved with a class that is not finite, and must open so that it can go.
    return made if version == 1 else made.checked()


def pickled(snapshot: Snapshot) -> dict[str, Any]:
    """Plain data, which names none of the gate's inner classes."""
    settings = snapshot.settings._asdict()
    fitted = settings.pop("fitted_margin")
    return {
        "settings": settings,
        "fitted_margin": fitted.numbers() if fitted else [],
        "generate": _function_of(snapshot),
        "tensors": {name: tensor.clone() for name, tensor in tensors_of(snapshot).items()},
    }


def unpickled(saved: Mapping[str, Any]) -> Snapshot:
    tensors, fitted = saved["tensors"], FittedMargin.from_numbers(saved.get("fitted_margin", []))
    settings = Settings(**saved["settings"], fitted_margin=fitted)
    return _assembled(settings, saved["generate"], tensors, tensors["seen"].device)


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled module of version 1, which had buffers and attributes, with those as `pickled`."""
    state, buffers = dict(state), dict(state["_buffers"])
    settings = {new: state.pop(old) for old, new in _PICKLED_FIRST.items() if old in state}
    function = None
    if (tiling := state.pop("_tiling")) is not None:
        function, settings["tile_size"] = tiling
    tensors = {name: buffers.pop(name) for name in (*_CLASSES, *Layers._fields) if name in buffers}
    for name in ("_catalogue", "_engine", "_index", "_origin"):
        del state[name]
    saved = {"settings": settings, "generate": function, "tensors": tensors}
    return state | {"_buffers": buffers, "_snapshot": saved}
