"""Times `from_module` and `from_prototypes` against PyTorch on the CPU, at batch 32 and k 10.

    python bench/generators.py OUT
    python bench/generators.py OUT --rows prototypes

The first run trains the generators of `bench/vaes.py` and labels their test samples densely, which
takes a while. OUT keeps both.

A rival is the fastest way that was found to do the same in PyTorch. Agreement is the share of
samples whose label is that of the exact float32 gate, or for prototypes that of float64. A
shortlist's settings are chosen on samples other than those that its agreement is reported for.
"""

import argparse
from bisect import bisect_left
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from rich.table import Table
from torch.nn.functional import normalize
from vaes import trained

from pyzsl._bench import clock, memory
from pyzsl._bench.rivals import chunked, fastest, name_of
from pyzsl._bench.tasks import Samples, Task
from pyzsl._environment import describe
from pyzsl.nn import CounterfactualGate
from pyzsl.ops import topk_gate
from pyzsl.report._tables import show

BATCH, K = 32, 10
DTYPES = (torch.float32, torch.bfloat16)
AGREEMENT = 0.99
# A shortlist's sizes, and its centres and components.
SIZES, INDEXES = (32, 48, 64, 128, 192, 256, 512), ((16, 48), (64, 192))
# A mode that visits every class takes long, so its agreement comes from fewer samples.
EXACT_SAMPLES = 256
PROTOTYPES, WIDTH = 100_000, 512
ROWS = ("exact", "shortlist", "convolutional", "prototypes")


class Row(NamedTuple):
    name: str
    seconds: float
    ratio: float
    agreement: float | None = None
    remark: str = ""


def share(same):
    return float(same.double().mean())


def in_turns(call, *tensors):
    """Each call takes the next batch."""
    batches = cycle(zip(*(tensor.split(BATCH) for tensor in tensors), strict=True))
    return lambda: call(*next(batches))


def race(calls, rounds):
    """A row for each call. The first is the rival."""
    times = clock.interleave(calls, rounds, least_seconds=0.15)
    rival = next(iter(times.values()))
    for name, seconds in times.items():
        ratio = median(theirs / ours for theirs, ours in zip(rival, seconds, strict=True))
        yield Row(name, median(seconds), ratio)


def gate_of(task, classes=None, **options):
    described = task.attributes[:classes], task.seen[:classes]
    return CounterfactualGate.from_module(task.generator, *described, task.z[:BATCH], **options)


def dense_labels(task, path, count):
    """Those of the first `count` samples. `path` keeps them."""
    labels = torch.load(path) if path.exists() else task.labels[:0]
    gate = gate_of(task) if len(labels) < count else None
    for start in range(len(labels), count, BATCH):
        rows = slice(start, start + BATCH)
        labels = torch.cat([labels, gate(task.x[rows], task.z[rows]).label])
        torch.save(labels, path)
    return labels[:count]


def module_rival(task):
    samples = Samples(task.x, task.z)
    setting, call = chunked(Task("", task.generator, task.attributes, task.seen, samples, samples))
    return f"PyTorch, {setting}", call


def best_shortlist(task, x, z, labels):
    """The name and the gate that are fastest at AGREEMENT on these samples."""
    # One standard error above it, since other samples will differ.
    wanted = min(1, AGREEMENT + (AGREEMENT * (1 - AGREEMENT) / len(x)) ** 0.5)

    @cache
    def fitted(precision, index, size):
        gate = gate_of(task, precision=precision)
        gate.fit_shortlist(z, size, centres=index[0], components=index[1])
        return gate

    def suffices(way, size):
        return share(fitted(*way, size)(x, z).label == labels) >= wanted

    ways = []
    for way in product(map(name_of, DTYPES), INDEXES):
        place = bisect_left(SIZES, True, key=partial(suffices, way))
        ways += [(*way, size) for size in SIZES[place : place + 1]]
    if not ways:
        return "the largest shortlist, as none sufficed", fitted("float32", INDEXES[-1], SIZES[-1])
    best = fastest({way: in_turns(fitted(*way), x, z) for way in ways})
    return "shortlist of {2}, {1[0]} centres, {1[1]} components, {0}".format(*best), fitted(*best)


