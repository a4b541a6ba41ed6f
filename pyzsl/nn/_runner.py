"""Runs a plan on one tile of classes, at one precision, with the kernels that suit it."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._problem import Problem, Ranking
from pyzsl.nn._catalogue import Tile
from pyzsl.nn._engine import Query, autocast, rank_distances
from pyzsl.nn._plan import Linear, Plan, Step
from pyzsl.nn._screen import screen_of
from pyzsl.nn._sieve import Sieves, Spread
from pyzsl.ops._activations import HIDDEN_ACTIVATIONS
from pyzsl.ops._backends import searches_faster_in_torch
from pyzsl.ops._cpu import pack_weight
from pyzsl.ops._merge import renumbered
from pyzsl.ops._metrics import measure
from pyzsl.ops._search import MOST_INT8_HIDDEN, Network, Search

# Numbers in the hidden rows that PyTorch forms for one call of the kernels, and the fewest rows.
_BLOCK, _LEAST_PAIRS = 1 << 21, 256


def only_activation(plan: Plan) -> Step | None:
    """That of a plan which is head(activation(sample + class)), the form that `pyzsl.ops` takes."""
    first = [(step.operation, step.source, step.start) for step in plan.steps[:2]]
    if first != [("load", "sample", 0), ("add", "class", 0)] or len(plan.steps) != 3:
        return None
    last = plan.steps[2]
    return last if plan.head is not None and last.operation in HIDDEN_ACTIVATIONS else None


def layer_inputs(plan: Plan) -> list[int]:
    """The width that each layer after the first reads."""
    weights = [step.weight for step in plan.steps] + [plan.head and plan.head.weight]
    return [weight.shape[1] for weight in weights if weight is not None]


def own_slots(listed: Tensor) -> Tensor:
    """Numbers the slots of `listed` [B, M] row by row. An empty one stays -1."""
    slots = torch.arange(listed.numel(), device=listed.device).view_as(listed)
    return slots.where(listed >= 0, -1)


def hidden_rows(
    plan: Plan, sample_terms: Tensor, class_terms: Tensor, listed: Tensor, tile_size: int
) -> Tensor:
    """[B, M, H] by PyTorch: all before the head, for each sample's `listed` [B, M] classes."""
    count, slots = listed.shape
    if plan.fused:
        return plan.hidden(sample_terms[:, None], class_terms[listed]).float()
    rows, places = class_terms.new_empty(count * slots, layer_inputs(plan)[-1]), listed.flatten()
    every = torch.arange(len(rows), device=rows.device)
    every = every[places >= 0] if rows.is_cpu else every  # no kernel reads an empty slot's row
    for start in range(0, len(every), tile_size):
        pairs = every[start : start + tile_size]
        inputs = sample_terms[pairs // slots], class_terms[places[pairs]]
        rows[pairs] = plan.hidden(*inputs)
    return rows.view(count, slots, rows.shape[1])


class Runner(NamedTuple):
    """A query's operands are `x` and the samples' terms. A tile's rows are the classes' terms."""

    plan: Plan
    precision: str
    tile_size: int  # the most rows in a call of a plan's body
    activation: Step | None  # from `only_activation`
    weight: Tensor | None  # the head's, for the dense kernels
    packed: Tensor | None
    network: Network | None  # for the pruned search

    @classmethod
    def of(
        cls, plan: Plan, precision: str, tile_size: int, searches: bool, order: Tensor | None
    ) -> "Runner":
        """`precision` is int8 only on the CPU. `order` is that of the head's outputs."""
        head, weight, packed, network = plan.head, None, None, None
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        if head is not None:
            weight = head.weight.to(dtype)
            packed = pack_weight(weight) if weight.is_cpu and precision != "int8" else None
        if precision == "int8" and (widest := max(layer_inputs(plan))) > MOST_INT8_HIDDEN:
            raise ValueError(f"int8 takes at most {MOST_INT8_HIDDEN} hidden units, not {widest}")
        like = torch.empty(0, dtype=dtype, device="cpu")
        if precision == "int8" or (searches and not searches_faster_in_torch(like)):
            steps = plan.steps or [Step("load", layer_inputs(plan)[-1], "class")]
            network = Network.of(steps, head, plan.activation, order, precision)
        return cls(plan, precision, tile_size, only_activation(plan), weight, packed, network)

    def screened(self, classes: int, spread: Spread | None) -> "Runner":
        """With a screen before its search of all classes, and a sieve if there is a `spread`."""
        network, plan = self.network, self.plan
        if network is None:
            return self
        screen = screen_of(network, plan, classes)
        if spread is not None and self.precision != "int8":  # which errs too much for a sieve
            assert self.weight is not None
            assert plan.head is not None
            head, slope = Linear(self.weight.float(), plan.head.bias), plan.steps[-1].parameter
            screen = screen._replace(sieves=Sieves.of(spread, head, slope, self.precision))
        return self._replace(network=network._replace(screen=screen))

    @property
    def most_pairs(self) -> int | None:
        """That `rank` should be given at once. None if it holds no row for a pair."""
        if self.activation is not None:
            return None
        widths = [step.width for step in self.plan.steps] + layer_inputs(self.plan)
        return max(_LEAST_PAIRS, _BLOCK // max(1, *widths))

    def search(self, query: Query, tile: Tile, **options: Tensor | None) -> Ranking:
        """Drops a class once it cannot reach a list. The `options` are those of `Search`."""
        assert self.network is not None
        given = *query.operands, tile.rows, tile.seen, query.scale, query.metric, tile.prior
        return Search(*given, **options).run(self.network, query.k)  # type: ignore[arg-type]

    def rank(
        self, query: Query, tile: Tile, listed: Tensor | None, floor: Tensor | None = None
    ) -> Ranking:
        """The tile's classes, or each sample's `listed` [B, M] among them, which rise.

        Logits below `floor` [2, B] may be left out.
        """
        if self.activation is not None:
            return self._rank_sums(query, tile, listed, self.activation)
        x, sample_terms = query.operands
        if listed is None:
            listed = torch.arange(len(tile.rows), device=x.device).expand(len(x), -1)
        with autocast(x.device, self.precision == "bfloat16"):
            hidden = hidden_rows(self.plan, sample_terms, tile.rows, listed, self.tile_size)
        if self.weight is None:
            distances = measure(query.metric, x[:, None], hidden)
            return rank_distances(query, distances, tile, listed)

        # From here each pair is a class of its own, whose term is the pair's whole hidden row.
        places = listed.flatten()
        prior = None if tile.prior is None else tile.prior[places]
        pairs = Tile(places, hidden.flatten(0, 1), tile.seen[places], prior)
        query = query._replace(operands=(x, x.new_zeros(len(x), hidden.shape[2])))
        if self.plan.fused or self.network is None or query.normalize:
            found = self._rank_sums(query, pairs, own_slots(listed), Step("identity", 0))
        else:
            found = self.search(query, pairs, rest=own_slots(listed), floor=floor)
        return renumbered(found, places)

    def _rank_sums(self, query: Query, tile: Tile, listed: Tensor | None, step: Step) -> Ranking:
        """On the dense kernels, with hidden rows that are step(sample + class)."""
        assert self.plan.head is not None
        assert self.weight is not None
        (x, sample_terms), width = query.operands, self.weight.shape[1]
        problem = Problem(
            x, sample_terms[:, :width], tile.rows[:, :width], self.weight, self.plan.head.bias,
            listed, self.packed, self.plan.activation, step.parameter, step.operation, query.metric,
        )  # fmt: skip
        if tile.prior is not None:
            return rank_distances(query, torch.ops.pyzsl.distance("auto", *problem), tile, listed)
        arguments = tile.seen, query.k, query.scale, query.normalize
        return Ranking(*torch.ops.pyzsl.rank_counterfactuals("auto", *arguments, *problem))
