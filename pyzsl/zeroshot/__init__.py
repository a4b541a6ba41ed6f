"""Zero-shot models: training, prediction, storage and evaluation."""

from pyzsl.zeroshot._contrast import Contrast
from pyzsl.zeroshot._methods import GCMCF, TFVAEGAN

__all__ = ["GCMCF", "TFVAEGAN", "Contrast"]
