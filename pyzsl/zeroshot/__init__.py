"""Zero-shot models: training, prediction, storage and evaluation."""

from pyzsl.zeroshot._evaluate import evaluate
from pyzsl.zeroshot._methods import GCMCF, TFVAEGAN, load

__all__ = ["GCMCF", "TFVAEGAN", "evaluate", "load"]
