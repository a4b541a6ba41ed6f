"""Tables for the terminal."""

import csv
from collections.abc import Mapping
from itertools import zip_longest
from statistics import fmean, pstdev
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

SCORE_TITLES = {
    "zsl_top1": "ZSL",
    "unseen": "Unseen",
    "seen": "Seen",
    "harmonic": "H",
    "ausuc": "AUSUC",
    "gate_auroc": "Gate AUROC",
    "held_out_ausuc": "Held-out AUSUC",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "oscr": "OSCR",
    "fpr_at_95_tpr": "FPR95",
    "accuracy": "Accuracy",
    "false_rejection": "Rejected",
}
_SENTENCE_SCORES = {
    "class_accuracy": "Class recovered, by an LSTM",
    "linear_accuracy": "Class recovered, by word pairs",
    "truth": "Claims that captions support",
    "distinct": "Distinct sentences",
    "commonest_opening": "Commonest opening",
    "cider": "CIDEr",
    "meteor": "METEOR",
    "class_similarity": "Class similarity",
    "class_rank": "Class rank",
    "claims": "Claims in a sentence",
    "words": "Words in a sentence",
    "label_accuracy": "Label accuracy",
}
HELD_OUT = "On held-out training classes, which also chose the settings; not a test set"
_METHODS = {
    "gcm-cf": "GCM-CF",
    "tf-vaegan": "TF-VAEGAN",
    "f-vaegan-d2": "f-VAEGAN-D2",
    "f-clswgan": "f-CLSWGAN",
}
BASELINES = {
    "embeddings": "One embedding a class",
    "kernel_ridge": "Kernel-ridge prototypes",
    "eszsl": "ESZSL",
}


def method_title(method: str) -> str:
    return _METHODS.get(method, method)


def settings_text(settings: Mapping[str, Any]) -> str:
    """As `--set` takes them."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0")
        return value if isinstance(value, str) else str(value).lower()

    return ", ".join(f"{name}={text(value)}" for name, value in settings.items())


def uses_text(protocol: Mapping[str, Any]) -> str:
    """What the scored samples have served for, beside scoring."""
    uses = protocol["test_samples_used_for"]
    return "unknown" if uses is None else ", ".join(uses) or "scoring only"


def show(table: Table) -> None:
    """A table that is too wide for the terminal wraps there, and loses no digit."""
    console = Console(markup=False, highlight=False)
    if table.show_header:
        needed = console.measure(table, options=console.options.update_width(1000)).maximum
        console.width = max(console.width, needed)
    console.print(table)


def mean_of(scores: list[float | None]) -> float | None:
    """Over the trials in which the score has a meaning."""
    given = [score for score in scores if score is not None]
    return fmean(given) if given else None


def _cell(score: float | list[float | None] | None) -> str:
    trials = [own for own in (score if isinstance(score, list) else [score]) if own is not None]
    if not trials:
        return "-"
    return f"{fmean(trials):.1f}" + (f"±{pstdev(trials):.1f}" if len(trials) > 1 else "")


def remark_on(result: Mapping[str, Any]) -> str | None:
    """What became of the test samples that the model was trained on."""
    met, remarks = "samples that the model was trained or calibrated on", []
    if included := result.get("included_training"):
        remarks.append(f"Includes {included} {met}")
    if "left_out" in result:
        left = result["left_out"]
        remarks.append(f"Left out: {left} {met}" if left else f"Not checked for {met}")
    return ". ".join(remarks) or None


def protocol_text(protocol: Mapping[str, Any]) -> str:
    given = {n: protocol[n] for n in ("preset", "variant", "rule") if n in protocol}
    changes, settings = protocol["changed_by"], settings_text(given | protocol["given"])
    parts = [
        f"{protocol['method']}, seed {protocol['seed']}, {settings}",
        *([f"then {', '.join(changes)}"] if changes else []),
        *(["gate {gate}, margin {margin:.4g}".format_map(protocol)] if "gate" in protocol else []),
        "transductive" if protocol["transductive"] else "inductive",
        f"split {protocol['split']}",
        f"samples used for: {uses_text(protocol)}",
    ]
    return "Protocol: " + "; ".join(parts)


def caption_of(result: Mapping[str, Any]) -> str | None:
    protocol = protocol_text(result["protocol"]) if "protocol" in result else None
    return ". ".join(filter(None, [remark_on(result), protocol])) or None


def rejection_sentence(rejected: Mapping[str, Any]) -> str:
    sides = (side for side in ("seen", "unseen", "unlisted") if rejected[side] is not None)
    shares = ", ".join(f"{rejected[side]:.1f}% of the {side} classes' samples" for side in sides)
    auroc = "" if rejected["auroc"] is None else f" AUROC for unlisted: {rejected['auroc']:.1f}."
    return f"Rejected: {shares}.{auroc}"


def score_cells(rows: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """The header, then a row for each method."""
    names = [name for name in SCORE_TITLES if any(name in scores for scores in rows.values())]
    body = [[method, *(_cell(scores[name]) for name in names)] for method, scores in rows.items()]
    return [["Method", *(SCORE_TITLES[name] for name in names)], *body]


def _table(cells: list[list[str]], title: str, result: Mapping[str, Any]) -> Table:
    (first, *others), *body = cells
    table = Table(first, title=title, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    table.caption = caption_of(result)
    for name in others:
        table.add_column(name, justify="right")
    for row in body:
        table.add_row(*row)
    return table


def scores_table(rows: Mapping[str, Mapping[str, Any]], title: str) -> Table:
    return _table(score_cells(rows), title, next(iter(rows.values())))


def sentences_table(results: Mapping[str, Mapping[str, Any]], title: str) -> Table:
    """An explainer's scores, with a column for each result."""
    body = [
        [heading, *(_cell(own.get(name)) for own in results.values())]
        for name, heading in _SENTENCE_SCORES.items()
    ]
    return _table([["Score", *results], *body], title, next(iter(results.values())))


def evaluation_rows(result: Mapping[str, Any], method: str) -> tuple[dict[str, Any], str]:
    """What `pyzsl.evaluate` returns, as scores by method, and their title."""
    found = result.get("baselines", {})
    baselines = {title: found[name] for name, title in BASELINES.items() if name in found}
    title = HELD_OUT if result.get("held_out") else "Test scores in percent"
    name = method_title(method) + ", by prototypes" * (result.get("labelled_by") == "prototypes")
    return {name: result, **baselines}, title


def evaluation_table(result: Mapping[str, Any], method: str = "gcm-cf") -> Table:
    return scores_table(*evaluation_rows(result, method))


def facts_table(facts: Mapping[str, object]) -> Table:
    table = Table(show_header=False, box=None)
    for name, value in facts.items():
        if isinstance(value, Mapping):
            value = "\n".join(f"{key}: {item}" for key, item in value.items())
        elif isinstance(value, list):
            value = ", ".join(value)
        table.add_row(name.replace("_", " "), str(value))
    return table


def choice_sentence(choice: Mapping[str, Any] | None) -> str:
    """For a zero-shot model's `choice_`."""
    if choice is None:
        return ""
    merits = "{generator:.2f} with the generator, {prototypes:.2f} with the prototypes"
    merits = merits.format_map(choice["ausuc"])
    return f"Labels come from the {choice['name']}. Held-out AUSUC: {merits}."


def write_history(history: Mapping[str, Any], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["epoch", *history])
    rows = zip_longest(*(values.tolist() for values in history.values()))
    writer.writerows((epoch, *row) for epoch, row in enumerate(rows, start=1))
