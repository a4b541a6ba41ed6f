"""Benchmark results as a table and as a plot."""

from collections.abc import Mapping, Sequence
from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pyzsl._bench import Result

_OURS, _RIVAL, _OTHER = "#0072b2", "#e69f00", "#b8b8b8"


def _machine(environment: Mapping[str, object]) -> str:
    hardware = "{gpu}" if environment["gpu"] else "{cpu}, {instruction_set}, threads: {threads}"
    return ("pyzsl {pyzsl}, torch {torch}, " + hardware).format_map(environment)


def _cell(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:#.3g}"


def _mebibytes(count: int | None) -> str:
    if count is None:
        return "-"
    # Linux updates its count of resident pages in batches, so finer figures would be noise.
    return f"{count / 2**20:,.0f}" if count >= 2**20 else "<1"


def _case_table(result: Result) -> Table:
    sizes = ", ".join(f"{letter} {size}" for letter, size in result.case.sizes.items())
    title = f"{result.case.name} ({sizes})"
    grid = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    grid.add_column("", min_width=17)
    for heading in ("ms", "spread", "speed-up", "GFLOP/s", "of mm", "MiB"):
        grid.add_column(heading, justify="right", min_width=5)
    for name, timing in result.timings.items():
        grid.add_row(
            f"{name} *" if name == result.rival else name,
            _milliseconds(timing.seconds),
            _cell(timing.spread if len(timing.rounds) > 1 else None, "{:.0%}"),
            _cell(result.speedup(name), "{:.2f}x"),
            _cell(result.gflops(name), "{:,.1f}"),
            _cell(result.share_of_mm(name), "{:.0%}"),
            _mebibytes(timing.peak_bytes),
            style="bold" if name == "pyzsl" else None,
        )
    return grid


def table(results: Sequence[Result], environment: Mapping[str, object]) -> RenderableType:
    parts: list[RenderableType] = [Text(_machine(environment) + "\n")]
    for result in results:
        parts.append(_case_table(result))
        for why in dict.fromkeys(result.skipped.values()):
            names = ", ".join(name for name, reason in result.skipped.items() if reason == why)
            parts.append(Text(f"  {names} skipped: {why}\n"))
    key = (
        "ms: the median round. spread: slowest minus fastest, over the median.\n"
        "speed-up: over the rival (*). MiB: peak memory beyond the inputs."
    )
    return Group(*parts, Text(key, style="dim"))


def _draw(axes: Axes, result: Result) -> None:
    timings = {name: timing for name, timing in result.timings.items() if name != "mm"}
    colours = {"pyzsl": _OURS, result.rival: _RIVAL}
    for row, (name, timing) in enumerate(timings.items()):
        slowest = 1e3 * max(timing.rounds)
        axes.barh(row, 1e3 * timing.seconds, color=colours.get(name, _OTHER))
        axes.hlines(row, 1e3 * min(timing.rounds), slowest, color="black", linewidth=1)
        note = f"  {_cell(result.speedup(name), '{:.2f}x')}, {_mebibytes(timing.peak_bytes)} MiB"
        axes.text(slowest, row, note, va="center", fontsize=8)
    if share := result.share_of_mm("pyzsl"):
        at_mm_rate = 1e3 * result.timings["pyzsl"].seconds * share
        axes.axvline(at_mm_rate, color="dimgrey", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(timings)), list(timings))
    axes.invert_yaxis()
    # Room for the notes.
    axes.set_xlim(0, 1.6 * axes.get_xlim()[1])
    axes.set_xlabel("ms a call")
    axes.set_title(result.case.name, fontsize=10, loc="left", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: Sequence[Result], environment: Mapping[str, object]) -> Figure:
    columns = min(2, len(results))
    rows = ceil(len(results) / columns)
    figure = Figure(figsize=(max(7.0, 5.5 * columns), 0.8 + 2.3 * rows), layout="constrained")
    for index, result in enumerate(results):
        _draw(figure.add_subplot(rows, columns, index + 1), result)
    figure.suptitle(_machine(environment), fontsize=10)
    figure.supxlabel(
        "Median and range, speed-up over the rival (orange) and peak extra memory. "
        "Dotted: at torch.mm's rate.",
        fontsize=8,
    )
    return figure
