"""The `pyzsl` command. Each command imports what it needs, so that `--help` is quick."""

import re
import sys
import warnings
from typing import Any

import typer

from pyzsl.cli._bench import bench
from pyzsl.cli._demo import demo
from pyzsl.cli._explain import explain
from pyzsl.cli._extract import extract
from pyzsl.cli._info import info
from pyzsl.cli._models import evaluate, predict
from pyzsl.cli._openset import open_set
from pyzsl.cli._report import report
from pyzsl.cli._train import history, train

__all__ = ["main"]

_NO_MEMORY = "can't allocate memory|out of memory"

_app = typer.Typer(
    help="Zero-shot recognition through fused counterfactual kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    demo,
    extract,
    train,
    evaluate,
    predict,
    explain,
    report,
    history,
    open_set,
    bench,
    info,
):
    _app.command()(_command)


def _say(kind: str, message: object) -> None:
    print(f"pyzsl: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def main() -> None:
    with warnings.catch_warnings():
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
