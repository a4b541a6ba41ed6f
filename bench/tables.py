"""Loads a large table of features, beside `pandas.read_csv`. Each load has a process of its own.

python bench/tables.py OUT --gigabytes 1 --features 512
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from pyzsl import load_dataset


def write(folder, size, width):
    rng, rows = np.random.default_rng(0), 2**20 // width
    pd.DataFrame(rng.random((50, 4)), columns=[*"abcd"]).to_csv(folder / "attributes.csv")
    block = pd.DataFrame(rng.normal(size=(rows, width)).astype(np.float32)).add_prefix("f")
    header, _, body = (
        block.assign(label=rng.integers(50, size=rows)).to_csv(index=False).partition("\n")
    )
    with (folder / "features.csv").open("w") as file:
        file.writelines([header + "\n", *[body] * round(size / len(body))])


def measure(reader, folder):
    """Seconds, the peak memory that the call added, and the bytes of its features as float32."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    x = load_dataset(folder).features if reader == "pyzsl" else pd.read_csv(folder / "features.csv")
    seconds = time.perf_counter() - start
    return seconds, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before), 4 * x.size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    a = parser.parse_args()
    a.out.mkdir(parents=True, exist_ok=True)
    write(a.out, a.gigabytes * 1e9, a.features)
    runs = {"pandas": [], "pyzsl": []}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for reader in [*runs] * a.rounds:
            runs[reader].append(pool.submit(measure, reader, a.out).result())
    for reader, own in runs.items():
        seconds, peak, array = map(median, zip(*own, strict=True))
        ratio = median(
            mine[0] / theirs[0] for mine, theirs in zip(own, runs["pandas"], strict=True)
        )
        print(
            f"{reader}: {seconds:.1f} s, {ratio:.2f} of pandas; {peak / array:.2f} times the array"
        )
