"""All that a gate is at one moment. A change makes a new snapshot, and leaves this one whole."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyzsl.nn import _arguments as arguments
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Engine, Generate, Query
from pyzsl.nn._fused import Fused
from pyzsl.nn._index import Index, k_means
from pyzsl.nn._layers import Layers, copy
from pyzsl.nn._prototypes import AtOrigin
from pyzsl.nn._settings import Settings
from pyzsl.nn._tiled import Tiled
from pyzsl.ops import GateOutput, _checks
from pyzsl.ops._gate import decide
from pyzsl.ops._problem import Ranking

# Settings that nothing prepared depends on.
_READ_AT_EACH_CALL = {"k", "scale", "margin", "fitted_margin"}


@contextmanager
def own_mode(device: torch.device) -> Iterator[None]:
    """The gate's `precision` decides how it multiplies, not the caller's autocast."""
    kind = "cpu" if device.type == "meta" else device.type
    plain = (
        torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
    )
    with plain, torch.no_grad():
        yield


@dataclass
class _Cache:
    """What is filled in on first use."""

    prototypes: AtOrigin | None = None  # most gates never need this [C, D] table
    shortlist: Index | None = None
    draft: Index | None = None  # becomes the shortlist if the generator has not changed by then


class Snapshot(NamedTuple):
    # What is saved.
    settings: Settings
    generator: Layers | Generate
    catalogue: Catalogue
    centres: Tensor  # the shortlist's latents; empty without one
    # What is prepared from that, for one machine.
    largest_attributes: Tensor | None
    engine: Engine
    cache: _Cache

    @classmethod
    def of(
        cls, settings: Settings, generator: Layers | Generate, catalogue: Catalogue, centres: Tensor
    ) -> "Snapshot":
        settings = settings.checked(fused=isinstance(generator, Layers))
        engine: Engine
        with own_mode(catalogue.seen.device):
            if isinstance(generator, Layers):
                settings = settings._replace(latent_size=generator.latent_weight.shape[1])
                if len(centres) and centres.shape[1:] != (settings.latent_size,):
                    raise ValueError(
                        f"fc1 takes {settings.latent_size} latents but the shortlist was fitted on "
                        f"{centres[0].numel()}; call clear_shortlist first"
                    )
                largest = generator.largest_attributes()
                catalogue = catalogue.ignoring(generator.unread_attributes())
                engine = Fused(generator, catalogue, settings)
            else:
                largest, bfloat16 = None, settings.precision == "bfloat16"
                engine = Tiled.of(generator, settings.tile_size, catalogue, bfloat16)
        made = cls(settings, generator, catalogue, centres, largest, engine, _Cache())
        if isinstance(generator, Layers):
            return made._indexed(settings.shortlist_classes)
        # A user's generator may be loaded, moved or unpickled after its gate, so it is asked again
        # at first use, and any error comes then. A compiled call cannot ask, and takes the draft.
        with suppress(AttributeError, RuntimeError):
            made.cache.draft = made._index(
                Tiled.of(generator, settings.tile_size, catalogue, bfloat16)
            )
        return made

    @property
    def fused(self) -> bool:
        return isinstance(self.generator, Layers)

    @property
    def device(self) -> torch.device:
        return self.catalogue.seen.device

    def checked(self) -> "Snapshot":
        """Refuses layers and present classes that are not finite."""
        if isinstance(self.generator, Layers):
            self.generator.check_finite()
        catalogue = self.catalogue
        present = None if catalogue.whole else catalogue.present
        arguments.finite(catalogue.attributes, self.largest_attributes, present)
        return self

    def _indexed(self, classes: int) -> "Snapshot":
        """With the shortlist's components fitted on so many of the first classes."""
        settings = self.settings._replace(shortlist_classes=classes)
        new = self._replace(settings=settings)
        return new._replace(cache=_Cache(self.cache.prototypes, new._index(self.engine)))

    def _index(self, engine: Engine) -> Index | None:
        if self.centres.shape[0] == 0 or self.centres.is_meta:
            return None
        sizes = self.settings.shortlist_components, self.settings.shortlist_classes
        with own_mode(self.device):
            return Index.of(engine.generate, self.catalogue, self.centres, *sizes)

    def shortlist(self) -> Index | None:
        cache, draft = self.cache, self.cache.draft
        if cache.shortlist is not None or self.centres.shape[0] == 0:
            return cache.shortlist
        if draft is not None and torch.compiler.is_compiling():
            return draft
        with own_mode(self.device):
            fits = draft is not None and draft.fits(self.engine.generate)
        cache.shortlist, cache.draft = draft if fits else self._index(self.engine), None
        return cache.shortlist

    def with_settings(self, **values: Any) -> "Snapshot":
        if "margin" in values:  # one that is assigned stays as it is
            values.setdefault("fitted_margin", None)
        settings = self.settings._replace(**values).checked(fused=self.fused)
        if values.keys() <= _READ_AT_EACH_CALL or settings == self.settings:
            return self._replace(settings=settings)
        if self.fused and settings.latent_size != self.settings.latent_size:
            raise AttributeError("latent_size follows from fc1; call refresh with other layers")
        return Snapshot.of(settings, self.generator, self.catalogue, self.centres)

    def _with_catalogue(self, catalogue: Catalogue, **prepared: Any) -> "Snapshot":
        settings = self.settings
        if settings.fitted_margin is not None:
            settings = settings._replace(margin=settings.fitted_margin.at(catalogue.sides))
        return self._replace(settings=settings, catalogue=catalogue, **prepared)

    def refreshed(self, fc1: nn.Linear | None, fc2: nn.Linear | None) -> "Snapshot":
        settings, generator = self.settings, self.generator
        if self.fused:
            generator = Layers.of(fc1, fc2, self.catalogue.attributes, settings.attributes_first)
        elif fc1 is not None or fc2 is not None:
            raise TypeError("a gate made by from_generator is refreshed without layers")
        settings = settings._replace(shortlist_classes=len(self.catalogue))
        new = Snapshot.of(settings, generator, self.catalogue, self.centres).checked()
        new.shortlist()  # a generator that fails must leave the gate as it was
        return new

    def with_classes(self, attributes: Tensor, seen: Tensor | bool) -> "Snapshot":
        attributes, seen = arguments.classes(attributes, seen, self.device)
        width = self.catalogue.attributes.shape[1]
        _checks.sizes("attributes", attributes.shape[1], "columns", "the gate", width, "A")
        arguments.finite(attributes, self.largest_attributes)
        if attributes.shape[0] == 0:
            return self
        with own_mode(self.device):
            catalogue = self.catalogue.extended(attributes, seen, None)
            engine, count = self.engine.extended(catalogue, attributes), len(catalogue)
            cache, prototypes = _Cache(), self.cache.prototypes
            if prototypes is not None and count <= 2 * prototypes.fitted:
                cache.prototypes = prototypes.extended(engine.generate, attributes)
            new = self._with_catalogue(catalogue, engine=engine, cache=cache)
            if (shortlist := self.shortlist()) is None:
                return new
            if count > 2 * self.settings.shortlist_classes:
                return new._indexed(count)
            cache.shortlist = shortlist.extended(engine.generate, attributes)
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

    def with_shortlist(self, z: Tensor, size: int, centres: int, components: int) -> "Snapshot":
        self.check_latents("z_examples", z)
        if len(z) == 0 or not z.float().isfinite().all():
            raise ValueError("z_examples must have at least one row, and be finite")
        settings = self.settings._replace(
            shortlist_size=_checks.integer("size", size, 2, _checks.MAX_K),
            shortlist_components=_checks.integer("components", components, 1, 1024),
        )
        with own_mode(self.device):
            found = copy(k_means(z, _checks.integer("centres", centres, 1, 1024)), self.device)
            return self._replace(settings=settings, centres=found)._indexed(len(self.catalogue))

    def without_shortlist(self) -> "Snapshot":
        return self._replace(centres=self.centres[:0], cache=_Cache(self.cache.prototypes))

    def check_latents(self, name: str, z: Tensor) -> None:
        arguments.batch(name, z, "B, Z", self.catalogue.seen, any_shape=not self.fused)
        if isinstance(self.generator, Layers):
            latents = self.generator.latent_weight.shape[1]
            _checks.sizes(name, z.shape[1], "columns", "fc1", latents, "the size of the latent")
        elif len(self.centres) and name == "z" and z.shape[1:] != self.centres.shape[1:]:
            raise ValueError(
                f"z has rows of shape {list(z.shape[1:])} but the shortlist was fitted on "
                f"{list(self.centres.shape[1:])}"
            )

    def samples(self, x: Tensor, z: Tensor | None) -> Tensor:
        """Checks a batch, and gives `x` as the engines take it."""
        arguments.batch("x", x, "B, D", self.catalogue.seen, any_shape=not self.fused)
        if isinstance(self.generator, Layers):
            outputs, meaning = self.generator.bias.shape[0], "the generator's output width"
            _checks.sizes("x", x.shape[1], "features", "fc2", outputs, meaning)
        if z is not None:
            self.check_latents("z", z)
            _checks.sizes("z", z.shape[0], "rows", "x", x.shape[0], "the batch size")
        return x.detach().flatten(1).float()

    def answer(self, x: Tensor, z: Tensor | None, normalize: bool = False) -> GateOutput:
        return decide(*self.rank(x, z, normalize), self.settings.margin, self.settings.k)

    def rank(self, x: Tensor, z: Tensor | None, normalize: bool) -> Ranking:
        """Its lists have length k, or that of the longer side if that is less."""
        x, catalogue = self.samples(x, z), self.catalogue
        k = max(1, min(self.settings.k, max(catalogue.sides)))
        query = Query(x, x if z is None else z.detach(), k, self.settings.scale, normalize)
        with own_mode(x.device):
            if z is None:
                ranking = self._prototypes().rank(self.engine.generate, catalogue, query)
            elif normalize or (shortlist := self.shortlist()) is None:
                ranking = self.engine.rank(catalogue, query)
            else:
                ranking = self._rank_shortlist(shortlist, query)
            return catalogue.settled(ranking)

    def _rank_shortlist(self, index: Index, query: Query) -> Ranking:
        engine, catalogue, size = self.engine, self.catalogue, self.settings.shortlist_size

        def fully(query: Query) -> Ranking:
            return engine.rank(catalogue, query._replace(candidates=None))

        if index.any_far and not query.x.is_cpu:  # asking each sample would wait for the device
            return fully(query)
        listed = index.candidates(engine.generate, catalogue, query, size)
        query = query._replace(candidates=listed)
        if not index.any_far:
            return engine.rank(catalogue, query)
        return query.either(index.astray(listed), fully, lambda own: engine.rank(catalogue, own))

    def _prototypes(self) -> AtOrigin:
        if self.cache.prototypes is not None:
            return self.cache.prototypes
        if len(self.centres):
            origin = torch.zeros_like(self.centres[:1])
        elif self.settings.latent_size is not None:
            origin = self.centres.new_zeros(1, self.settings.latent_size)
        else:
            raise ValueError("z is needed, because from_generator was given no latent_size")
        made = AtOrigin.of(
            self.engine.generate, origin, self.catalogue, self.settings.memory_budget
        )
        if not torch.compiler.is_exporting():  # whose tensors hold no values
            self.cache.prototypes = made
        return made
