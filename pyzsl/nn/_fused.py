"""The engine for a plan that the kernels run: wholly, or from its last layer on."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from pyzsl._problem import Ranking
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._engine import Query, Rank, over_tiles
from pyzsl.nn._index import Index
from pyzsl.nn._plan import Linear, Plan
from pyzsl.nn._resolution import widest
from pyzsl.nn._rounds import checked_rounds
from pyzsl.nn._runner import Runner, hidden_rows, layer_inputs, only_activation, own_slots
from pyzsl.nn._settings import Settings
from pyzsl.nn._sieve import LEAST_CLASSES, Spread
from pyzsl.nn._tables import Table
from pyzsl.ops._activations import activate
from pyzsl.ops._merge import renumbered
from pyzsl.ops._metrics import unit

# Pruning needs classes to drop, and outputs to skip.
_LEAST_CLASSES_PER_K, _LEAST_OUTPUTS = 32, 33
# The index that picks the classes to try first, and how many it picks for each place in a list.
_GUESS_RANK, _GUESSES = 32, 2
# Samples that are searched together: there is a bit for each of their pairs.
_BATCH = 256
# Where fewer than one class in so many is present, those are gathered first.
_SPARSE = 8
# Distances that exist at once, where priors must be added to them.
_DISTANCES = 1 << 22
# The classes that stand for the catalogue, and the fewest new ones that are measured.
SAMPLE, LEAST_NEW = 256, 16


class Fused:
    def __init__(self, plan: Plan, catalogue: Catalogue, settings: Settings) -> None:
        self._plan, self._settings = plan, settings
        self._fitted = self._measured = len(catalogue)
        # x · (W h + b) = (Wᵀ x) · h + x · b, so this head is applied once for each sample.
        self._transposed = (
            plan.fused
            and plan.head is not None
            and (settings.metric, plan.activation) == ("dot", "identity")
        )
        run = replace(plan, head=None) if self._transposed else plan
        budget = settings.memory_budget if plan.fused else -1
        self._terms = Table.of(plan.class_terms, catalogue.attributes, budget)

        on_cpu, head = catalogue.seen.is_cpu, run.head
        prunes = settings.prune and on_cpu and sum(catalogue.sides) >= _LEAST_CLASSES_PER_K
        prunes = prunes and settings.metric != "dot"
        prunes = prunes and head is not None and len(head.bias) >= _LEAST_OUTPUTS
        # No other kernel runs these steps, so the search takes them even if it drops nothing.
        self._only_searched = plan.fused and only_activation(run) is None
        searches = prunes or (self._only_searched and settings.prune and on_cpu)
        runner = partial(Runner.of, run, tile_size=settings.tile_size)
        self.order: Tensor | None = None  # in which a search visits the outputs
        # The index of guesses is made by the first search of every class, which may never come.
        self._guided = prunes and self._terms.rows is not None
        self._guesses: Index | None = None
        # So is each precision's screen.
        self._screens = prunes and plan.fused and settings.metric == "sqeuclidean"
        self._screened: dict[str, Runner] = {}
        self._spread: Spread | None = None
        if prunes:
            sample = catalogue.sample(SAMPLE)
            typical = self.generate(self._origin(catalogue), sample)[0]
            self.order = typical.var(0).argsort(descending=True, stable=True)
            if self._screens and _suits_sieve(plan) and sum(catalogue.sides) >= LEAST_CLASSES:
                self._spread = Spread.of(typical, plan.class_terms(sample))

        # float32 stands by for the samples whose classes a narrower type cannot tell apart.
        self._wide = runner("float32", searches=searches, order=self.order)
        self._narrow: Runner | None = None
        # Behind a sieve that rules out most classes, it is also faster than int8.
        outrun = settings.precision == "int8" and self._spread and self._spread.concentrated
        if settings.precision != "float32" and layer_inputs(run) and not outrun:
            # Off the CPU, bfloat16 takes the place of integers.
            precision = settings.precision if on_cpu else "bfloat16"
            self._narrow = runner(precision, searches=searches, order=self.order)

    @property
    def plan(self) -> Plan:
        """With `class_terms` and `operands`, it gives the distances of the generator."""
        return self._plan

    @property
    def class_terms(self) -> Tensor | None:
        """None where they are not kept."""
        return self._terms.rows

    @property
    def latent_branch(self) -> Linear | None:
        """The layer that gives the samples' terms, if `operands` does no more than apply one."""
        branch = self._plan.sample_branch
        return branch if isinstance(branch, Linear) else None

    def operands(self, x: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """`x` as the plan's outputs are compared with it, and the samples' terms."""
        return x, self._plan.sample_terms(z)

    def _origin(self, catalogue: Catalogue) -> Tensor:
        assert self._plan.latent_shape is not None
        return catalogue.attributes.new_zeros(1, *self._plan.latent_shape)

    def generate(self, z: Tensor, attributes: Tensor) -> Tensor:
        plan = self._plan
        every = torch.arange(len(attributes), device=z.device).expand(len(z), -1)
        terms = plan.sample_terms(z), plan.class_terms(attributes)
        hidden = hidden_rows(plan, *terms, every, self._settings.tile_size)
        return hidden if plan.head is None else activate(plan.activation, plan.head(hidden))

    def _afresh(self, catalogue: Catalogue) -> Self:
        return type(self)(self._plan, catalogue, self._settings)

    def extended(self, catalogue: Catalogue, attributes: Tensor) -> Self:
        count = len(catalogue)
        if count > 2 * self._fitted:
            return self._afresh(catalogue)
        new = copy(self)
        new._terms = self._terms.extended(self._plan.class_terms, attributes)  # noqa: SLF001
        if count - self._measured >= LEAST_NEW or count <= LEAST_NEW:
            new._measure_latest(catalogue)  # noqa: SLF001
        return new

    def _measure_latest(self, catalogue: Catalogue) -> None:
        """The work for new classes that can wait until there are several."""
        if self._guesses is not None:
            latest = catalogue.attributes[len(self._guesses.rows) :]
            self._guesses = self._guesses.extended(self.generate, latest)
        self._measured = len(catalogue)

    def without(self, catalogue: Catalogue, classes: Tensor) -> Self:
        return self

    def rank(self, catalogue: Catalogue, query: Query) -> Ranking:
        x, head = query.x, self._plan.head
        if len(x) == 0:
            return Ranking.empty(x, query.k, query.normalize)
        terms = self._plan.sample_terms(query.z)
        if not self._transposed:
            x = unit(x) if query.metric == "cosine" else x
            return self._rank_checked(catalogue, query._replace(operands=(x, terms)))
        assert head is not None
        pulled_back = (widest(x) @ widest(head.weight)).float()
        found = self._rank_checked(catalogue, query._replace(operands=(pulled_back, terms)))
        shared = (query.scale * (widest(x) @ widest(head.bias))).float()
        found.normalizer[:1] += shared
        return found._replace(logits=found.logits + shared[:, None])

    def _rank_checked(self, catalogue: Catalogue, query: Query) -> Ranking:
        in_float32 = partial(self._rank_once, catalogue, self._wide)
        if self._narrow is None:
            return in_float32(query)
        return checked_rounds(query, sum(catalogue.sides), *self._rounds(catalogue), in_float32)

    def _rounds(self, catalogue: Catalogue) -> tuple[Rank, Rank]:
        """What picks the finalists, and what scores them."""
        assert self._narrow is not None
        rough = partial(self._rank_once, catalogue, self._narrow)
        rescore = self._rank_once if self._only_searched else self._rank_densely
        return rough, partial(rescore, catalogue, self._wide)

    def _rank_once(self, catalogue: Catalogue, runner: Runner, query: Query) -> Ranking:
        terms, candidates = self._terms.rows, query.candidates
        if runner.network is None or query.normalize or not self._plan.fused:
            return self._rank_densely(catalogue, runner, query)
        if candidates is None:
            many = sum(catalogue.sides) >= _LEAST_CLASSES_PER_K * query.k
            searches = many or self._only_searched or runner.precision == "int8"
            return (self._search_all if searches else self._rank_densely)(catalogue, runner, query)
        if terms is None:
            return self._rank_densely(catalogue, runner, query)
        first, rest = candidates.tensor_split([2 * query.k + 4], dim=1)
        return runner.search(query, catalogue.tile(None, terms), first=first, rest=rest)

    def _rank_densely(self, catalogue: Catalogue, runner: Runner, query: Query) -> Ranking:
        terms, form, pairs = self._terms.rows, self._plan.class_terms, runner.most_pairs
        if pairs is None and catalogue.prior is not None:
            pairs = _DISTANCES

        def of_all(query: Query) -> Ranking:
            most = None if pairs is None else max(1, pairs // len(query.x))
            return over_tiles(
                catalogue.tiles(self._terms, form, most),
                lambda tile, so_far: runner.rank(query, tile, None, _floor(so_far)),
            )

        def of_listed(query: Query) -> Ranking:
            assert query.candidates is not None
            if terms is not None:
                return runner.rank(query, catalogue.tile(None, terms), query.candidates)
            # Each slot becomes a class of its own, whose term is formed for this call.
            classes = query.candidates.flatten()
            tile = catalogue.tile(classes, form(catalogue.attributes[classes]))
            return renumbered(runner.rank(query, tile, own_slots(query.candidates)), classes)

        if query.candidates is None:
            return of_all(query) if pairs is None else query.in_batches(_BATCH, of_all)
        rising = query.candidates.sort().values[:, : None if len(catalogue) else 0]
        if terms is None:
            pairs = min(pairs or _DISTANCES, self._terms.tile_rows)
        size = len(rising) if pairs is None else max(1, pairs // max(1, rising.shape[1]))
        return query._replace(candidates=rising).in_batches(size, of_listed)

    def _with_screen(self, runner: Runner) -> Runner:
        if self._screens and runner.precision not in self._screened:
            self._screened[runner.precision] = runner.screened(self._fitted, self._spread)
        return self._screened.get(runner.precision, runner)

    def _search_all(self, catalogue: Catalogue, runner: Runner, query: Query) -> Ranking:
        runner = self._with_screen(runner)
        if self._guided and self._guesses is None:
            sizes = _GUESS_RANK, self._fitted, self._settings.metric
            self._guesses = Index.of(self.generate, catalogue, self._origin(catalogue), *sizes)
        terms, guesses = self._terms.rows, self._guesses

        def guided(query: Query) -> Ranking:
            assert terms is not None
            count = 2 * _GUESSES * query.k
            first = guesses and guesses.candidates(self.generate, catalogue, query, count)
            tile = catalogue.tile(None, terms)
            return runner.search(query, tile, present=catalogue.present, first=first)

        if terms is not None and _SPARSE * sum(catalogue.sides) >= len(catalogue):
            return query.in_batches(_BATCH, guided)
        return over_tiles(
            catalogue.tiles(self._terms, self._plan.class_terms),
            lambda tile, so_far: runner.search(query, tile, floor=_floor(so_far)),
        )


def _suits_sieve(plan: Plan) -> bool:
    step = only_activation(plan)
    return step is not None and (step.operation, plan.activation) == ("leaky_relu", "identity")


def _floor(so_far: Ranking | None) -> Tensor | None:
    return None if so_far is None else so_far.logits[..., -1]
