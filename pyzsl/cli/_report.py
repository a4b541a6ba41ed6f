"""`pyzsl report`."""

from pathlib import Path
from typing import Annotated

import typer

from pyzsl.cli._explain import open_pair
from pyzsl.cli._options import (
    BackboneOption,
    DeviceOption,
    ExplainerOption,
    IncludeTrainingOption,
    LabelsOption,
    ModelArgument,
    SplitsOption,
    TestArgument,
    TrainOption,
)


def report(
    model: ModelArgument,
    data: TestArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    splits: SplitsOption = None,
    labels: LabelsOption = None,
    train: TrainOption = None,
    include_training: IncludeTrainingOption = False,
    explainer: ExplainerOption = None,
    baselines: Annotated[
        bool, typer.Option(help="Also score ESZSL and kernel-ridge prototypes.")
    ] = True,
    backbone: BackboneOption = None,
    device: DeviceOption = None,
) -> None:
    """Write one self-contained page on how a zero-shot model does, and why."""
    from pyzsl._io.reading import file_context
    from pyzsl.cli._inputs import Sources, read_parts
    from pyzsl.report._page import write_report

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"{out}: --out is a page, whose name must end in .html")
    loaded, speaker = open_pair(model, explainer, device)
    if loaded is None:
        raise ValueError(f"{model}: a report needs a zero-shot model, and this explainer has none")
    sources = Sources(splits, labels, train, backbone, device)
    parts = read_parts(loaded, model, data, sources, include_training)
    with file_context(data):
        write_report(out, loaded, speaker, *parts, title=f"{model} on {data}", baselines=baselines)
    print(f"Wrote {out}")
