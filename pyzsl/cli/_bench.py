"""`pyzsl bench`."""

import json
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

import typer

from pyzsl.cli._options import DeviceOption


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
            help="cub, hangul, embed, or B,C,H,D: samples, classes, hidden width, features. "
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
    from pyzsl.report import _speed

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
        Console().print(_speed.table(results, environment, search))
    if out is not None:
        with replacing(out / "bench.json") as path:
            path.write_text(document + "\n", encoding="utf-8")
        with replacing(out / "bench.png") as path:
            _speed.plot(results, environment, search).savefig(path, dpi=130)
