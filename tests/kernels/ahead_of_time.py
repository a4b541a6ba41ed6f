"""Compiles the kernels for a GPU that is not there, and prints what each one uses as JSON.

    python -m tests.kernels.ahead_of_time 90             # every tile
    python -m tests.kernels.ahead_of_time 90 functions   # every activation and metric

It goes through the real launchers, so Triton specialises each kernel as it would on that card.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from torch import bfloat16, float16, float32
from triton.backends.compiler import GPUTarget

from pyzsl._problem import Problem, Ranking
from pyzsl.kernels import _distance, _hidden_gradient
from pyzsl.kernels._tuning import Space
from pyzsl.ops import _triton
from tests.kernels.hazards import overwritten_operands
from tests.kernels.spaces import ARITHMETICS, PRODUCTS
from tests.ops.support import VARIANTS, integers, make_inputs, make_seen


def problem(grouped, arithmetic, width=256):
    """The usual problem, or one whose tiles take the other branches and the most shared memory."""
    dtype = float32 if arithmetic != "narrow" else bfloat16 if grouped else float16
    if grouped:
        return Problem(*make_inputs(8, 16, width, width, dtypes=dtype), None, None, "sigmoid", 0.2)
    inputs = make_inputs(1, 16, width, width, dtypes=[float32] * 3 + [dtype] * 2)
    return Problem(*inputs._replace(bias=None), integers(0, 16, 1, 128), None, "relu", 0.2)


def launch_product(module, problem):
    products = problem.weight.new_empty(*problem.shape, len(problem.weight))
    if module is _distance:
        module.distance_parts(problem, problem)
    elif module is _hidden_gradient:
        module.hidden_gradient(problem, problem, products, of_samples=True, of_classes=True)
    else:
        module.weight_gradient(problem, problem, products)


def launch_everything(problem, k):
    samples, seen = len(problem.x), make_seen(len(problem.class_hidden))
    losses, normalizer, target = (
        torch.ones(samples),
        torch.ones(2, samples),
        integers(0, 1, samples),
    )
    _triton.loss(problem, target, 1.0, losses, normalizer)
    gradients = problem.new_gradients([True] * 5)
    _triton.loss_backward(problem, target, 1.0, normalizer, losses, gradients)
    _triton.rank_counterfactuals(problem, seen, 1.0, Ranking.empty(problem.x, k, normalize=k < 16))


def describe(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        if "wgmma" in kernel.asm["ptx"]:
            command.append("--dump-sass")
        usage = subprocess.check_output(command, text=True)
    pattern = r"\b(?:wgmma\.mma_async|mma\.sync|cp\.async\.c[ag]|atom|red)\.[\w.]+"
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products_between_waits": [s.count("HGMMA") for s in usage.split("WARPGROUP.DEPBAR")],
        "overwritten_operands": overwritten_operands(usage),
        "instructions": sorted(set(re.findall(pattern, kernel.asm["ptx"]))),
    }


def compile_instead_of_running(architecture):
    """Returns the list that each compiled kernel joins."""
    compiled = []
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    triton.JITFunction.__getitem__ = lambda function, grid: (
        lambda **arguments: compiled.append(function.warmup(grid=grid, **arguments))
    )
    return compiled


def every_tile(architecture):
    compiled, report, described = compile_instead_of_running(architecture), [], set()

    def record(**facts):
        report.extend(describe(kernel) | facts for kernel in set(compiled) - described)
        described.update(compiled)

    for module in PRODUCTS:
        space = module.SPACE
        for arithmetic in ARITHMETICS:
            torch.backends.cuda.matmul.fp32_precision = "tf32" if arithmetic == "tf32" else "ieee"
            for place, tile in enumerate(getattr(space, arithmetic)):
                module.SPACE = Space(space.name, *[(tile,)] * 3)
                for grouped in (True, False):
                    launch_product(module, problem(grouped, arithmetic))
                    record(arithmetic=arithmetic, tile=tile, default=place == 0, grouped=grouped)
        module.SPACE = space

    launch_everything(problem(True, "narrow"), k=10)
    launch_everything(problem(False, "narrow"), k=100)
    if architecture == 90:
        # On any card, an argument equal to 1 becomes a constant, which lacks a tensor's methods.
        launch_everything(problem(True, "narrow", width=1)._replace(activation="identity"), k=1)
    launch_everything(problem(True, "narrow")._replace(**VARIANTS[0]), k=10)
    record()
    return report


def every_function(architecture):
    compiled = compile_instead_of_running(architecture)
    for options in VARIANTS:
        launch_everything(problem(True, "narrow")._replace(**options), k=10)
    return [describe(kernel) for kernel in set(compiled)]


if __name__ == "__main__":
    compile_all = every_function if "functions" in sys.argv else every_tile
    print(json.dumps(compile_all(int(sys.argv[1]))))
