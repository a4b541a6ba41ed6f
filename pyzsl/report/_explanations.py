"""Explanations as paragraphs, a CSV table or JSON. A sample with NaN has None."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from math import isfinite
from pathlib import Path

from pyzsl.explain._reasons import Reason
from pyzsl.report._predictions import as_text, table_file
from pyzsl.zeroshot._classes import Name


def gate_text(reason: Reason) -> str:
    side, odds = "seen" if reason.is_seen else "unseen", reason.log_odds
    return f"{side}, by log-odds of {abs(odds):.1f}" if odds and isfinite(odds) else side


def as_paragraph(sample: Name, reason: Reason | None) -> str:
    if reason is None:
        return f"{sample}: no label, since it holds NaN"
    lines = {
        "gate": reason.contrast and gate_text(reason),
        "runner-up": str(reason.runner_up),
        "contrast": reason.contrast,
        "sentence": reason.sentence,
    }
    chance = "" if reason.probability is None else f" ({reason.probability:.0%})"
    details = (f"  {title + ':':11}{text}" for title, text in lines.items() if text)
    return "\n".join([f"{sample}: {reason.label}{chance}", *details])


def write_table(path: Path, samples: Sequence[Name], reasons: Sequence[Reason | None]) -> None:
    with table_file(path, "log_odds", "runner_up", "contrast", "sentence") as table:
        for sample, r in zip(samples, reasons, strict=True):
            if r is None:
                table.writerow([as_text(sample), *[""] * 7])
                continue
            numbers = (
                "" if value is None else f"{value:.6g}" for value in (r.probability, r.log_odds)
            )
            texts = map(as_text, (r.runner_up, str(r.contrast or ""), r.sentence or ""))
            table.writerow([as_text(sample), as_text(r.label), r.is_seen, *numbers, *texts])


def as_json(samples: Sequence[Name], reasons: Sequence[Reason | None]) -> str:
    rows = [
        {"sample": sample} | ({"label": None} if reason is None else asdict(reason))
        for sample, reason in zip(samples, reasons, strict=True)
    ]
    # JSON has no infinity and no NaN.
    return json.dumps(json.loads(json.dumps(rows), parse_constant=lambda _: None), indent=2)
