"""Trains and scores a table's runs. What they can share is chosen or computed once."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pyzsl import zeroshot
from pyzsl._compare.folder import Record, TableFolder
from pyzsl._compare.rows import Row
from pyzsl._core import Checkpoint, plain_torch
from pyzsl._io.dataset import Dataset
from pyzsl._io.leaks import unmet_test_rows
from pyzsl._runtime.device import Device, resolve
from pyzsl._runtime.warn import warn
from pyzsl.zeroshot import Baselines, Config, Problem, SharedWork, Split, ZeroShotModel


def _sharing_order(rows: Sequence[Row], configs: Sequence[Config]) -> list[Row]:
    """Rows of one task follow each other, and so do those that train the same networks."""
    groups: dict[bool, dict[Config, list[Row]]] = {}
    for row, config in zip(rows, configs, strict=True):
        groups.setdefault(row["transductive"], {}).setdefault(config.of_training, []).append(row)
    return [row for task in groups.values() for same in task.values() for row in same]


def _diverged(row: Row, model: ZeroShotModel, cause: str) -> Record:
    """A run without scores, which is not made again."""
    settings = next(iter(model.configs()[0].values())).flat()
    protocol = {"method": row["method"], "seed": model.seed, "preset": row["preset"]}
    protocol |= {"settings": settings, "transductive": row["transductive"]}
    return {"diverged": cause, "protocol": protocol | {"split": None, "test_samples_used_for": []}}


class Runner:
    def __init__(
        self, data: Dataset, unlabeled: Any, rows: Sequence[Row], device: Device, progress: bool
    ) -> None:
        """Finds every mistake in the rows' data before any of them trains."""
        self._data = data
        self._arguments: dict[str, Any] = {"device": device, "progress": progress}
        self._test = unmet_test_rows(data)
        if len(data.test) and not len(self._test):
            raise ValueError("every test sample is also a training sample, so none can be scored")
        if unlabeled is None and any(row["transductive"] for row in rows):
            unlabeled = zeroshot.unseen_test_features(data)
        is_monitored = any(row["protocol"] == "published" for row in rows)
        monitor = (data.features[self._test], data.labels[self._test]) if is_monitored else None
        with plain_torch(resolve(device)):
            self.problem = Problem.read(
                data.train_features, data.train_labels, data, unlabeled=unlabeled, monitor=monitor
            )
        self._tasks = {False: replace(self.problem.task, unlabeled=None), True: self.problem.task}
        configs = [next(iter(row.model(0).configs()[0].values())) for row in rows]
        for row, config in zip(rows, configs, strict=True):
            self._problem_of(row).check({"": config})
        if not len(data.test) and not all(config.calibrated for config in configs):
            raise ValueError("the dataset has no test samples, and a row holds no classes out")
        self.order = _sharing_order(rows, configs)
        pins = {
            n: own for n, own in configs[0].pins.preprocessing.items() if n not in rows[0].varied
        }
        self._shared = SharedWork(pins, draws=False)

    def _problem_of(self, row: Row) -> Problem:
        monitor = self.problem.monitor if row["protocol"] == "published" else None
        return self.problem._replace(task=self._tasks[row["transductive"]], monitor=monitor)

    def _say(self, message: str) -> None:
        if self._arguments["progress"]:
            print(message, file=sys.stderr)

    def _recipe(self, row: Row, folder: TableFolder) -> str:
        """GCM-CF's, chosen with the table's own settings and none of the varied ones."""
        plain = Row(row.base, {"method": "gcm-cf", "preset": "fast"})
        if not row.has_recipes or "recipe" in row.varied:
            return "auto"
        if "recipe" not in folder.shared:
            self._say("Choosing the recipe for all rows")
            model = plain.model(folder.shared["seed"], **self._arguments)
            problem = self._problem_of(plain)
            recipe = model.run(zeroshot.choose_recipe, problem, self._shared)
            folder.share(recipe=recipe, preprocessing=self._shared.preprocessing)
        return str(folder.shared["recipe"])

    def run(self, row: Row, seed: int, folder: TableFolder, place: str) -> None:
        self._shared.preprocessing = folder.shared.get("preprocessing", {})
        model = row.model(seed, self._recipe(row, folder), **self._arguments)
        self._say(f"Run {place}: {row.title}, seed {seed}")
        checkpoint = folder.place(row.key, seed)
        resume = (checkpoint / Checkpoint.FILE).exists()
        try:
            state = model.run(
                zeroshot.train, self._problem_of(row), self._shared, checkpoint, resume
            )
        except FloatingPointError as error:
            warn(f"{row.title}, seed {seed}: {error}")
            result = _diverged(row, model, str(error))
        else:
            result = self._scores(row, model.with_state(state))
        folder.share(preprocessing=self._shared.preprocessing)
        folder.add(row.key, seed, {"row": row.title, "varied": row.varied, **result})
        shutil.rmtree(checkpoint, ignore_errors=True)

    def _scores(self, row: Row, model: ZeroShotModel) -> Record:
        state, is_published = model.state_, row["protocol"] == "published"
        if is_published and state.fitted.inference.gate == "classifier":
            model.set_gate("discriminant")  # as it stood in for that gate in each epoch
        test, details = Split.of(state, self._data, self._test), state.provenance.details
        # With no training split, only the baselines of learned features come, and cost nothing.
        result = zeroshot.evaluate(model, None, test, baselines=True, progress=False).scores
        result["margin"] = 0.0 if is_published else model.margin_
        if is_published:
            result |= {"ausuc": None, "gate_auroc": None} | zeroshot.best_epoch(state.history)
            result["protocol"]["margin"] = 0.0
            result["protocol"]["test_samples_used_for"].append("choice of the epoch")
        if left_out := len(self._data.test) - len(self._test):
            result["left_out"] = left_out
        result["held_out_ausuc"] = (details["held_out"] or {}).get("ausuc")
        for name, own in details.get("baselines", {}).items():
            result["baselines"][name]["held_out_ausuc"] = (own["held_out"] or {}).get("ausuc")
        return result

    def baselines(self, folder: TableFolder) -> Mapping[str, Record]:
        """They keep their own search for a preprocessing, whatever the rows are given."""
        self._say("The baselines")
        data, task, progress = self._data, self._tasks[False], self._arguments["progress"]
        searched = (
            {} if self._shared.pins else folder.shared.get("preprocessing", {}).get("none", {})
        )
        with plain_torch(torch.device("cpu")):
            tuned = Baselines(task, folder.shared["seed"], progress=progress, searched=searched)
            test = (torch.from_numpy(own[self._test]) for own in (data.features, data.labels))
            found = tuned.scores(*test) if len(self._test) else tuned.held_out
        if len(self._test):
            zeroshot.drop_meaningless(task.seen, *found.values())
        return {
            name: own | {"held_out_ausuc": tuned.held_out.get(name, {}).get("ausuc")}
            for name, own in found.items()
        }
