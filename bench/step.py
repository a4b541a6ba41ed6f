"""Times a TF-VAEGAN training step at CUB's published size, on the CPU and on random data.

    python bench/step.py

A step is five decoder and critic turns and one of the generator. Half of a run's steps have
feedback, so each figure is the mean of one step with it and one without.
"""

from functools import partial
from statistics import median

import torch
from plain_tfvaegan import PlainTFVAEGAN
from rich.table import Table

from pyzsl._bench import clock
from pyzsl._bench.environment import describe
from pyzsl._core import Context, Stage
from pyzsl._runtime.device import has_bfloat16
from pyzsl.report.tables import show
from pyzsl.zeroshot._preprocessing import Preparer
from pyzsl.zeroshot._presets import configs_of
from pyzsl.zeroshot._task import Task
from pyzsl.zeroshot._training import GenerativeTrainer

CPU = torch.device("cpu")


def plain(prepared, **adam):
    rival = PlainTFVAEGAN(prepared.points, prepared.prototypes[prepared.task.labels], **adam)
    return lambda: (rival.step(False), rival.step(True))


def ours(prepared, mixed):
    config = configs_of("tf-vaegan", "cub")["cub"].changed({"mixed_precision": mixed})
    trainer = GenerativeTrainer(Stage("step", "Timing"), prepared, config, Context(0, CPU))

    @torch.no_grad()
    def two_steps():
        trainer.step()
        trainer.done += trainer.epoch // 2 - 1  # on to the pass with feedback, and back
        trainer.step()
        trainer.done += trainer.epoch // 2 - 1

    return two_steps


if __name__ == "__main__":
    torch.manual_seed(0)
    task = Task(torch.rand(7040, 2048), torch.arange(7040) % 150, torch.rand(200, 312))
    prepared = Preparer(task)(None)
    builders = {
        "plain PyTorch": plain,
        "plain PyTorch, fused Adam": partial(plain, fused=True),
        "pyzsl, float32": partial(ours, mixed=False),
    }
    if has_bfloat16(CPU):
        builders["pyzsl, mixed precision"] = partial(ours, mixed=True)
    calls = {name: build(prepared) for name, build in builders.items()}
    clock.interleave(calls, 1, 0)
    times = clock.interleave(calls, 5, 0)
    title = "{cpu}, {instruction_set}, threads: {threads}".format_map(describe("cpu"))
    table = Table("Step", "Seconds", "Speed-up", title=title)
    for name, seconds in times.items():
        ratio = median(a / b for a, b in zip(times["plain PyTorch"], seconds, strict=True))
        table.add_row(name, f"{median(seconds) / 2:.2f}", f"{ratio:.2f}x")
    show(table)
