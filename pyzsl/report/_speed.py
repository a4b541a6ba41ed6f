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
from pyzsl._bench.modes import Modes
from pyzsl.report import _modes
from pyzsl.report._cells import OTHER, OURS, RIVAL, cell, milliseconds


def _machine(environment: Mapping[str, object]) -> str:
    hardware = "{gpu}" if environment["gpu"] else "{cpu}, {instruction_set}, threads: {threads}"
    return ("pyzsl {pyzsl}, torch {torch}, " + hardware).format_map(environment)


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
            milliseconds(timing.seconds),
            cell(timing.spread if len(timing.rounds) > 1 else None, "{:.0%}"),
            cell(result.speedup(name), "{:.2f}x"),
            cell(result.gflops(name), "{:,.1f}"),
            cell(result.share_of_mm(name), "{:.0%}"),
            _mebibytes(timing.peak_bytes),
            style="bold" if name == "pyzsl" else None,
        )
    return grid


def table(
    results: Sequence[Result], environment: Mapping[str, object], modes: Modes | None = None
) -> RenderableType:
    parts: list[RenderableType] = [Text(_machine(environment) + "\n")]
    if modes is not None:
        parts.append(_modes.table(modes))
    for result in results:
        parts.append(_case_table(result))
        for why in dict.fromkeys(result.skipped.values()):
            names = ", ".join(name for name, reason in result.skipped.items() if reason == why)
            parts.append(Text(f"  {names} skipped: {why}\n"))
    key = (
        "ms: the median round. spread: slowest minus fastest, over the median.\n"
        "speed-up: over the rival (*). MiB: peak memory beyond the inputs."
    )
    return Group(*parts, Text(key, style="dim")) if results else Group(*parts)


def _draw(axes: Axes, result: Result) -> None:
    timings = {name: timing for name, timing in result.timings.items() if name != "mm"}
    colours = {"pyzsl": OURS, result.rival: RIVAL}
    for row, (name, timing) in enumerate(timings.items()):
        slowest = 1e3 * max(timing.rounds)
        axes.barh(row, 1e3 * timing.seconds, color=colours.get(name, OTHER))
        axes.hlines(row, 1e3 * min(timing.rounds), slowest, color="black", linewidth=1)
        note = f"  {cell(result.speedup(name), '{:.2f}x')}, {_mebibytes(timing.peak_bytes)} MiB"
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


def plot(
    results: Sequence[Result], environment: Mapping[str, object], modes: Modes | None = None
) -> Figure:
    """A panel for each result, below one for the search modes."""
    columns, top = 1 + (len(results) > 1), 0 if modes is None else 1
    heights = [3.3] * top + [2.3] * ceil(len(results) / columns)
    figure = Figure(figsize=(max(7.0, 5.5 * columns), 0.8 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    if modes is not None:
        _modes.draw(figure.add_subplot(grid[0, :]), modes)
    for index, result in enumerate(results):
        _draw(figure.add_subplot(grid[top * columns + index]), result)
    figure.suptitle(_machine(environment), fontsize=10)
    if results:
        figure.supxlabel(
            "Median and range, speed-up over the rival (orange) and peak extra memory. "
            "Dotted: at torch.mm's rate.",
            fontsize=8,
        )
    return figure
