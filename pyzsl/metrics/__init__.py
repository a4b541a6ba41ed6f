"""Scores for zero-shot recognition, on NumPy arrays. Private: `pyzsl.evaluate` is the way in."""
