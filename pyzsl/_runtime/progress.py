"""Progress bars, on standard error."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")


def track(
    iterable: Iterable[T], description: str, *, show: bool = True, total: int | None = None
) -> Iterable[T]:
    if not show:
        return iterable
    for handler in logging.getLogger("pyzsl").handlers:  # the commands hold theirs until now
        handler.flush()
    return progress.track(iterable, description, total=total, console=Console(stderr=True))
