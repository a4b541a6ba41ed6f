"""Sentences that say why a sample belongs to its class."""

from pyzsl.explain._explainer import Explainer

__all__ = ["Explainer"]
