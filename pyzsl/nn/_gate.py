"""The gate as a module, for anyone's generator."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from threading import RLock
from typing import Any, Generic, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pyzsl.nn import _arguments as arguments
from pyzsl.nn import _saving as saving
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Generate
from pyzsl.nn._fitted_margin import FittedMargin
from pyzsl.nn._layers import Layers, device_of
from pyzsl.nn._settings import OF_GENERATOR, OF_LAYERS, PRECISIONS, Settings
from pyzsl.nn._snapshot import Snapshot
from pyzsl.ops import GateOutput, _checks

__all__ = ["PRECISIONS", "CounterfactualGate"]

T = TypeVar("T")

# A gate's writers take turns. The locks are kept here, so that no copy, pickle or fork has one.
_locks: WeakKeyDictionary[nn.Module, RLock] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_locks.clear)


class _Setting(Generic[T]):
    """An attribute of the gate that lives in its snapshot."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _check(self, snapshot: Snapshot) -> None:
        if self._name in (OF_GENERATOR if snapshot.fused else OF_LAYERS):
            made = "from layers" if snapshot.fused else "by from_generator"
            raise AttributeError(f"a gate made {made} has no {self._name}")

    def __get__(self, gate: "CounterfactualGate", owner: type | None = None) -> T:
        if gate is None:
            return self
        snapshot = gate._snapshot
        self._check(snapshot)
        value: T = getattr(snapshot.settings, self._name)
        return value

    def __set__(self, gate: "CounterfactualGate", value: T) -> None:
        self._check(gate._snapshot)
        gate._change(lambda old: old.with_settings(**{self._name: value}))


