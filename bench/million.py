"""A tuned gate on the million classes of `bench/glyph_parts.py`, beside 11,172 random ones of them.

    pip install faiss-cpu  # optional
    python bench/million.py OUT

OUT gets the generator and the exact labels of the test samples, which tuning does not see. What it
holds already is used again. Times are for k 10 on the CPU, and take in every sample, with any that
is left to the full search.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from glyph_parts import CLASSES, trained
from rich.table import Table
from safetensors.torch import load_file, save_file

from pyzsl._bench import clock
from pyzsl._bench.environment import describe
from pyzsl.nn import _answers as answers
from pyzsl.ops._gate import decide
from pyzsl.report.tables import show

FEW, BATCH, AGREEMENT, ROUNDS = 11_172, 32, 0.99, 5
TUNING, TEST = slice(0, 1536), slice(-1024, None)
# FAISS's indices with what follows their coarse quantiser, its lists, and the lists that it probes.
RIVALS, LISTS, PROBES = ("Flat", "PQ32x4fs"), 4096, (16, 64, 256)
SIZES = (128, 1024)


def timed(call, *arrays, size=BATCH):
    """What the call gives for each batch of their rows, and the seconds that it takes."""
    found, seconds = [], []
    for start in range(0, len(arrays[0]), size):
        batch, before = [array[start : start + size] for array in arrays], perf_counter()
        found.append(call(*batch))
        seconds.append(perf_counter() - before)
    return found, np.array(seconds)


class Case:
    def __init__(self, out, count):
        self.task = task = trained(out, count)
        self.gate, self.x, self.z = task.gate(), task.x[TEST], task.z[TEST]
        if not (path := out / f"exact-{count}.pt").exists():
            torch.save(self.gate(self.x, self.z).label, path)
        self.exact = torch.load(path)

    def tune(self):
        task, start = self.task, perf_counter()
        found = self.gate.tune(task.x[TUNING], task.z[TUNING], agreement=AGREEMENT)
        print(f"{len(task.seen):,} classes, tuned in {perf_counter() - start:.0f} s: {found}")

    def seconds(self, call, size=BATCH):
        """For each batch."""
        return timed(call, self.x, self.z, size=size)[1]

    def agreement(self, labels):
        return f"{(labels == self.exact).double().mean():.2%}"


def speeds(cases):
    table = Table(
        "Classes", "Accuracy", "Agreement", "Scored", "Estimated", "Searched fully",
        f"ms for {BATCH}", "µs for one, 50%", "99%", title=f"Tuned to {AGREEMENT:.0%}",
    )  # fmt: skip
    rounds = [[case.seconds(case.gate).mean() for case in cases] for _ in range(ROUNDS)]
    for case, seconds in zip(cases, np.median(rounds, axis=0), strict=True):
        _, unresolved, work = answers.trial(case.gate._snapshot, case.x, case.z)
        table.add_row(
            f"{len(case.task.seen):,}",
            f"{(case.exact == case.task.labels[TEST]).double().mean():.1%}",
            case.agreement(case.gate(case.x, case.z).label),
            f"{work[:, 0].mean():,.0f}",
            f"{work[:, -1].mean():,.0f}",
            f"{int(unresolved.sum())} of {len(case.x):,}",
            f"{1e3 * seconds:.2f}",
            *(f"{1e6 * each:,.0f}" for each in np.percentile(case.seconds(case.gate, 1), [50, 99])),
        )
    show(table)
    print(f"The ratio is {median(huge / few for few, huge in rounds):.1f}.")


def saving(case, out):
    """Through a safetensors file, which stays in the system's cache."""
    task, times = case.task, []
    empty = task._replace(classes=task.classes[:1], seen=task.seen[:1])

    def load(gate, path):
        gate.load_state_dict(load_file(path))
        gate(case.x[:1], case.z[:1])

    for _ in range(3):
        with TemporaryDirectory(dir=out) as folder:
            path, gate = Path(folder) / "gate.safetensors", empty.gate()
            save = clock.seconds(lambda path=path: save_file(case.gate.state_dict(), path))
            times.append([save, clock.seconds(partial(load, gate, path))])
            size = path.stat().st_size
    for name, own in zip(["Saving", "Loading and one answer"], np.transpose(times), strict=True):
        print(f"{name}, {size / 1e6:.0f} MB: {', '.join(f'{each:.2f}' for each in own)} s")


def rivals(case):
    """FAISS searches the same components. Forming its queries is left out of its times."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    snapshot = case.gate._snapshot
    index, engine = snapshot.shortlist(), snapshot.engine
    count = index.components.basis.shape[2]
    points = index.rows[:, :count].contiguous().numpy()
    # The components that score best for each sample, whose neighbours FAISS finds.
    own, centre = index.components, index.components.nearest(case.z)
    offsets = case.x - engine.generate(case.z, own.anchors).mean(1) - own.anchored[centre]
    queries, grams = own.queries(offsets, centre, "sqeuclidean"), own.grams[centre]
    targets = torch.linalg.solve(2 * grams, queries[:, :count]).contiguous().numpy()

    def rescored(x, z, classes):
        query = answers._query(snapshot, x, z, False)._replace(candidates=torch.from_numpy(classes))
        return decide(*engine.rank(snapshot.catalogue, query), snapshot.settings.margin).label

    table = Table(
        "Index", "Shortlist", "Agreement", "Search ms", "All ms", title=f"Batches of {BATCH}"
    )
    for size in SIZES:
        fixed = snapshot.with_settings(shortlist_rule=None, shortlist_size=size)
        found, seconds = timed(partial(answers.answer, fixed), case.x, case.z)
        agreement = case.agreement(torch.cat([out.label for out in found]))
        table.add_row("Cells", str(size), agreement, "", f"{1e3 * seconds.mean():.1f}")

    means = faiss.Kmeans(count, LISTS, niter=8, max_points_per_centroid=40)
    means.train(points)
    for name in RIVALS:
        rival = faiss.index_factory(count, f"IVF{LISTS},{name}")
        rival.quantizer.add(means.centroids)
        rival.train(points[:: len(points) // 20_000].copy())
        rival.add(points)
        for size, probes in product(SIZES, PROBES):
            rival.nprobe = probes
            found, searching = timed(partial(rival.search, k=size), targets)
            labels, scoring = timed(rescored, case.x, case.z, np.vstack([f[1] for f in found]))
            times = 1e3 * np.cumsum([searching.mean(), scoring.mean()])
            table.add_row(
                f"IVF{LISTS},{name}, {probes} probes", str(size),
                case.agreement(torch.cat(labels)), *(f"{each:.1f}" for each in times),
            )  # fmt: skip
    show(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    torch.set_grad_enabled(False)
    print("{cpu}, {instruction_set}, threads: {threads}".format_map(describe("cpu")))
    cases = [Case(out, count) for count in (FEW, CLASSES)]
    for case in cases:
        case.tune()
    speeds(cases)
    saving(cases[1], out)
    if find_spec("faiss"):
        rivals(cases[1])
