"""What a `fit` has done so far, in one file from which it can go on."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from torch import Tensor

from pyzsl._core import storage
from pyzsl._core.distributed import ALONE, ProcessGroup
from pyzsl._core.provenance import Provenance
from pyzsl._io.reading import file_context
from pyzsl._runtime.files import replacing
from pyzsl._runtime.warn import warn

_SET_ASIDE = "checkpoint-earlier.safetensors"
# Checkpoints are this many seconds apart, or further if writing would take over 3% of the time.
_INTERVAL, _WORK_PER_WRITE = 10.0, 30

Folder = str | os.PathLike[str]


class StageResult(NamedTuple):
    tensors: Mapping[str, Tensor]
    notes: dict[str, Any]


class Checkpoint:
    """The results of finished stages, and the latest state of the run under way.

    `identity` holds all that decides the result. Without a folder, nothing is kept.
    """

    FILE = "checkpoint.safetensors"

    def __init__(
        self,
        folder: Path | None = None,
        identity: Mapping[str, Any] = {},
        group: ProcessGroup = ALONE,
        *,
        resume: bool = False,
    ) -> None:
        self._identity = dict(identity)
        self._file = None if folder is None or group.rank else folder / self.FILE
        self._stages = group.broadcast(lambda: self._open(resume))
        self._next = monotonic() + _INTERVAL

    @classmethod
    def of(
        cls, folder: Folder | None, provenance: Provenance, group: ProcessGroup, *, resume: bool
    ) -> "Checkpoint":
        """For the fit that `provenance` describes."""
        if resume and folder is None:
            raise ValueError("resume needs checkpoint, the folder to resume from")
        identity = {
            **provenance.parameters,
            "method": provenance.method,
            "protocol": provenance.details.get("protocol"),
            "hash of the training data": provenance.training_data_sha256,
            "pyzsl version": provenance.versions["pyzsl"],
        }
        group.require_same("training data and settings", identity)
        return cls(None if folder is None else Path(folder), identity, group, resume=resume)

    def _open(self, resume: bool) -> dict[str, StageResult]:
        if (file := self._file) is None:
            return {}
        storage.prepare_folder(file.parent)
        if not file.exists():
            if resume:
                warn(f"{file.parent}: holds no checkpoint; starting afresh")
            return {}
        if not resume:
            aside = file.replace(file.with_name(_SET_ASIDE))
            warn(f"starting afresh, not resuming; the earlier checkpoint is now {aside}")
            return {}
        with file_context(file):
            tensors, config = storage.read(file)
            theirs = config.get("identity", {})
            for name, ours in self._identity.items():
                if theirs.get(name) != ours:
                    raise ValueError(
                        f"cannot resume: its {name} is {theirs.get(name)!r}, and now it is {ours!r}"
                    )
        return {
            n: StageResult(storage.take(n, tensors), notes) for n, notes in config["stages"].items()
        }

    def _write(self, stages: Mapping[str, StageResult]) -> None:
        if self._file is None:
            return
        start, tensors = monotonic(), dict[str, Tensor]()
        for name, state in stages.items():
            tensors |= storage.prefixed(name, state.tensors)
        notes = {name: state.notes for name, state in stages.items()}
        with replacing(self._file) as file:
            file.write_bytes(storage.pack(tensors, {"identity": self._identity, "stages": notes}))
        self._next = monotonic() + max(_INTERVAL, _WORK_PER_WRITE * (monotonic() - start))

    def stage(self, name: str, compute: Callable[[], StageResult]) -> StageResult:
        """Computes a stage's result, unless it is known."""
        if name in self._stages:
            return self._stages[name]
        state = compute()
        if self._file is not None:
            self._stages[name] = state
            self._write(self._stages)
        return state

    def due(self) -> bool:
        return self._file is not None and monotonic() >= self._next

    def unfinished(self, name: str) -> StageResult | None:
        return self._stages.pop(f"{name} so far", None)

    def keep_unfinished(self, name: str, state: StageResult) -> None:
        self._write(self._stages | {f"{name} so far": state})
