"""Tables for the terminal."""

from collections.abc import Mapping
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
    Console(markup=False, highlight=False).print(table)


def scores_table(rows: Mapping[str, Mapping[str, Any]], title: str) -> Table:
    table = Table("Method", title=title, box=box.SIMPLE_HEAD)
    names = [name for name in _SCORES if any(name in scores for scores in rows.values())]
    for name in names:
        table.add_column(_SCORES[name], justify="right")
    for method, scores in rows.items():
        table.add_row(method, *("-" if scores[s] is None else f"{scores[s]:.1f}" for s in names))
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