class CounterfactualGate(nn.Module):
    """Labels samples among seen and unseen classes by their nearest counterfactuals.

    It is for inference: it copies the layers' values, and prepares the class terms and the packed
    weights once. Inside a training loop, call `pyzsl.ops`.

    Args:
        fc1: the first layer of a generator `activation(fc2(leaky_relu(fc1(cat(z, a)))))`.
        fc2: its second layer.
        attributes: [C, A], a row for each class.
        seen: bool [C].
        attributes_first: whether `fc1` reads `cat(a, z)` instead.
        activation: "sigmoid", "identity" or "relu".
        negative_slope: of the leaky ReLU.
        k: the length of each side's list.
        scale: logits are `-scale * distance`.
        margin: a sample is seen when its log-odds exceed this.
        precision: of the product with `fc2`: "float32", "bfloat16", or "int8", whose finalists
            are scored again in float32. Where one cannot tell the classes apart, float32 runs.
        prune: whether the CPU drops a class once it cannot reach a list. No answer changes.
        memory_budget: bytes for the class terms. If they need more, each call forms them afresh.

    The options may be assigned later. Every change is all or nothing, and may run beside calls on
    other threads. `copy.copy` gives an independent gate at no cost.
    """

    k = _Setting[int]()
    scale = _Setting[float]()
    margin = _Setting[float]()
    precision = _Setting[str]()
    activation = _Setting[str]()
    negative_slope = _Setting[float]()
    prune = _Setting[bool]()
    memory_budget = _Setting[float]()
    latent_size = _Setting[int | None]()
    tile_size = _Setting[int]()

    # A call reads this once, and a change replaces it in one step.
    _snapshot: Snapshot
    # Whether a state may lack some keys. Only the gate's own `load_state_dict` is told.
    _loads_parts = False

    def __init__(
        self,
        fc1: nn.Linear,
        fc2: nn.Linear,
        attributes: Tensor,
        seen: Tensor,
        *,
        attributes_first: bool = False,
        activation: str = "sigmoid",
        negative_slope: float = 0.2,
        k: int = 10,
        scale: float = 1.0,
        margin: float = 0.0,
        precision: str = "float32",
        prune: bool = True,
        memory_budget: float = 1 << 30,
    ) -> None:
        settings = Settings(
            k, scale, margin, precision, memory_budget, activation, negative_slope,
            attributes_first, prune,
        )  # fmt: skip
        attributes, seen = arguments.classes(attributes, seen, device_of("fc2", fc2))
        layers = Layers.of(fc1, fc2, attributes, bool(attributes_first))
        self._start(settings, layers, attributes, seen)

    @classmethod
    def from_generator(
        cls,
        generate: Generate,
        attributes: Tensor,
        seen: Tensor,
        *,
        k: int = 10,
        scale: float = 1.0,
        margin: float = 0.0,
        precision: str = "float32",
        latent_size: int | None = None,
        tile_size: int = 1024,
        memory_budget: float = 1 << 30,
    ) -> Self:
        """A gate for a generator of any form, on the device of `attributes`.

        Args:
            generate: takes latents [N, ...] and attributes [N, A], and returns samples [N, ...].
                It is called, not copied: put a module in `eval` mode, and move it yourself.
            precision: "float32", or "bfloat16" to call `generate` under autocast.
            latent_size: needed only to gate without `z`.
            tile_size: the most rows in a call of `generate`.
            memory_budget: bytes for the prototypes, which gating without `z` keeps.
        """
        if not callable(generate):
            raise TypeError(f"generate must be callable, not {type(generate).__name__}")
        settings = Settings(
            k, scale, margin, precision, memory_budget, latent_size=latent_size, tile_size=tile_size
        )
        gate, device = cls.__new__(cls), torch.as_tensor(attributes).device
        gate._start(settings, generate, *arguments.classes(attributes, seen, device))
        return gate

    def _start(
        self, settings: Settings, generator: Layers | Generate, attributes: Tensor, seen: Tensor
    ) -> None:
        super().__init__()
        catalogue = Catalogue.of(attributes, seen, torch.ones_like(seen))
        self._snapshot = Snapshot.of(
            settings, generator, catalogue, attributes.new_empty(0)
        ).checked()

    def _change(self, change: Callable[[Snapshot], Snapshot]) -> Snapshot:
        """Replaces the snapshot with `change(snapshot)`, and returns that."""

        def swap() -> Snapshot:
            self.__dict__["_snapshot"] = new = change(self._snapshot)
            return new

        # On one line, so that not even a debugger can stop between the work and the release.
        with _locks.setdefault(self, RLock()): return swap()  # fmt: skip  # noqa: E701

    @property
    def attributes(self) -> Tensor:
        """[C, A]. Like `seen` and `present`, it is for reading."""
        return self._snapshot.catalogue.attributes

    @property
    def seen(self) -> Tensor:
        return self._snapshot.catalogue.seen

    @property
    def present(self) -> Tensor:
        """False for a class that has been removed."""
        return self._snapshot.catalogue.present

    @property
    def attributes_first(self) -> bool:
        """It cannot be assigned, since it has decided how `fc1` was split."""
        return self._snapshot.settings.attributes_first

    def refresh(self, fc1: nn.Linear | None = None, fc2: nn.Linear | None = None) -> None:
        """Copies the layers again after more training, and rebuilds all that follows from them.

        A gate from `from_generator` takes no layers.
        """
        self._change(lambda old: old.refreshed(fc1, fc2))

    def forward(self, x: Tensor, z: Tensor | None = None, *, normalize: bool = False) -> GateOutput:
        """Gates the samples `x` [B, D], whose latents are `z` [B, Z].

        Without `z`, each class has one prototype, generated at z = 0.
        """
        return self._snapshot.answer(x, z, bool(normalize))

    def fit_margin(self, x: Tensor, z: Tensor | None, labels: Tensor) -> float:
        """Sets and returns the margin that suits these labelled samples of both sides best.

        Best is the harmonic mean of the seen and the unseen accuracy, each a mean over classes.
        The margin then follows the sizes of the sides, until one is assigned.
        """

        def fitted(old: Snapshot) -> Snapshot:
            old.samples(x, z)
            rows = arguments.indices("labels", labels, old.catalogue.present)
            _checks.per_sample("labels", rows, "B", x)
            found = FittedMargin.of(old.answer(x, z), rows, old.catalogue)
            return old.with_settings(margin=found.margin, fitted_margin=found)

        return self._change(fitted).settings.margin

    def add_classes(self, attributes: Tensor, seen: Tensor | bool) -> Tensor:
        """Appends classes, and returns their indices. `seen` is one flag, or one for each."""
        new = self._change(lambda old: old.with_classes(attributes, seen))
        end = len(new.catalogue)
        return torch.arange(end - len(attributes), end, device=new.device)

    def remove_classes(self, indices: Tensor) -> None:
        """The other classes keep their indices, and these are not used again."""
        self._change(lambda old: old.without_classes(indices))

    def set_seen(self, indices: Tensor, seen: Tensor | bool) -> None:
        """Moves classes to a side. `seen` is one flag, or one for each."""
        self._change(lambda old: old.with_seen(indices, seen))

    def fit_shortlist(
        self, z_examples: Tensor, size: int = 128, *, centres: int = 16, components: int = 48
    ) -> None:
        """Opts in to approximate search: a sample then tries only its `size` likeliest classes.

        They are half seen and half unseen. `shortlist_agreement` measures what that costs.

        Args:
            z_examples: [N, Z], latents like those that will be gated.
            centres: the latents at which each class gets a prototype, by k-means.
            components: the numbers that stand for a class's prototypes in the search.
        """
        self._change(lambda old: old.with_shortlist(z_examples, size, centres, components))

    def clear_shortlist(self) -> None:
        """Goes back to trying every class."""
        self._change(Snapshot.without_shortlist)

    def shortlist_agreement(self, x: Tensor, z: Tensor) -> float:
        """The share of these samples that get the same label with the shortlist as without it."""
        snapshot = self._snapshot
        if snapshot.shortlist() is None:
            raise RuntimeError("the gate has no shortlist; call fit_shortlist first")
        snapshot.check_latents("z", z)
        full = snapshot.without_shortlist().answer(x, z)
        return float((snapshot.answer(x, z).label == full.label).double().mean())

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
            draft._loads_parts = True
            results.append(nn.Module.load_state_dict(draft, state_dict, strict, assign))
            return draft._snapshot

        self._change(loaded)
        return results[0]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool,
        missing: list[str], unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        others: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, others, errors)
        names = [*saving.tensors_of(self._snapshot), saving.EXTRA]
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        absent = [prefix + name for name in names if name not in given]
        missing += absent
        unexpected += [key for key in others if key.removeprefix(prefix) not in names]

        def loaded(old: Snapshot) -> Snapshot:
            if not old.fused and any(prefix + name in state for name in Layers._fields):
                raise ValueError("it holds layers, and this gate was made by from_generator")
            if absent and not self._loads_parts:
                raise ValueError(f"it lacks {', '.join(absent)}")
            whole = saving.state_of(old) | given if absent else given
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
        return other

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_snapshot": saving.pickled(state["_snapshot"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state if "_snapshot" in state else saving.migrated(state)
        snapshot = saving.unpickled(state["_snapshot"])
        super().__setstate__(state | {"_snapshot": snapshot})  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        snapshot = self._snapshot
        settings = snapshot.settings
        shortlist = f", shortlist={settings.shortlist_size}" if len(snapshot.centres) else ""
        return (
            f"classes={sum(snapshot.catalogue.sides)}, k={settings.k}, scale={settings.scale:g}, "
            f"margin={settings.margin:g}, precision={settings.precision!r}{shortlist}"
        )
