"""Datasets for zero-shot recognition, and the files that hold them."""

from pyzsl.data._captions import load_captions
from pyzsl.data._dataset import Dataset
from pyzsl.data._load import load_dataset

__all__ = ["Dataset", "load_captions", "load_dataset"]
