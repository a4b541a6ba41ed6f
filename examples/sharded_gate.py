"""One gate over several processes, each of which holds a share of the classes.

torchrun --nproc-per-node 2 examples/sharded_gate.py
"""

import torch
import torch.distributed as dist

from pyzsl.nn import CounterfactualGate, Generator, ShardedGate

CLASSES = 20_000

dist.init_process_group("gloo")
torch.manual_seed(0)  # in place of loading the same weights and samples in every process
generator = Generator(8, 32, 64, hidden_size=128).requires_grad_(False)
attributes, seen = torch.randn(CLASSES, 32), torch.rand(CLASSES) < 0.2
labels, z = torch.randint(CLASSES, (16,)), torch.randn(16, 8)
x = generator(z, attributes[labels])

mine = torch.arange(dist.get_rank(), CLASSES, dist.get_world_size())
local = CounterfactualGate(generator.fc1, generator.fc2, attributes[mine], seen[mine], scale=100)
out = ShardedGate(local, mine)(x, z)

if dist.get_rank() == 0:
    print(f"{(out.label == labels).sum()} of {len(labels)} labels are right")
dist.destroy_process_group()
