"""Runs as tables: each row's mean and spread, and its paired difference from another."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan, sqrt
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import stdtrit

from pyzsl._compare.folder import Record, TableFolder, write_text
from pyzsl._compare.rows import Row
from pyzsl.report.predictions import write_frame
from pyzsl.report.tables import BASELINES, SCORE_TITLES, settings_text, uses_text

SCORES = ["zsl_top1", "unseen", "seen", "harmonic", "ausuc", "gate_auroc", "held_out_ausuc"]
_PAIRED = ["zsl_top1", "harmonic", "ausuc", "held_out_ausuc"]
_USES = "test_samples_used_for"


def _runs(records: Sequence[Record], rows: Sequence[Row]) -> pd.DataFrame:
    """In the order of `rows`. Runs of any other row come last."""
    places = {row.key: place for place, row in enumerate(rows)}
    ordered = sorted(
        records, key=lambda r: (places.get(r["key"], len(rows)), r["key"], r["protocol"]["seed"])
    )
    varied = dict.fromkeys(name for record in ordered for name in record["varied"])

    def cells(record: Record) -> Record:
        protocol = record["protocol"]
        values = protocol["settings"] | {"preset": protocol["preset"], "protocol": "validated"}
        if "choice of the epoch" in protocol[_USES]:
            values["protocol"] = "published"
        return {
            "row": record["row"],
            "method": protocol["method"],
            "seed": protocol["seed"],
            **{name: values.get(name) for name in varied},
            **{name: nan if record[name] is None else record[name] for name in SCORES},
            "margin": record["margin"],
            "transductive": protocol["transductive"],
            "split": protocol["split"],
            _USES: uses_text(protocol),
        }

    return pd.DataFrame([*map(cells, ordered)])


def write_runs(folder: TableFolder, rows: Sequence[Row]) -> None:
    if records := folder.records():
        write_frame(folder.path / "runs.csv", _runs(records, rows))


def _baseline_runs(folder: TableFolder, first_row: Sequence[Record]) -> pd.DataFrame:
    """Those of learned features come with each run. The others are one for the table."""
    protocol = first_row[0]["protocol"]
    found = {r["protocol"]["seed"]: r["baselines"] for r in first_row if "baselines" in r}
    # Learned features may have met the unlabelled samples, but nothing is chosen on test samples.
    is_held_out = bool(first_row[0].get("held_out"))
    uses = uses_text(protocol if is_held_out else {_USES: []})
    return pd.DataFrame(
        {"row": title, "method": name, "seed": seed}
        | {score: nan if own[name][score] is None else own[name][score] for score in SCORES}
        | {"transductive": False, "split": protocol["split"], _USES: uses}
        for name, title in BASELINES.items()
        for seed, own in (found or {folder.shared["seed"]: folder.shared["baselines"]}).items()
        if name in own
    )


def _summary(runs: pd.DataFrame) -> pd.DataFrame:
    rows = runs.groupby("row", sort=False)
    spreads = rows[SCORES].std().add_suffix("_std")
    scores = pd.concat([rows[SCORES].mean(), spreads], axis=1)
    scores = scores[[name + suffix for name in SCORES for suffix in ("", "_std")]]
    seeds = rows["seed"].agg(lambda own: " ".join(map(str, own))).rename("seeds")
    protocol = rows[["transductive", "split", _USES]].first()
    return pd.concat([rows["method"].first(), seeds, scores, protocol], axis=1)


def _differences(runs: pd.DataFrame) -> pd.DataFrame:
    """From the first row of its method or, if it is that one, from the first of all."""
    by_row = {str(title): own.set_index("seed") for title, own in runs.groupby("row", sort=False)}
    firsts, found = runs.groupby("method")["row"].first(), []
    top, *others = by_row
    for title in others:
        own = by_row[title]
        against = top if (first := firsts[own["method"].iloc[0]]) == title else first
        # A baseline with one run stands for every seed.
        ours = own[SCORES].iloc[0] if len(own) == 1 else own[SCORES]
        gaps = ours - by_row[against][SCORES]
        for score in SCORES:
            if count := gaps[score].count():
                mean = gaps[score].mean()
                reach = stdtrit(count - 1, 0.975) * gaps[score].std() / sqrt(count)
                found.append((title, against, score, mean, mean - reach, mean + reach))
    return pd.DataFrame(found, columns=["row", "against", "score", "difference", "low", "high"])


def _cell(mean: float, spread: float, sign: str = "") -> str:
    if pd.isna(mean):
        return "-"
    return f"{mean:{sign}z.1f}" + ("" if pd.isna(spread) else f" ± {spread:.1f}")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. Scores are in percent, and `print` shows the tables.

    Attributes:
        runs: a DataFrame with a row for each run: `method`, `seed`, the varied settings and the
            scores.
        summary: each row's mean scores, and their standard deviations over seeds, as `harmonic`
            and `harmonic_std`. The baselines come last.
        differences: each row's mean `difference` from the row `against`, paired by seed, for each
            `score`. `low` and `high` bound its 95% confidence interval.
        records: each run as `pyzsl.evaluate` gives it, with its `protocol`.
        caption: the protocol that the rows share, in words.
    """

    runs: pd.DataFrame
    summary: pd.DataFrame
    differences: pd.DataFrame
    records: list[dict[str, Any]]
    caption: str

    @classmethod
    def of(cls, folder: TableFolder, rows: Sequence[Row], baselines: bool) -> "Comparison":
        # Every seed counts that all the rows have, so that none is left out by choice.
        by_row = {row.key: dict[int, Record]() for row in rows}
        for record in folder.records():
            by_row.get(record["key"], {})[record["protocol"]["seed"]] = record
        seeds = sorted(set.intersection(*map(set, by_row.values())))
        records = [own[seed] for own in by_row.values() for seed in seeds]
        everything = runs = _runs(records, rows)
        if baselines:
            everything = pd.concat([runs, _baseline_runs(folder, records[: len(seeds)])])
        caption = _caption(folder.shared, records[0], seeds)
        return cls(runs, _summary(everything), _differences(everything), records, caption)

    def _cells(self) -> list[tuple[str, pd.DataFrame]]:
        """The tables for people, with their captions."""
        summary = self.summary
        scores = pd.DataFrame({"Row": summary.index})
        for name in SCORES:
            if summary[name].notna().any():
                scores[SCORE_TITLES[name]] = [*map(_cell, summary[name], summary[f"{name}_std"])]
        kinds = ["transductive" if own else "inductive" for own in summary["transductive"]]
        caption = self.caption
        for title, values in [("Training", kinds), ("Test samples used for", [*summary[_USES]])]:
            if len({*values}) > 1:
                scores[title] = values
            else:
                caption += f" {title}: {values[0]}."
        if (pairs := self.differences).empty:
            return [(caption, scores)]
        gaps = pairs[["row", "against"]].drop_duplicates().set_index("row")
        for name in _PAIRED:
            if len(
                own := pairs[pairs["score"] == name]
                .set_index("row")
                .reindex(gaps.index)
                .dropna(how="all")
            ):
                cells = map(
                    _cell, own["difference"], own["high"] - own["difference"], "+" * len(own)
                )
                gaps[SCORE_TITLES[name]] = pd.Series([*cells], own.index)
        gaps = gaps.fillna("-").reset_index().rename(columns={"row": "Row", "against": "Against"})
        return [(caption, scores), ("Differences, paired by seed, with 95% intervals.", gaps)]

    def _text(self, style: str, escape: dict[int, str]) -> str:
        parts = []
        for caption, cells in self._cells():
            sides = ["right" if name in SCORE_TITLES.values() else "left" for name in cells]
            table = cells.map(lambda cell: cell.translate(escape)).to_markdown(
                index=False, tablefmt=style, disable_numparse=True, colalign=sides
            )
            parts += [caption.translate(escape), table]
        return "\n\n".join(parts) + "\n"

    def __str__(self) -> str:
        return self._text("simple", {}).rstrip()

    __repr__ = __str__

    def to_markdown(self) -> str:
        """The two tables, with their captions."""
        return self._text("pipe", {ord(mark): f"\\{mark}" for mark in "\\|*<[`"})

    def to_latex(self) -> str:
        """The same as LaTeX tables, which need the package booktabs."""
        parts = []
        for caption, cells in self._cells():
            sides = "".join("r" if name in SCORE_TITLES.values() else "l" for name in cells)
            escaped = _latex(pd.DataFrame({"": [caption]}), header=False).splitlines()[3]
            table = _latex(cells, column_format=sides)
            parts.append(
                f"\\begin{{table}}\n\\centering\n\\caption{{{escaped.removesuffix(_END)}}}\n"
                f"{table}\\end{{table}}\n"
            )
        return "\n".join(parts).replace("±", r"$\pm$")

    def write(self, folder: Path) -> None:
        # `runs.csv` is written as the runs finish.
        write_frame(folder / "table.csv", self.summary.reset_index())
        write_frame(folder / "differences.csv", self.differences)
        write_text(folder / "table.md", self.to_markdown())
        write_text(folder / "table.tex", self.to_latex())


_END = r" \\"


def _latex(cells: pd.DataFrame, **options: Any) -> str:
    with pd.option_context("display.max_colwidth", None):
        return str(cells.to_latex(index=False, escape=True, **options))


def _caption(shared: Record, first: Record, seeds: Sequence[int]) -> str:
    identity, protocol = dict(shared["identity"]), first["protocol"]
    for name in ("digest of the data", "transductive", "protocol"):
        del identity[name]
    version = identity.pop("pyzsl version")
    scored = "held-out training classes" if first.get("held_out") else "test samples"
    over = "mean and standard deviation over the seeds" if len(seeds) > 1 else "the seed"
    sentences = [
        f"Percent on {scored}: {over} {', '.join(map(str, seeds))}",
        f"Split {protocol['split']}, pyzsl {version}, {settings_text(identity)}",
    ]
    if left_out := first.get("left_out"):
        sentences.append(f"Left out: {left_out} test samples that are also training samples")
    chosen = {"recipe": shared["recipe"]} if "recipe" in shared else {}
    for found in shared.get("preprocessing", {}).values():
        sentences.append(
            f"Chosen once, on held-out training classes: {settings_text(chosen | found)}"
        )
        chosen = {}
    return ". ".join(sentences) + "."
