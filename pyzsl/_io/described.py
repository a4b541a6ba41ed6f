"""Classes from an attribute table, joined by name to labelled samples."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyzsl._io.attributes import Cells, Encoding
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import Dataset
from pyzsl._io.names import loose, match
from pyzsl._io.pretrained import TEXT_MODEL
from pyzsl._io.reading import FileError, file_context, some
from pyzsl._io.samples import Samples
from pyzsl._runtime.warn import warn


class Described:
    def __init__(self, path: Path, text_model: str = TEXT_MODEL) -> None:
        self._path = path
        with file_context(path):
            cells = Cells.read(path)
            self.encoding, attributes = Encoding.fit(cells, text_model)
        # Sorted, so that the order of the rows changes nothing.
        order = sorted(
            range(len(attributes)), key=lambda row: (loose(cells.classes[row]), cells.classes[row])
        )
        self.names, self._attributes = [cells.classes[row] for row in order], attributes[order]
        spellings = defaultdict(list)
        for name in self.names:
            spellings[loose(name)].append(name)
        if alike := [name for names in spellings.values() if len(names) > 1 for name in names]:
            warn(f"{path}: the distinct classes {some(alike)} differ only in case or spacing")

    def rows(self, names: Sequence[str], source: str) -> Indices:
        rows = match(names, self.names)
        if odd := [name for name, row in zip(names, rows, strict=True) if row < 0]:
            raise FileError(self._path, f"has no row for {some(odd)}, among {source}")
        return rows

    def dataset(self, samples: Samples, **made_with: Any) -> Dataset:
        """A class with samples is spelt as they spell it."""
        given, inverse = np.unique(samples.labelled.astype(str), return_inverse=True)
        rows, names = self.rows(given.tolist(), "the labels"), list(self.names)
        for name, row in zip(given.tolist(), rows, strict=True):
            names[row] = name
        if samples.columns:
            made_with["columns"] = samples.columns
        return Dataset(
            features=samples.features,
            labels=rows[inverse],
            attributes=self._attributes,
            train=samples.train,
            test=samples.test,
            class_names=names,
            sample_names=None if isinstance(samples.names, range) else samples.names,
            attribute_names=self.encoding.names,
            pictures=samples.pictures,
            provenance=json.dumps(made_with | {"encoding": self.encoding.as_json()}),
        )
