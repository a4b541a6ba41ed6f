"""The gate as a module, for anyone's generator."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from pyzsl import _checks
from pyzsl.nn import _answers as answers
from pyzsl.nn import _arguments as arguments
from pyzsl.nn import _gate_operator as gate_operator
from pyzsl.nn import _sources as sources
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Generate
from pyzsl.nn._fitted_margin import FittedMargin
from pyzsl.nn._layers import Layers, device_of
from pyzsl.nn._module import SnapshotModule
from pyzsl.nn._plan import Plan
from pyzsl.nn._settings import PRECISIONS, SOURCES_WITH, Settings
from pyzsl.nn._snapshot import Snapshot
from pyzsl.nn._tune import Tuning, tuned
from pyzsl.ops import GateOutput

__all__ = ["PRECISIONS", "CounterfactualGate"]


def _setting(name: str) -> Any:
    """A property of the gate that lives in its snapshot."""

    def read(self: "CounterfactualGate") -> Any:
        snapshot = self._snapshot
        source = snapshot.plan.source
        if source not in SOURCES_WITH.get(name, sources.MADE):
            raise AttributeError(f"a gate made {sources.MADE[source]} has no {name}")
        return getattr(snapshot.settings, name)

    def write(self: "CounterfactualGate", value: Any) -> None:
        read(self)  # refuses a setting that this kind of gate lacks
        self._change(lambda old: old.with_settings(**{name: value}))

    return property(read, write)


class CounterfactualGate(SnapshotModule):
    """Labels samples among seen and unseen classes by their nearest counterfactuals.

    It is for inference: it copies the layers' values, and prepares the class terms and the packed
    weights once. Inside a training loop, call `pyzsl.ops`. For other generators there are
    `from_module`, `from_prototypes` and `from_generator`.

    Args:
        fc1: the first layer of a generator `activation(fc2(leaky_relu(fc1(cat(z, a)))))`.
        fc2: its second layer.
        attributes: [C, A], a row for each class.
        seen: bool [C], whether each class had training samples.
        attributes_first: whether `fc1` reads `cat(a, z)` instead.
        activation: "sigmoid", "identity", "relu" or "tanh".
        negative_slope: the leaky ReLU's slope below zero.
        k: how many of the best seen and of the best unseen classes are listed, and averaged.
        metric: "sqeuclidean", "cosine" or "dot".
        scale: logits are `-scale` times the squared distance, or `scale` times the similarity.
        prior: [C], added to each class's logit.
        margin: a sample is seen when its log-odds exceed this.
        precision: "float32", "bfloat16" or "int8". int8 scores its best classes again in float32,
            and both give way to float32 where they cannot tell the classes apart.
        prune: whether the CPU drops a class once it cannot reach a list. No answer changes.
        memory_budget: bytes for keeping each class's part of `fc1`. Beyond it, calls compute them.

    The options may be assigned later. Every change is all or nothing, and may run beside calls on
    other threads. `copy.copy` gives an independent gate at no cost.
    """

    k: int = _setting("k")
    scale: float = _setting("scale")
    margin: float = _setting("margin")
    metric: str = _setting("metric")
    precision: str = _setting("precision")
    activation: str = _setting("activation")
    negative_slope: float = _setting("negative_slope")
    prune: bool = _setting("prune")
    memory_budget: float = _setting("memory_budget")
    latent_size: int | None = _setting("latent_size")
    tile_size: int = _setting("tile_size")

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
        metric: str = "sqeuclidean",
        prior: Tensor | None = None,
        precision: str = "float32",
        prune: bool = True,
        memory_budget: float = 1 << 30,
    ) -> None:
        settings = Settings(
            k, scale, margin, precision, memory_budget, activation, negative_slope,
            attributes_first, prune, metric=metric,
        )  # fmt: skip
        attributes = arguments.rows("attributes", attributes, device_of("fc2", fc2))
        layers = Layers.of(fc1, fc2, attributes, bool(attributes_first))
        super().__init__(_first(settings, layers, attributes, seen, prior))

    @classmethod
    def _holding(cls, snapshot: Snapshot) -> Self:
        gate = cls.__new__(cls)
        SnapshotModule.__init__(gate, snapshot)
        return gate

    @classmethod
    def from_module(
        cls,
        generator: nn.Module,
        attributes: Tensor,
        seen: Tensor,
        example_z: Tensor,
        *,
        k: int = 10,
        scale: float = 1.0,
        margin: float = 0.0,
        metric: str = "sqeuclidean",
        prior: Tensor | None = None,
        precision: str = "float32",
        prune: bool = True,
        tile_size: int = 1024,
        memory_budget: float = 1 << 30,
    ) -> Self:
        """A gate for your own generator, on the device of `attributes`.

        The module is read into a `plan`, which is checked against it and holds copies of its
        weights. Print `gate.plan` to see whether it runs on the fused kernels, or why not.

        Args:
            generator: called as `generator(z, a)`, with a row of each for every sample.
            attributes: [C, ...], each class as the module takes it. Integers suit an embedding.
            example_z: [N, ...], a few latents like those that will be gated.
            tile_size: the most rows in a call of a generator that is not fused.
        """
        settings = Settings(
            k, scale, margin, precision, memory_budget, prune=prune, tile_size=tile_size,
            metric=metric,
        ).checked()  # fmt: skip
        given = torch.as_tensor(attributes).detach()
        plan = sources.plan_of_module(generator, example_z, given)
        rows = arguments.rows_for(plan, given, given.device)
        return cls._holding(_first(settings, plan, rows, seen, prior))

    @classmethod
    def from_prototypes(
        cls,
        table: Tensor,
        seen: Tensor,
        *,
        k: int = 10,
        scale: float = 1.0,
        margin: float = 0.0,
        metric: str = "sqeuclidean",
        prior: Tensor | None = None,
        precision: str = "float32",
        prune: bool = True,
        memory_budget: float = 1 << 30,
    ) -> Self:
        """A gate without a generator, on the device of `table`. Call it as `gate(x)`.

        Args:
            table: [C, D], an embedding for each class. It becomes the gate's `attributes`.
            metric: "cosine" suits CLIP's text vectors, and "dot" the weight of a linear head,
                with its bias as the `prior`.
        """
        settings = Settings(k, scale, margin, precision, memory_budget, prune=prune, metric=metric)
        rows = arguments.rows("table", table, torch.as_tensor(table).device)
        plan = sources.plan_of_prototypes(rows.shape[1])
        return cls._holding(_first(settings, plan, rows, seen, prior))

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
        metric: str = "sqeuclidean",
        prior: Tensor | None = None,
        precision: str = "float32",
        latent_size: int | None = None,
        tile_size: int = 1024,
        memory_budget: float = 1 << 30,
    ) -> Self:
        """A gate that calls any function, tile by tile, on the device of `attributes`.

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
            k, scale, margin, precision, memory_budget, latent_size=latent_size,
            tile_size=tile_size, metric=metric,
        )  # fmt: skip
        rows = arguments.rows("attributes", attributes, torch.as_tensor(attributes).device)
        return cls._holding(_first(settings, sources.plan_of_callable(generate), rows, seen, prior))

    @property
    def plan(self) -> Plan:
        """How the generator is computed. Print it to see the path that it takes."""
        return self._snapshot.plan

    @property
    def attributes(self) -> Tensor:
        """A row for each class. Like `seen` and `present`, it is for reading."""
        snapshot = self._snapshot
        return snapshot.plan.as_given(snapshot.catalogue.attributes)

    @property
    def prior(self) -> Tensor | None:
        """[C], or None for none. To change it, assign another."""
        prior = self._snapshot.catalogue.prior
        return None if prior is None else prior.clone()

    @prior.setter
    def prior(self, prior: Tensor | None) -> None:
        self._change(lambda old: old.with_prior(prior))

    def __setattr__(self, name: str, value: Any) -> None:
        # A module would register a parameter, such as a linear head's bias, as its own.
        plain = name == "prior" and isinstance(value, Tensor)
        super().__setattr__(name, value.detach() if plain else value)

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

    def refresh(
        self,
        *given: Any,
        fc1: nn.Linear | None = None,
        fc2: nn.Linear | None = None,
        example_z: Tensor | None = None,
    ) -> None:
        """Reads the generator again after more training, and rebuilds all that follows from it.

        Give what the gate was made of: `refresh(fc1, fc2)`, `refresh(generator)` with or without
        an `example_z`, or `refresh(table)`. After `from_generator`, give nothing.
        """
        given += tuple(part for part in (fc1, fc2, example_z) if part is not None)

        def refreshed(old: Snapshot) -> Snapshot:
            return old.refreshed(*sources.read_again(old.plan, old.catalogue, old.settings, given))

        self._change(refreshed)

    def forward(
        self,
        x: Tensor,
        z: Tensor | None = None,
        *,
        normalize: bool = False,
        allowed: Tensor | None = None,
    ) -> GateOutput:
        """Gates the samples `x` [B, D], whose latents are `z` [B, Z].

        Without `z`, each class has one prototype, generated at z = 0. `allowed` is bool [C] or
        [B, C]: this call then answers as if the other classes had been removed.
        """
        return gate_operator.answer(self._snapshot, self._handle, x, z, bool(normalize), allowed)

    def fit_margin(self, x: Tensor, z: Tensor | None, labels: Tensor) -> float:
        """Sets and returns the margin that suits these labelled samples of both sides best.

        Best is the harmonic mean of the seen and the unseen accuracy, each a mean over classes.
        The margin then follows the sizes of the sides, until one is assigned.
        """

        def fitted(old: Snapshot) -> Snapshot:
            answers.samples(old, x, z)
            rows = arguments.indices("labels", labels, old.catalogue.present)
            _checks.per_sample("labels", rows, "B", x)
            found = FittedMargin.of(answers.answer(old, x, z), rows, old.catalogue)
            return old.with_settings(margin=found.margin, fitted_margin=found)

        return self._change(fitted).settings.margin

    def add_classes(
        self, attributes: Tensor, seen: Tensor | bool, *, prior: Tensor | float | None = None
    ) -> Tensor:
        """Appends classes, and returns their indices.

        `seen` is one flag, or one for each. So is `prior`, which is otherwise zero.
        """
        new = self._change(lambda old: old.with_classes(attributes, seen, prior))
        end = len(new.catalogue)
        return torch.arange(end - len(attributes), end, device=new.device)

    def remove_classes(self, indices: Tensor) -> None:
        """The other classes keep their indices, and these are not used again."""
        self._change(lambda old: old.without_classes(indices))

    def set_seen(self, indices: Tensor, seen: Tensor | bool) -> None:
        """Moves classes to a side. `seen` is one flag, or one for each."""
        self._change(lambda old: old.with_seen(indices, seen))

    def tune(
        self, x: Tensor, z: Tensor | None = None, agreement: float = 0.99, *, batch_size: int = 32
    ) -> Tuning:
        """Picks the fastest search on this machine that keeps `agreement` of the exact labels.

        Most of the samples are held out, and must show that agreement with 95% confidence: 0.99
        takes 400 samples at the least. If nothing faster shows it, the search is exact.

        Args:
            x: [N, ...], samples like those that will be gated. They need no labels.
            z: their latents. Prototypes need none.
            batch_size: the number of samples in each call that is timed.
        """
        results = []

        def change(old: Snapshot) -> Snapshot:
            new, result = tuned(old, x, z, agreement, batch_size)
            results.append(result)
            return new

        self._change(change)
        return results[0]

    def fit_shortlist(
        self,
        z_examples: Tensor | None = None,
        size: int = 128,
        *,
        centres: int = 16,
        components: int = 48,
    ) -> None:
        """Opts in to approximate search: a sample then tries only its `size` likeliest classes.

        They are half seen and half unseen. `shortlist_agreement` measures what that costs.

        Args:
            z_examples: [N, Z], latents like those that will be gated. Prototypes need none.
            centres: how many typical latents every class is generated at, to guess from.
            components: how many numbers a class's generated samples are compressed to.
        """
        self._change(lambda old: old.with_shortlist(z_examples, size, centres, components))

    def clear_shortlist(self) -> None:
        """Goes back to trying every class."""
        self._change(Snapshot.without_shortlist)

    def shortlist_agreement(self, x: Tensor, z: Tensor | None = None) -> float:
        """The share of these samples that get the same label with the shortlist as without it."""
        snapshot = self._snapshot
        if snapshot.shortlist() is None:
            raise RuntimeError("the gate has no shortlist; call fit_shortlist first")
        if snapshot.plan.source != "prototypes":
            snapshot.latents("z", z)
        full = answers.answer(snapshot.without_shortlist(), x, z)
        return float((answers.answer(snapshot, x, z).label == full.label).double().mean())

    def extra_repr(self) -> str:
        snapshot = self._snapshot
        settings = snapshot.settings
        size = "tuned" if settings.shortlist_rule else settings.shortlist_size
        shortlist = f", shortlist={size}" if len(snapshot.centres) else ""
        metric = "" if settings.metric == "sqeuclidean" else f", metric={settings.metric!r}"
        return (
            f"classes={sum(snapshot.catalogue.sides)}, k={settings.k}, scale={settings.scale:g}, "
            f"margin={settings.margin:g}, precision={settings.precision!r}{metric}{shortlist}"
        )


def _first(
    settings: Settings, generator: Layers | Plan, attributes: Tensor, seen: Any, prior: Any
) -> Snapshot:
    seen = arguments.flags(seen, "attributes", attributes)
    catalogue = Catalogue.of(attributes, seen, torch.ones_like(seen), arguments.prior(prior, seen))
    return Snapshot.of(settings, generator, catalogue, attributes.new_empty(0)).checked()
