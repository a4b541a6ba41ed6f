"""Prepares the CPU's shortlist for a fused plan, and calls it. See csrc/cpu/shortlist.h."""

from functools import partial
from math import inf
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._cells import Cells, reach_for
from pyzsl.nn._engine import Query, autocast
from pyzsl.nn._fused import Fused
from pyzsl.nn._index import Index, side_sizes
from pyzsl.nn._plan import Plan
from pyzsl.nn._runner import layer_inputs
from pyzsl.nn._settings import NO_RULE, Settings
from pyzsl.nn._shortlist import Attempt, most_tried
from pyzsl.ops._native import native
from pyzsl.ops._search import MOST_INT8_HIDDEN, Network, rounded

# The multiply-adds from which a pair is dear. int8 then screens a tuned shortlist's later rounds.
_DEAR = 1 << 16
# The table is kept in bytes if, for nine in ten of so many classes taken as samples, rounding moves
# an estimate by under this share of the lead over the eighth class.
_PROBES, _RIVAL, _MOST_MOVE = 32, 8, 0.1
_RUN = 1024


def is_dear(plan: Plan) -> bool:
    """Whether scoring a pair costs much beside estimating every class."""
    weights = [step.weight for step in plan.steps] + [plan.head and plan.head.weight]
    return not plan.fused or sum(w.numel() for w in weights if w is not None) >= _DEAR


def scoring_precision(settings: Settings, catalogue: Catalogue) -> str:
    rule = settings.shortlist_rule
    proved = rule is not None and rule.bfloat16_classes == catalogue.seen.shape[0]
    return "bfloat16" if proved else "float32"


