"""The gate's search modes as a table, and as a plot of speed against agreement."""

import re

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pyzsl._bench.modes import BASELINE, FAISS, SHORTLIST, TUNED, Modes, Row
from pyzsl._bench.tasks import BATCH
from pyzsl.report._cells import OURS, RIVAL, cell, milliseconds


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


def table(modes: Modes) -> RenderableType:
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


def draw(axes: Axes, modes: Modes) -> None:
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
