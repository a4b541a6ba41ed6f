"""The results table: every method, baseline and ablation, as mean and spread over seeds.

    python bench/methods.py CUB --out results

It prints Markdown. Each seed's scores are kept in OUT as they come, so a stopped run goes on.
Rows that differ only in how they label share their trained networks.
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, pstdev

import torch

import pyzsl
from pyzsl._core import Classes, Context
from pyzsl._runtime.files import replacing
from pyzsl.zeroshot._baselines import Baselines
from pyzsl.zeroshot._config import Inference
from pyzsl.zeroshot._evaluate import scores_of
from pyzsl.zeroshot._presets import configs_of
from pyzsl.zeroshot._selection import ModelSelection
from pyzsl.zeroshot._task import Task

JOINT = {"gate": "joint", "classifier": "joint", "k": 1}
DISTANCE = {"gate": "distance", "classifier": "distance", "k": 10}
# Title: the method and its changed settings. "unlabeled" and "margin" are this script's own.
ROWS = {
    "GCM-CF": ("gcm-cf", {}),
    "GCM-CF, K = 1": ("gcm-cf", {"k": 1}),
    "GCM-CF, K = 30": ("gcm-cf", {"k": 30}),
    "GCM-CF, no margin": ("gcm-cf", {"margin": False}),
    "GCM-CF, no `L_Y`": ("gcm-cf", {"contrastive_weight": 0}),
    "GCM-CF, no KL term": ("gcm-cf", {"kl_weight": 0}),
    "GCM-CF, with `L_F`": ("gcm-cf", {"critic_weight": 10}),
    "GCM-CF, transductive": ("gcm-cf", {"unlabeled": True}),
    "GCM-CF, per-sample gate": ("gcm-cf", {"gate": "discriminant", "k": 1}),
    "GCM-CF, two-stage classifiers": ("gcm-cf", {"classifier": "two-stage"}),
    "GCM-CF, one classifier": ("gcm-cf", JOINT),
    "TF-VAEGAN": ("tf-vaegan", {}),
    "TF-VAEGAN, no margin": ("tf-vaegan", {"margin": False}),
    "TF-VAEGAN, distance gate": ("tf-vaegan", {"gate": "distance", "classifier": "two-stage"}),
    "TF-VAEGAN, per-sample gate": (
        "tf-vaegan",
        {"gate": "discriminant", "classifier": "two-stage"},
    ),
    "TF-VAEGAN, distance alone": ("tf-vaegan", DISTANCE),
    "TF-VAEGAN, feedback only": ("feedback-only", {}),
    "TF-VAEGAN, transformed features only": ("transform-only", {}),
    "TF-VAEGAN, feedback from the critic": ("critic-feedback", {}),
    "TF-VAEGAN, two-stage feedback": ("two-stage-feedback", {}),
    "TF-VAEGAN, no critic": ("tf-vaegan", {"critic_weight": 0}),
    "TF-VAEGAN, no VAE": ("tf-vaegan", {"vae_weight": 0}),
    "TF-VAEGAN, transductive": ("tf-vaegan", {"unlabeled": True}),
    "f-VAEGAN-D2": ("f-vaegan-d2", {}),
    "f-VAEGAN-D2, transductive": ("f-vaegan-d2", {"unlabeled": True}),
    "f-CLSWGAN": ("f-clswgan", {}),
    "f-CLSWGAN, with the decoder": ("f-clswgan-decoder", {}),
}
BASELINES = {"Kernel-ridge prototypes": "kernel_ridge", "ESZSL": "eszsl"}
COLUMNS = {
    "zsl_top1": "ZSL",
    "unseen": "U",
    "seen": "S",
    "harmonic": "H",
    "ausuc": "AUSUC",
    "gate_auroc": "Gate AUROC",
    "held_out": "Held-out AUSUC",
}


class SharingSelection(ModelSelection):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._runs = {}

    def _train(self, stage, prepared, config, monitor):
        key = prepared.task, replace(config, inference=Inference())
        if key not in self._runs:
            self._runs[key] = super()._train(stage, prepared, config, monitor)
        return self._runs[key]


def run_seed(path, splits, seed, file, threads):
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    data = pyzsl.load_dataset(path, splits=splits)
    x, labels = torch.tensor(data.test_features), torch.tensor(data.test_labels)
    task = Task(*map(torch.tensor, (data.train_features, data.train_labels, data.attributes)))
    classes, context = Classes.numbered(task.attributes, task.seen), Context(seed, x.device)
    tasks = {False: task, True: replace(task, unlabeled=x[~task.seen[labels]])}
    selections = {key: SharingSelection(own, classes, context) for key, own in tasks.items()}
    results = json.loads(file.read_text()) if file.exists() else {}

    def keep(found):
        results.update(found)
        with replacing(file) as temporary:
            temporary.write_text(json.dumps(results, indent=1))

    for title, (method, changes) in ROWS.items():
        if title in results:
            continue
        changes = changes | {"fallback": False}  # each row is of its own method
        selection, margin = selections[changes.pop("unlabeled", False)], changes.pop("margin", True)
        configs = configs_of(method, "fast")
        if title != "GCM-CF" and method == "gcm-cf":  # ablate the recipe that it chose
            name = results["GCM-CF"]["recipe"]
            configs = {name: configs[name]}
        predictor, record, _ = selection.fit(
            {n: r.changed(changes).check() for n, r in configs.items()}
        )
        if not margin:
            predictor = replace(predictor, calibration=replace(predictor.calibration, margin=0))
        extra = {"held_out": record["held_out"]["ausuc"], "recipe": record["recipe"]["name"]}
        keep({title: scores_of(predictor, predictor.gate(x), x, labels) | extra})
    if not BASELINES.keys() <= results.keys():
        found = Baselines(task, seed, progress=False).scores(x, labels)
        keep({title: found[name] for title, name in BASELINES.items()})
    return results


def cell(values):
    return "" if None in values else f"{fmean(values):.1f} ± {pstdev(values):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--splits")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    a = parser.parse_args()
    a.out.mkdir(parents=True, exist_ok=True)
    threads = max(1, len(os.sched_getaffinity(0)) // len(a.seeds))
    with ProcessPoolExecutor(len(a.seeds), get_context("spawn")) as pool:
        jobs = [
            pool.submit(run_seed, a.data, a.splits, seed, a.out / f"seed-{seed}.json", threads)
            for seed in a.seeds
        ]
        runs = [job.result() for job in jobs]
    print(f"| Method | {' | '.join(COLUMNS.values())} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for title in [*ROWS, *BASELINES]:
        cells = (cell([run[title].get(name) for run in runs]) for name in COLUMNS)
        print(f"| {title} | {' | '.join(cells)} |")
