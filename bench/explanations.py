"""The explainer's five variants on CUB's captions, and explanations of unseen classes.

`variants` takes the explanation paper's split. `unseen` trains on the 150 seen classes of the
proposed split, and scores the other 50. Variants share the stages that they have in common, and
OUT keeps those, so a run goes on where it stopped.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch

import pyzsl
from pyzsl._core import Checkpoint, Classes, Context
from pyzsl._io.captions import with_caption_split
from pyzsl.explain._config import PRESETS, VARIANTS, config_of
from pyzsl.explain._evaluate import Judge
from pyzsl.explain._model import Decoding
from pyzsl.explain._text import as_captions
from pyzsl.explain._training import ExplainerBuilder
from pyzsl.metrics.cider import Cider
from pyzsl.report.tables import scores_table, show

GREEDY, WITH_CIDER = Decoding(), {"cider_weight": PRESETS["fast"].losses.cider_weight}


class Trial:
    def __init__(self, data, captions, test, attributes, out):
        self.data, self.captions = data, as_captions(captions, len(captions))
        self.classes, self.rows = Classes.read(data, data.train_labels, None, len(data.train))
        if not attributes:
            self.classes = Classes.numbered(torch.empty(200, 0), self.classes.seen)
        identity = PRESETS["fast"].flat()
        checkpoint = Checkpoint(out, identity, resume=out.exists())
        self.context = Context(0, torch.device("cpu"), checkpoint=checkpoint)
        self.x, self.truth = torch.tensor(data.features[test]), torch.tensor(data.labels[test])
        self.judge = Judge([self.captions[row] for row in test], self.truth, self.context)
        self.classifier = self.builder(PRESETS["fast"]).classifier()[0]

    def builder(self, config):
        x, own = torch.tensor(self.data.train_features), [self.captions[r] for r in self.data.train]
        return ExplainerBuilder(x, self.rows, own, self.classes, config, self.context)

    def fit(self, variant, **changes):
        config = config_of("fast", variant).changed(changes)
        return self.builder(config).captioner(VARIANTS[variant], self.classifier)[0]

    def scores(self, title, captioner, rows=None, how=GREEDY):
        rows = captioner.top(self.x)[:, 0] if rows is None else rows
        found = self.judge.scores(captioner.caption(self.x, rows, how), with_meteor=True)
        found["label_accuracy"] = 100 * float((rows == self.truth).double().mean())
        print(json.dumps({title: found}), flush=True)
        return {title: found}


def variants(folder, data, captions, out):
    data = with_caption_split(folder / "captions", data)
    trial, results = Trial(data, captions, data.test, False, out), {}
    for variant in VARIANTS:
        results |= trial.scores(variant, trial.fit(variant))
    full = trial.fit("explanation")
    results |= trial.scores("explanation, beam", full, how=Decoding("beam"))
    results |= trial.scores("explanation, sampled", full, how=Decoding("sample"))
    results |= trial.scores("description, CIDEr reward", trial.fit("description", **WITH_CIDER))

    numbered = trial.judge._numbered
    said = numbered([own.split() for own in full.caption(trial.x, trial.truth, GREEDY)])
    start = time.perf_counter()
    cider = Cider(numbered(trial.judge._flat), np.array([*map(len, trial.judge._captions)]))
    cider.by_class(said, trial.truth.numpy())
    print(f"Class rank of {len(trial.x)} sentences: {time.perf_counter() - start:.1f} s")
    return results


def unseen(folder, data, captions, out):
    trial = Trial(data, captions, data.test[~data.seen[data.test_labels]], True, out)
    full = trial.fit("explanation")
    among_unseen = trial.classifier.model.state_.fitted.best_unseen(trial.x)
    return (
        trial.scores("explanation, gated label", full)
        | trial.scores("explanation, best unseen label", full, among_unseen)
        | trial.scores("explanation, true label", full, trial.truth)
        | trial.scores("description", trial.fit("description"))
        | trial.scores("description, CIDEr reward", trial.fit("description", **WITH_CIDER))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["variants", "unseen"])
    parser.add_argument("data", type=Path, help="CUB's folder, with `captions` in it")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    dataset = pyzsl.load_dataset(arguments.data)
    sentences = pyzsl.load_captions(arguments.data / "captions", dataset)
    task = {"variants": variants, "unseen": unseen}[arguments.task]
    with torch.no_grad():
        table = task(arguments.data, dataset, sentences, arguments.out / arguments.task)
    show(scores_table(table, "Test scores"))
