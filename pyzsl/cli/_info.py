"""`pyzsl info`."""

import json
from typing import Annotated

import typer


def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the versions, the CPU and the back ends."""
    from pyzsl._bench.environment import describe
    from pyzsl.report._tables import facts_table, show

    if as_json:
        print(json.dumps(describe(), indent=2))
    else:
        show(facts_table(describe()))
