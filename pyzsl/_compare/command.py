"""`pyzsl.compare`: checks what is asked for, runs what is missing, and writes the tables."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from hashlib import sha256
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import pyzsl
from pyzsl._checks import integer
from pyzsl._compare.folder import TableFolder
from pyzsl._compare.rows import OPTIONS, rows_of
from pyzsl._compare.runs import Runner
from pyzsl._compare.table import Comparison, write_runs
from pyzsl._core import as_seed, as_settings, digest
from pyzsl._io.dataset import Dataset
from pyzsl._runtime.device import Device

_MOST_SEEDS = 1000


def _seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable):
        return [*range(integer("seeds", seeds, 1, _MOST_SEEDS))]
    found = [*dict.fromkeys(map(as_seed, islice(seeds, _MOST_SEEDS + 1)))]
    integer("the number of seeds", len(found), 1, _MOST_SEEDS)
    return found


def _plain(value: Any) -> Any:
    """A checked setting, as JSON holds it."""
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _data_digest(runner: Runner, data: Dataset, has_unlabeled: bool) -> str:
    task, rows = runner.problem.task, np.sort(data.test)  # whose order changes no score
    test = map(torch.from_numpy, (data.features[rows], data.labels[rows]))
    unlabeled = task.unlabeled if has_unlabeled else None
    arrays = digest(task.x, task.labels, task.attributes, *test, unlabeled)
    return sha256(f"{arrays}{data.parts!a}".encode()).hexdigest()[:12]


def compare(
    data: Dataset,
    methods: str | Sequence[str] = "gcm-cf",
    *,
    seeds: int | Iterable[int] = 3,
    vary: Mapping[str, Iterable[Any]] | None = None,
    rows: Sequence[Mapping[str, Any]] = (),
    out: str | os.PathLike[str] | None = None,
    preset: str = "fast",
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    transductive: bool = False,
    unlabeled: Any = None,
    protocol: str = "validated",
    baselines: bool = True,
    device: Device = None,
    progress: bool = False,
) -> Comparison:
    """Trains zero-shot models over seeds and settings, and scores them on `data.test`.

    Args:
        data: without test samples, the scores are those on held-out training classes.
        methods: "gcm-cf", "tf-vaegan" or their relatives. The first gives the first row.
        seeds: their number, counting from 0, or the seeds themselves.
        vary: lists of values by name: of a setting, `preset`, `transductive` or `protocol`. Each
            method gets a row for every combination.
        rows: further rows, each a dict of its changes, which may include `method`.
        out: the folder for the tables. Runs that it holds already are not made again.
        preset: as in `GCMCF`, and so are `settings`, `epochs`, `device` and `progress`.
        transductive: whether training also reads the unseen classes' test samples, unlabelled.
        unlabeled: [M, D], samples to read in their place.
        protocol: "published" scores each run's best test epoch, as the papers do.
        baselines: whether to add ESZSL and the kernel-ridge prototypes.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a pyzsl.Dataset, not {type(data).__name__}")
    given = as_settings(settings)
    if twice := given.keys() & {*OPTIONS, *["epochs"] * (epochs is not None)}:
        raise ValueError(f"{min(twice)} is an argument of its own, and not one of the settings")
    given |= {} if epochs is None else {"epochs": epochs}
    transductive = _plain(transductive) or unlabeled is not None
    options = {"preset": preset, "protocol": protocol, "transductive": transductive}
    table, wanted = rows_of(options | given, methods, vary, rows), _seeds(seeds)
    runner = Runner(data, unlabeled, table, device, progress)
    identity = options | {name: _plain(value) for name, value in given.items()}
    identity["digest of the data"] = _data_digest(runner, data, unlabeled is not None)
    identity["pyzsl version"] = pyzsl.__version__

    with TemporaryDirectory() if out is None else nullcontext(out) as path:
        folder = TableFolder(Path(path), identity)
        folder.share(seed=folder.shared.get("seed", wanted[0]))
        missing = [
            (r, seed) for seed in wanted for r in runner.order if not folder.has(r.key, seed)
        ]
        write_runs(folder, table)
        for number, (row, seed) in enumerate(missing, start=1):
            runner.run(row, seed, folder, f"{number} of {len(missing)}")
            write_runs(folder, table)
        has_own = any("baselines" in run for run in folder.records if run["key"] == table[0].key)
        if baselines and not has_own and "baselines" not in folder.shared:
            folder.share(baselines=runner.baselines(folder))
        comparison = Comparison.of(folder, table, baselines)
        comparison.write(folder.path)
    return comparison
