"""A picture of samples, their nearest counterfactuals and the gate's decisions."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pyzsl.data import Dataset
from pyzsl.metrics.gzsl import Array
from pyzsl.report._figures import RIGHT, WRONG, save_figure, tile
from pyzsl.zeroshot import GCMCF

_PER_SIDE = 3


def draw_counterfactuals(
    model: GCMCF, data: Dataset, rows: Array, shape: tuple[int, int], path: Path
) -> None:
    """A column for each sample in `rows`, whose features are an image of this shape in [0, 1]."""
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
        )
        verdict = "seen" if out.is_seen[i] else "unseen"
        column[0].set_title(f"gate: {verdict}\n{out.log_odds[i] - model.margin_:+.1f}", fontsize=9)
        images = model.counterfactuals(sample[None], model.classes_[classes[i]])[0]
        for axes, image, label, logit in zip(
            column[1:], images, classes[i], logits[i], strict=True
        ):
            frame = (RIGHT if label == truth else WRONG) if label == out.label[i] else None
            tile(axes, image.reshape(shape), f"{names[label]}  {logit:.1f}", frame)
    ranks = [f"{side} {rank + 1}" for side in ("seen", "unseen") for rank in range(_PER_SIDE)]
    for axes, title in zip(grid[:, 0], ["sample", *ranks], strict=True):
        axes.set_ylabel(title)
    save_figure(figure, path)
