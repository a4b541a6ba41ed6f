"""Sentences that explain a label (Hendricks et al., "Generating Visual Explanations", 2016)."""

# What `__all__` lacks is for pyzsl's other packages, and may change in any release.
from pyzsl.explain._explainer import Explainer
from pyzsl.explain._reasons import Reason, Reasoner

__all__ = ["Explainer"]
