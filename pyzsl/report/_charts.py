"""A report's charts. Class names stay out of them, since a figure's font lacks many scripts."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from pyzsl.metrics.gzsl import Array, Outcome, curve, scores
from pyzsl.report._figures import RIGHT, WRONG

COLOURS = [to_hex(colormaps["tab10"](place)) for place in range(10)]
_CURVE_POINTS, _BINS = 400, 40


def _axes(width: float = 5.2, height: float = 3.8) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curve_chart(outcome: Outcome, margin: float) -> Figure:
    (figure, axes), (seen, unseen) = _axes(), curve(outcome)
    kept = np.unique(np.linspace(0, len(seen) - 1, _CURVE_POINTS).astype(int))
    axes.plot(100 * unseen[kept], 100 * seen[kept], color=RIGHT, clip_on=False)
    at = scores(outcome, margin)
    label = f"chosen margin {margin:.3g}: H {at['harmonic']:.1f}"
    axes.plot(at["unseen"] or 0, at["seen"] or 0, "o", color=WRONG, label=label, clip_on=False)
    axes.set(xlabel="Unseen accuracy, %", ylabel="Seen accuracy, %", xlim=(0, 100), ylim=(0, 100))
    axes.legend(loc="lower left", frameon=False)
    return figure


def gate_chart(outcome: Outcome, margin: float) -> Figure | None:
    """None if one side has no classes, and so never wins."""
    finite = np.isfinite(outcome.log_odds)
    if not finite.any():
        return None
    figure, axes = _axes()
    low, high = np.percentile(outcome.log_odds[finite], [0.5, 99.5])
    edges = np.histogram_bin_edges([min(low, margin), max(high, margin)], _BINS)
    for title, side, colour in [
        ("seen", outcome.is_seen, RIGHT),
        ("unseen", ~outcome.is_seen, WRONG),
    ]:
        if len(values := outcome.log_odds[finite & side].clip(edges[0], edges[-1])):
            shares = 100 * np.histogram(values, edges)[0] / len(values)
            axes.stairs(
                shares, edges, fill=True, alpha=0.55, color=colour, label=f"{title} classes"
            )
    axes.axvline(margin, color="0.2", linestyle="--", label="margin")
    axes.set(xlabel="The gate's log-odds of seen", ylabel="Share of that side's samples, %")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def map_chart(real: Sequence[Array], generated: Sequence[Array]) -> Figure:
    """Each class's points, on the two directions in which the classes' means vary most."""
    means = np.array([own.mean(0) for own in (*real, *generated) if len(own)])
    centre, plane = means.mean(0), np.zeros((2, means.shape[1]))
    leading = np.linalg.svd(means - centre, full_matrices=False)[2][:2]
    plane[: len(leading)] = leading
    figure, axes = _axes(7, 5)
    for number, (own, drawn, colour) in enumerate(zip(real, generated, COLOURS, strict=False), 1):
        dots, crosses = (plane @ (points - centre).T for points in (own, drawn))
        axes.scatter(dots[0], dots[1], s=18, color=colour, alpha=0.7, linewidths=0)
        axes.scatter(crosses[0], crosses[1], s=22, color=colour, marker="x", linewidths=0.9)
        box = {"boxstyle": "circle", "facecolor": "white", "edgecolor": colour, "alpha": 0.85}
        axes.annotate(str(number), tuple(crosses.mean(1)), ha="center", va="center", bbox=box)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    return figure
