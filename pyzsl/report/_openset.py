"""The figures of open-set recognition."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pyzsl.metrics.gzsl import Array
from pyzsl.openset import OpenSetRecognizer
from pyzsl.report._figures import RIGHT, WRONG, save_figure, tile

_PER_SIDE, _CLASSES = 6, 6


def plot_openness(curves: Mapping[str, Array], path: Path) -> None:
    """Each rule's rows of [openness, macro-F1]."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Openness, %", ylabel="Macro-F1, %")
    for rule, curve in curves.items():
        axes.plot(*curve.T, marker="o", label=rule)
    axes.legend()
    save_figure(figure, path)


def draw_counterfactuals(
    model: OpenSetRecognizer, images: Array, labels: Array, path: Path
) -> None:
    """A column for each of some known and unknown images, chosen at random."""
    is_known, rng = np.isin(labels, model.classes_), np.random.default_rng(0)
    sides = (rng.permutation(np.flatnonzero(side))[:_PER_SIDE] for side in (is_known, ~is_known))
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
