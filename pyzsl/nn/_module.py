"""A module whose whole state is one snapshot: how it changes, is saved, moves and is copied."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from threading import RLock
from typing import Any, Self
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from pyzsl.nn import _saving as saving
from pyzsl.nn._gate_operator import new_handle
from pyzsl.nn._snapshot import Snapshot

# A gate's writers take turns. The locks are kept here, so that no copy, pickle or fork has one.
_locks: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_locks.clear)


class SnapshotModule(nn.Module):
    # A call reads this once, and a change replaces it in one step.
    _snapshot: Snapshot
    _handle: Tensor  # by which a compiled graph finds this module
    # Whether a state may lack some keys. Only the gate's own `load_state_dict` is told.
    _loads_parts = False

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot, self._handle = snapshot, new_handle(self)

    def _change(self, change: Callable[[Snapshot], Snapshot]) -> Snapshot:
        """Replaces the snapshot with `change(snapshot)`, and returns that."""

        def swap() -> Snapshot:
            self.__dict__["_snapshot"] = new = change(self._snapshot)
            return new

        # On one line, so that not even a debugger can stop between the work and the release.
        with _locks.setdefault(self, RLock()): return swap()  # fmt: skip  # noqa: E701

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + k: v for k, v in saving.state_of(self._snapshot).items()})

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state that is refused leaves the gate as it was."""
        results = []

        def loaded(old: Snapshot) -> Snapshot:
            draft = copy(self)
            draft._loads_parts = True  # noqa: SLF001
            results.append(nn.Module.load_state_dict(draft, state_dict, strict, assign))
            return draft._snapshot  # noqa: SLF001

        self._change(loaded)
        return results[0]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
        missing: list[str], unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        others: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, others, errors)
        own = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        names = saving.names_wanted(self._snapshot, own)
        given = {name: own[name] for name in names if name in own}
        absent = [prefix + name for name in names if name not in given]
        missing += absent
        unexpected += [key for key in others if key.removeprefix(prefix) not in names]

        def loaded(old: Snapshot) -> Snapshot:
            saving.check_source(old, own)
            if absent and not self._loads_parts:
                raise ValueError(f"it lacks {', '.join(absent)}")
            kept = saving.state_of(old) if absent else {}
            whole = {name: given[name] if name in given else kept[name] for name in names}
            return saving.loaded(old, whole, metadata.get("assign_to_params_buffers", False))

        try:
            if given:
                self._change(loaded)
        except (TypeError, ValueError) as error:
            errors.append(
                f"the state of the gate {prefix[:-1]!r} is refused: {error}"
                if prefix
                else str(error)
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a change of device. A cast is not followed: `precision` sets the arithmetic."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

        def moved(old: Snapshot) -> Snapshot:
            device = fn(old.centres.new_zeros(1)).device
            return old if device == old.device else saving.on_device(old, device)

        self._change(moved)
        return self

    def __copy__(self) -> Self:
        other = type(self).__new__(type(self))
        # Hooks and children are in dicts and sets, which the two gates must not share.
        own = self.__dict__.copy().items()
        other.__dict__.update({k: copy(v) if isinstance(v, (dict, set)) else v for k, v in own})
        other.__dict__.pop("_compiled_call_impl", None)  # it would call this gate
        other._handle = new_handle(other)  # noqa: SLF001
        return other

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_handle"]
        return {**state, "_snapshot": saving.pickled(state["_snapshot"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "_snapshot" in state else saving.migrated(state)
        snapshot = saving.unpickled(state["_snapshot"])
        super().__setstate__(state | {"_snapshot": snapshot})  # type: ignore[no-untyped-call]
        self._handle = new_handle(self)
