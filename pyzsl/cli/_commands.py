"""`pyzsl train`, `evaluate` and `predict`, which hand their options on to a kind of model."""

import sys
from collections.abc import Callable
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from pkgutil import iter_modules
from typing import Annotated, Any, Literal, get_origin

import typer

import pyzsl
from pyzsl.cli import _options as common
from pyzsl.cli._config import configured

Command = Callable[..., Any]
Values = dict[str, Any]  # of options, by name


def _find_kinds() -> dict[str, common.Kind]:
    """By method. In reverse, so that the zero-shot models' options lead in `--help`."""
    names = sorted({m.name for m in iter_modules([str(Path(__file__).parent)])} - {"_commands"})
    modules = (import_module(f"{__package__}.{name}") for name in reversed(names))
    kinds = (module.KIND for module in modules if hasattr(module, "KIND"))
    return {method: kind for kind in kinds for method in kind.methods}


_KINDS = _find_kinds()


def _options_of(function: Command) -> dict[str, Parameter]:
    parameters = signature(function).parameters.items()
    return {name: own for name, own in parameters if get_origin(own.annotation) is Annotated}


def _with_every_kinds_options(command: Command) -> Command:
    options = {"context": signature(command).parameters["context"]} | _options_of(command)
    for kind in _KINDS.values():
        options |= _options_of(getattr(kind, command.__name__))
    common.set_options(command, options.values())
    return common.reads_tables(command)


def _options_for(
    function: Command, title: str, context: typer.Context, own: Values, given: Values
) -> Values:
    """Those that it takes. One that neither it nor the command's `own` code reads is a mistake."""
    taken = _options_of(function)
    for option in context.command.params:
        name = str(option.name)
        is_given = given.get(name) not in (option.default, None, [])
        if is_given and name not in taken:
            flags = option.secondary_opts if option.default is True else option.opts
            raise ValueError(f"{flags[0]} does not apply to {title}")
    return {name: value for name, value in (own | given).items() if name in taken}


@_with_every_kinds_options
def train(
    context: typer.Context,
    data: common.DataArgument,
    out: common.ModelOutOption,
    method: Annotated[
        Literal[*_KINDS],  # type: ignore[valid-type]
        typer.Option(case_sensitive=False, help="The model to train."),
    ] = "gcm-cf",
    resume: common.ResumeOption = False,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Train as a model, or a result's JSON, was trained. Other options change that.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Train a model on a dataset's training samples.

    Under `torchrun -m pyzsl train`, the processes share each batch and the first saves the model.
    """
    from pyzsl._core import Checkpoint, storage

    if resume and (out / storage.MODEL_FILE).exists() and not (out / Checkpoint.FILE).exists():
        raise ValueError(f"{out}: holds a finished model and nothing to resume")
    if config is not None:
        method, options = configured(config, context, method, options, _KINDS)
    function, own = _KINDS[method].train, {"data": data, "out": out, "resume": resume}
    options = _options_for(function, f"--method {method}", context, own, options)
    try:
        model = function(method, **options)
    except KeyboardInterrupt:
        print("pyzsl: interrupted; the same command with --resume goes on", file=sys.stderr)
        raise
    if model is not None:
        model.save(out)
        (out / Checkpoint.FILE).unlink(missing_ok=True)
        _KINDS[method].summarise(model)
        print(f"Saved the model in {out}")


def _on_model(name: str, context: typer.Context, options: Values, **own: Any) -> None:
    model = pyzsl.load(**own)
    kind = _KINDS[model.state_.provenance.method]
    function = getattr(kind, name)
    function(model, **_options_for(function, kind.title, context, own, options))


@_with_every_kinds_options
def evaluate(
    context: typer.Context,
    folder: common.ModelArgument,
    backbone: common.BackboneOption = None,
    device: common.DeviceOption = None,
    **options: Any,
) -> None:
    """Score a model on test samples, in percent. Without any, show its held-out scores."""
    _on_model("evaluate", context, options, folder=folder, device=device, backbone=backbone)


@_with_every_kinds_options
def predict(
    context: typer.Context,
    folder: common.ModelArgument,
    backbone: common.BackboneOption = None,
    device: common.DeviceOption = None,
    **options: Any,
) -> None:
    """Label samples, and write a row for each."""
    _on_model("predict", context, options, folder=folder, device=device, backbone=backbone)
