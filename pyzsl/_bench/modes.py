"""The speed and the agreement of the gate's ways of searching, beside those of its rivals."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from statistics import median

import numpy as np
import torch

from pyzsl._bench import clock, rivals
from pyzsl._bench.apart import Apart, Unavailable, forgiven
from pyzsl._bench.rivals import Faiss
from pyzsl._bench.tasks import BATCH, Task
from pyzsl.nn import CounterfactualGate

AGREEMENT = 0.99
SIZES = (32, 64, 128, 256, 512)
BASELINE, TUNED = "chunked PyTorch", f"tuned to {AGREEMENT:.0%}"
SHORTLIST, FAISS = "shortlist of ", "FAISS "
_EXACT = {"exact": "float32", "bfloat16": "bfloat16", "int8": "int8"}
_UNPRUNED = {"dense float32": "exact", "dense bfloat16": "bfloat16"}
# Of a turn, and the most that a slow mode spends on its agreement, which then has fewer samples.
_TURN_SECONDS, _LABELLING_SECONDS = 0.1, 3.0
# A tuned gate has longer, since its agreement is a promise.
_TUNED_SECONDS = 10.0


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    setting: str = ""
    agreement: float | None = None  # with the exact float32 gate's labels
    samples: int = 0  # on which that was measured
    round_seconds: Sequence[float] = ()
    speedup: float | None = None  # over the baseline at the same batch size

    @property
    def seconds(self) -> float:
        return median(self.round_seconds)


@dataclass(frozen=True)
class Modes:
    task: str
    rows: list[Row]
    tuning: str
    latency: dict[str, float]  # of the tuned gate on one sample, in seconds, by percentile
    pruning: dict[str, float]  # by precision: the time with it, over the time without
    skipped: dict[str, str]

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {
            "rows": [asdict(row) | {"seconds": row.seconds} for row in self.rows]
        }


def _ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Round by round, since the machine's speed drifts between them."""
    return median(one / other for one, other in zip(above, below, strict=True))


class _Race:
    def __init__(self, task: Task, exact: Sequence[int]) -> None:
        self.task, self.exact = task, exact
        self.rows: dict[tuple[str, int], Row] = {}
        self.turns: dict[tuple[str, int], Callable[[], float]] = {}
        self.skipped: dict[str, str] = {}

    def enter(self, row: Row, turn: Callable[[], float], labels: Sequence[int] = ()) -> None:
        if labels:
            agreement = float(np.equal(labels, self.exact[: len(labels)]).mean())
            row = replace(row, agreement=agreement, samples=len(labels))
        self.rows[row.name, row.batch], self.turns[row.name, row.batch] = row, turn

    def enter_baseline(self, batch: int) -> None:
        try:
            with forgiven():
                setting, call = rivals.chunked(self.task, batch)
        except Unavailable as reason:
            self.skipped[BASELINE] = str(reason)
        else:
            turn = forgiven()(partial(clock.turn, call, _TURN_SECONDS))
            self.enter(Row(BASELINE, batch, setting), turn)

    def enter_gate(self, row: Row, gate: CounterfactualGate, labelled: bool = True) -> list[float]:
        """Gives the seconds of each call that its agreement took."""
        samples = self.task.tested
        call = samples.in_turns(gate, row.batch)
        call()  # which may prepare or compile something
        labels: list[int] = []
        times: list[float] = []
        if labelled:
            most = _TUNED_SECONDS if row.name == TUNED else _LABELLING_SECONDS
            labels, times = samples.labelled(_label_of(gate), row.batch, most)
        self.enter(row, partial(clock.turn, call, _TURN_SECONDS), labels)
        return times

    def enter_faiss(self, apart: Apart) -> None:
        try:
            if not self.task.seen.is_cpu:
                raise Unavailable("it is timed only on a CPU")
            if find_spec("faiss") is None:
                raise Unavailable("it is not installed; pip install 'pyzsl[faiss]'")
            apart.build(Faiss, self.task)
            for dtype, size in product(apart.ask(Faiss.choose_threads), SIZES[::2]):
                row = Row(f"{FAISS}{size}, {rivals.name_of(dtype)}", BATCH)
                labels = apart.ask(Faiss.labels, size, dtype, _LABELLING_SECONDS)
                self.enter(row, partial(apart.ask, Faiss.turn, size, dtype, _TURN_SECONDS), labels)
        except Unavailable as reason:
            self.skipped["FAISS"] = str(reason)

    def run(self, rounds: int) -> dict[tuple[str, int], Row]:
        times, lost = clock.take_turns(self.turns, rounds)
        self.skipped |= {name: reason for (name, _), reason in lost.items()}
        rows = {key: replace(self.rows[key], round_seconds=own) for key, own in times.items()}
        for key, row in rows.items():
            if baseline := times.get((BASELINE, row.batch)):
                rows[key] = replace(row, speedup=_ratio(baseline, row.round_seconds))
        return rows


def _label_of(gate: CounterfactualGate) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    return lambda x, z: gate(x, z).label


@torch.no_grad()
def measure_modes(
    task: Task, *, rounds: int, exact: Sequence[int] | None = None, unpruned: bool = False
) -> Modes:
    """`exact` are the tested samples' labels, if known. `unpruned` adds the dense modes."""
    gates = {name: task.gate(precision=precision) for name, precision in _EXACT.items()}
    race = _Race(task, exact or task.tested.labelled(_label_of(gates["exact"]), BATCH)[0])
    race.enter_baseline(BATCH)
    for name, pruned in _UNPRUNED.items() if unpruned else ():
        gate = task.gate(precision=_EXACT[pruned], prune=False)
        race.enter_gate(Row(name, BATCH), gate, labelled=False)
    for name, gate in gates.items():
        race.enter_gate(Row(name, BATCH), gate, labelled=name != "exact")
    for size in SIZES:
        gate = task.gate()
        gate.fit_shortlist(task.known.z, size)
        race.enter_gate(Row(f"{SHORTLIST}{size}", BATCH), gate)
    tuned = task.gate()
    tuning = tuned.tune(*task.known, agreement=AGREEMENT)
    row = Row(TUNED, BATCH, f"{tuning.mode}, {tuning.precision}")
    race.enter_gate(row, tuned)
    with Apart() as apart:
        race.enter_faiss(apart)
        race.enter_baseline(1)
        race.enter_gate(Row("exact", 1), gates["exact"], labelled=False)
        calls = race.enter_gate(replace(row, batch=1), tuned)
        rows = race.run(rounds)

    latency = {f"p{share}": float(np.percentile(calls, share)) for share in (50, 99)}
    pruning = {
        _EXACT[pruned]: _ratio(rows[pruned, BATCH].round_seconds, rows[name, BATCH].round_seconds)
        for name, pruned in _UNPRUNED.items()
        if unpruned
    }
    return Modes(task.description, list(rows.values()), str(tuning), latency, pruning, race.skipped)