def peak_memory(task):
    """Of a call, with a quarter of the classes and with all."""
    parts = []
    for classes in (len(task.seen) // 4, len(task.seen)):
        used = memory.peak_extra(partial(gate_of(task, classes), task.x[:BATCH], task.z[:BATCH]))
        parts += [] if used is None else [f"{used / 2**20:.1f} MiB at {classes:,} classes"]
    return ", ".join(parts)


def generator_rows(name, arguments, *, exact, shortlist):
    task, count = trained(name, arguments.out), 2 * arguments.samples
    dense = dense_labels(task, arguments.out / f"{name}-labels.pt", count)
    samples = task.x[:count], task.z[:count], dense
    held_out, (x, z, labels) = ([part[start::2].clone() for part in samples] for start in (0, 1))
    precisions = ("float32", "bfloat16", "int8") if exact else ()
    gates = {f"exact, {p}": gate_of(task, precision=p) for p in precisions}
    agreements = {
        mode: share(gate(x[:EXACT_SAMPLES], z[:EXACT_SAMPLES]).label == labels[:EXACT_SAMPLES])
        for mode, gate in gates.items()
    }
    if shortlist:
        mode, gate = best_shortlist(task, *held_out)
        gates[mode], agreements[mode] = gate, share(gate(x, z).label == labels)
    rival, call = module_rival(task)
    remarks = {rival: f"accuracy {share(dense == task.labels[:count]):.1%}"}
    if exact:
        remarks["exact, float32"] = peak_memory(task)
    calls = {rival: call} | {mode: in_turns(gate, x, z) for mode, gate in gates.items()}
    for row in race(calls, arguments.rounds):
        yield row._replace(agreement=agreements.get(row.name), remark=remarks.get(row.name, ""))


def embeddings(samples):
    """A table and samples that are shaped like CLIP's text and image vectors.

    Each kind has a large mean of its own, and the variance falls with the principal direction.
    """
    mixing = torch.linalg.qr(torch.randn(WIDTH, WIDTH))[0] * torch.arange(1, WIDTH + 1).rsqrt()
    own, noise = (normalize(torch.randn(n, WIDTH) @ mixing.T) for n in (PROTOTYPES, samples))
    text_mean, image_mean = normalize(torch.randn(2, WIDTH))
    x = 0.75 * image_mean + 0.3 * own[torch.randint(PROTOTYPES, (samples,))] + 0.55 * noise
    return 0.8 * text_mean + 0.6 * own, x


def product_rival(table, seen, metric, dtype, by_columns):
    """Gives the logits of a batch, less a constant for each sample, and both top-k lists."""
    table = torch.cat([table[seen], table[~seen]])
    table = normalize(table) if metric == "cosine" else table
    bias, count = table.square().sum(1).div(-2).to(dtype), int(seen.sum())
    weight = (table.T.contiguous() if by_columns else table.T).to(dtype)

    def call(x):
        x = (normalize(x) if metric == "cosine" else x).to(dtype)
        logits = torch.addmm(bias, x, weight) if metric == "sqeuclidean" else x @ weight
        return logits, logits[:, :count].topk(K), logits[:, count:].topk(K)

    return call


def prototype_rows(metric, rounds):
    torch.manual_seed(0)
    (table, x), seen = embeddings(EXACT_SAMPLES), torch.arange(PROTOTYPES) < 0.4 * PROTOTYPES
    scale = 100  # CLIP's
    gate = CounterfactualGate.from_prototypes(table, seen, metric=metric, scale=scale)
    ways = {w: product_rival(table, seen, metric, *w) for w in product(DTYPES, (False, True))}
    best = fastest({way: in_turns(call, x) for way, call in ways.items()})

    def labels_of(call):
        factor = 2 * scale if metric == "sqeuclidean" else scale
        return topk_gate(factor * call(x)[0].double(), seen).label

    exact = labels_of(product_rival(table.double(), seen, metric, torch.float64, False))
    calls = {f"PyTorch, {name_of(best[0])}": ways[best], "exact": gate}
    rows = race({name: in_turns(call, x) for name, call in calls.items()}, 3 * rounds)
    for row, labels in zip(rows, (labels_of(ways[best]), gate(x).label), strict=True):
        yield row._replace(agreement=share(labels == exact))


def sections(arguments):
    exact, shortlist, convolutional, prototypes = (name in arguments.rows for name in ROWS)
    if exact or shortlist:
        yield "Three layers", generator_rows("layers", arguments, exact=exact, shortlist=shortlist)
    if convolutional:
        rows = generator_rows("convolutional", arguments, exact=False, shortlist=True)
        yield "Convolutional", rows
    for metric in ("sqeuclidean", "cosine", "dot") if prototypes else ():
        yield f"Prototypes, {metric}", prototype_rows(metric, arguments.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--samples", type=int, default=1024, help="to choose on, and to report on")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    title = "{cpu}, {instruction_set}, threads: {threads}".format_map(describe("cpu"))
    table = Table("Classes", "Mode", "ms", "Speed-up", "Agreement", "Remark", title=title)
    for section, rows in sections(arguments):
        for name, seconds, ratio, agreement, remark in rows:
            same = "" if agreement is None else f"{agreement:.2%}"
            table.add_row(section, name, f"{1e3 * seconds:.2f}", f"{ratio:.2f}x", same, remark)
    show(table)
