"""GCM-CF's per-sample classifier gate, as published and by discriminant analysis.

pyzsl train CUB --out model --set gate=discriminant --set synthetic=300
python bench/sample_gates.py model CUB
"""

import argparse
from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

import pyzsl
from pyzsl._bench import clock

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--samples", type=int, default=400)
    arguments = parser.parse_args()
    data = pyzsl.load_dataset(arguments.data)
    rows = np.random.default_rng(0).permutation(data.test)[: arguments.samples]
    x, is_seen, times = data.features[rows], data.seen[data.labels[rows]], {}
    for gate in ("classifier", "discriminant"):
        model, odds = pyzsl.load(arguments.model, device="cpu").set_gate(gate, k=1), []
        run = partial(lambda m, odds: odds.append(m.gate(x).log_odds), model, odds)
        times[gate] = clock.seconds(run)  # with whatever the gate prepares
        print(
            f"{gate}: {1e3 * times[gate] / len(x):.2f} ms a sample, "
            f"gate AUROC {roc_auc_score(is_seen, odds[0]):.4f}"
        )
    print(f"Speed-up on {len(x)} samples: {times['classifier'] / times['discriminant']:.0f}x")
