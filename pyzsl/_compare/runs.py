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
from pyzsl._io.leaks import overlap_of
from pyzsl._runtime.device import Device, resolve
from pyzsl.zeroshot import Baselines, Problem, SharedWork, Split


class Runner:
    def __init__(
        self, data: Dataset, unlabeled: Any, rows: Sequence[Row], device: Device, progress: bool
    ) -> None:
        """Finds every mistake in the rows' data before any of them trains."""
        self._data, self._rows = data, rows
        self._arguments: dict[str, Any] = {"device": device, "progress": progress}
        self._test = data.test[~overlap_of(data).met]
        if len(data.test) and not len(self._test):
            raise ValueError("every test sample is also a training sample, so none can be scored")
        if unlabeled is None and any(row["transductive"] for row in rows):
            unlabeled = zeroshot.unseen_test_features(data)
        monitor = None
        if any(row["protocol"] == "published" for row in rows):
            monitor = data.features[self._test], data.labels[self._test]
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
        # Rows whose networks are the same follow each other, and so share them.
        trainings = [(r["transductive"], c.of_training) for r, c in zip(rows, configs, strict=True)]
        places = [
            (trainings[n][0] != trainings[0][0], trainings.index(trainings[n]))
            for n in range(len(rows))
        ]
        self.order = [rows[n] for n in sorted(range(len(rows)), key=places.__getitem__)]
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
            raise FloatingPointError(f"{row.title}, seed {seed}: {error}") from None
        folder.share(preprocessing=self._shared.preprocessing)
        test = Split.of(state, self._data, self._test)
        # With no training split, only the baselines of learned features come, and cost nothing.
        trained = model.with_state(state)
        result = zeroshot.evaluate(trained, None, test, baselines=True, progress=False).scores
        if row["protocol"] == "published":
            result |= {"ausuc": None, "gate_auroc": None} | zeroshot.best_epoch(state.history)
            result["protocol"]["test_samples_used_for"].append("choice of the epoch")
        if left_out := len(self._data.test) - len(self._test):
            result["left_out"] = left_out
        held_out = state.provenance.details["held_out"]
        result["held_out_ausuc"] = held_out and held_out["ausuc"]
        result["margin"] = state.fitted.calibration.margin
        for name, own in state.provenance.details.get("baselines", {}).items():
            result["baselines"][name]["held_out_ausuc"] = (own["held_out"] or {}).get("ausuc")
        folder.add(row.key, seed, {"row": row.title, "varied": row.varied, **result})
        shutil.rmtree(checkpoint, ignore_errors=True)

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
        if len(self._test) and (~task.seen).sum() == 1:  # a choice among one is always right
            found = {name: own | {"zsl_top1": None} for name, own in found.items()}
        return {
            name: own | {"held_out_ausuc": tuned.held_out.get(name, {}).get("ausuc")}
            for name, own in found.items()
        }
