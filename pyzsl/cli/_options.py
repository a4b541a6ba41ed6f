"""Options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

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
    Path | None, typer.Option(metavar="FILE", help="The splits file, if not att_splits.mat.")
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
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


class Rule(StrEnum):
    COMBINED = "combined"
    COUNTERFACTUAL = "counterfactual"
    SOFTMAX = "softmax"
    MAX_LOGIT = "max-logit"
    NEAREST_NEIGHBOUR = "nearest-neighbour"
    CGDL = "cgdl"


RuleOption = Annotated[
    Rule | None, typer.Option(case_sensitive=False, help="Open set: what makes a sample unknown.")
]
RejectionOption = Annotated[
    float | None,
    typer.Option(metavar="RATE", help="Open set: the share of known samples to reject, as 0.05."),
]


def refuse(model: str, **given: object) -> None:
    """An option that would have no effect is a mistake."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {model}")
