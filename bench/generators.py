"""Times `from_module` and `from_prototypes` against PyTorch on the CPU, at batch 32 and k 10.

    python bench/generators.py OUT
    python bench/generators.py OUT --rows prototypes

The first run trains the generators of `bench/vaes.py` and labels their test samples densely, which
takes a while. OUT keeps those, and the tuned gates. `bench/gates.py` tunes the three layers.

A rival is the fastest way that was found to do the same in PyTorch. Agreement is the share of
samples whose label is that of the exact float32 gate, or for prototypes that of float64. A
shortlist's settings are chosen on samples other than those that its agreement is reported for.
"""

import argparse
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from rich.table import Table
from torch.nn.functional import normalize
from vaes import trained

from pyzsl._bench import clock, memory
from pyzsl._bench.environment import describe
from pyzsl._bench.rivals import chunked, fastest, name_of
from pyzsl._bench.tasks import Samples, Task
from pyzsl.nn import CounterfactualGate
from pyzsl.nn._tune import tuned
from pyzsl.ops import topk_gate
from pyzsl.report.tables import show

BATCH, K = 32, 10
DTYPES = (torch.float32, torch.bfloat16)
# Tuning leaves a margin for how few its samples are, so the first may well give 99% too.
AGREEMENTS = (0.98, 0.99)
# A mode that visits every class takes long, so its agreement comes from fewer samples.
EXACT_SAMPLES = 256
PROTOTYPES, WIDTH = 100_000, 512
ROWS = ("exact", "convolutional", "prototypes")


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


def tuned_gate(task, x, z, labels, agreement, path):
    """As `gate.tune` leaves it, but without labelling the samples again. `path` keeps it."""
    if not path.exists():
        gate = gate_of(task)
        gate._change(lambda old: tuned(old, x, z, agreement, BATCH, labels)[0])
        torch.save(gate, path)
    return torch.load(path, weights_only=False)


def peak_memory(task):
    """Of a call, with a quarter of the classes and with all."""
    parts = []
    for classes in (len(task.seen) // 4, len(task.seen)):
        used = memory.peak_extra(partial(gate_of(task, classes), task.x[:BATCH], task.z[:BATCH]))
        parts += [] if used is None else [f"{used / 2**20:.1f} MiB at {classes:,} classes"]
    return ", ".join(parts)


def generator_rows(name, arguments, *, exact):
    task = trained(name, arguments.out)
    count = EXACT_SAMPLES if exact else arguments.tuning + arguments.samples
    dense = dense_labels(task, arguments.out / f"{name}-labels.pt", count)
    samples, start = (task.x[:count], task.z[:count], dense), 0 if exact else arguments.tuning
    held_out, (x, z, labels) = (
        [part[rows] for part in samples] for rows in (slice(start), slice(start, None))
    )
    precisions = ("float32", "bfloat16", "int8") if exact else ()
    gates = {f"exact, {p}": gate_of(task, precision=p) for p in precisions}
    for asked in () if exact else AGREEMENTS:
        path = arguments.out / f"{name}-tuned-{asked}-{start}.pt"
        gates[f"tuned to {asked:.0%}"] = tuned_gate(task, *held_out, asked, path)
    agreements = {mode: share(gate(x, z).label == labels) for mode, gate in gates.items()}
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
    exact, convolutional, prototypes = (name in arguments.rows for name in ROWS)
    if exact:
        yield "Three layers", generator_rows("layers", arguments, exact=True)
    if convolutional:
        yield "Convolutional", generator_rows("convolutional", arguments, exact=False)
    for metric in ("sqeuclidean", "cosine", "dot") if prototypes else ():
        yield f"Prototypes, {metric}", prototype_rows(metric, arguments.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--tuning", type=int, default=768, help="samples to tune on")
    parser.add_argument("--samples", type=int, default=512, help="others, to report on")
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
