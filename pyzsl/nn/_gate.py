"""The gate as a module, for anyone's generator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyzsl.metrics._gzsl import best_margin
from pyzsl.nn import _arguments as arguments
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Engine, Generate, Query
from pyzsl.nn._fused import Fused, Layers, Options
from pyzsl.nn._index import Index, k_means
from pyzsl.nn._outputs import outcome_of
from pyzsl.nn._prototypes import AtOrigin
from pyzsl.nn._tiled import Tiled
from pyzsl.ops import GateOutput, _checks
from pyzsl.ops._gate import decide
from pyzsl.ops._problem import Ranking

PRECISIONS = ("float32", "bfloat16", "int8")
_COLUMNS = ("attributes", "seen", "present")
_DERIVED = ("_catalogue", "_engine", "_index", "_origin")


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
            are scored again in float32.
        prune: whether the CPU drops a class once it cannot reach a list. No answer changes.
        memory_budget: bytes for the class terms. If they need more, each call forms them afresh.

    `k`, `scale` and `margin` may be assigned later, and travel in the `state_dict`.
    """

    attributes: Tensor
    seen: Tensor
    present: Tensor  # false for a class that has been removed
    centres: Tensor  # the shortlist's latents; empty without one
    _index: Index | None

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
        _checks.choice("precision", precision, PRECISIONS)
        device = arguments.layer("fc2", fc2)[0].device
        self._start(attributes, seen, device, k, scale, margin, precision, memory_budget)
        self.activation, self.negative_slope = _checks.activation(activation, negative_slope)
        self._attributes_first, self._prune = bool(attributes_first), bool(prune)
        self.refresh(fc1, fc2)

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
        _checks.choice("precision", precision, PRECISIONS[:2])
        gate, device = cls.__new__(cls), torch.as_tensor(attributes).device
        gate._start(attributes, seen, device, k, scale, margin, precision, memory_budget)
        # In a tuple, or a module would become the gate's own.
        gate._tiling = generate, _checks.integer("tile_size", tile_size, 1, 1 << 31)
        if latent_size is not None:
            gate._latent_size = _checks.integer("latent_size", latent_size, 0, 1 << 31)
        gate.refresh()
        return gate

    def _start(
        self,
        attributes: Tensor,
        seen: Tensor,
        device: torch.device,
        k: int,
        scale: float,
        margin: float,
        precision: str,
        memory_budget: float,
    ) -> None:
        super().__init__()
        self.k, self.scale, self.margin = _checks.k(k), _checks.scale(scale), _checks.margin(margin)
        self._precision = precision
        self._budget = _checks.number("memory_budget", memory_budget, 0, inf, "at least 0")
        self._tiling: tuple[Generate, int] | None = None
        self._latent_size: int | None = None
        self._shortlist_size = self._shortlist_rank = self._shortlist_classes = 0
        attributes, seen = arguments.classes(attributes, seen, device)
        for name, column in zip(_COLUMNS, (attributes, seen, torch.ones_like(seen)), strict=True):
            self.register_buffer(name, column)
        self.register_buffer("centres", attributes.new_empty(0))

    @property
    def precision(self) -> str:
        return self._precision

    def refresh(self, fc1: nn.Linear | None = None, fc2: nn.Linear | None = None) -> None:
        """Copies the layers again after more training, and rebuilds all that follows from them.

        A gate from `from_generator` takes no layers.
        """
        if self._tiling is None:
            layers = arguments.layers(
                fc1, fc2, self.attributes, self._attributes_first, self._precision
            )
            latents = layers.latent_weight.shape[1]
            if len(self.centres) and self.centres.shape[1] != latents:
                raise ValueError(
                    f"fc1 takes {latents} latents but the shortlist was fitted on "
                    f"{self.centres.shape[1]}; call clear_shortlist first"
                )
            for name, value in layers._asdict().items():
                self.register_buffer(name, value)
        elif fc1 is not None or fc2 is not None:
            raise TypeError("a gate made by from_generator is refreshed without layers")
        self._shortlist_classes = len(self.seen)
        self._prepare()

    def forward(self, x: Tensor, z: Tensor | None = None, *, normalize: bool = False) -> GateOutput:
        """Gates the samples `x` [B, D], whose latents are `z` [B, Z].

        Without `z`, each class has one prototype, generated at z = 0.
        """
        return decide(*self._rank(x, z, normalize), _checks.margin(self.margin))

    def _rank(
        self, x: Tensor, z: Tensor | None, normalize: bool, *, shortlist: bool = True
    ) -> Ranking:
        x, k, scale = self._samples(x, z), _checks.k(self.k), _checks.scale(self.scale)
        with self._own_mode():
            if z is None:
                return self._at_origin().rank(x, k, scale, bool(normalize))
            query = Query(x, z.detach(), k, scale, bool(normalize))
            if shortlist and self._index is not None and not normalize:
                listed = self._index.candidates(x, query.z, self._shortlist_size)
                query = query._replace(candidates=listed)
            return self._engine.rank(query)

    def fit_margin(self, x: Tensor, z: Tensor | None, labels: Tensor) -> float:
        """Sets and returns the margin that suits these labelled samples of both sides best.

        Best is the harmonic mean of the seen and the unseen accuracy, each a mean over classes.
        """
        self._samples(x, z)
        labels = arguments.indices("labels", labels, self.present)
        _checks.per_sample("labels", labels, "B", x)
        self.margin = best_margin(outcome_of(self(x, z), labels, self.seen))
        return self.margin

    def add_classes(self, attributes: Tensor, seen: Tensor | bool) -> Tensor:
        """Appends classes, and returns their indices. `seen` is one flag, or one for each."""
        attributes, seen = arguments.classes(attributes, seen, self.seen.device)
        width, start = self.attributes.shape[1], len(self.seen)
        _checks.sizes("attributes", attributes.shape[1], "columns", "the gate", width, "A")
        attributes = attributes.to(self.attributes.dtype)
        with self._own_mode():
            if self._index is not None or self._origin is not None:
                # A generator that refuses these attributes then leaves the gate as it was.
                self._engine.generate(self._some_latent(), attributes[:1])
            self._catalogue.add(attributes, seen)
            self._show_catalogue()
            self._engine.append(attributes)
            if self._origin is not None:
                self._origin.append(attributes)
            if self._index is not None and len(self.seen) > 2 * self._shortlist_classes:
                self._shortlist_classes = len(self.seen)
                self._prepare_index()
            elif self._index is not None:
                self._index.append(attributes)
        return torch.arange(start, len(self.seen), device=self.seen.device)

    def remove_classes(self, indices: Tensor) -> None:
        """The other classes keep their indices, and these are not used again."""
        indices = arguments.indices("indices", indices, self.present)
        self._catalogue.assign(self.present, indices, False)
        self._engine.remove(indices)
        if self._index is not None:
            self._index.remove(indices)

    def set_seen(self, indices: Tensor, seen: Tensor | bool) -> None:
        """Moves classes to a side. `seen` is one flag, or one for each."""
        indices = arguments.indices("indices", indices, self.present)
        flags = arguments.flags(seen, "indices", indices)
        self._catalogue.assign(self.seen, indices, flags)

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
        self._check_latents("z_examples", z_examples)
        if len(z_examples) == 0 or not z_examples.isfinite().all():
            raise ValueError("z_examples must have at least one row, and be finite")
        size = _checks.integer("size", size, 2, _checks.MAX_K)
        components = _checks.integer("components", components, 1, 1024)
        with self._own_mode():
            found = k_means(z_examples, _checks.integer("centres", centres, 1, 1024))
            self._index = Index(
                self._engine.generate, self._catalogue, found, components, len(self.seen)
            )
        self.centres = arguments.copy(found, found.device)
        self._shortlist_size, self._shortlist_rank = size, components
        self._shortlist_classes = len(self.seen)

    def clear_shortlist(self) -> None:
        """Goes back to trying every class."""
        self.centres, self._index = self.centres[:0], None

    def shortlist_agreement(self, x: Tensor, z: Tensor) -> float:
        """The share of these samples that get the same label with the shortlist as without it."""
        if self._index is None:
            raise RuntimeError("the gate has no shortlist; call fit_shortlist first")
        self._check_latents("z", z)
        full = decide(*self._rank(x, z, False, shortlist=False), self.margin)
        return float((self(x, z).label == full.label).double().mean())

    @contextmanager
    def _own_mode(self) -> Iterator[None]:
        """The module's `precision` decides how it multiplies, not the caller's autocast."""
        device = "cpu" if self.seen.is_meta else self.seen.device.type
        with torch.autocast(device, enabled=False), torch.no_grad():
            yield

    def _check_latents(self, name: str, z: Tensor) -> None:
        arguments.batch(name, z, "B, Z", self.seen, any_shape=self._tiling is not None)
        if self._tiling is None:
            assert self._latent_size is not None
            _checks.sizes(
                name, z.shape[1], "columns", "fc1", self._latent_size, "the size of the latent"
            )
        elif len(self.centres) and name == "z" and z.shape[1:] != self.centres.shape[1:]:
            raise ValueError(
                f"z has rows of shape {list(z.shape[1:])} but the shortlist was fitted on "
                f"{list(self.centres.shape[1:])}"
            )

    def _samples(self, x: Tensor, z: Tensor | None) -> Tensor:
        """Checks a batch, and gives `x` as the engines take it."""
        arguments.batch("x", x, "B, D", self.seen, any_shape=self._tiling is not None)
        if self._tiling is None:
            outputs = self._buffer("bias").shape[0]
            _checks.sizes(
                "x", x.shape[1], "features", "fc2", outputs, "the generator's output width"
            )
        if z is not None:
            self._check_latents("z", z)
            _checks.sizes("z", z.shape[0], "rows", "x", x.shape[0], "the batch size")
        return x.detach().flatten(1).float()

    def _buffer(self, name: str) -> Tensor:
        buffer: Tensor = getattr(self, name)
        return buffer

    def _show_catalogue(self) -> None:
        for name in _COLUMNS:
            setattr(self, name, getattr(self._catalogue, name))

    def _prepare(self) -> None:
        """Derives from the buffers what suits one machine, and is therefore never saved."""
        with self._own_mode(), torch.inference_mode(False):
            self._catalogue = Catalogue(self.attributes, self.seen, self.present)
            self._show_catalogue()
            self._engine: Engine
            if self._tiling is None:
                layers = Layers(*(self._buffer(name).float() for name in Layers._fields))
                options = Options(
                    self.activation, self.negative_slope, self._precision, self._prune, self._budget
                )
                self._latent_size = layers.latent_weight.shape[1]
                self._engine = Fused(layers, self._catalogue, options)
            else:
                self._engine = Tiled(*self._tiling, self._catalogue, self._precision == "bfloat16")
            self._origin: AtOrigin | None = None
            self._prepare_index()

    def _prepare_index(self) -> None:
        self._index = None
        if len(self.centres) and not self.centres.is_meta:
            self._index = Index(
                self._engine.generate, self._catalogue, self.centres.float(),
                self._shortlist_rank, self._shortlist_classes,
            )  # fmt: skip

    def _some_latent(self) -> Tensor:
        if len(self.centres):
            return self.centres[:1].float()
        if self._latent_size is None:
            raise ValueError("z is needed, because from_generator was given no latent_size")
        return self.seen.new_zeros(1, self._latent_size, dtype=torch.float32)

    def _at_origin(self) -> AtOrigin:
        """Made on first use: most gates never need this [C, D] table."""
        if self._origin is None:
            origin = torch.zeros_like(self._some_latent())
            self._origin = AtOrigin(self._engine.generate, origin, self._catalogue, self._budget)
        return self._origin

    def get_extra_state(self) -> Tensor:
        shortlist = self._shortlist_size, self._shortlist_rank, self._shortlist_classes
        values = [self.k, self.scale, self.margin, *shortlist]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        k, self.scale, self.margin, *shortlist = state.tolist()
        self.k = int(k)
        self._shortlist_size, self._shortlist_rank, self._shortlist_classes = map(int, shortlist)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _COLUMNS:  # without their spare room
            destination[prefix + name] = destination[prefix + name].clone()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The saved gate may have had other classes, and a shortlist or none."""
        names = *_COLUMNS, "centres"
        if all(prefix + name in state for name in names):
            attributes = state[prefix + "attributes"]
            if attributes.shape[1:] == self.attributes.shape[1:]:
                with torch.inference_mode(False):
                    for name in names:
                        setattr(
                            self, name, self._buffer(name).new_zeros(state[prefix + name].shape)
                        )
        super()._load_from_state_dict(state, prefix, *rest)
        self._prepare()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = list(self.buffers())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if any(old is not new for old, new in zip(before, self.buffers(), strict=True)):
            self._prepare()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        columns = {name: self._buffer(name).clone() for name in _COLUMNS}
        return {**state, "_buffers": state["_buffers"] | columns, **dict.fromkeys(_DERIVED)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._prepare()

    def extra_repr(self) -> str:
        shortlist = f", shortlist={self._shortlist_size}" if len(self.centres) else ""
        return (
            f"classes={sum(self._catalogue.sides)}, k={self.k}, scale={self.scale:g}, "
            f"margin={self.margin:g}, precision={self.precision!r}{shortlist}"
        )
