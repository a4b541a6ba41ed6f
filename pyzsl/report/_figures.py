"""What the figures share."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyzsl._runtime.files import replacing
from pyzsl.metrics.gzsl import Array

RIGHT, WRONG = "#0072b2", "#d55e00"


def tile(axes: Axes, image: Array, caption: str, frame: str | None = None) -> None:
    """`image` is grey or RGB, in [0, 1]."""
    axes.imshow(image, cmap="gray_r", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(caption, fontsize=9, labelpad=2, parse_math=False)
    for spine in axes.spines.values():
        spine.set(color=frame or "0.85", linewidth=3 if frame else 0.8)


def save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise ValueError(f"{path}: a figure's name must end in .png, .jpg, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, dpi=110)
