"""Draws the README's counterfactuals, for some of the random samples that the demo pictures.

pyzsl demo --out DEMO
python bench/readme_picture.py DEMO docs/counterfactuals.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import pyzsl
from pyzsl._io.glyphs import GLYPH_SHAPE
from pyzsl.report.figures import RIGHT, WRONG, tile

PER_SIDE = 4
ROWS = "test\nsample", "nearest seen\nredrawing", "nearest unseen\nredrawing"


def draw(model, data):
    rng, is_seen = np.random.default_rng(0), data.seen[data.test_labels]
    rows = [
        rng.choice(data.test[side], 6, replace=False)[:PER_SIDE] for side in (is_seen, ~is_seen)
    ]
    figure = Figure(figsize=(7.7, 4.5), layout="constrained")
    figure.suptitle("The frame marks the answer: blue if right, orange if wrong", fontsize=11)
    grid = figure.subplots(len(ROWS), 2 * PER_SIDE)
    for row, (top, *below) in zip(np.concatenate(rows), grid.T, strict=True):
        x, truth = data.features[[row]], data.labels[row]
        side = "seen" if data.seen[truth] else "unseen"
        tile(top, x.reshape(GLYPH_SHAPE), f"{data.class_names[truth]}, {side}")
        out = model.gate(x)
        for axes, label in zip(
            below, (out.seen_classes[0, 0], out.unseen_classes[0, 0]), strict=True
        ):
            image = model.counterfactuals(x, model.classes_[[label]]).reshape(GLYPH_SHAPE)
            frame = (RIGHT if label == truth else WRONG) if label == out.label[0] else None
            tile(axes, image, f"as {data.class_names[label]}", frame)
    for axes in grid.flat:
        axes.xaxis.labelpad = 6  # or a frame would hide the accents
    for axes, title in zip(grid[:, 0], ROWS, strict=True):
        axes.set_ylabel(title)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    parser.add_argument("out", type=Path)
    a = parser.parse_args()
    draw(pyzsl.load(a.demo / "model"), pyzsl.load_dataset(a.demo)).savefig(a.out, dpi=100)
    # A palette makes the file several times smaller.
    Image.open(a.out).convert("RGB").quantize(64).save(a.out, optimize=True)
