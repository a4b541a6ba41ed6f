"""Times the modes of `CounterfactualGate` against chunked PyTorch on the CPU, at batch 32 and k 10.

    python bench/gates.py --model OUT/model --data OUT/hangul.npz --plot shortlist.png
    python bench/gates.py --random hangul

Agreement is the share of test samples whose label is that of the dense float32 gate.
"""

import argparse
from functools import partial
from itertools import cycle
from statistics import median
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from rich.table import Table

import pyzsl
from pyzsl._bench import clock, eager
from pyzsl._bench.cases import parse_shape
from pyzsl._bench.contenders import best_chunked
from pyzsl._bench.inputs import Operands
from pyzsl._environment import describe
from pyzsl.nn import CounterfactualGate, Generator
from pyzsl.report._tables import show

BATCH = 32
SIZES = (32, 64, 128, 256, 512)


class Task(NamedTuple):
    generator: Generator
    attributes: torch.Tensor
    seen: torch.Tensor
    x: torch.Tensor
    z: torch.Tensor
    z_examples: torch.Tensor
    scale: float = 1.0
    margin: float = 0.0

    def gate(self, shortlist=None, **options):
        g = self.generator
        gate = CounterfactualGate(
            g.fc1, g.fc2, self.attributes, self.seen, activation=g.activation,
            scale=self.scale, margin=self.margin, **options,
        )  # fmt: skip
        if shortlist:
            gate.fit_shortlist(self.z_examples, shortlist)
        return gate


def trained(model, data, samples):
    predictor, data = pyzsl.load(model, device="cpu")._predictor, pyzsl.load_dataset(data)
    networks, classes, calibration = predictor.model, predictor.classes, predictor.calibration

    def encoded(rows, count):
        rows = rows[torch.randperm(len(rows))[:count].numpy()]
        return networks.encode(torch.from_numpy(data.features[rows]))

    return Task(
        networks.generator, networks.describe(classes.attributes), classes.seen,
        *encoded(data.test, samples), encoded(data.train, 4096)[1],
        calibration.scale, calibration.margin,
    )  # fmt: skip


def untrained(shape, samples):
    """Samples that have nothing to do with the classes, so that next to nothing can be pruned."""
    _, classes, hidden, features = parse_shape(shape)
    return Task(
        Generator(16, 64, features, hidden_size=hidden), torch.randn(classes, 64),
        torch.rand(classes) < 0.5, torch.rand(samples, features), torch.randn(samples, 16),
        torch.randn(4096, 16),
    )  # fmt: skip


def chunked_rivals(task):
    """Each is given its class terms and weight ready made, as the gate has them."""
    g, x, z = task.generator, task.x[:BATCH], task.z[:BATCH]
    five = x, g.sample_hidden(z), g.class_hidden(task.attributes), g.fc2.weight, g.fc2.bias
    exact = task.gate(prune=False)(x, z).seen_logits
    for rival in best_chunked(Operands(*five), sigmoid=g.activation == "sigmoid"):

        def call(rival=rival):
            return eager.masked_topk(rival()[0].mul_(-task.scale), task.seen)

        torch.testing.assert_close(call()[0], exact, rtol=0.05, atol=0.05)
        yield f"chunked {str(rival.operands.x.dtype).removeprefix('torch.')}", call


def measure(task, rounds):
    """Yields each mode's name, seconds, speed-up and agreement."""
    gates = {
        "dense float32": task.gate(prune=False),
        "dense bfloat16": task.gate(prune=False, precision="bfloat16"),
        "pruned float32": task.gate(),
        "pruned bfloat16": task.gate(precision="bfloat16"),
        "int8": task.gate(precision="int8"),
        **{f"shortlist {size}": task.gate(size, precision="bfloat16") for size in SIZES},
    }
    batches = list(zip(task.x.split(BATCH), task.z.split(BATCH), strict=True))
    rivals = dict(chunked_rivals(task))
    calls = {
        name: partial(lambda gate, turns: gate(*next(turns)), gate, cycle(batches))
        for name, gate in gates.items()
    }
    times = clock.interleave(rivals | calls, rounds, least_seconds=0.15)
    best = min(rivals, key=lambda name: median(times[name]))
    labels = {name: gate(task.x, task.z).label for name, gate in gates.items()}
    for name, seconds in times.items():
        ratio = median(theirs / ours for theirs, ours in zip(times[best], seconds, strict=True))
        same = labels[name] == labels["dense float32"] if name in labels else None
        yield name, median(seconds), ratio, None if same is None else float(same.double().mean())


def plot(rows, path):
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="Speed-up over chunked PyTorch", ylabel="Agreement, %"
    )
    shortlists = [row for row in rows if row[0].startswith("shortlist")]
    others = [row for row in rows if row[0] in ("dense bfloat16", "pruned bfloat16", "int8")]
    for group, style, label in ((shortlists, "o-", "shortlists, by size"), (others, "s", None)):
        axes.plot([row[2] for row in group], [100 * row[3] for row in group], style, label=label)
        for name, _, ratio, agreement in group:
            text, place = name.removeprefix("shortlist "), (ratio, 100 * agreement)
            axes.annotate(text, place, (3, 5), textcoords="offset points", fontsize=8)
    axes.legend(loc="lower left")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.margins(0.08, 0.12)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model")
    source.add_argument("--random", metavar="SHAPE", help="cub, hangul, embed or B,C,H,D")
    parser.add_argument("--data")
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", metavar="FILE.png")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if arguments.random:
        task = untrained(arguments.random, arguments.samples)
    else:
        task = trained(arguments.model, arguments.data, arguments.samples)
    rows = list(measure(task, arguments.rounds))
    title = "{cpu}, {instruction_set}, threads: {threads}".format_map(describe("cpu"))
    table = Table("Mode", "ms", "Speed-up", "Agreement", title=title)
    for name, seconds, ratio, agreement in rows:
        share = "" if agreement is None else f"{agreement:.2%}"
        table.add_row(name, f"{1e3 * seconds:.2f}", f"{ratio:.2f}x", share)
    show(table)
    if arguments.plot:
        plot(rows, arguments.plot)
