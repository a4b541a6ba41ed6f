"""`pyzsl train --config`: the options with which a saved run was trained."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import typer

import pyzsl
from pyzsl._runtime.warn import warn
from pyzsl.cli import _options as common
from pyzsl.cli import _zeroshot

Values = dict[str, Any]
# The entries of a configuration that are options of the command, with their types.
_OPTIONS = {"seed": int, "preset": str, "epochs": int, "variant": str, "rule": str}
_OPTIONS |= {"false_rejection": float}
_TYPES = _OPTIONS | {"method": str, "settings": dict, "changed_by": list}


def _read(path: Path) -> Values:
    """A model's `config_`, with more if it comes from a model or from a result's protocol."""
    from pyzsl._core import storage
    from pyzsl._io.reading import file_context

    found: Any
    if path.name == "config.json" and path.with_name(storage.MODEL_FILE).exists():
        path = path.parent
    if path.suffix.lower() != ".json":
        model = pyzsl.load(path, device="cpu")
        provenance = model.state_.provenance
        more = {name: provenance.details.get(name) for name in ("transductive", "changed_by")}
        found = model.config_ | more | {"method": provenance.method}
    else:
        with file_context(path):
            found = json.loads(path.read_bytes())
            found = found.get("protocol", found) if isinstance(found, dict) else None
            if not (isinstance(found, dict) and "seed" in found):
                raise ValueError("is no model's config_, and no result of evaluate or compare")
            for name, kind in _TYPES.items():
                if found.get(name) is not None and not isinstance(found[name], kind):
                    raise ValueError(f"its {name} must be a {kind.__name__}, not {found[name]!r}")
    return {name: value for name, value in found.items() if value is not None}


def _method(config: Values, otherwise: str) -> str:
    """A `config_` names none if its class has just one."""
    guess = "explainer" if "variant" in config else "open-set" if "rule" in config else otherwise
    return str(config.get("method", guess))


def _settings(config: Values, method: str, given: Values) -> Values:
    saved = config.get("settings", {}) | {n: config[n] for n in ("k", "latent_size") if n in config}
    if method not in _zeroshot.KIND.methods:
        return dict(saved | given)
    from pyzsl.zeroshot import implied

    if "recipe" in saved and given.get("recipe", saved["recipe"]) != saved["recipe"]:
        raise ValueError("--config holds every setting of its recipe, so another has no effect")
    return dict(saved | implied(given))


def configured(
    path: Path, context: typer.Context, method: str, options: Values, methods: Collection[str]
) -> tuple[str, Values]:
    """The method and the options, where those that were not given come from the file."""

    def is_given(name: str) -> bool:
        source = context.get_parameter_source(name)
        return source is not None and source.name != "DEFAULT"

    config, asked = _read(path), method
    if (method := _method(config, method)) not in methods:
        raise ValueError(f"{path}: is of the method {method!r}, which there is not")
    if is_given("method") and asked != method:
        raise ValueError(f"{path}: is of the method {method}, and --method is {asked}")
    for name in filter(is_given, ("preset", "epochs")):
        raise ValueError(f"--config holds every setting, so --{name} has no effect; use --set")
    if config.get("transductive") and not (options["transductive"] or options["unlabeled"]):
        raise ValueError(f"{path}: was trained transductively; give --transductive or --unlabeled")
    if changes := config.get("changed_by"):
        warn(f"{path}: training does not repeat the later {', '.join(map(str, changes))}")
    saved = {name: config[name] for name in _OPTIONS if name in config and not is_given(name)}
    settings = _settings(config, method, common.settings_of(options["changes"]))
    if method in _zeroshot.KIND.methods and "epochs" in settings:
        saved.pop("epochs", None)
    pairs = [
        f"{n}={own if isinstance(own, str) else json.dumps(own)}" for n, own in settings.items()
    ]
    return method, options | saved | {"changes": pairs}
