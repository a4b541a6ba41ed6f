"""Zero-shot models: training, prediction, storage and evaluation."""

from pyzsl.zeroshot._evaluate import evaluate
from pyzsl.zeroshot._gcmcf import GCMCF, load

__all__ = ["GCMCF", "evaluate", "load"]
