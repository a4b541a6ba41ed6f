"""Open-set recognition: a sample that no known class can regenerate is unknown."""

# What `__all__` lacks is for pyzsl's other packages, and may change in any release.
from pyzsl.openset._recognizer import OpenSetRecognizer, nearest_classes

__all__ = ["OpenSetRecognizer"]
