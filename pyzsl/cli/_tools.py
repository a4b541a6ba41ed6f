"""The commands that are the same for every kind of model, or need none."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

import typer

import pyzsl
from pyzsl.cli._options import DecimalOption, DeviceOption, JsonOption, ModelArgument

_FILE, _CACHE = "dataset.npz", "cache"


def _make_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"cannot write to {folder}: {cause}") from error


def bench(
    full: Annotated[
        bool, typer.Option("--full", help="Time the search and the kernels. It takes minutes.")
    ] = False,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="SHAPE",
            help="cub, hangul, embed, or B,C,hidden,D: samples, classes, hidden width, features. "
            "Repeatable.",
        ),
    ] = None,
    op: Annotated[
        list[str] | None,
        typer.Option("--op", metavar="OP", help="distance, loss, gate or topk. Repeatable."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            "--dtype",
            metavar="DTYPE",
            help="float32 or bfloat16. Repeatable. By default distance runs in both, and the "
            "rest in float32.",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed turns for each contender.")] = 3,
    no_compile: Annotated[
        bool, typer.Option("--no-compile", help="Leave out torch.compile, which is slow to start.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object instead of the table.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write bench.json and bench.png here.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Time the gate's search, or the kernels, against plain PyTorch on this machine.

    With no options it takes under a minute, and shows each search mode's speed and agreement on a
    generator that it trains. FAISS is a second rival, if it is installed.

    --shape, --op and --dtype time the kernels instead, and --full times both. The kernels' default
    is distance on the three named shapes, loss and gate on embed, and topk on 256 x 100,000
    logits. --op alone runs on all three shapes. On a GPU the named shapes have larger batches,
    which fill it.
    """
    from rich.console import Console

    from pyzsl._bench import measure, modes, plan, tasks
    from pyzsl._bench.environment import describe
    from pyzsl._runtime.device import resolve
    from pyzsl._runtime.files import replacing
    from pyzsl._runtime.progress import track
    from pyzsl.report import speed

    place = resolve(device)
    chosen = bool(shape or op or dtype)
    cases = plan(shape or (), op or (), dtype or (), place) if full or chosen else []
    if out is not None:
        _make_writable(out)
    search = None
    if full or not chosen:
        with Console(stderr=True).status("Timing the search", refresh_per_second=2):
            search = modes.measure_modes(tasks.composed().to(place), rounds=rounds)
    results = [
        measure(case, rounds=rounds, with_compile=not no_compile)
        for case in track(cases, "Timing the kernels", show=bool(cases))
    ]
    environment = describe(place)
    report = {
        "environment": environment,
        "search": search and search.as_json(),
        "cases": [result.as_json() for result in results],
    }
    document = json.dumps(report, indent=2)
    if as_json:
        print(document)
    else:
        Console().print(speed.table(results, environment, search))
    if out is not None:
        with replacing(out / "bench.json") as path:
            path.write_text(document + "\n", encoding="utf-8")
        with replacing(out / "bench.png") as path:
            speed.plot(results, environment, search).savefig(path, dpi=130)


def extract(
    images: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="A folder with a folder of photos per class.")
    ],
    attributes: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A CSV, TSV or XLSX table with a row for each class."),
    ],
    out: Annotated[Path, typer.Option(metavar="DATA", help="The folder to write the dataset in.")],
    test: Annotated[
        Path | None, typer.Option(metavar="IMAGES", help="Test photos, laid out likewise.")
    ] = None,
    backbone: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="On the Hugging Face hub, or a folder. By default, DINOv2."
        ),
    ] = None,
    text_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Likewise, for descriptions of classes.")
    ] = None,
    pixels: Annotated[
        int | None,
        typer.Option(
            min=8,
            max=1024,
            metavar="SIDE",
            help="Keep the photos as images of this size, for a model that learns its features.",
        ),
    ] = None,
    decimal: DecimalOption = None,
    device: DeviceOption = None,
) -> None:
    """Make a dataset from photos. After an interruption, the same command goes on."""
    import numpy as np

    from pyzsl._io.arrays import keys_of
    from pyzsl._io.attributes import Encoding
    from pyzsl._io.dataset import made_with
    from pyzsl._io.leaks import warn_of_leaks
    from pyzsl._io.reading import files_in, some

    if pixels and backbone:
        raise ValueError("--pixels runs no backbone; to tune one, train with --set backbone=NAME")
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out}: is a file, and --out is a folder")
    for file in files_in(out, ".npz", ".mat") if out.exists() else []:
        if file.name != _FILE or "provenance" not in keys_of(file):
            raise FileExistsError(f"{file}: is another dataset; choose another folder")
    if any(out.resolve().is_relative_to(path.resolve()) for path in (images, test) if path):
        raise ValueError(f"{out}: lies among the photos, and would count as a class")
    data = pyzsl.extract(
        images,
        attributes,
        test=test,
        backbone=backbone,
        text_model=text_model,
        pixels=pixels,
        cache=out / _CACHE,
        decimal=decimal,
        device=device,
        progress=True,
    )
    _make_writable(out)
    data.save(out / _FILE)
    warn_of_leaks(out, data)
    print(
        f"Attribute columns: {Encoding.from_json(made_with(data.provenance)['encoding']).summary()}"
    )
    if not data.seen.all():
        print(f"Unseen classes: {some(np.array(data.class_names)[~data.seen].tolist())}")
    print(f"Wrote {data} to {out}")


def info(as_json: JsonOption = False) -> None:
    """Show the versions, the CPU and the back ends."""
    from pyzsl._bench.environment import describe
    from pyzsl.report.tables import facts_table, show

    if as_json:
        print(json.dumps(describe(), indent=2))
    else:
        show(facts_table(describe()))


def history(
    model: ModelArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Plot it, in place of printing it.")
    ] = None,
) -> None:
    """Print the losses of each training epoch as CSV, or plot them."""
    from pyzsl.report.figures import plot_history
    from pyzsl.report.tables import write_history

    losses = pyzsl.load(model, device="cpu").history_
    if not losses:
        raise ValueError(f"{model}: was saved without a history")
    if out is None:
        write_history(losses, sys.stdout)
    else:
        plot_history(losses, out)
        print(f"Wrote {out}")
