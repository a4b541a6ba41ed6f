"""Any order of changes, against a model of the gate in float64 that shares no code with it."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from pyzsl.nn import CounterfactualGate

B, Z, A, H, D = 6, 2, 8, 24, 40
SCALES = st.sampled_from([1e-3, 1e-1, 1.0, 1e2, 1e4])
OFFSETS = st.sampled_from([0.0, 0.0, 1.0, 1e2, 1e4])
SEEDS = st.integers(0, 2**16)
ACTIVATIONS = {
    "identity": lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "sigmoid": lambda v: (1 + np.tanh(v / 2)) / 2,
}


class Model:
    def __init__(self):
        self.attributes = np.empty((0, A), np.float32)
        self.seen, self.present = np.empty(0, bool), np.empty(0, bool)
        self.activation, self.k, self.margin, self.precision = "identity", 2, 0.0, "float32"

    def copy_layers(self, *layers):
        self.weights = [p.detach().double().numpy() for fc in layers for p in (fc.weight, fc.bias)]

    def generate(self, z):
        """[B, C, D], and [B, C], the length of the outputs if no term in them had cancelled."""
        w1, b1, w2, b2 = self.weights
        first = (z @ w1[:, :Z].T + b1)[:, None] + self.attributes @ w1[:, Z:].T
        sizes = (abs(z) @ abs(w1[:, :Z].T) + abs(b1))[:, None] + abs(self.attributes) @ abs(
            w1[:, Z:].T
        )
        outputs = ACTIVATIONS[self.activation](np.where(first > 0, first, 0.2 * first) @ w2.T + b2)
        return outputs, np.linalg.norm(sizes @ abs(w2.T) + abs(b2) + 1, axis=-1)


class Machine(RuleBasedStateMachine):
    @initialize(seed=SEEDS, scale=SCALES, offset=OFFSETS, count=st.sampled_from([0, 3, 120]))
    def start(self, seed, scale, offset, count):
        self.model, self.random, self.scale = Model(), np.random.default_rng(seed), scale
        self.gate = CounterfactualGate(
            *self.layers(), torch.empty(0, A), True, activation="identity", k=2
        )
        self.add(count, scale, offset)

    def layers(self):
        with torch.random.fork_rng():
            torch.manual_seed(self.random.integers(1 << 30))
            layers = nn.Linear(Z + A, H), nn.Linear(H, D)
        self.model.copy_layers(*layers)
        return layers

    def append(self, attributes):
        model, seen = self.model, self.random.random(len(attributes)) < 0.4
        added = self.gate.add_classes(torch.from_numpy(attributes), torch.from_numpy(seen))
        assert added.tolist() == list(range(len(model.seen), len(model.seen) + len(seen)))
        model.attributes = np.concatenate([model.attributes, attributes])
        model.seen = np.concatenate([model.seen, seen])
        model.present = np.concatenate([model.present, np.ones_like(seen)])

    def some(self, count):
        live = np.flatnonzero(self.model.present)
        return self.random.choice(live, count) if len(live) else live

    @rule(count=st.sampled_from([1, 5, 70]), scale=SCALES, offset=OFFSETS)
    def add(self, count, scale, offset):
        self.append((offset + scale * self.random.normal(size=(count, A))).astype(np.float32))

    @rule(count=st.sampled_from([1, 9]))
    def add_duplicates(self, count):
        self.append(self.model.attributes[self.some(count)])

    @rule(count=st.sampled_from([1, 30, 999]))
    def remove(self, count):
        self.gate.remove_classes(classes := self.some(count).tolist())
        self.model.present[classes] = False

    @rule(count=st.sampled_from([1, 30]), seen=st.booleans())
    def move(self, count, seen):
        self.gate.set_seen(classes := self.some(count).tolist(), seen)
        self.model.seen[classes] = seen

    @rule()
    def refresh(self):
        self.gate.refresh(*self.layers())

    @rule(
        option=st.sampled_from(
            [
                *(("precision", name) for name in ("float32", "bfloat16", "int8")),
                *(("activation", name) for name in ACTIVATIONS),
                *(("k", k) for k in (1, 3, 500)),
                *(("margin", margin) for margin in (-1.0, 0.5)),
                *(("prune", prune) for prune in (False, True)),
                *(("memory_budget", size) for size in (0, 4 * H * 150, 1 << 30)),
            ]
        )
    )
    def change_mode(self, option):
        setattr(self.gate, *option)
        setattr(self.model, *option)

    @rule()
    def fit_shortlist(self):
        """With room for every class, so that the answer stays exact."""
        self.gate.fit_shortlist(torch.eye(Z), 1 << 14, centres=2, components=4)

    @precondition(lambda self: "shortlist" in repr(self.gate))
    @rule()
    def clear_shortlist(self):
        self.gate.clear_shortlist()

    @rule(how=st.sampled_from(["state_dict", "pickle", "copy"]))
    def save_and_load(self, how):
        old = self.gate
        if how == "state_dict":
            torch.save(old.state_dict(), file := io.BytesIO())
            self.gate = CounterfactualGate(
                nn.Linear(Z + A, H), nn.Linear(H, D), torch.ones(1, A), True
            )
            self.gate.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        else:
            self.gate = copy.copy(old) if how == "copy" else pickle.loads(pickle.dumps(old))
        old.add_classes(torch.zeros(2, A), True)

    @invariant()
    def answers_as_the_model_does(self):
        for with_z in (True, False):
            z = (with_z * self.random.normal(size=(B, Z))).astype(np.float32)
            generated, sizes = self.model.generate(z)
            sources = self.some(B)
            x = generated[np.arange(B), sources] if len(sources) else np.zeros((B, D))
            x = (x + 0.01 * min(self.scale, 1) * self.random.normal(size=x.shape)).astype(
                np.float32
            )
            out = self.gate(torch.from_numpy(x), torch.from_numpy(z) if with_z else None)
            self.check(out, np.linalg.norm(generated - x[:, None], axis=-1), sizes, with_z)

    def check(self, out, distances, sizes, with_z):
        """`distances` are not squared, so that rounding moves each by a share of its `sizes`."""
        model = self.model
        rounding = 2**-11 if with_z and model.precision == "bfloat16" else 2**-22
        slack = rounding * sizes + (1e-5 if with_z else 3e-3) * distances
        copies = (model.attributes[:, None] == model.attributes).all(-1)
        sides = model.seen & model.present, ~model.seen & model.present
        classes = torch.stack([out.seen_classes, out.unseen_classes], 1).numpy()
        logits = torch.stack([out.seen_logits, out.unseen_logits], 1).double().numpy()
        assert classes.shape == (B, 2, model.k)
        for row in range(B):
            for side, found, values in zip(sides, classes[row], logits[row], strict=True):
                count = min(model.k, side.sum())
                assert (found[count:] == -1).all()
                assert (values[count:] == -np.inf).all()
                found, values, left = found[:count], values[:count], side.copy()
                left[found] = False
                assert left.sum() == side.sum() - count
                np.testing.assert_array_less(
                    abs(np.sqrt(-values) - distances[row, found]), slack[row, found]
                )
                assert np.lexsort((found, -values)).tolist() == list(range(count))
                assert not np.tril(copies & left, -1)[found].any()
                # int8 may miss a class that is no nearer than the rounding of its first round.
                missed = 2**-9 * sizes[row] if with_z and model.precision == "int8" else 0
                least = (distances[row] - slack[row] - missed)[found].max(initial=0)
                assert ((distances[row] + slack[row] + missed)[left] >= least).all()
            listed, values = classes[row][classes[row] >= 0], logits[row][classes[row] >= 0]
            assert (values[:, None] == values)[copies[np.ix_(listed, listed)]].all()
            self.check_decision(out, row, classes[row], logits[row], [s.sum() for s in sides])

    def check_decision(self, out, row, classes, logits, counts):
        if not any(counts):
            assert out.label[row] == -1
            return
        seen, unseen = np.logaddexp.reduce(logits[:, : max(1, min(counts))], axis=1)
        rounding = 1e-6 * (1 + abs(np.nan_to_num([seen, unseen], neginf=0)).max())
        np.testing.assert_allclose(float(out.log_odds[row]), seen - unseen, atol=rounding)
        assert out.label[row] == classes[0 if out.log_odds[row] > self.model.margin else 1, 0]


TestGate = pytest.mark.slow(Machine.TestCase)
TestGate.settings = settings(
    max_examples=25,
    stateful_step_count=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
