"""A snapshot as a `state_dict`, and as part of a pickle.

Beside the tensors, `_extra_state` is a float64 vector: a version, and then the settings that decide
the answer. Version 1 has six numbers and does not name its version. A `FittedMargin` follows the
settings, if the gate has one. The plan of a module is JSON in the bytes of `plan`, and its tensors
are named `plan.*`. A shortlist's index is named `shortlist.*`, and is made again if it is left out.
"""

import json
import pickle
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl.nn import _arguments as arguments
from pyzsl.nn import _index_format as index_format
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._copied import Copied
from pyzsl.nn._fitted_margin import FittedMargin
from pyzsl.nn._layers import Layers, copy
from pyzsl.nn._plan import Plan
from pyzsl.nn._plan_format import flattened, unflattened
from pyzsl.nn._settings import NO_RULE, Rule, Settings
from pyzsl.nn._snapshot import Snapshot
from pyzsl.nn._sources import MADE, plan_of_callable, plan_of_prototypes

EXTRA, _PLAN = "_extra_state", "plan"
_VERSION = 3
_FIRST = "k", "scale", "margin", "shortlist_size", "shortlist_components", "shortlist_classes"
_SECOND = *_FIRST, "precision", "activation", "negative_slope", "attributes_first", "latent_size"
_FIELDS: dict[float, tuple[str, ...]] = {
    1: _FIRST,
    2: _SECOND,
    3: (*_SECOND, "metric", "source", *Rule._fields),
}
_REAL = "scale", "margin", "negative_slope", *Rule._fields
# A name is saved as its place here, so new ones go at the end.
_NAMES = {
    "precision": ("float32", "bfloat16", "int8"),
    "activation": ("sigmoid", "identity", "relu", "tanh"),
    "metric": ("sqeuclidean", "cosine", "dot"),
    "source": tuple(MADE),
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
    """Its own tensors, which nobody may write to. An empty `prior` stands for none."""
    catalogue, generator = snapshot.catalogue, snapshot.generator
    columns = catalogue.attributes, catalogue.seen, catalogue.present, snapshot.centres
    prior = snapshot.centres.new_empty(0) if catalogue.prior is None else catalogue.prior
    tensors = dict(zip(_CLASSES, columns, strict=True)) | {"prior": prior}
    if isinstance(generator, Layers):
        return tensors | generator._asdict()
    if generator.source != "module":
        return tensors
    description, own = flattened(generator)
    text = torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)
    return tensors | {_PLAN: text} | {f"{_PLAN}.{name}": t for name, t in own.items()}


def _with_index(snapshot: Snapshot) -> dict[str, Tensor]:
    return tensors_of(snapshot) | index_format.tensors_of(snapshot.cache.kept, snapshot.catalogue)


def _in_plan(name: str) -> bool:
    return name.partition(".")[0] == _PLAN


def names_wanted(snapshot: Snapshot, state: Mapping[str, Any]) -> list[str]:
    """The keys that a whole `state` for this gate has, as far as it tells."""
    names = [*tensors_of(snapshot), EXTRA, *(name for name in index_format.NAMES if name in state)]
    if _PLAN in names and _PLAN in state:  # a saved plan may have other tensors
        names = [name for name in names if not _in_plan(name)] + list(filter(_in_plan, state))
    extra = state.get(EXTRA)
    older = isinstance(extra, Tensor) and extra.dim() == 1 and _split(extra)[0] < 3
    if older and "prior" not in state:
        names.remove("prior")
    return names


def _code_of(snapshot: Snapshot) -> Any:
    """What the gate calls, if that is no data: a function, or a module that cannot be read."""
    plan = snapshot.plan
    return plan.body if plan.source == "generator" or isinstance(plan.body, Copied) else None


def _generator(
    source: str, code: Any, tensors: Mapping[str, Tensor], device: torch.device
) -> Layers | Plan:
    if source == "layers":
        return Layers(*(copy(tensors[name], device) for name in Layers._fields))
    if source == "generator":
        return plan_of_callable(code)
    if source == "prototypes":
        return plan_of_prototypes(tensors["attributes"].shape[1])
    _checks.tensor(_PLAN, tensors[_PLAN], "N", (torch.uint8,))
    description, prefix = json.loads(tensors[_PLAN].numpy(force=True).tobytes()), f"{_PLAN}."
    own = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    return unflattened(description, own, device, code)


def _assembled(
    settings: Settings, source: str, code: Any, tensors: Mapping[str, Tensor], device: torch.device
) -> Snapshot:
    seen, present = (tensors[name].to(device, torch.bool) for name in ("seen", "present"))
    prior = tensors.get("prior")
    prior = None if prior is None or prior.numel() == 0 else arguments.prior(prior, seen)
    attributes = tensors["attributes"].detach().to(device, torch.float32)
    generator, centres = _generator(source, code, tensors, device), copy(tensors["centres"], device)
    layers = generator if isinstance(generator, Layers) else Layers.within(generator)
    unread = layers.unread_attributes() if layers else ()
    catalogue = Catalogue.of(attributes, seen, present, prior, unread)
    index = index_format.index_of(tensors, catalogue, centres, settings.metric)
    return Snapshot.of(settings, generator, catalogue, centres, index)


