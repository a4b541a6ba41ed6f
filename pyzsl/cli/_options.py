"""What the commands share: their common options, and what a kind of model gives them."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

if TYPE_CHECKING:
    from pyzsl._io.tables import TableOptions


class Kind(NamedTuple):
    """A module of this package that defines `KIND` adds a kind of model to three commands.

    The annotated parameters of its functions are their options, and any other option is refused.
    """

    title: str  # for messages
    methods: tuple[str, ...]  # that `--method` takes, and that its saved models have
    train: Callable[..., Any]  # gets the method; returns the model, if this process is to save it
    evaluate: Callable[..., None]  # these two get the model
    predict: Callable[..., None]
    summarise: Callable[[Any], None] = lambda model: None  # prints, once the model is saved


DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="cpu, cuda, cuda:1 and so on. By default, a GPU if there is one.",
    ),
]
DataArgument = Annotated[
    Path, typer.Argument(metavar="DATA", help="A dataset: its file or its folder.")
]
TestArgument = Annotated[
    Path,
    typer.Argument(
        metavar="DATA", help="A dataset, labelled features, or a folder of photos per class."
    ),
]
InputArgument = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT", help="Photos, or features: .npy, .npz, .mat, CSV or a dataset."
    ),
]
ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A folder that `train` wrote.")
]
SplitsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Another split: from `pyzsl split`, or a .mat.")
]
LabelsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The labels, if the features' file has none.")
]
TrainOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DATA", help="The model's training set, if it has moved. Baselines need it."
    ),
]
IncludeTrainingOption = Annotated[
    bool,
    typer.Option("--include-training", help="Also score samples that the model was trained on."),
]
BackboneOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For photos: the model's backbone, if it has moved."),
]
ExplainerOption = Annotated[
    Path | None,
    typer.Option(metavar="MODEL", help="An explainer, to add a sentence to each label."),
]
SeedOption = Annotated[
    int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Fixes the result.")
]
EpochsOption = Annotated[
    int | None,
    typer.Option(
        min=1, max=10**6, metavar="N", help="Of each training run, in place of the default."
    ),
]
ModelOutOption = Annotated[
    Path, typer.Option(metavar="MODEL", help="The folder to save the model in.")
]
TableOutOption = Annotated[Path, typer.Option(metavar="FILE.csv", help="The table to write.")]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in MODEL.")]
AttributesOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="An attribute table, if DATA is features alone.")
]
PresetOption = Annotated[
    Literal["fast", "cub", "awa2", "sun", "flo", "apy"],
    typer.Option(case_sensitive=False, help="Ours, or a dataset's published settings."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Changes a setting; may be repeated."),
]
BaselinesOption = Annotated[
    bool, typer.Option(help="Also score simple rivals, the other rules or people's captions.")
]
DecimalOption = Annotated[Literal[".", ","] | None, typer.Option(help="The tables' decimal mark.")]
RejectionOption = Annotated[
    float | None,
    typer.Option(
        metavar="RATE",
        help="Answer -1 for a sample of no class, and for this share of the others, as 0.05.",
    ),
]
MarginOption = Annotated[
    float | None,
    typer.Option(metavar="NUMBER", help="In place of the model's. A larger one calls more unseen."),
]
Table = Annotated["TableOptions", "from `reads_tables`"]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def refuse(model: str, **given: object) -> None:
    """An option that would have no effect is a mistake."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {model}")


def settings_of(pairs: list[str] | None, option: str = "--set") -> dict[str, Any]:
    """A value is JSON, or else a word. A backbone's name or path is taken as it is."""
    settings = {}
    for pair in pairs or []:
        name, equals, text = (part.strip() for part in pair.partition("="))
        name = name.lower()
        if not equals:
            raise ValueError(f"{option} takes NAME=VALUE, not {pair!r}")
        try:
            value = text if name == "backbone" else json.loads(text.lower())
        except ValueError:
            value = text.lower()
        settings[name.replace("-", "_")] = value
    return settings


@contextmanager
def as_mistakes() -> Iterator[None]:
    """On the command line, a value of a wrong type is a plain mistake."""
    try:
        yield
    except TypeError as error:
        raise ValueError(error) from None


def check_settings(model: Any) -> None:
    """Before any file is read."""
    with as_mistakes():
        model.configs()


def refuse_torchrun(what: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError(f"{what} trains in one process; run it without torchrun")


def _table_options(
    header: Annotated[
        bool | None,
        typer.Option(help="Whether a table of features starts with its columns' names."),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,C:F", help="A table's features: names or 0-based numbers, and ranges."
        ),
    ] = None,
    decimal: DecimalOption = None,
) -> "TableOptions":
    from pyzsl._io.tables import TableOptions

    return TableOptions(
        header, None if columns is None else [*map(str.strip, columns.split(","))], decimal
    )


def set_options(command: Callable[..., Any], options: Iterable[Parameter]) -> None:
    """typer reads a command's options from its signature."""
    parameters = [own.replace(kind=Parameter.KEYWORD_ONLY) for own in options]
    vars(command)["__signature__"] = Signature(parameters)
    command.__annotations__ = {own.name: own.annotation for own in parameters}


def reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of a table, which it gets as one: `table`."""
    options = signature(_table_options).parameters

    @wraps(command)
    def bundling(**given: Any) -> None:
        command(table=_table_options(*map(given.pop, options)), **given)

    own = [p for p in signature(command).parameters.values() if p.name != "table"]
    set_options(bundling, [*own, *options.values()])
    return bundling
