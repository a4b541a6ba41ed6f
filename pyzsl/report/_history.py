"""A training run's losses, as a table or a figure."""

import csv
from collections.abc import Mapping
from itertools import count
from math import ceil
from pathlib import Path
from typing import TextIO

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pyzsl.metrics.gzsl import Array
from pyzsl.report._figures import save_figure

_COLUMNS = 3


def write_history(history: Mapping[str, Array], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["epoch", *history])
    writer.writerows(zip(count(1), *(values.tolist() for values in history.values())))


def plot_history(history: Mapping[str, Array], path: Path) -> None:
    rows = ceil(len(history) / _COLUMNS)
    figure = Figure(figsize=(3.4 * _COLUMNS, 2.4 * rows), layout="constrained")
    for number, (name, values) in enumerate(history.items(), start=1):
        axes = figure.add_subplot(rows, _COLUMNS, number, title=name, xlabel="epoch")
        axes.plot(range(1, len(values) + 1), values, marker="." if len(values) < 50 else "")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    save_figure(figure, path)