def on_device(snapshot: Snapshot, device: torch.device) -> Snapshot:
    tensors = _with_index(snapshot)
    if snapshot.device.type == "meta":  # `to_empty` gives a gate with no class present
        tensors |= {n: torch.zeros_like(t, device=device) for n, t in tensors.items() if t.is_meta}
        tensors["centres"] = tensors["centres"][:0]
    return _assembled(snapshot.settings, snapshot.plan.source, _code_of(snapshot), tensors, device)


def _encoded(snapshot: Snapshot) -> Tensor:
    settings = snapshot.settings
    values = settings._asdict() | {"source": snapshot.plan.source}
    values |= (settings.shortlist_rule or NO_RULE)._asdict()
    values |= {name: names.index(values[name]) for name, names in _NAMES.items()}
    numbers = [-1 if values[name] is None else values[name] for name in _FIELDS[_VERSION]]
    numbers += settings.fitted_margin.numbers() if settings.fitted_margin else []
    return torch.tensor([_VERSION, *numbers], dtype=torch.float64, device="cpu")


def _split(extra: Tensor) -> list[float]:
    """The version, and then the numbers."""
    return [1.0, *extra.tolist()] if len(extra) <= len(_FIRST) else extra.tolist()


def _decoded(extra: Tensor) -> tuple[int, dict[str, Any]]:
    """The version, and the settings that it holds."""
    _checks.tensor(EXTRA, extra, "N")
    version, *numbers = _split(extra)
    if version not in _FIELDS:
        raise ValueError(
            f"{EXTRA} is of version {version:g}, and this pyzsl reads up to {_VERSION}"
        )
    count = len(_FIELDS[version])
    if len(numbers) < count:
        raise ValueError(f"{EXTRA} has {len(numbers)} settings, not {count}")
    fitted = FittedMargin.from_numbers(numbers[count:])
    values: dict[str, Any] = {"fitted_margin": fitted, "metric": "sqeuclidean"}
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
    rule = [values.pop(name, none) for name, none in NO_RULE._asdict().items()]
    return int(version), values | {"shortlist_rule": Rule.from_numbers(rule)}


def state_of(snapshot: Snapshot) -> dict[str, Tensor]:
    """Copies, without their spare room."""
    tensors = {name: tensor.clone() for name, tensor in _with_index(snapshot).items()}
    return tensors | {EXTRA: _encoded(snapshot)}


def _check_shapes(snapshot: Snapshot, state: Mapping[str, Any]) -> None:
    """The saved gate may have had other classes and priors, another plan, and a shortlist."""
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    own = {n: t for n, t in tensors_of(snapshot).items() if n != "prior" and not _in_plan(n)}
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


def check_source(snapshot: Snapshot, state: Mapping[str, Any]) -> None:
    """Refuses the state, or the part of one, of a gate that was made in another way."""
    own = source = snapshot.plan.source
    if any(name in state for name in Layers._fields):
        source = "layers"
    elif EXTRA in state:
        # Before version 3 there was one other way, and a part may have left the layers out.
        source = _decoded(state[EXTRA])[1].get("source", own if own == "layers" else "generator")
    if source != own:
        raise ValueError(f"it is of a gate made {MADE[source]}, and this one was made {MADE[own]}")


def loaded(snapshot: Snapshot, state: Mapping[str, Any], assign: bool) -> Snapshot:
    """With `assign` the result is on the state's device, and otherwise on the snapshot's."""
    _check_shapes(snapshot, state)
    version, values = _decoded(state[EXTRA])
    values.pop("source", None)
    settings, classes = snapshot.settings._replace(**values), len(state["seen"])
    if len(state["centres"]):
        _checks.integer("the shortlist's size", settings.shortlist_size, 2, _checks.MAX_K)
        _checks.integer("the shortlist's components", settings.shortlist_components, 1, 1024)
        _checks.integer("the shortlist's classes", settings.shortlist_classes, 0, classes)
        if not (state["centres"].is_meta or state["centres"].isfinite().all()):
            raise ValueError("centres must be finite, but holds NaN or infinity")
    device = state["seen"].device if assign else snapshot.device
    made = _assembled(settings, snapshot.plan.source, _code_of(snapshot), state, device)
    # Version 1 could be saved with a class that is not finite, and must open so that it can go.
    return made if version == 1 else made.checked()


def pickled(snapshot: Snapshot) -> dict[str, Any]:
    """Plain data, which names none of the gate's inner classes."""
    settings = snapshot.settings._asdict()
    fitted, rule = settings.pop("fitted_margin"), settings.pop("shortlist_rule")
    tensors = {name: tensor.clone() for name, tensor in _with_index(snapshot).items()}
    return {
        "settings": settings,
        "fitted_margin": fitted.numbers() if fitted else [],
        "shortlist_rule": list(rule or NO_RULE),
        "source": snapshot.plan.source,
        "generate": _code_of(snapshot),
        # A new process is handed a tensor's shared memory, and these copies are freed before that.
        "tensors": tensors if get_spawning_popen() is None else pickle.dumps(tensors),
    }


def unpickled(saved: Mapping[str, Any]) -> Snapshot:
    tensors, fitted = saved["tensors"], FittedMargin.from_numbers(saved.get("fitted_margin", []))
    tensors = pickle.loads(tensors) if isinstance(tensors, bytes) else tensors
    rule = Rule.from_numbers(saved.get("shortlist_rule", NO_RULE))
    settings = Settings(**saved["settings"], fitted_margin=fitted, shortlist_rule=rule)
    source = saved.get("source", "layers" if saved["generate"] is None else "generator")
    return _assembled(settings, source, saved["generate"], tensors, tensors["seen"].device)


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
