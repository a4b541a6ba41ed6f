"""How time and memory grow with the classes, on the CPU. Weights are random.

python bench/scale.py sweep wide changes
python bench/scale.py margin --model OUT/model --data OUT/hangul.npz
"""

import argparse
from copy import copy
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
from rich.table import Table

import pyzsl
from pyzsl._bench import clock, memory
from pyzsl._core import Classes
from pyzsl.metrics.gzsl import best_margin, scores
from pyzsl.nn import CounterfactualGate, Generator
from pyzsl.nn._outputs import outcome_of
from pyzsl.ops import counterfactual_gate
from pyzsl.report.tables import show
from pyzsl.zeroshot._catalogue import calibrated, extended

LATENT = 16
COUNTS = (10**3, 10**4, 10**5, 10**6)


class World:
    """Its samples are counterfactuals plus a little noise, as those of a trained model are."""

    def __init__(self, classes, hidden=128, features=64, attributes=32):
        self.generator = Generator(LATENT, attributes, features, hidden_size=hidden)
        self.attributes, self.seen = torch.randn(classes, attributes), torch.rand(classes) < 0.2

    def batch(self, size):
        z = torch.randn(size, LATENT)
        x = self.generator(z, self.attributes[torch.randint(len(self.seen), (size,))])
        return x + 0.1 * x.std(0, correction=0).mean() * torch.randn_like(x), z

    def gate(self, **options):
        layers = self.generator.fc1, self.generator.fc2
        return CounterfactualGate(*layers, self.attributes, self.seen, **options)


def milliseconds(call, rounds=5):
    return 1e3 * median(clock.turn(call, 0.05) for _ in range(rounds))


def sweep(_):
    table = Table(
        "C",
        "B",
        "ops ms",
        "ns a pair",
        "MiB",
        "module ms",
        "shortlist ms",
        title="hidden 128, D 64",
    )
    for classes in COUNTS:
        world = World(classes)
        g, gate, listing = world.generator, world.gate(), world.gate()
        listing.fit_shortlist(torch.randn(2048, LATENT))
        class_hidden = g.class_hidden(world.attributes)
        for samples in (1, 8, 32):
            x, z = world.batch(samples)
            five = x, g.sample_hidden(z), class_hidden, g.fc2.weight, g.fc2.bias
            call = partial(counterfactual_gate, *five, world.seen)
            time = milliseconds(call, rounds=3)
            figures = [time, 1e6 * time / (samples * classes), memory.peak_extra(call) / 2**20]
            figures += [milliseconds(partial(module, x, z), rounds=3) for module in (gate, listing)]
            table.add_row(f"{classes:,}", str(samples), *(f"{value:,.2f}" for value in figures))
    show(table)


def wide(_):
    world = World(500_000, hidden=4096, features=128, attributes=64)
    batch, gates = world.batch(1), []
    start_up = clock.seconds(lambda: gates.append(world.gate()))
    call = clock.seconds(lambda: gates.pop()(*batch))
    peak = memory.peak_extra(lambda: world.gate()(*batch))
    print(
        f"C 500,000, A 64, hidden 4096, D 128: start-up {start_up:.2f} s, one sample {call:.1f} s, "
        f"peak memory of building and calling {peak / 2**20:.0f} MiB"
    )


def changes(_):
    table = Table(
        "C", "build", "add", "remove", "set_seen", title="ms for 100 classes, with a shortlist"
    )
    for classes in COUNTS[1:]:
        world, gates = World(classes), []
        build = clock.seconds(lambda w=world, gates=gates: gates.append(w.gate()))
        gate, new = gates[0], torch.randn(100, 32)
        gate.fit_shortlist(torch.randn(2048, LATENT))
        times = []
        for indices in torch.randperm(classes)[:500].split(100):
            calls = [
                partial(gate.add_classes, new, False),
                partial(gate.set_seen, indices, True),
                partial(gate.remove_classes, indices),
            ]
            times.append([clock.seconds(call) for call in calls])
        add, move, remove = np.median(times, axis=0)
        table.add_row(
            f"{classes:,}", *(f"{1e3 * value:.2f}" for value in (build, add, remove, move))
        )
    show(table)


def margin(arguments):
    """The unseen side grows tenfold. Half of the samples fit margins, and half score them."""
    whole, data = (
        pyzsl.load(arguments.model, device="cpu").state_.fitted,
        pyzsl.load_dataset(arguments.data),
    )
    seen, unseen = torch.tensor(np.flatnonzero(data.seen)), torch.tensor(np.flatnonzero(~data.seen))
    order = torch.cat([seen, unseen[torch.randperm(len(unseen))]])
    x, labels = torch.from_numpy(data.test_features), order.argsort()[data.test_labels]
    few, fitting = len(seen) + len(unseen) // 10, torch.rand(len(labels)) < 0.5
    first = fitting & (labels < few)

    def classes(count):
        rows = order[:count]
        return Classes.numbered(whole.classes.attributes[rows], whole.classes.seen[rows])

    small = calibrated(replace(whole, classes=classes(few), trained=None), x[first], labels[first])
    model, gate = extended(small, classes(len(order))), copy(small._gate())
    gate.fit_margin(*whole.labeller.encode(x[first]), labels[first])
    gate.add_classes(model._gate().attributes[few:], seen=False)
    fitted, scored = (
        outcome_of(model.gate(x[rows]), labels[rows], gate.seen) for rows in (fitting, ~fitting)
    )
    margins = {
        "left as it was": small.calibration.margin,
        "a model's, after add_classes": model.calibration.margin,
        "a gate's, after add_classes": gate.margin,
        "refitted": best_margin(fitted),
    }
    title = f"From {few - len(seen):,} unseen classes to {len(unseen):,}"
    table = Table("Margin", "Value", "U", "S", "H", title=title)
    for name, value in margins.items():
        found = scores(scored, value)
        figures = value, found["unseen"], found["seen"], found["harmonic"]
        table.add_row(name, *(f"{figure:.1f}" for figure in figures))
    show(table)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sweep, wide, changes, margin)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model")
    parser.add_argument("--data")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name in arguments.parts:
        parts[name](arguments)
