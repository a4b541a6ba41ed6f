"""Runs as tables: each row's mean and spread, and its paired difference from another."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan, sqrt
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import stdtrit

from pyzsl._compare import text
from pyzsl._compare.folder import Record, TableFolder, write_text
from pyzsl._compare.rows import Row
from pyzsl.report.predictions import write_frame
from pyzsl.report.tables import BASELINES, uses_text

SCORES = ["zsl_top1", "unseen", "seen", "harmonic", "ausuc", "gate_auroc", "held_out_ausuc"]
_USES = "test_samples_used_for"


def _runs(records: Sequence[Record], rows: Sequence[Row]) -> pd.DataFrame:
    """In the order of `rows`. Runs of any other row come last."""
    places = {row.key: place for place, row in enumerate(rows)}
    titles = {record["key"]: record["row"] for record in records} | {r.key: r.title for r in rows}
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
            "row": titles[record["key"]],
            "method": protocol["method"],
            "seed": protocol["seed"],
            **{name: values.get(name) for name in varied},
            **{name: nan if record.get(name) is None else record[name] for name in SCORES},
            "margin": record.get("margin", nan),
            "diverged": "diverged" in record,
            "transductive": protocol["transductive"],
            "split": protocol["split"],
            _USES: uses_text(protocol),
        }

    return pd.DataFrame([*map(cells, ordered)])


def write_runs(folder: TableFolder, rows: Sequence[Row]) -> None:
    if folder.records:
        write_frame(folder.path / "runs.csv", _runs(folder.records, rows))


def _baseline_runs(shared: Record, first_row: Sequence[Record], example: Record) -> pd.DataFrame:
    """Those of learned features come with each run. The others are one for the table."""
    found = {r["protocol"]["seed"]: r["baselines"] for r in first_row if "baselines" in r}
    protocol = example["protocol"]
    uses = uses_text(protocol if example.get("held_out") else {_USES: []})
    return pd.DataFrame(
        {"row": title, "method": name, "seed": seed}
        | {score: nan if own[name][score] is None else own[name][score] for score in SCORES}
        | {"diverged": False, "transductive": False, "split": protocol["split"], _USES: uses}
        for name, title in BASELINES.items()
        for seed, own in (found or {shared["seed"]: shared["baselines"]}).items()
        if name in own
    )


def _summary(runs: pd.DataFrame) -> pd.DataFrame:
    rows = runs.groupby("row", sort=False)
    spreads = rows[SCORES].std().add_suffix("_std")
    scores = pd.concat([rows[SCORES].mean(), spreads], axis=1)
    scores = scores[[name + suffix for name in SCORES for suffix in ("", "_std")]]
    seeds = rows["seed"].agg(lambda own: " ".join(map(str, own))).rename("seeds")
    protocol = rows[["transductive", "split", _USES]].first()
    return pd.concat(
        [rows["method"].first(), seeds, scores, rows["diverged"].sum(), protocol], axis=1
    )


def _differences(runs: pd.DataFrame, on_test: list[str]) -> pd.DataFrame:
    """From the first row of its method or, if it is that one, from the first of all.

    The scores that are not `on_test` are of classes that the seed has drawn.
    """
    by_row = {str(title): own.set_index("seed") for title, own in runs.groupby("row", sort=False)}
    firsts, found = runs.groupby("method")["row"].first(), []
    top, *others = by_row
    for title in others:
        own = by_row[title]
        against = top if (first := firsts[own["method"].iloc[0]]) == title else first
        gaps = (own[SCORES] - by_row[against][SCORES]).reindex(by_row[against].index)
        if len(own) == 1:  # a baseline's one test score stands for every seed
            gaps[on_test] = own[on_test].iloc[0] - by_row[against][on_test]
        for score in SCORES:
            if count := gaps[score].count():
                mean = gaps[score].mean()
                reach = stdtrit(count - 1, 0.975) * gaps[score].std() / sqrt(count)
                found.append((title, against, score, mean, mean - reach, mean + reach))
    return pd.DataFrame(found, columns=["row", "against", "score", "difference", "low", "high"])


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. Scores are in percent, and `print` shows the tables.

    Attributes:
        runs: a DataFrame with a row for each run: `method`, `seed`, the varied settings and the
            scores.
        summary: each row's mean scores, and their standard deviations over seeds, as `harmonic`
            and `harmonic_std`. `diverged` counts runs without scores. The baselines come last.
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
        for record in folder.records:
            by_row.get(record["key"], {})[record["protocol"]["seed"]] = record
        seeds = sorted(set.intersection(*map(set, by_row.values())))
        records = [own[seed] for own in by_row.values() for seed in seeds]
        everything = runs = _runs(records, rows)
        example = next((own for own in records if "diverged" not in own), None)
        if example is None:
            raise FloatingPointError(f"every run failed: {records[0]['diverged']}")
        if baselines:
            more = _baseline_runs(folder.shared, records[: len(seeds)], example)
            everything = pd.concat([runs, more])
        differences = _differences(everything, [] if example.get("held_out") else SCORES[:-1])
        caption = text.caption(folder.shared["identity"], records, example, seeds)
        return cls(runs, _summary(everything), differences, records, caption)

    def _parts(self) -> text.Parts:
        return text.parts(self.summary, self.differences, self.caption)

    def __str__(self) -> str:
        return text.plain(self._parts())

    __repr__ = __str__

    def to_markdown(self) -> str:
        """The two tables, with their captions."""
        return text.markdown(self._parts())

    def to_latex(self) -> str:
        """The same as LaTeX tables, which need the packages booktabs and graphicx."""
        return text.latex(self._parts())

    def write(self, folder: Path) -> None:
        # `runs.csv` is written as the runs finish.
        write_frame(folder / "table.csv", self.summary.reset_index())
        write_frame(folder / "differences.csv", self.differences)
        write_text(folder / "table.md", self.to_markdown())
        write_text(folder / "table.tex", self.to_latex())
