"""A comparison for people: as plain text, Markdown and LaTeX."""

from collections.abc import Mapping, Sequence
from math import nan

import pandas as pd

from pyzsl._compare.folder import Record
from pyzsl.report.tables import SCORE_TITLES, settings_text
from pyzsl.zeroshot import Config

# Tables of finished cells, each after its caption.
Parts = list[tuple[str, pd.DataFrame]]
_PAIRED = ("zsl_top1", "harmonic", "ausuc", "held_out_ausuc")
_MARKDOWN = str.maketrans({mark: f"\\{mark}" for mark in "\\|*<[`"})
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\^{}", "±": r"$\pm$"}
)


def _common_choices(identity: Mapping[str, object], records: Sequence[Record]) -> Record:
    """What `fit` chose, as far as it is the same in all runs that have it."""
    given = {*identity, *(name for record in records for name in record["varied"])}
    found = {}
    for name in Config().pins.flat():
        values = {record["protocol"]["settings"][name] for record in records} - {None, "auto"}
        if len(values) == 1 and name not in given:
            found[name] = values.pop()
    return found


def caption(
    identity: Mapping[str, object], records: Sequence[Record], example: Record, seeds: Sequence[int]
) -> str:
    """`example` is a run that has scores."""
    apart = "digest of the data", "transductive", "protocol", "pyzsl version"
    given = settings_text({name: own for name, own in identity.items() if name not in apart})
    scored = "held-out training classes" if example.get("held_out") else "test samples"
    over = "mean and standard deviation over the seeds" if len(seeds) > 1 else "the seed"
    sentences = [
        f"Percent on {scored}: {over} {', '.join(map(str, seeds))}",
        f"Split {example['protocol']['split']}, pyzsl {identity['pyzsl version']}, {given}",
    ]
    if left_out := example.get("left_out"):
        sentences.append(f"Left out: {left_out} test samples that are also training samples")
    if chosen := _common_choices(identity, records):
        sentences.append(f"Set once, from the training set alone: {settings_text(chosen)}")
    return ". ".join(sentences) + "."


def _cell(mean: float, spread: float = nan, sign: str = "") -> str:
    if pd.isna(mean):
        return "-"
    return f"{mean:{sign}z.1f}" + ("" if pd.isna(spread) else f" ± {spread:.1f}")


def _scores(summary: pd.DataFrame, caption: str) -> tuple[str, pd.DataFrame]:
    """What all rows have in common goes into the caption."""
    cells = pd.DataFrame({"Row": summary.index})
    for name, title in SCORE_TITLES.items():
        if name in summary and summary[name].notna().any():
            cells[title] = [*map(_cell, summary[name], summary[f"{name}_std"])]
    if summary["diverged"].any():
        cells["Diverged runs"] = [*map(str, summary["diverged"])]
    protocol = {
        "Training": ["transductive" if own else "inductive" for own in summary["transductive"]],
        "Scored samples used for": [*summary["test_samples_used_for"]],
    }
    for title, values in protocol.items():
        if len({*values}) > 1:
            cells[title] = values
        else:
            caption += f" {title}: {values[0]}."
    return caption, cells


def _gaps(differences: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    rows: dict[str, dict[str, str]] = {}
    for own in differences[differences["score"].isin(_PAIRED)].to_dict("records"):
        cells = rows.setdefault(own["row"], {"Row": own["row"], "Against": own["against"]})
        reach = own["high"] - own["difference"]
        cells[SCORE_TITLES[own["score"]]] = _cell(own["difference"], reach, "+")
    return "Differences, paired by seed, with 95% intervals.", pd.DataFrame(
        [*rows.values()]
    ).fillna("-")


def parts(summary: pd.DataFrame, differences: pd.DataFrame, caption: str) -> Parts:
    return [own for own in (_scores(summary, caption), _gaps(differences)) if len(own[1])]


def _sides(cells: pd.DataFrame) -> list[str]:
    return ["right" if name in SCORE_TITLES.values() else "left" for name in cells]


def _escaped(parts: Parts, marks: Mapping[int, str]) -> Parts:
    return [
        (caption.translate(marks), cells.map(lambda cell: cell.translate(marks)))
        for caption, cells in parts
    ]


def _tabulated(parts: Parts, style: str) -> str:
    options: Record = {"index": False, "tablefmt": style, "disable_numparse": True}
    return "\n\n".join(
        f"{caption}\n\n{cells.to_markdown(colalign=_sides(cells), **options)}"
        for caption, cells in parts
    )


def plain(parts: Parts) -> str:
    return _tabulated(parts, "simple")


def markdown(parts: Parts) -> str:
    return _tabulated(_escaped(parts, _MARKDOWN), "pipe") + "\n"


def _latex_table(caption: str, cells: pd.DataFrame) -> str:
    """It shrinks if it is wider than the text."""
    sides = "".join(side[0] for side in _sides(cells))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        cells.to_latex(index=False, column_format=sides).rstrip() + "}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def latex(parts: Parts) -> str:
    return "\n".join(_latex_table(*part) for part in _escaped(parts, _LATEX))
