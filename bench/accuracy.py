"""Trains with defaults on several splits of one dataset, and scores each beside the baselines.

python bench/accuracy.py CUB --splits att_splits.mat sent_splits.mat --seeds 0 1 2 --random 3
"""

import argparse
import time

import numpy as np

import pyzsl
from pyzsl.report.tables import evaluation_table, show


def random_split(data, seed):
    """As many unseen classes as `data` has, and a fifth of the other samples for testing."""
    rng = np.random.default_rng(seed)
    unseen = rng.choice(len(data.attributes), (~data.seen).sum(), replace=False)
    test = np.isin(data.labels, unseen) | (rng.random(len(data.labels)) < 0.2)
    return pyzsl.Dataset(**vars(data) | {"train": None, "test": test})


def report(title, data, seed):
    start = time.perf_counter()
    model = pyzsl.GCMCF(seed=seed).fit(data.train_features, data.train_labels, data.attributes)
    print(f"{title}, seed {seed}: trained in {time.perf_counter() - start:.0f} s", flush=True)
    show(evaluation_table(pyzsl.evaluate(model, data)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--splits", nargs="*", default=[None])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--random", type=int, default=0, help="the number of random class splits")
    arguments = parser.parse_args()
    for splits in arguments.splits:
        for seed in arguments.seeds:
            report(
                splits or "Default split", pyzsl.load_dataset(arguments.data, splits=splits), seed
            )
    for number in range(arguments.random):
        report(
            f"Random split {number}", random_split(pyzsl.load_dataset(arguments.data), number), 0
        )
