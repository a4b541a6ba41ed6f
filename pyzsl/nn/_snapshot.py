"""All that a gate is at one moment. A change makes a new snapshot, and leaves this one whole."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyzsl import _checks
from pyzsl.nn import _arguments as arguments
from pyzsl.nn._at_origin import AtOrigin
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Engine, autocast
from pyzsl.nn._index import Index, k_means
from pyzsl.nn._layers import Layers, copy
from pyzsl.nn._native_shortlist import NativeShortlist
from pyzsl.nn._plan import Plan
from pyzsl.nn._recording import is_exported
from pyzsl.nn._settings import Settings
from pyzsl.nn._sources import engine_of

# Settings that nothing prepared depends on.
_READ_AT_EACH_CALL = {"k", "scale", "margin", "fitted_margin", "shortlist_size", "shortlist_rule"}
# Settings that leave the counterfactuals, and so the shortlist's index, as they are.
_SAME_OUTPUTS = _READ_AT_EACH_CALL | {"precision", "prune", "memory_budget", "tile_size"}


@contextmanager
def own_mode(device: torch.device) -> Iterator[None]:
    """The gate's `precision` decides how it multiplies, not the caller's autocast."""
    with autocast(device, False), torch.no_grad():
        yield


@dataclass
class _Cache:
    """What is filled in on first use."""

    prototypes: AtOrigin | None = None  # most gates never need this [C, D] table
    shortlist: Index | None = None
    draft: Index | None = None  # becomes the shortlist if the generator has not changed by then
    native: NativeShortlist | None = None  # of the shortlist, for the latest catalogue that used it

    @property
    def kept(self) -> Index | None:
        """Either of the two, without asking the generator."""
        return self.draft or self.shortlist


class Snapshot(NamedTuple):
    # What is saved.
    settings: Settings
    generator: Layers | Plan  # layers take their activations from the settings
    catalogue: Catalogue
    centres: Tensor  # the shortlist's latents; empty without one
    # What is prepared from that, for one machine.
    plan: Plan
    largest_attributes: Tensor | None
    engine: Engine
    cache: _Cache

    @classmethod
    def of(
        cls,
        settings: Settings,
        generator: Layers | Plan,
        catalogue: Catalogue,
        centres: Tensor,
        index: Index | None = None,
    ) -> "Snapshot":
        """An `index` of this catalogue is kept if the generator fits it, and else made again."""
        settings = settings.checked()
        with own_mode(catalogue.seen.device):
            if isinstance(generator, Layers):
                plan = generator.plan(settings.activation, settings.negative_slope)
            else:
                plan = generator
            if plan.latent_shape is not None:
                settings = settings._replace(latent_size=prod(plan.latent_shape))
                if len(centres) and centres.shape[1:] != plan.latent_shape:
                    raise ValueError(
                        f"the generator takes {settings.latent_size} latents but the shortlist was "
                        f"fitted on {centres[0].numel()}; call clear_shortlist first"
                    )
            layers = Layers.within(plan)
            largest = layers and layers.largest_attributes()
            catalogue = catalogue.ignoring(layers.unread_attributes() if layers else ())
            engine = engine_of(plan, catalogue, settings)
        made = cls(settings, generator, catalogue, centres, plan, largest, engine, _Cache())
        if index is not None:
            made.cache.draft = made.with_cells(index)
            if plan.source != "generator":
                made.shortlist()
            return made
        if plan.source != "generator":
            return made.reindexed(settings.shortlist_classes)
        # A user's generator may be loaded, moved or unpickled after its gate, so it is asked again
        # at first use, and any error comes then. An export cannot ask, and takes the draft.
        with suppress(AttributeError, RuntimeError):
            made.cache.draft = made.new_index(engine_of(plan, catalogue, settings))
        return made

    @property
    def device(self) -> torch.device:
        return self.catalogue.seen.device

    def checked(self) -> "Snapshot":
        """Refuses layers and present classes that are not finite."""
        if isinstance(self.generator, Layers):
            self.generator.check_finite()
        catalogue = self.catalogue
        self._check_classes(catalogue.attributes, None if catalogue.whole else catalogue.present)
        return self

    def _check_classes(self, attributes: Tensor, present: Tensor | None = None) -> None:
        arguments.finite(attributes, self.largest_attributes, present)
        if self.plan.source == "module" and self.largest_attributes is None:
            with own_mode(self.device):
                arguments.finite_outputs(self.plan, attributes, present, self.catalogue.sample(8))

    def reindexed(self, classes: int) -> "Snapshot":
        """With the shortlist's components fitted on so many of the first classes."""
        settings = self.settings._replace(shortlist_classes=classes)
        new = self._replace(settings=settings)
        return new._replace(cache=_Cache(self.cache.prototypes, new.new_index(self.engine)))

    def new_index(self, engine: Engine) -> Index | None:
        if self.centres.shape[0] == 0 or self.centres.is_meta:
            return None
        sizes = self.settings.shortlist_components, self.settings.shortlist_classes
        with own_mode(self.device):
            index = Index.of(
                engine.generate, self.catalogue, self.centres, *sizes, self.settings.metric
            )
        return self.with_cells(index)

    def with_cells(self, index: Index) -> Index:
        """Only the native call reads cells."""
        with own_mode(self.device):
            return index.divided() if self.plan.fused and self.device.type == "cpu" else index

    def shortlist(self) -> Index | None:
        cache, draft = self.cache, self.cache.draft
        if cache.shortlist is not None or self.centres.shape[0] == 0:
            return cache.shortlist
        if draft is not None and is_exported():
            return draft
        with own_mode(self.device):
            fits = draft is not None and draft.fits(self.engine.generate, self.catalogue)
        cache.shortlist, cache.draft = draft if fits else self.new_index(self.engine), None
        return cache.shortlist

    def with_settings(self, **values: Any) -> "Snapshot":
        if "margin" in values:  # one that is assigned stays as it is
            values.setdefault("fitted_margin", None)
        if values.get("metric", self.settings.metric) != self.settings.metric:
            values["shortlist_rule"] = None  # its distances were of the other metric
        settings = self.settings._replace(**values).checked()
        if values.keys() <= _READ_AT_EACH_CALL or settings == self.settings:
            return self._replace(settings=settings)
        if self.plan.latent_shape is not None and settings.latent_size != self.settings.latent_size:
            raise AttributeError("latent_size follows from the generator; refresh takes another")
        index = self.cache.kept if values.keys() <= _SAME_OUTPUTS else None
        return Snapshot.of(settings, self.generator, self.catalogue, self.centres, index)

    def _with_catalogue(self, catalogue: Catalogue, **prepared: Any) -> "Snapshot":
        settings = self.settings._replace(margin=self.margin_for(catalogue))
        return self._replace(settings=settings, catalogue=catalogue, **prepared)

    def margin_for(self, catalogue: Catalogue) -> float:
        fitted = self.settings.fitted_margin
        return self.settings.margin if fitted is None else fitted.at(catalogue.sides)

    def refreshed(self, generator: Layers | Plan, catalogue: Catalogue) -> "Snapshot":
        rule = self.settings.shortlist_rule
        settings = self.settings._replace(
            shortlist_classes=len(catalogue),
            shortlist_rule=rule and rule._replace(bfloat16_classes=0),
        )
        new = Snapshot.of(settings, generator, catalogue, self.centres).checked()
        new.shortlist()  # a generator that fails must leave the gate as it was
        return new

    def with_prior(self, prior: Tensor | None) -> "Snapshot":
        checked = arguments.prior(prior, self.catalogue.seen)
        return self._replace(catalogue=self.catalogue.with_prior(checked))

    def with_classes(
        self, attributes: Tensor, seen: Tensor | bool, prior: Tensor | float | None
    ) -> "Snapshot":
        attributes = arguments.rows_for(self.plan, attributes, self.device)
        seen = arguments.flags(seen, "attributes", attributes)
        prior, width = arguments.prior(prior, seen), self.catalogue.attributes.shape[1]
        _checks.sizes("attributes", attributes.shape[1], "columns", "the gate", width, "A")
        self._check_classes(attributes)
        if attributes.shape[0] == 0:
            return self
        with own_mode(self.device):
            catalogue = self.catalogue.extended(attributes, seen, prior)
            engine, count = self.engine.extended(catalogue, attributes), len(catalogue)
            cache, prototypes = _Cache(), self.cache.prototypes
            if prototypes is not None and count <= 2 * prototypes.fitted:
                cache.prototypes = prototypes.extended(engine.generate, attributes)
            new = self._with_catalogue(catalogue, engine=engine, cache=cache)
            if (shortlist := self.shortlist()) is None:
                return new
            if count > 2 * self.settings.shortlist_classes:
                return new.reindexed(count)
            cache.shortlist = new.with_cells(shortlist.extended(engine.generate, attributes))
            cache.native = self.cache.native
            return new

    def without_classes(self, indices: Tensor) -> "Snapshot":
        indices = arguments.indices("indices", indices, self.catalogue.present)
        catalogue = self.catalogue.without(indices)
        with own_mode(self.device):
            return self._with_catalogue(catalogue, engine=self.engine.without(catalogue, indices))

    def with_seen(self, indices: Tensor, seen: Tensor | bool) -> "Snapshot":
        indices = arguments.indices("indices", indices, self.catalogue.present)
        flags = arguments.flags(seen, "indices", indices)
        return self._with_catalogue(self.catalogue.moved(indices, flags))

    def with_shortlist(
        self, z: Tensor | None, size: int, centres: int, components: int
    ) -> "Snapshot":
        if self.plan.source == "prototypes":
            arguments.no_latents("z_examples", z, "size")
            z = self._origin()
        else:
            z = self.latents("z_examples", z)
        if len(z) == 0 or not z.float().isfinite().all():
            raise ValueError("z_examples must have at least one row, and be finite")
        settings = self.settings._replace(
            shortlist_size=_checks.integer("size", size, 2, _checks.MAX_K),
            shortlist_components=_checks.integer("components", components, 1, 1024),
            shortlist_rule=None,
        )
        with own_mode(self.device):
            found = copy(k_means(z, _checks.integer("centres", centres, 1, 1024)), self.device)
            return self._replace(settings=settings, centres=found).reindexed(len(self.catalogue))

    def without_shortlist(self) -> "Snapshot":
        settings, cache = self.settings._replace(shortlist_rule=None), _Cache(self.cache.prototypes)
        return self._replace(settings=settings, centres=self.centres[:0], cache=cache)

    def with_components(self, count: int) -> "Snapshot":
        """With a shortlist that has no more of them."""
        index = self.shortlist()
        assert index is not None
        with own_mode(self.device):
            cache = _Cache(self.cache.prototypes, index.narrowed(count))
        return self._replace(
            settings=self.settings._replace(shortlist_components=count), cache=cache
        )

    def latents(self, name: str, z: Any) -> Tensor:
        """Checks them, and gives them as the engines take them."""
        source, shape = self.plan.source, self.plan.latent_shape
        arguments.batch(name, z, "B, Z", self.catalogue.seen, any_shape=source != "layers")
        if source == "layers":
            latents, meaning = self.settings.latent_size or 0, "the size of the latent"
            _checks.sizes(name, z.shape[1], "columns", "fc1", latents, meaning)
        elif shape is not None and z.shape[1:] != shape:
            raise ValueError(
                f"{name} has rows of shape {list(z.shape[1:])} but example_z had {list(shape)}"
            )
        elif len(self.centres) and name == "z" and z.shape[1:] != self.centres.shape[1:]:
            raise ValueError(
                f"z has rows of shape {list(z.shape[1:])} but the shortlist was fitted on "
                f"{list(self.centres.shape[1:])}"
            )
        found: Tensor = z.detach()
        return found.float() if source == "module" else found

    def _origin(self) -> Tensor:
        """One latent of zeros."""
        if len(self.centres):
            return torch.zeros_like(self.centres[:1])
        if self.plan.latent_shape is not None:
            return self.centres.new_zeros(1, *self.plan.latent_shape)
        if self.settings.latent_size is None:
            raise ValueError("z is needed, because from_generator was given no latent_size")
        return self.centres.new_zeros(1, self.settings.latent_size)

    def prototypes(self) -> AtOrigin:
        if self.cache.prototypes is not None:
            return self.cache.prototypes
        options = self.settings.memory_budget, self.settings.metric
        made = AtOrigin.of(self.engine.generate, self._origin(), self.catalogue, *options)
        if not is_exported():  # whose tensors hold no values
            self.cache.prototypes = made
        return made


def snapshot_of(gate: nn.Module) -> Snapshot:
    """How the rest of `nn` reads a gate. As a method, it would seem to be meant for users."""
    snapshot: Snapshot = vars(gate)["_snapshot"]
    return snapshot
