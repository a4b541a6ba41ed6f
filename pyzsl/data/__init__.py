"""Datasets for zero-shot recognition, and the files that hold them."""

from pyzsl._io.captions import load_captions
from pyzsl._io.dataset import Dataset
from pyzsl._io.load import load_dataset
from pyzsl._io.photos import list_photos

__all__ = ["Dataset", "list_photos", "load_captions", "load_dataset"]
