import copy

import pytest
import torch
from torch import nn

from pyzsl._core import Context, Stage, Trainer, one_cycle

STEPS, EPOCH = 7, 3


def test_a_run_is_adamw_on_the_weighted_sum_and_records_the_unweighted_terms():
    torch.manual_seed(0)
    ours, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(STEPS, 5, 3)
    theirs, rates = copy.deepcopy(ours), (0.1, 0.03)

    def terms(network, step):
        output = network(x[step])
        return {"small": (0.2, output.square().mean()), "large": (3, (output - 1).abs().mean())}

    history = Trainer(
        Stage("test", ""),
        {"first": (ours[0], rates[0]), "second": (ours[1], rates[1])},
        lambda step: terms(ours, step),
        Context(0, torch.device("cpu")),
        steps=STEPS,
        epoch=EPOCH,
        weight_decay=0.5,
        mixed=False,
    ).run()

    groups = [{"params": own.parameters(), "lr": r} for own, r in zip(theirs, rates, strict=True)]
    optimizer, large = torch.optim.AdamW(groups, weight_decay=0.5), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: one_cycle((n + 0.5) / STEPS))
    for step in range(STEPS):
        found = terms(theirs, step)
        optimizer.zero_grad()
        sum(weight * value for weight, value in found.values()).backward()
        optimizer.step()
        schedule.step()
        large.append(found["large"][1].item())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    epochs = [own.mean().item() for own in torch.tensor(large).split(EPOCH)]
    assert history["large"] == pytest.approx(epochs)
