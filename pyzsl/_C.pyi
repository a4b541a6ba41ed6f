"""The CPU kernels. `normalizer` is [2, B]; `best_logits` and `best_classes` are [2 B, k]."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from pyzsl._problem import Problem
from pyzsl.nn._catalogue import Catalogue
from pyzsl.nn._scan import Scan
from pyzsl.ops._search import LayerFields, Screen, Search, Sieve, StepFields

MOST_INT16_WIDTH: int
MOST_ROUNDED_WIDTH: int
SIEVE_DIRECTIONS: int

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def set_instruction_set(name: str, /) -> None: ...
def packed_size(weight: Tensor, /) -> int: ...
def pack_weight(weight: Tensor, out: Tensor, threads: int, /) -> None: ...

class Network:
    def __init__(
        self,
        instruction_set: str,
        precision: str,
        steps: Sequence[StepFields],
        head: LayerFields | None,
        activation: str,
        threads: int,
        /,
    ) -> None: ...

def search(
    network: Network, search: Search, best_logits: Tensor, best_classes: Tensor, threads: int, /
) -> None: ...
def screened_search(
    network: Network,
    search: Search,
    screen: Screen,
    sieve: Sieve | None,
    best_logits: Tensor,
    best_classes: Tensor,
    threads: int,
    /,
) -> None: ...
def has_int16() -> bool: ...
def round_to_int16(weight: Tensor, out: Tensor, /) -> None: ...

class Segment:
    def __init__(
        self, instruction_set: str, precision: str, rows: Tensor, components: int, threads: int, /
    ) -> None: ...

class Cells:
    def __init__(
        self, instruction_set: str, precision: str, partition: Any, components: int, threads: int, /
    ) -> None: ...

class Roster:
    def __init__(self, cells: Cells, seen: Tensor, offsets: Tensor | None, /) -> None: ...

class Queries:
    def __init__(self, network: Network, components: Any, metric: str, threads: int, /) -> None: ...

class Shortlist:
    def __init__(self, parts: Any, /) -> None: ...
    def answer(
        self,
        x: NDArray[Any],
        z: NDArray[Any],
        sample_terms: NDArray[Any] | None,
        k: int,
        scale: float,
        margin: float,
        sizes: Sequence[int],
        rule: Sequence[float],
        reach: float,
        threads: int,
        /,
    ) -> tuple[tuple[NDArray[Any], ...], NDArray[Any] | None, NDArray[Any]]: ...

def distance(problem: Problem, out: Tensor, threads: int, /) -> None: ...
def distance_backward(
    problem: Problem, grad: Tensor, out: Sequence[Tensor | None], threads: int, /
) -> None: ...
def loss(
    problem: Problem, target: Tensor, scale: float, out: Tensor, normalizer: Tensor, threads: int, /
) -> None: ...
def loss_backward(
    problem: Problem,
    target: Tensor,
    scale: float,
    normalizer: Tensor,
    grad: Tensor,
    out: Sequence[Tensor | None],
    threads: int,
    /,
) -> None: ...
def rank_counterfactuals(
    problem: Problem,
    seen: Tensor,
    scale: float,
    best_logits: Tensor,
    best_classes: Tensor,
    normalizer: Tensor | None,
    threads: int,
    /,
) -> None: ...
def rank_logits(
    logits: Tensor,
    seen: Tensor,
    best_logits: Tensor,
    best_classes: Tensor,
    normalizer: Tensor | None,
    threads: int,
    /,
) -> None: ...
def prototype_panel(scan: Scan, /) -> tuple[int, int]: ...  # its prototypes and its words
def pack_prototypes(scan: Scan, prototypes: Tensor, out: Tensor, threads: int, /) -> None: ...
def rank_prototypes(
    scan: Scan,
    panels: Tensor | None,
    catalogue: Catalogue,
    x: Tensor,
    candidates: Tensor | None,
    scale: float,
    best_logits: Tensor,
    best_classes: Tensor,
    normalizer: Tensor | None,
    threads: int,
    /,
) -> int: ...  # the pairs that it has measured
