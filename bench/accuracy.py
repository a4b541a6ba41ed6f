"""Trains with defaults on several splits of one dataset, and scores each beside the baselines.

python bench/accuracy.py CUB --splits att_splits.mat sent_splits.mat --seeds 0 1 2 --random 3
"""

import argparse
import time
from pathlib import Path

import numpy as np

import pyzsl
from pyzsl.report.tables import SCORE_TITLES, choice_sentence, evaluation_rows, scores_table, show


def random_split(data, seed):
    """As many unseen classes as `data` has, and a fifth of the other samples for testing."""
    rng = np.random.default_rng(seed)
    unseen = rng.choice(len(data.attributes), (~data.seen).sum(), replace=False)
    test = np.isin(data.labels, unseen) | (rng.random(len(data.labels)) < 0.2)
    return pyzsl.Dataset(**vars(data) | {"train": None, "test": test})


def report(title, data, seeds, out=None):
    """Prints a table for each seed, then their mean and standard deviation."""
    runs = []
    for seed in seeds:
        start = time.process_time()
        model = pyzsl.GCMCF(seed=seed).fit(data.train_features, data.train_labels, data)
        print(f"{title}, seed {seed}: trained in {time.process_time() - start:.0f} CPU seconds")
        if out is not None:
            model.save(out / f"{Path(title).stem}-{seed}")
        print(choice_sentence(model.choice_))
        rows, _ = evaluation_rows(pyzsl.evaluate(model, data) | {"labelled_by": None}, "gcm-cf")
        show(scores_table(rows, "Test scores in percent"))
        runs.append(rows)
    if len(runs) > 1:
        means = {
            method: {n: [run[method].get(n) for run in runs] for n in scores if n in SCORE_TITLES}
            for method, scores in runs[0].items()
        }
        show(scores_table(means, f"{title}, over {len(runs)} seeds"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--splits", nargs="*", default=[None])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--random", type=int, default=0, help="the number of random class splits")
    parser.add_argument("--out", type=Path, help="a folder for the models, as SPLIT-SEED")
    a = parser.parse_args()
    for splits in a.splits:
        report(splits or "default", pyzsl.load_dataset(a.data, splits=splits), a.seeds, a.out)
    for number in range(a.random):
        report(f"random{number}", random_split(pyzsl.load_dataset(a.data), number), [0], a.out)
