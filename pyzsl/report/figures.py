"""Figures. A report's charts avoid class names, since a figure's font lacks many scripts."""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from pyzsl._io.dataset import made_with
from pyzsl._runtime.files import replacing
from pyzsl.data import Dataset
from pyzsl.metrics.gzsl import Array, Outcome, curve, scores
from pyzsl.openset import OpenSetRecognizer
from pyzsl.zeroshot import GCMCF

if TYPE_CHECKING:
    import pandas as pd

CONFUSIONS = 10
RIGHT, WRONG = "#0072b2", "#d55e00"
COLOURS = [to_hex(colormaps["tab10"](place)) for place in range(10)]
_CURVE_POINTS, _BINS, _COLUMNS = 400, 40, 3
# Counterfactuals on each side of the gate; open-set samples of each kind, and their classes.
_PER_SIDE, _PER_KIND, _CLASSES = 3, 6, 6


def tile(
    axes: Axes, image: Array, caption: str, frame: str | None = None, font: Path | None = None
) -> None:
    """`image` is grey or RGB, in [0, 1]."""
    axes.imshow(image, cmap="gray_r", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(caption, font=font, fontsize=9, labelpad=2, parse_math=False)
    for spine in axes.spines.values():
        spine.set(color=frame or "0.85", linewidth=3 if frame else 0.8)


def save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise ValueError(f"{path}: a figure's name must end in .png, .jpg, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, dpi=110)


def _axes(width: float = 5.2, height: float = 3.8) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _thinned(points: int) -> Array:
    """The places of as many of a curve's points as can be seen."""
    return np.unique(np.linspace(0, points - 1, _CURVE_POINTS).astype(int))


def curve_chart(outcome: Outcome, margin: float) -> Figure:
    (figure, axes), (_, seen, unseen) = _axes(), curve(outcome)
    kept = _thinned(len(seen))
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


def classes_chart(classes: "pd.DataFrame") -> Figure:
    figure, axes = _axes()
    for title, is_seen, colour in [("seen", True, RIGHT), ("unseen", False, WRONG)]:
        if len(own := classes["accuracy"][classes["is_seen"] == is_seen].to_numpy()):
            levels, counts = np.unique(own, return_counts=True)
            edges = 100 * np.append(0, counts.cumsum()) / len(own)
            label = f"{len(own)} {title} classes"
            axes.stairs(levels, edges, baseline=None, color=colour, linewidth=1.8, label=label)
    axes.set(xlabel="Classes, from worst to best, %", ylabel="Accuracy, %")
    axes.set(xlim=(0, 100), ylim=(-2, 102))
    axes.legend(loc="lower right", frameon=False)
    return figure


def confusions_chart(confusions: "pd.DataFrame") -> Figure:
    """A pair goes by its rank if the font lacks one of its letters."""
    pairs = confusions[:CONFUSIONS]
    (figure, axes), font = _axes(), get_font(findfont(FontProperties()))
    labels = []
    for rank, pair in enumerate(zip(pairs["truth"], pairs["label"], strict=True), start=1):
        text = " → ".join(name if len(name) < 26 else f"{name[:24]}…" for name in map(str, pair))
        labels.append(text if all(font.get_char_index(ord(c)) for c in text) else f"pair {rank}")
    axes.barh(range(len(pairs)), pairs["samples"], color=WRONG)
    axes.set_yticks(range(len(pairs)), labels, fontsize=7, parse_math=False)
    axes.set(xlabel="Samples", ylim=(len(pairs) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return figure


def calibration_chart(bins: "pd.DataFrame") -> Figure:
    figure, axes = _axes()
    axes.plot([0, 100], [0, 100], color="0.7", linestyle="--")
    points, sizes = (100 * bins["probability"], bins["accuracy"]), bins["samples"]
    axes.scatter(*points, s=8 + 300 * sizes / sizes.sum(), color=RIGHT, clip_on=False)
    axes.set_title(f"Calibration error {bins['error'].sum():.1f}%", fontsize=10)
    axes.set(xlabel="The label's probability, %", ylabel="Right labels, %")
    axes.set(xlim=(0, 100), ylim=(0, 100))
    return figure


def risk_chart(levels: "pd.DataFrame") -> Figure:
    figure, axes = _axes()
    kept = levels.iloc[_thinned(len(levels))]
    axes.plot(kept["coverage"], kept["risk"], color=RIGHT, clip_on=False)
    axes.set(xlabel="Labels kept, the most probable first, %", ylabel="Wrong among them, %")
    axes.set(xlim=(0, 100), ylim=(0, None))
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


def draw_counterfactuals(
    model: GCMCF, data: Dataset, rows: Array, path: Path, font: Path | None = None
) -> None:
    """A column for each sample in `rows`, a grey image in [0, 1]. `font` writes the names."""
    shape = made_with(data.provenance)["image_shape"]
    names = data.class_names or range(len(data.attributes))
    out = model.gate(data.features[rows])
    classes = np.hstack([out.seen_classes[:, :_PER_SIDE], out.unseen_classes[:, :_PER_SIDE]])
    logits = np.hstack([out.seen_logits[:, :_PER_SIDE], out.unseen_logits[:, :_PER_SIDE]])

    figure = Figure(figsize=(1.05 * len(rows) + 0.6, 9.5), layout="constrained")
    figure.suptitle(
        "Test samples, redrawn as their nearest classes (with logits)\n"
        "The frame marks the gate's label: blue if right, orange if wrong"
    )
    grid = figure.subplots(1 + 2 * _PER_SIDE, len(rows), squeeze=False)
    for i, (row, column) in enumerate(zip(rows, grid.T, strict=True)):
        sample, truth = data.features[row], data.labels[row]
        tile(
            column[0],
            sample.reshape(shape),
            f"{names[truth]}, {'seen' if data.seen[truth] else 'unseen'}",
            font=font,
        )
        verdict = "seen" if out.is_seen[i] else "unseen"
        column[0].set_title(f"gate: {verdict}\n{out.log_odds[i] - model.margin_:+.1f}", fontsize=9)
        images = model.counterfactuals(sample[None], model.classes_[classes[i]])[0]
        for axes, image, label, logit in zip(
            column[1:], images, classes[i], logits[i], strict=True
        ):
            frame = (RIGHT if label == truth else WRONG) if label == out.label[i] else None
            tile(axes, image.reshape(shape), f"{names[label]}  {logit:.1f}", frame, font)
    ranks = [f"{side} {rank + 1}" for side in ("seen", "unseen") for rank in range(_PER_SIDE)]
    for axes, title in zip(grid[:, 0], ["sample", *ranks], strict=True):
        axes.set_ylabel(title)
    save_figure(figure, path)


def plot_openness(curves: Mapping[str, Array], path: Path) -> None:
    """Each rule's rows of [openness, macro-F1]."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Openness, %", ylabel="Macro-F1, %")
    for rule, points in curves.items():
        axes.plot(*points.T, marker="o", label=rule)
    axes.legend()
    save_figure(figure, path)


def draw_open_set(model: OpenSetRecognizer, images: Array, labels: Array, path: Path) -> None:
    """A column for each of some known and unknown images, chosen at random."""
    is_known, rng = np.isin(labels, model.classes_), np.random.default_rng(0)
    sides = (rng.permutation(np.flatnonzero(side))[:_PER_KIND] for side in (is_known, ~is_known))
    rows = np.concatenate(list(sides))
    x, (low, high) = images[rows], (float(images.min()), float(images.max()))
    answers, scores = model.predict(x), model.unknown_score(x) - model.threshold_
    shown = min(_CLASSES, len(model.classes_))

    def picture(image: Array) -> Array:
        image = np.clip((image - low) / (high - low or 1), 0, 1)
        found: Array = image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0]
        return found

    figure = Figure(
        figsize=(max(7, 1.05 * len(rows) + 0.6), 1.2 * shown + 2.4), layout="constrained"
    )
    figure.suptitle(
        "Test samples with their answers and scores (above 0 is unknown): blue if right\n"
        "Below, their nearest counterfactuals, with mean squared errors times 1,000"
    )
    grid = figure.subplots(1 + shown, len(rows), squeeze=False)
    for row, image, answer, score, column in zip(rows, x, answers, scores, grid.T, strict=True):
        right = answer == (labels[row] if is_known[row] else -1)
        truth = f"{labels[row]}, {'known' if is_known[row] else 'unknown'}"
        tile(column[0], picture(image), truth, RIGHT if right else WRONG)
        verdict = f"{'unknown' if answer == -1 else answer}\n{score:+.1f}"
        column[0].set_title(verdict, fontsize=9, parse_math=False)
        redrawn = model.counterfactuals(image[None])[0]
        errors = 1000 * np.square((redrawn - image) / (high - low or 1)).mean((1, 2, 3))
        for axes, place in zip(column[1:], errors.argsort(), strict=False):
            tile(axes, picture(redrawn[place]), f"{model.classes_[place]}: {errors[place]:.0f}")
    save_figure(figure, path)


def plot_history(history: Mapping[str, Array], path: Path) -> None:
    rows = ceil(len(history) / _COLUMNS)
    figure = Figure(figsize=(3.4 * _COLUMNS, 2.4 * rows), layout="constrained")
    for number, (name, values) in enumerate(history.items(), start=1):
        axes = figure.add_subplot(rows, _COLUMNS, number, title=name, xlabel="epoch")
        axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 50 else "")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    save_figure(figure, path)
