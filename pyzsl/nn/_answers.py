"""How a snapshot answers a batch: which search runs, and how its lists become labels."""

from collections.abc import Iterator
from functools import partial
from math import nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyzsl import _checks
from pyzsl._problem import Ranking
from pyzsl.nn import _arguments as arguments
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Query, check_width
from pyzsl.nn._fused import Fused
from pyzsl.nn._index import Index
from pyzsl.nn._native_shortlist import NativeShortlist, scoring_precision
from pyzsl.nn._recording import is_exported
from pyzsl.nn._shortlist import Attempt, Tuned, of_fixed_size
from pyzsl.nn._snapshot import Snapshot, own_mode
from pyzsl.ops import GateOutput
from pyzsl.ops._gate import decide


def samples(snapshot: Snapshot, x: Tensor, z: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Checks a batch, and gives it as the engines take it."""
    plan = snapshot.plan
    arguments.batch("x", x, "B, D", snapshot.catalogue.seen, any_shape=plan.source != "layers")
    x = x.detach().flatten(1).float()
    if plan.source == "prototypes":
        arguments.no_latents("z", z, "allowed")
        return x, x[:, :0]
    if plan.source == "layers":
        assert plan.head is not None
        outputs, meaning = plan.head.bias.shape[0], "the generator's output width"
        _checks.sizes("x", x.shape[1], "features", "fc2", outputs, meaning)
    elif plan.head is not None or plan.fused:
        check_width(x, len(plan.head.bias) if plan.head else plan.steps[-1].width)
    if z is not None:
        z = snapshot.latents("z", z)
        _checks.sizes("z", z.shape[0], "rows", "x", x.shape[0], "the batch size")
    return x, z


def answer(
    snapshot: Snapshot,
    x: Tensor,
    z: Tensor | None,
    normalize: bool = False,
    allowed: Tensor | None = None,
) -> GateOutput:
    settings = snapshot.settings
    if allowed is None and not normalize and snapshot.centres.shape[0]:
        if (known := snapshot.cache.native) is None or not known.takes(x, z):
            x, z = samples(snapshot, x, z)
        if z is not None and (out := _answer_in_one_call(snapshot, x, z)) is not None:
            return out
    ranking = rank(snapshot, x, z, normalize, allowed)
    if allowed is not None and settings.fitted_margin is not None:
        return decide(*ranking, _margins(snapshot, x, allowed), settings.k)
    return decide(*ranking, settings.margin, settings.k)


def _answer_in_one_call(snapshot: Snapshot, x: Tensor, z: Tensor) -> GateOutput | None:
    catalogue, settings = snapshot.catalogue, snapshot.settings
    if settings.k > max(catalogue.sides) or catalogue.has_twins:
        return None
    if (shortlist := _native(snapshot, catalogue)) is None:
        return None
    fields, unresolved, _ = shortlist.run(x, z, settings.k, settings, settings.margin)
    out = GateOutput(*map(torch.from_numpy, fields))
    if unresolved is not None:
        rows = torch.from_numpy(unresolved)
        full = answer(snapshot.without_shortlist(), x[rows], z[rows])
        for name, field in vars(full).items():
            if field is not None:
                getattr(out, name)[rows] = field
    return out


def trial(snapshot: Snapshot, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The labels before any full search, and an `Attempt`'s `unresolved` and `work`."""
    catalogue, settings, query = (
        snapshot.catalogue,
        snapshot.settings,
        _query(snapshot, x, z, False),
    )
    count = sum(catalogue.sides)
    with own_mode(snapshot.device):
        if (index := snapshot.shortlist()) is None:
            ranking, unresolved, work = Attempt(snapshot.engine.rank(catalogue, query), None)
        else:
            ranking, unresolved, work = _attempt(snapshot, index, catalogue, query, True)
            count = min(count, settings.shortlist_size)
        label = decide(*catalogue.settled(ranking), settings.margin).label
    unresolved = torch.zeros_like(label, dtype=torch.bool) if unresolved is None else unresolved
    return label, unresolved, x.new_full((len(x), 1), count) if work is None else work


def _margins(snapshot: Snapshot, x: Tensor, allowed: Tensor) -> Any:
    """[B] or [1]: the fitted margin, for the sides that `allowed` leaves."""
    fitted, catalogue = snapshot.settings.fitted_margin, snapshot.catalogue
    assert fitted is not None
    left = arguments.allowed(allowed, x, snapshot.device, None) & catalogue.present
    sides = torch.stack([(left & side).sum(-1) for side in (catalogue.seen, ~catalogue.seen)])
    margins = [fitted.at(each) for each in sides.view(2, -1).T.tolist()]
    return torch.tensor(margins, dtype=torch.float32, device=snapshot.device)


def _query(snapshot: Snapshot, x: Tensor, z: Tensor | None, normalize: bool) -> Query:
    settings = snapshot.settings
    k = max(1, min(settings.k, max(snapshot.catalogue.sides)))
    return Query(x, x if z is None else z, k, settings.scale, normalize, settings.metric)


def rank(
    snapshot: Snapshot,
    x: Tensor,
    z: Tensor | None,
    normalize: bool,
    allowed: Tensor | None = None,
    decides: bool = True,
) -> Ranking:
    """Its lists have length k, or that of the longer side if that is less.

    `decides` says whether they alone decide the labels, as those of a shard do not.
    """
    (x, z), catalogue = samples(snapshot, x, z), snapshot.catalogue

    def among(catalogue: Catalogue, query: Query) -> Ranking:
        if z is None:
            ranking = snapshot.prototypes().rank(snapshot.engine.generate, catalogue, query)
        elif normalize or (index := snapshot.shortlist()) is None:
            ranking = snapshot.engine.rank(catalogue, query)
        else:
            ranking, unresolved, _ = _attempt(snapshot, index, catalogue, query, decides)
            if unresolved is not None:
                fully, found = partial(snapshot.engine.rank, catalogue), ranking
                ranking = query.either(unresolved, fully, lambda _: found)
        return catalogue.settled(ranking)

    query = _query(snapshot, x, z, normalize)
    with own_mode(x.device):
        if allowed is None:
            return among(catalogue, query)
        allowed = arguments.allowed(allowed, x, snapshot.device, len(catalogue))
        if allowed.dim() == 1:
            return among(catalogue.among(allowed), query)
        out = Ranking.empty(x, query.k, normalize)
        for mask, rows in _alike(allowed):
            part = among(catalogue.among(mask), query.part(rows))
            for field, values in zip(out, part, strict=True):
                field[:, rows] = values
        return out


def _attempt(
    snapshot: Snapshot, index: Index, catalogue: Catalogue, query: Query, decides: bool
) -> Attempt:
    """By the shortlist. `catalogue` is the gate's own, or a part of it."""
    engine, settings = snapshot.engine, snapshot.settings
    margin = snapshot.margin_for(catalogue) if decides else nan
    if (shortlist := _native(snapshot, catalogue)) is not None:
        return shortlist.attempt(query, settings, margin)
    # Asking each sample would wait for a device, and cannot be put into a graph.
    asks = query.x.is_cpu and not is_exported()
    if asks and settings.shortlist_rule is not None and any(catalogue.sides) and len(query.x):
        rule = settings.shortlist_rule
        return Tuned(index, engine, snapshot.plan, catalogue, rule, margin).attempt(query)
    return of_fixed_size(index, engine, catalogue, query, settings.shortlist_size)


def _native(snapshot: Snapshot, catalogue: Catalogue) -> NativeShortlist | None:
    """The shortlist as one call, where the kernels can run it."""
    engine, cache = snapshot.engine, snapshot.cache
    found, precision = cache.native, scoring_precision(snapshot.settings, catalogue)
    if (
        found
        and found.catalogue is catalogue
        and found.engine is engine
        and found.queries.precision == precision
    ):
        return found
    if not (isinstance(engine, Fused) and catalogue.seen.is_cpu and any(catalogue.sides)):
        return None
    if (
        not snapshot.plan.fused
        or engine.class_terms is None
        or (index := snapshot.shortlist()) is None
    ):
        return None
    with own_mode(snapshot.device):
        made = NativeShortlist.of(index, engine, catalogue, precision, found)
    if found is None or catalogue is snapshot.catalogue:
        cache.native = made
    return made


def _alike(masks: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each distinct row, with the rows that are equal to it."""
    groups: dict[bytes, list[int]] = {}
    for row, bits in enumerate(np.packbits(masks.numpy(force=True), axis=1)):
        groups.setdefault(bits.tobytes(), []).append(row)
    for rows in groups.values():
        yield masks[rows[0]], torch.tensor(rows, device=masks.device)
