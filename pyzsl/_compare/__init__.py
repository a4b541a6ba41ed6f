"""A table of methods, seeds and ablations."""

from pyzsl._compare.command import compare
from pyzsl._compare.table import Comparison

__all__ = ["Comparison", "compare"]
