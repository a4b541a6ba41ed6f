"""Open-set recognition: a sample that no known class can regenerate is unknown."""

from pyzsl.openset._recognizer import OpenSetRecognizer

__all__ = ["OpenSetRecognizer"]
