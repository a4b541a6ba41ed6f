"""What the figures share."""

from pathlib import Path

from matplotlib.figure import Figure

from pyzsl._files import replacing


def save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".svg", ".pdf"):
        raise ValueError(f"{path}: a figure's name must end in .png, .jpg, .svg or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, dpi=110)
