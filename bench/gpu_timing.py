"""The timing step of `bench/gpu.py`. It writes its file after each case, in case time runs out."""

import argparse
import json
from pathlib import Path

import torch

from pyzsl._bench import measure, plan
from pyzsl._bench.environment import describe
from pyzsl._bench.modes import measure_modes
from pyzsl._bench.tasks import composed
from pyzsl._runtime.files import replacing

# For an H100 in bfloat16: the speed-up over the best PyTorch, and the share of cuBLAS's rate.
TARGETS = {"cub": (1.0, 0.7), "hangul": (1.4, 0.7), "embed": (3.0, None)}
MOST_OF_EAGERS_MEMORY = 0.01


def held_to_targets(case):
    ours, eager = case["contenders"]["pyzsl"], case["contenders"].get("eager", {})
    speedup, share = TARGETS.get(case["shape"], (None, None))
    memory = ours["peak_bytes"] / eager["peak_bytes"] if eager.get("peak_bytes") else None
    return {
        "speedup": {"measured": ours["speedup"], "at least": speedup},
        "share_of_cublas": {"measured": ours["share_of_mm"], "at least": share},
        "share_of_eager_memory": {"measured": memory, "at most": MOST_OF_EAGERS_MEMORY},
    }


def save(report, out):
    with replacing(out) as path:
        path.write_text(json.dumps(report))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dry", action="store_true")
    arguments = parser.parse_args()
    device = torch.device("cpu" if arguments.dry else "cuda:0")
    shapes, rounds = (["3,20,8,8"], 1) if arguments.dry else (list(TARGETS), 3)
    report = {"environment": describe(device), "cases": []}
    for case in plan(shapes, ["distance"], ["bfloat16"], device):
        found = measure(case, rounds=rounds, with_compile=not arguments.dry).as_json()
        report["cases"].append(found | {"targets": held_to_targets(found)})
        save(report, arguments.out)
    if not arguments.dry:
        search = measure_modes(composed().to(device), rounds=rounds)
        save(report | {"search": search.as_json()}, arguments.out)
