"""Tables for the terminal."""

from collections.abc import Mapping
from statistics import fmean, pstdev
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_SCORES = {
    "zsl_top1": "ZSL",
    "unseen": "Unseen",
    "seen": "Seen",
    "harmonic": "H",
    "ausuc": "AUSUC",
    "gate_auroc": "Gate AUROC",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "oscr": "OSCR",
    "fpr_at_95_tpr": "FPR95",
    "accuracy": "Accuracy",
    "false_rejection": "Rejected",
}
_METHODS = {
    "gcm-cf": "GCM-CF",
    "tf-vaegan": "TF-VAEGAN",
    "f-vaegan-d2": "f-VAEGAN-D2",
    "f-clswgan": "f-CLSWGAN",
}
_BASELINES = {"kernel_ridge": "Kernel-ridge prototypes", "eszsl": "ESZSL"}


def method_title(method: str) -> str:
    return _METHODS.get(method, method)


def show(table: Table) -> None:
    """A table that is too wide for the terminal wraps there, and loses no digit."""
    console = Console(markup=False, highlight=False)
    if table.show_header:
        needed = console.measure(table, options=console.options.update_width(1000)).maximum
        console.width = max(console.width, needed)
    console.print(table)


def _cell(score: float | list[float] | None) -> str:
    if isinstance(score, list):
        return f"{fmean(score):.1f}±{pstdev(score):.1f}"
    return "-" if score is None else f"{score:.1f}"


def scores_table(rows: Mapping[str, Mapping[str, Any]], title: str) -> Table:
    table = Table("Method", title=title, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    names = [name for name in _SCORES if any(name in scores for scores in rows.values())]
    for name in names:
        table.add_column(_SCORES[name], justify="right")
    for method, scores in rows.items():
        table.add_row(method, *(_cell(scores[name]) for name in names))
    return table


def evaluation_table(result: Mapping[str, Any], method: str = "gcm-cf") -> Table:
    """Takes what `pyzsl.evaluate` returns."""
    found = result.get("baselines", {})
    baselines = {title: found[name] for name, title in _BASELINES.items() if name in found}
    return scores_table({method_title(method): result, **baselines}, "Test scores in percent")


def facts_table(facts: Mapping[str, object]) -> Table:
    table = Table(show_header=False, box=None)
    for name, value in facts.items():
        if isinstance(value, Mapping):
            value = "\n".join(f"{key}: {item}" for key, item in value.items())
        elif isinstance(value, list):
            value = ", ".join(value)
        table.add_row(name.replace("_", " "), str(value))
    return table
