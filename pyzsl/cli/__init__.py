"""The `pyzsl` command. Each command imports what it needs, so that `--help` is quick."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from typing import Any

import typer

from pyzsl.cli._commands import evaluate, predict, train
from pyzsl.cli._compare import compare, split
from pyzsl.cli._demo import demo
from pyzsl.cli._explain import explain, report
from pyzsl.cli._openset import open_set
from pyzsl.cli._tools import bench, extract, history, info
from pyzsl.cli._update import export, update

__all__ = ["main"]

_NO_MEMORY = "can't allocate memory|out of memory"

_app = typer.Typer(
    help="Zero-shot recognition through fused counterfactual kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Any] = [demo, extract, train, evaluate, predict, explain, report, history, open_set]
for _command in [*_COMMANDS, update, export, compare, split, bench, info]:
    _app.command()(_command)


def _say(kind: str, message: object) -> None:
    print(f"pyzsl: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


@contextmanager
def _telling_what_is_read() -> Iterator[None]:
    """Holds the readers' log until work begins or ends, so that a mistake gets just one line."""
    log = logging.getLogger("pyzsl")
    log.setLevel(logging.INFO)
    log.addHandler(held := MemoryHandler(1000, target=logging.StreamHandler()))
    try:
        yield
    except SystemExit as end:  # as every command ends
        if not end.code:
            held.flush()
        raise
    finally:
        log.removeHandler(held)
        held.setTarget(None)


def main() -> None:
    with warnings.catch_warnings(), _telling_what_is_read():
        warnings.showwarning = _show_warning
        try:
            _app(prog_name="pyzsl")
        except OSError as error:
            _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
            sys.exit(1)
        except (ValueError, FloatingPointError) as error:
            _say("error", error)
            sys.exit(1)
        except (MemoryError, RuntimeError) as error:
            # torch has no exception of its own for the CPU's memory.
            if isinstance(error, RuntimeError) and not re.search(_NO_MEMORY, str(error)):
                raise
            _say("error", f"out of memory ({error})")
            sys.exit(1)
