"""Warnings that point at the user's own line, however deep in pyzsl they arise."""

import sys
import warnings


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "pyzsl":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
