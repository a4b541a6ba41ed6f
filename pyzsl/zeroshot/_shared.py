"""Work that several fits to one training set need only do once."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Result = TypeVar("Result")


class SharedWork:
    """A lone `fit` has one of its own.

    Args:
        pins: the preprocessing that all the fits are given, around which the search goes.
        draws: whether a model that learns its features also learns to draw them.
    """

    def __init__(self, pins: Mapping[str, Any], *, draws: bool = True) -> None:
        self.pins, self.draws = pins, draws
        # What the search found, as JSON, by the encoder that made the features, or "none".
        self.preprocessing: dict[str, dict[str, Any]] = {}
        self._latest: dict[str, tuple[object, Any]] = {}

    def once(self, step: str, inputs: object, compute: Callable[[], Result]) -> Result:
        """Keeps only the latest result of each step, so that memory stays that of one fit."""
        if step not in self._latest or self._latest[step][0] != inputs:
            self._latest.pop(step, None)
            self._latest[step] = inputs, compute()
        result: Result = self._latest[step][1]
        return result
