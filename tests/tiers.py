"""Which tests `make test` runs: all but those marked `slow`, by hand or by the rules here."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest

# Their grids are large, and their files are short.
GRIDDED = ["bench", "choice", "kernels", "ops", "nn"]


def folder_of(item):
    return item.path.parent.name if item.path.parents[1] == Path(__file__).parent else None


def settings_of(item):
    """The case's row on each axis of its grid. An axis is one `parametrize`, or one fixture."""
    values = dict(item.callspec.params)
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
        yield tuple((name, id(values.pop(name))) for name in names)
    yield from ((name, id(value)) for name, value in values.items())


def beyond_the_diagonal(cases):
    """What is left once every row of every axis has had a case. A plain list leaves nothing."""
    left = {case: list(settings_of(case)) for case in cases}
    uses = Counter()
    while novel := [case for case, rows in left.items() if not all(uses[row] for row in rows)]:
        least_used = min(novel, key=lambda case: sum(uses[row] for row in left[case]))
        uses.update(left.pop(least_used))
    return list(left)


def mark_slow(items):
    """Tests on real data are slow, and so is most of each grid in the `GRIDDED` folders."""
    grids = defaultdict(list)
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        quick = not item.get_closest_marker("slow")
        if quick and hasattr(item, "callspec") and folder_of(item) in GRIDDED:
            grids[item.function].append(item)
    for cases in grids.values():
        for case in beyond_the_diagonal(cases):
            case.add_marker(pytest.mark.slow)


def every(step, rows):
    """For `parametrize`: the first row and every `step`th after it are quick, and the rest slow."""
    return [
        pytest.param(
            *(row if isinstance(row, tuple) else [row]), marks=pytest.mark.slow if n % step else ()
        )
        for n, row in enumerate(rows)
    ]
