"""A gate of format 3 opens whole: a module's plan, priors, and a shortlist with its table."""

import pickle
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from pyzsl.nn import CounterfactualGate
from pyzsl.nn._index import Index

SAVED = Path(__file__).parent / "fixtures" / "format-3"


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 5)
        )

    def forward(self, z, attributes):
        return self.layers(torch.cat([z, attributes], 1))


def test_a_gate_gives_its_answers_from_its_saved_table(monkeypatch):
    then = {name: torch.tensor(values) for name, values in np.load(SAVED / "answers.npz").items()}
    loaded = CounterfactualGate.from_module(Generator(), torch.ones(1, 3), True, then["z"])
    monkeypatch.setattr(Index, "of", None)
    loaded.load_state_dict(safetensors.torch.load_file(SAVED / "gate.safetensors"))
    for gate in loaded, pickle.loads((SAVED / "gate.pickle").read_bytes()):
        out = gate(then["x"], then["z"])
        assert torch.equal(out.label, then["label"])
        torch.testing.assert_close(out.log_odds, then["log_odds"], atol=1e-3, rtol=0)
        assert len(gate._snapshot.shortlist().cells.classes) == 70
