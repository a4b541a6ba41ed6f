"""A change is all or nothing, whatever interrupts it or runs beside it."""

import copy
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pyzsl.nn
from tests.nn.many import World, assert_ranks, assert_same
from tests.tiers import every

SOURCES = str(Path(pyzsl.nn.__file__).parent) + os.sep
CHANGES = {
    "add": lambda gate, w: gate.add_classes(w.attributes[[0, 41, 42]], True),
    "double": lambda gate, w: gate.add_classes(w.attributes[40:], w.seen[40:]),
    "remove": lambda gate, w: gate.remove_classes(range(20)),
    "move": lambda gate, w: gate.set_seen(range(20), True),
    "refresh": lambda gate, w: gate.refresh(w.other.fc1, w.other.fc2),
    "fit_shortlist": lambda gate, w: gate.fit_shortlist(w.z, 2, centres=1, components=1),
    "clear_shortlist": lambda gate, w: gate.clear_shortlist(),
    "fit_margin": lambda gate, w: gate.fit_margin(w.x, w.z, torch.arange(19)),
    "load": lambda gate, w: gate.load_state_dict(w.state),
    "load in a parent": lambda gate, w: torch.nn.Sequential(gate).load_state_dict(
        {f"0.{name}": value for name, value in w.state.items()}
    ),
    "assign": lambda gate, w: setattr(gate, "activation", "relu"),
}
changes = pytest.mark.parametrize("change", every(3, CHANGES.values()), ids=CHANGES)


@pytest.fixture(scope="module")
def w():
    world = World(90, 8, 33)
    world.other = World(30, 8, 33, seed=1)
    world.state = world.other.gate(k=2, margin=1.0).state_dict()
    return world


def prepared(w):
    gate = w.gate(slice(40), k=3, precision="int8")
    gate.fit_shortlist(w.z, 4, centres=1, components=2)
    gate(w.x)
    return gate


def look(gate, w):
    """All that can be seen of a gate, in a form that `==` compares."""
    answers = [tuple(vars(gate(w.x[:3], z)).values())[:-1] for z in (w.z[:3], None)]
    tensors = (*answers[0], *answers[1], *gate.state_dict().values())
    return [tensor.numpy().tobytes() for tensor in tensors]


def at_each_line(visit, call):
    """Runs `call`, and visit(place) before each line of `pyzsl.nn` that it runs."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCES):
            return None
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(before)


@pytest.mark.slow
@changes
def test_an_interrupt_at_any_line_leaves_the_gate_as_before_or_as_after(w, change):
    original, done, places = prepared(w), prepared(w), {}
    at_each_line(places.setdefault, lambda: change(done, w))
    before, after = look(original, w), look(done, w)
    assert before != after
    with ThreadPoolExecutor(1) as other_thread:
        for place in places:
            gate = copy.copy(original)

            def interrupt(here, place=place):
                if here == place:
                    raise KeyboardInterrupt

            try:
                at_each_line(interrupt, lambda gate=gate: change(gate, w))
            except KeyboardInterrupt:
                assert look(gate, w) in (before, after), place
                other_thread.submit(setattr, gate, "k", 1).result(timeout=60)
    change(original, w)
    assert look(original, w) == after


@changes
def test_calls_and_saves_in_the_middle_of_a_change_see_one_side_of_it(w, change):
    gate, looks, met = prepared(w), [], set()
    before = look(gate, w)

    def peek(place):
        if place not in met:
            met.add(place)
            looks.append(other_thread.submit(look, gate, w).result(timeout=60))

    with ThreadPoolExecutor(1) as other_thread:
        at_each_line(peek, lambda: change(gate, w))
    after = look(gate, w)
    assert before in looks
    assert all(seen in (before, after) for seen in looks)


@pytest.mark.parametrize(
    "read",
    [
        lambda gate, w: gate(w.x, w.z),
        lambda gate, w: gate(w.x),
        lambda gate, w: pickle.loads(pickle.dumps(gate))(w.x, w.z),
    ],
    ids=["with z", "without z", "pickle"],
)
def test_changes_in_the_middle_of_a_call_do_not_reach_it(w, read):
    gate, expected, found = prepared(w), read(prepared(w), w), []
    names = iter(["add", "move", "remove", "double", "assign", "refresh", "load"])

    def change(place):
        if not place[0].endswith(("_gate.py", "_module.py")) and (name := next(names, None)):
            CHANGES[name](gate, w)

    at_each_line(change, lambda: found.append(read(gate, w)))
    assert gate.k == 2
    assert_same(found[0], expected)


def test_writers_on_several_threads_lose_nothing():
    w = World(classes=200)
    gate, interval = w.gate(slice(0)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            rows = pool.map(gate.add_classes, w.attributes.split(1), w.seen.split(1))
            rows = torch.cat(list(rows))
    finally:
        sys.setswitchinterval(interval)
    assert torch.equal(gate.attributes[rows], w.attributes)
    assert_ranks(gate(w.x, w.z), w.logits(w.z)[:, rows.argsort()], w.seen[rows.argsort()])


@pytest.mark.parametrize("options", every(3, [{}, {"tiled": True}, {"precision": "int8"}]), ids=str)
def test_copies_share_their_tables_and_then_go_their_own_ways(options):
    w = World()

    def start():
        gate = w.gate(slice(600), **options)
        gate.fit_shortlist(w.z, 60)
        gate(w.x)
        return gate

    def go(gate, rows, margin):
        gate.add_classes(w.attributes[w.labels[rows]] + 0.01, False)
        gate.remove_classes(w.labels[rows] % 600)
        gate.margin = margin
        return gate

    first = start()
    second, third = copy.copy(first), copy.copy(first)
    assert second.attributes.data_ptr() == first.attributes.data_ptr()
    second.register_forward_hook(lambda *_: None)
    assert not first._forward_hooks
    ways = (slice(9), 1.0), (slice(9, 19), -1.0)
    go(second, *ways[0]), go(first, *ways[1])
    for z in (w.z, None):
        assert_same(second(w.x, z), go(start(), *ways[0])(w.x, z))
        assert_same(first(w.x, z), go(start(), *ways[1])(w.x, z))
        assert_same(third(w.x, z), start()(w.x, z))


def test_a_generator_that_fails_on_a_later_class_leaves_the_gate_as_it_was():
    w = World()

    def generate(z, attributes):
        if (attributes > 100).any():
            raise OverflowError
        return w.generate(z, attributes)

    gate = pyzsl.nn.CounterfactualGate.from_generator(generate, w.attributes, w.seen)
    gate.fit_shortlist(w.z, 30)
    before = look(gate, w)
    with pytest.raises(OverflowError):
        gate.add_classes(torch.cat([w.attributes[:5], w.attributes[:1] + 1000]), False)
    assert look(gate, w) == before
