"""Modules that are made from a line of code, and a plan's outputs beside a module's."""

import copy

import torch
from torch import nn

from pyzsl.nn._trace import trace
from tests.nn.generators import seeded, trained

with seeded():
    Z, A = torch.randn(12, 4), torch.randn(12, 5)
    INDICES, TOKENS = torch.randperm(12), torch.randint(0, 12, (12, 5))


class Net(nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function = function
        self.first, self.middle, self.last = nn.Linear(9, 10), nn.Linear(10, 10), nn.Linear(10, 8)
        self.of_z, self.of_a = nn.Linear(4, 10), nn.Linear(5, 10)
        for name, part in parts.items():
            setattr(self, name, part())

    def joined(self, z, a):
        return self.first(torch.cat([z, a], 1))

    def plain(self, z, a):
        return self.last(self.joined(z, a).relu())

    def forward(self, z, a):
        return self.function(self, z, a)


def net(function=Net.plain, **parts):
    """`function(module, z, a)` is the forward. Each of `parts` makes an attribute of that name."""
    with seeded():
        return trained(Net(function, parts))


def outputs(plan, z=Z, a=A):
    return plan(z, a.reshape(len(a), -1).float())


def in_float64(module, z=Z, a=A):
    """The module's outputs for one pair at a time."""
    module, a = copy.deepcopy(module).double(), a.double() if a.is_floating_point() else a
    with torch.no_grad():
        rows = [module(z[[row]].double(), a[[row]]) for row in range(len(z))]
    return torch.cat(rows).flatten(1)


def assert_close(found, expected):
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected.double(), rtol=1e-5, atol=2e-6)


def checked(module, z=Z, a=A):
    """Its plan, which must agree with float64 on other latents than the example."""
    plan = trace(module, z[:1], a)
    assert_close(outputs(plan, z, a), in_float64(module, z, a))
    return plan


def operations(plan):
    """Such as "load sample, add class, relu | sigmoid", where the bar stands for the head."""
    steps = [
        f"{step.operation} {step.source}"
        if step.operation in ("load", "add", "multiply")
        else step.operation
        for step in plan.steps
    ]
    return ", ".join(steps) + ("" if plan.head is None else f" | {plan.activation}")
