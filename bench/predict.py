"""Times `model.predict` in each search mode on the CPU, from the samples to their labels.

    pyzsl demo --task hangul --out OUT
    python bench/predict.py --model OUT/model --data OUT/hangul.npz --gate distance

Beside the whole call stands its gate alone, which is handed the samples already encoded, in the
batches that `predict` forms. Tuning uses other samples than those that are timed.
"""

import argparse
from dataclasses import replace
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

TUNING, SINGLES = 2500, 200
MODES = {
    "exact": {},
    "bfloat16": {"precision": "bfloat16"},
    "int8": {"precision": "int8"},
    "shortlist of 128": {"shortlist": 128},
    "tuned to 99%": {"agreement": 0.99},
}


def seconds(call, *arguments, **options):
    start = perf_counter()
    call(*arguments, **options)
    return perf_counter() - start


def measure(model, x, exact, mode, rounds):
    """The cells of a row. The two take turns, so that a busy moment cannot favour one."""
    predictor, labels = model.state_.fitted, model.predict(x, **mode)
    gate = predictor._gate(as_mode(**mode))
    batches = [predictor.labeller.encode(rows) for rows in torch.from_numpy(x).split(BATCH)]
    times = [
        (seconds(model.predict, x, **mode), seconds(lambda: [gate(*batch) for batch in batches]))
        for _ in range(rounds)
    ]
    whole, alone = map(median, zip(*times, strict=True))
    singly = [seconds(model.predict, row[None], **mode) for row in x[:SINGLES]]
    return [
        f"{np.mean(labels == exact):.2%}",
        f"{len(x) / whole:,.0f}",
        f"{len(x) / alone:,.0f}",
        *(f"{1e3 * value:.2f}" for value in np.percentile(singly, [50, 99])),
    ]


def with_gate(model, gate):
    """Unlike `set_gate`, it keeps the margin."""
    state = model.state_
    inference = replace(state.fitted.inference, gate=gate)
    return model.with_state(replace(state, fitted=replace(state.fitted, inference=inference)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--gate", choices=["distance", "prototypes"], help="if not the model's own")
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    model, data = pyzsl.load(options.model, device="cpu"), pyzsl.load_dataset(options.data)
    model = with_gate(model, options.gate) if options.gate else model
    rows = np.random.default_rng(0).permutation(data.test)[: TUNING + options.samples]
    tuning, x = np.split(data.features[rows], [min(TUNING, len(rows) // 2)])
    show(facts_table(describe() | {"gate": model.state_.fitted.inference.gate}))
    exact, spent = model.predict(x), seconds(model.tune, tuning)
    print(f"In {spent:.1f} s, tuning chose {model.state_.fitted.choice(0.99)}")

    table = Table(
        "search", "agreement", "predict, a second", "gate, a second", "one sample, median ms",
        "99th percentile", title=f"{len(x):,} samples",
    )  # fmt: skip
    for title, mode in MODES.items():
        table.add_row(title, *measure(model, x, exact, mode, options.rounds))
    show(table)


if __name__ == "__main__":
    main()
