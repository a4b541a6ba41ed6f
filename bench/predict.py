"""Times `model.predict` beside its own gate on the same test samples, exact and tuned, on the CPU.

    python bench/predict.py --model OUT/model --data OUT/hangul.npz

`predict` goes from an array of features to labels. The gate is handed the samples already encoded,
in the batches that `predict` forms. Tuning uses other samples than those that are timed.
"""

import argparse
from statistics import median
from time import perf_counter

import numpy as np
import torch
from rich.table import Table

import pyzsl
from pyzsl._bench.environment import describe
from pyzsl.report.tables import facts_table, show
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._predictor import as_mode

TUNING, EXACT, SINGLES = 2500, 1024, 500


def seconds(call, *arguments, **options):
    start = perf_counter()
    call(*arguments, **options)
    return perf_counter() - start


def measure(model, x, agreement, rounds):
    """The cells of a row. The two take turns, so that a busy moment cannot favour one."""
    predictor = model.state_.fitted
    gate = predictor._gate(as_mode(agreement=agreement))
    batches = [predictor.model.encode(rows) for rows in torch.from_numpy(x).split(BATCH)]
    times = [
        (
            seconds(model.predict, x, agreement=agreement),
            seconds(lambda: [gate(*batch) for batch in batches]),
        )
        for _ in range(rounds)
    ]
    whole, alone = map(median, zip(*times, strict=True))
    singly = [seconds(model.predict, row[None], agreement=agreement) for row in x[:SINGLES]]
    return [
        f"{len(x):,}",
        f"{len(x) / whole:,.0f}",
        f"{len(x) / alone:,.0f}",
        f"{alone / whole:.0%}",
        *(f"{1e3 * value:.2f}" for value in np.percentile(singly, [50, 99])),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--agreement", type=float, default=0.99)
    parser.add_argument("--samples", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    model, data = pyzsl.load(options.model, device="cpu"), pyzsl.load_dataset(options.data)
    rows = np.random.default_rng(0).permutation(data.test)[: TUNING + options.samples]
    tuning, x = np.split(data.features[rows], [min(TUNING, len(rows) // 2)])
    show(facts_table(describe()))
    model.predict(x[:1])  # builds the gate
    spent = seconds(model.tune, tuning, options.agreement)
    print(f"In {spent:.1f} s, tuning chose {model.state_.fitted.choice(options.agreement)}")

    table = Table(
        "search", "samples", "predict, a second", "gate, a second", "share",
        "one sample, median ms", "99th percentile",
    )  # fmt: skip
    table.add_row("exact", *measure(model, x[:EXACT], None, options.rounds))
    table.add_row("tuned", *measure(model, x, options.agreement, options.rounds))
    show(table)
    checked = x[: 4 * EXACT]
    share = model.agreement(checked, agreement=options.agreement)
    print(f"{share:.2%} of the tuned labels are exact, on {len(checked):,} of the timed samples")


if __name__ == "__main__":
    main()
