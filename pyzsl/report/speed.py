"""Benchmark results as a table and as a plot."""

import re
from collections.abc import Mapping, Sequence
from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pyzsl._bench import Result
from pyzsl._bench.modes import BASELINE, FAISS, SHORTLIST, TUNED, Modes, Row
from pyzsl._bench.tasks import BATCH

OURS, RIVAL, OTHER = "#0072b2", "#e69f00", "#b8b8b8"


def cell(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:#.3g}"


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


def _batch_table(rows: list[Row]) -> Table:
    title = "search, one sample" if rows[0].batch == 1 else f"search, batch {rows[0].batch}"
    grid = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    grid.collapse_padding = True
    grid.add_column("", no_wrap=True)
    for heading in ("ms", "speed-up", "agreement", "samples"):
        grid.add_column(heading, justify="right", min_width=5)
    grid.add_column("")
    for row in rows:
        grid.add_row(
            row.name,
            milliseconds(row.seconds),
            cell(row.speedup, "{:,.1f}x"),
            cell(row.agreement, "{:.2%}"),
            cell(row.samples or None, "{:,}"),
            row.setting,
            style="bold" if row.name == TUNED else None,
        )
    return grid


def _modes_table(modes: Modes) -> RenderableType:
    sizes = dict.fromkeys(row.batch for row in modes.rows)
    grids = (_batch_table([row for row in modes.rows if row.batch == size]) for size in sizes)
    usual, slow = map(milliseconds, modes.latency.values())
    notes = [
        f"tune chose {modes.tuning}.",
        f"One sample then takes {usual} ms at the 50th percentile, and {slow} at the 99th.",
        *(
            f"With pruning, {precision} takes {ratio:.0%} of the dense time."
            for precision, ratio in modes.pruning.items()
        ),
        *(f"{name} skipped: {reason}" for name, reason in modes.skipped.items()),
    ]
    key = (
        f"speed-up: over {BASELINE} at the same batch size. agreement: with the exact labels, on "
        "samples that no fitting or tuning has seen. FAISS finds so many nearest prototypes, and "
        "PyTorch scores them.\n"
    )
    return Group(Text(modes.task + "\n"), *grids, *map(Text, notes), Text(key, style="dim"))


def _draw_modes(axes: Axes, modes: Modes) -> None:
    points = {
        row.name: (row.speedup, 100 * agreement)
        for row in modes.rows
        if row.batch == BATCH and row.speedup is not None
        if (agreement := 1 if row.name == "exact" else row.agreement) is not None
    }
    series = [  # each pattern's group is written beside the point
        ("every class", "(exact|bfloat16|int8)", "s", OURS),
        ("shortlists, by size", SHORTLIST + r"(\d+)", "o-", OURS),
        (TUNED, TUNED + "()", "*", "#d55e00"),
        ("FAISS and float32 PyTorch, by size", FAISS + r"(\d+), float32", "^--", RIVAL),
        ("FAISS and bfloat16 PyTorch", FAISS + r"(\d+), bfloat16", "v:", RIVAL),
    ]
    for label, pattern, style, colour in series:
        own = {found[1]: points[name] for name in points if (found := re.fullmatch(pattern, name))}
        if own:
            size = 12 if label == TUNED else 5
            axes.plot(*zip(*own.values(), strict=True), style, color=colour, label=label, ms=size)
        # The last series has the sizes of the one before, and lies beside it.
        named = [] if label == series[-1][0] else sorted(own, key=own.__getitem__)
        for place, text in enumerate(named):
            offset = 0, (6, -12, -22)[place] if style == "s" else 6
            axes.annotate(text, own[text], offset, textcoords="offset points", ha="center", size=8)
    axes.set(xscale="log", xlabel=f"Speed-up over {BASELINE}, batch {BATCH}", ylabel="Agreement, %")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    if points:
        span = max(1, 100 - min(point[1] for point in points.values()))
        axes.set_ylim(100 - 1.1 * span, 100 + 0.1 * span)
        axes.legend(fontsize=8)


def table(
    results: Sequence[Result], environment: Mapping[str, object], modes: Modes | None = None
) -> RenderableType:
    parts: list[RenderableType] = [Text(_machine(environment) + "\n")]
    if modes is not None:
        parts.append(_modes_table(modes))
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


def plot(
    results: Sequence[Result], environment: Mapping[str, object], modes: Modes | None = None
) -> Figure:
    """A panel for each result, below one for the search modes."""
    columns, top = 1 + (len(results) > 1), 0 if modes is None else 1
    heights = [3.3] * top + [2.3] * ceil(len(results) / columns)
    figure = Figure(figsize=(max(7.0, 5.5 * columns), 0.8 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    if modes is not None:
        _draw_modes(figure.add_subplot(grid[0, :]), modes)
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