def _bytes_suffice(index: Index) -> bool:
    rows, grams = index.rows, index.components.grams[0]
    count = len(grams)
    if index.cells is not None:  # runs of neighbours, which lie as close together as all classes do
        classes = index.cells.classes
        rows = rows[
            classes.unfold(0, min(_RUN, len(classes)), 1 + len(classes) // _PROBES)
            .flatten()
            .unique()
        ]
    if len(rows) <= _RIVAL or count == 0:
        return False
    places = torch.linspace(0, len(rows) - 1, _PROBES, device="cpu").long()
    own = rows[places, :count]
    queries = 2 * own @ grams
    best = torch.addmm(rows[:, count], queries, rows[:, :count].T, beta=-1).topk(_RIVAL).values
    # A query has 127 steps over its range, and a class 254. Each errs by a twelfth of a square.
    steps = 2 * vector_norm(queries, inf, 1) * own.norm(dim=1)
    steps += vector_norm(own, inf, 1) * queries.norm(dim=1)
    fine = steps / (127 * 12**0.5) <= _MOST_MOVE * (best[:, 0] - best[:, -1])
    return bool(fine.float().mean() >= 0.9)


class _Tables(NamedTuple):
    """The index, as the kernels read it. It serves every catalogue that has these classes first."""

    instruction_set: str
    precision: str
    segments: tuple[native.Segment, ...] = ()
    ends: tuple[int, ...] = (0,)  # of the cells, and then of each segment
    cells: Cells | None = None
    packed_cells: native.Cells | None = None

    @classmethod
    def of(cls, index: Index) -> "_Tables":
        """Of its cells alone."""
        kernels = native.instruction_set(), "int8" if _bytes_suffice(index) else "float32"
        if (cells := index.cells) is None:
            return cls(*kernels)
        rows, count = index.rows[: len(cells.classes)], index.components.basis.shape[2]
        means = cells.means(rows)
        middles = index.components.with_lengths(means[:, :count])
        # A mean squared length exceeds that of the mean by the variance.
        radii = (means - middles)[:, count:].mean(1).nan_to_num().clamp(min=0).sqrt()
        given = SimpleNamespace(rows=rows, middles=middles, radii=radii, **cells._asdict())
        packed = native.Cells(*kernels, given, count, torch.get_num_threads())
        return cls(*kernels, (), (len(rows),), cells, packed)

    def covering(self, index: Index) -> "_Tables":
        """Each segment is under half the one before, so that new classes cost what they are."""
        end, segments, ends = len(index.rows), list(self.segments), list(self.ends)
        if end == ends[-1]:
            return self
        while segments and ends[-1] - ends[-2] <= 2 * (end - ends[-1]):
            del segments[-1], ends[-1]
        sizes = index.components.basis.shape[2], torch.get_num_threads()
        new = native.Segment(self.instruction_set, self.precision, index.rows[ends[-1] :], *sizes)
        return self._replace(segments=(*segments, new), ends=(*ends, end))


def _same_start(one: Catalogue, other: Catalogue, count: int) -> bool:
    """Whether their first classes have the same sides, presence and priors."""

    def same(own: Tensor | None, others: Tensor | None) -> bool:
        if own is None or others is None or own is others:
            return own is others
        return np.array_equal(own[:count].numpy(), others[:count].numpy())

    return all(same(getattr(one, n), getattr(other, n)) for n in ("seen", "present", "prior"))


class _Queries(NamedTuple):
    plan: Plan
    precision: str
    packed: native.Queries
    rough: native.Network | None
    fine: native.Network | None
    order: Tensor | None

    @classmethod
    def of(cls, index: Index, engine: Fused, precision: str) -> "_Queries":
        plan, own = engine.plan, index.components
        basis, anchored, order = own.basis, own.anchored, engine.order
        if order is not None:
            basis, anchored = basis[:, order], anchored[:, order]
        network = partial(Network.of, plan.steps, plan.head, plan.activation, order)
        basis = torch.cat([basis.mT, own.grams], 2).flatten(0, 1)
        components = SimpleNamespace(
            centres=own.centres.flatten(1).contiguous(),
            basis=rounded(basis) if precision == "bfloat16" else basis,
            anchored=anchored.contiguous(),
            anchors=plan.class_terms(own.anchors).contiguous(),
        )
        packed = native.Queries(
            network(precision).packed, components, index.metric, torch.get_num_threads()
        )
        rough = None
        if is_dear(plan) and max(layer_inputs(plan)) <= MOST_INT8_HIDDEN:
            rough = network("int8").packed
        fine = None if precision == "float32" else network("float32").packed
        return cls(plan, precision, packed, rough, fine, order)

    def serves(self, engine: Fused, precision: str) -> bool:
        return (
            self.plan is engine.plan and self.order is engine.order and self.precision == precision
        )


class NativeShortlist(NamedTuple):
    """For one engine and one catalogue."""

    engine: Fused
    catalogue: Catalogue
    tables: _Tables
    queries: _Queries
    roster: native.Roster | None
    packed: native.Shortlist
    widths: tuple[int, ...]  # of a sample and of a latent

    @classmethod
    def of(
        cls,
        index: Index,
        engine: Fused,
        catalogue: Catalogue,
        precision: str,
        earlier: "NativeShortlist | None",
    ) -> "NativeShortlist":
        """`earlier` was made of the same index, before any classes were added to that."""
        if earlier is not None and earlier.tables.cells is not index.cells:
            earlier = None
        tables = (_Tables.of(index) if earlier is None else earlier.tables).covering(index)
        if earlier is not None and earlier.queries.serves(engine, precision):
            queries = earlier.queries
        else:
            queries = _Queries.of(index, engine, precision)
        offsets, branch = catalogue.prior, engine.latent_branch
        if not catalogue.whole:
            offsets = torch.where(
                catalogue.present, 0.0 if offsets is None else offsets, -inf
            ).float()
        roster, divided = None, tables.ends[0]
        if earlier is not None and _same_start(earlier.catalogue, catalogue, divided):
            roster = earlier.roster
        elif tables.packed_cells is not None:
            own = None if offsets is None else offsets[:divided]
            roster = native.Roster(tables.packed_cells, catalogue.seen[:divided], own)
        given = SimpleNamespace(
            queries=queries.packed,
            rough=queries.rough,
            fine=queries.fine,
            rows=index.rows,
            roster=roster,
            segments=tables.segments,
            order=queries.order,
            latent_weight=branch and branch.weight.T.float().contiguous(),
            latent_bias=branch and branch.bias.double(),
            class_terms=engine.class_terms,
            seen=catalogue.seen,
            prior=catalogue.prior,
            offsets=offsets,
            far=index.components.are_far(index.rows) if index.any_far else None,
        )
        widths = index.components.means.shape[1], *index.components.centres.shape[1:]
        return cls(engine, catalogue, tables, queries, roster, native.Shortlist(given), widths)

    def takes(self, x: Any, z: Any) -> bool:
        """Whether the batch is in the usual form, which needs no more checks. Those take long."""
        if not (type(x) is type(z) is Tensor and x.dtype is z.dtype is torch.float32):
            return False
        if not (x.is_cpu and z.is_cpu and x.layout is z.layout is torch.strided):
            return False
        shape, latents = x.shape, z.shape
        same = len(shape) == len(latents) == 2 and shape[0] == latents[0]
        return (
            same
            and (shape[1], latents[1]) == self.widths
            and not (x.requires_grad or z.requires_grad)
        )

    def run(
        self, x: Tensor, z: Tensor, k: int, settings: Settings, margin: float
    ) -> tuple[tuple[Any, ...], Any, Any]:
        """As arrays: the fields of a `GateOutput`, and an `Attempt`'s `unresolved` and `work`."""
        terms, rule = None, settings.shortlist_rule
        if self.engine.latent_branch is None:
            with torch.no_grad(), autocast(x.device, False):
                x, found = self.engine.operands(x, z)
            terms = found.numpy()
        if rule is None:
            rule, sizes = NO_RULE, side_sizes(self.catalogue, settings.shortlist_size)
        else:
            sizes = (most_tried(self.catalogue, k),) * 2
        z = z if z.dim() == 2 and z.dtype is torch.float32 else z.flatten(1).float()
        x, z = (x.resolve_neg(), z.resolve_neg()) if x.is_neg() or z.is_neg() else (x, z)
        return self.packed.answer(
            x.numpy(),
            z.numpy(),
            terms,
            k,
            settings.scale,
            margin,
            sizes,
            rule[:4],
            reach_for(settings.shortlist_rule),
            torch.get_num_threads(),
        )

    def attempt(self, query: Query, settings: Settings, margin: float) -> Attempt:
        fields, unresolved, work = self.run(query.x, query.z, query.k, settings, margin)
        seen_classes, seen_logits, unseen_classes, unseen_logits = map(torch.from_numpy, fields[3:])
        ranking = Ranking(
            torch.stack([seen_logits, unseen_logits]),
            torch.stack([seen_classes, unseen_classes]),
            seen_logits.new_empty(0, len(seen_logits)),
        )
        unresolved = None if unresolved is None else torch.from_numpy(unresolved)
        return Attempt(ranking, unresolved, torch.from_numpy(work))
