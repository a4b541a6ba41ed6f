"""The one loader: a file of samples, with whatever names, labels and split it has."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io import cells, convert, tables
from pyzsl._io.arrays import keys_of, map_npy, read_npz
from pyzsl._io.binary import Part, dataset_parts, parts_in
from pyzsl._io.columns import with_columns
from pyzsl._io.convert import Indices
from pyzsl._io.dataset import OPTIONAL_KEYS, as_pictures, columns_in, split_rows
from pyzsl._io.feature_table import Known, read_feature_table
from pyzsl._io.labels import read_labels
from pyzsl._io.mat import read_mat
from pyzsl._io.names import loose
from pyzsl._io.reading import FileError, file_context, file_named, files_in, some
from pyzsl._io.splits import beside, read_split_table
from pyzsl._io.tables import TableOptions
from pyzsl._io.xian import find_features, read_xian, samples_of

PLAIN_SUFFIXES = (".npy", *tables.SUFFIXES)
_TEST_SHARE = 0.2

File = str | os.PathLike[str]


class Samples(NamedTuple):
    features: NDArray[Any]  # [N, D], in which NaN is allowed, or images
    names: Sequence[str] | range
    labels: NDArray[Any] | None = None  # names or numbers, not yet checked
    train: NDArray[Any] | None = None
    test: NDArray[Any] | None = None
    pictures: NDArray[np.uint8] | None = None
    columns: list[str] | None = None  # the features' names
    provenance: str | None = None  # as in a `Dataset`
    notes: Sequence[str] = ()  # on how a table was read

    def rows(self, rows: slice | NDArray[Any]) -> NDArray[Any]:
        """Their features, with the names by which a model matches the columns."""
        return with_columns(self.features[rows], self.columns)

    @property
    def labelled(self) -> NDArray[Any]:
        if self.labels is None:
            raise ValueError("has no labels; give it a column 'label', or a file of them")
        labels = convert.as_labels("labels", self.labels, len(self.features), least=-1)
        if labels.dtype.kind == "U" and "" in labels:
            raise ValueError(
                f"has no label for sample {self.names[int((labels == '').argmax())]}; an empty "
                "cell, NA, None and the like mark a missing one, so rename a class that is spelt so"
            )
        return labels

    @property
    def sides(self) -> tuple[Indices, Indices]:
        return split_rows(self.train, self.test, len(self.features))

    def split(self) -> "Samples":
        """A fifth of the samples is for testing, and always the same fifth."""
        order = np.random.RandomState(0).permutation(len(self.names))  # a stream that never changes
        test, train = np.split(order, [round(_TEST_SHARE * len(order))])
        return self._replace(train=np.sort(train), test=np.sort(test))

    def tell(self, path: File) -> "Samples":
        """Logs what was read, which the commands print."""
        size = " x ".join(map(str, self.features.shape[1:]))
        summary = f"{path}: read {len(self.features)} samples of {size} features"
        logging.getLogger("pyzsl").info("; ".join([summary, *self.notes]))
        return self


def holds_features(folder: Path) -> bool:
    return bool(files_in(folder, ".mat", ".npz") or file_named(folder, "features", *PLAIN_SUFFIXES))


def find_file(path: File) -> Path:
    """`path` itself or, for a dataset's folder, the file in it that holds the features."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if not path.is_dir():
        return path
    if files_in(path, ".mat"):
        return find_features(path)
    archives = files_in(path, ".npz")
    if len(archives) > 1:
        names = ", ".join(archive.name for archive in archives)
        raise FileError(path, f"the folder holds several .npz files ({names}); pass the one to use")
    file = archives[0] if archives else file_named(path, "features", *PLAIN_SUFFIXES)
    if file is None:
        raise FileError(
            path,
            "the folder holds no .mat or .npz file, features.npy or features.csv; `pyzsl extract` "
            "makes a dataset of photos",
        )
    return file


def is_dataset(path: Path) -> bool:
    """Whether `path` has attributes of its own, and not just features."""
    file = find_file(path)
    if file.suffix.lower() == ".npz":
        return "attributes" in keys_of(file)
    if file.suffix.lower() == ".mat":
        return bool(file_named(file.parent, "att_splits", ".mat"))
    return path.is_dir() and bool(file_named(path, "attributes", *tables.SUFFIXES))


def _as_samples(array: NDArray[Any], known: Known, images: bool) -> NDArray[Any]:
    """Of the values, only the first sample's are checked, since the array may lie on disk."""
    shape = known.shape or ()
    if (
        known.images
        and convert.without_unit_axes(array).ndim > 2
        and array.shape[:1] != (array.size,)
    ):
        return array  # which the model flattens, a block at a time
    alone = array.ndim == 1 or (len(shape) > 1 and array.shape in (shape, shape[1:]))
    alone |= array.ndim > 2 and array.shape[:1] == shape == (array.size,)
    array = convert.without_unit_axes(array[None] if alone else array)
    if images and array.ndim > 2:
        return convert.as_images(array)
    convert.as_matrix("features", array[:1] if array.ndim == 2 else array, allow_nan=True)
    return array


def _from_npz(path: Path, known: Known, labelled: bool, images: bool, by_name: bool) -> Samples:
    wanted = (
        [*OPTIONAL_KEYS, "labels", "attributes"] if labelled else ["sample_names", "provenance"]
    )
    stored = read_npz(path, ["features"], wanted, allow_others=not (labelled and images))
    x, get = _as_samples(stored["features"], known, images), stored.get
    names, labels, pictures = get("sample_names"), get("labels"), get("pictures")
    if labels is not None:
        labels = convert.as_labels("labels", labels, None, least=-images)
        labels = convert.named(labels, get("class_names") if by_name else None)
    return Samples(
        x,
        range(len(x))
        if names is None
        else convert.as_text("sample_names", names, len(x), "samples"),
        labels,
        get("train"),
        get("test"),
        None if pictures is None else as_pictures(pictures, len(x)),
        columns_in(get("provenance"), x),
        str(stored["provenance"]) if "provenance" in stored else None,
    )


def _from_parts(path: Path, parts: list[Part], labelled: bool) -> Samples:
    images, labels = zip(
        *(p.labelled() if labelled else (p.images(), ()) for p in parts), strict=True
    )
    if len(shapes := {own.shape[1:] for own in images}) > 1:
        raise FileError(path, f"holds images of several shapes: {sorted(shapes)}")
    x = np.concatenate(images)
    names = [
        f"{p.path.name}:{n}" for p, own in zip(parts, images, strict=True) for n in range(len(own))
    ]
    is_test = np.repeat([part.is_test for part in parts], [*map(len, images)])
    found = Samples(
        x, names if parts[1:] else range(len(x)), np.concatenate(labels), ~is_test, is_test
    )
    return found.split() if is_test.all() or not is_test.any() else found


def _test_rows(header: str, column: list[str]) -> NDArray[np.bool_]:
    """From a column of sides, or one such as `is_train` of yes and no."""
    sides = cells.SIDES
    if not {*map(loose, column)} <= sides.keys() and (
        flag := re.match(cells.SIDE_FLAG, cells.words_of(header))
    ):
        sides = {word: bool(value) == (flag[1] == "test") for word, value in cells.FLAGS.items()}
    if odd := set(map(loose, column)) - sides.keys():
        raise ValueError(f"{header} must be one of {some(sides)}, not {some(sorted(odd))}")
    return np.array([sides[loose(cell)] for cell in column])


def _from_table(path: Path, known: Known, labelled: bool, options: TableOptions) -> Samples:
    x, columns, roles, notes = read_feature_table(path, known, options, labelled)
    names = roles["sample"][1] if "sample" in roles else range(len(x))
    if isinstance(names, list) and "" in names:
        raise ValueError(f"has no name for sample {names.index('')} (counting from 0)")
    labels = None
    if "label" in roles:  # they recur, so each distinct one is converted once
        places = {cell: place for place, cell in enumerate({*roles["label"][1]})}
        labels = np.array(cells.as_labels(places, known.classes))
        labels = labels[np.fromiter(map(places.__getitem__, roles["label"][1]), np.int64)]
    test = _test_rows(*roles["split"]) if labelled and "split" in roles else None
    return Samples(
        x, names, labels, None if test is None else ~test, test, None, columns, None, notes
    )


def _check_labels_are_no_feature(path: Path, samples: Samples) -> None:
    x, labels = samples.features[:1000], np.asarray(samples.labels)[:1000].astype(str)
    if samples.columns and cells.are_whole(labels) and len({*labels}) > 1 and len(x) >= 8:
        for place in np.flatnonzero((x == labels.astype(float)[:, None]).all(0)):
            cause = f"column {samples.columns[place]!r} repeats the labels"
            raise FileError(path, f"{cause}; columns=, or --columns, names the features")


def load_samples(
    path: File,
    known: Known = Known(),
    options: TableOptions = TableOptions(),
    *,
    labelled: bool = False,
    labels: File | None = None,
    splits: File | None = None,
    images: bool = False,
    by_name: bool = True,
) -> Samples:
    """A `.npy` file stays on disk, in its own dtype.

    Args:
        labelled: whether the labels and the split are wanted. `labels` is a file of the former.
        images: whether the samples may be images, as in open-set recognition. A `.mat` file then
            takes its labels' names and its split from `splits`, as a dataset does.
        by_name: whether numbers become the class names that the file has for them.
    """
    given = Path(path)
    with file_context(given):
        parts = [] if not images else dataset_parts(given) if labelled else parts_in(given)
        if images and not parts and given.is_dir() and not holds_features(given):
            raise ValueError("the folder itself holds no .mat, .npz, IDX or CIFAR .bin file")
        path = given if parts else find_file(given)
        suffix = path.suffix.lower()
        if splits is not None and tables.is_table(Path(splits)):
            found = load_samples(
                given, known, options, labelled=True, labels=labels, images=images, by_name=by_name
            )
            sides = read_split_table(beside(path, Path(splits)), found.labelled)
            return found._replace(train=sides[0], test=sides[1])
        if splits is not None and (parts or suffix != ".mat"):
            raise ValueError("only the .mat layout takes a .mat file of splits; give a table")
    listing = file_named(given, "labels", *PLAIN_SUFFIXES) if labelled and given.is_dir() else None
    if file := Path(labels) if labels else listing:
        with file_context(file):
            listed = read_labels(file, known.classes)
        known = known._replace(
            samples=len(listed.labels), or_one_less=listed.may_have_header, keys=[*listed.keys]
        )
    with file_context(path):
        if parts:
            found = _from_parts(path, parts, labelled)
        elif tables.is_table(path):
            found = _from_table(path, known, labelled, options)
        elif suffix == ".npy":
            x = _as_samples(map_npy(path), known, images)
            found = Samples(x, range(len(x)))
        elif suffix == ".npz":
            found = _from_npz(path, known, labelled, images, by_name)
        elif suffix == ".mat" and images and labelled:
            data = read_xian(path, splits)
            named = convert.named(data.labels, data.class_names if by_name else None)
            found = Samples(data.features, range(len(named)), named, data.train, data.test)
        elif suffix == ".mat":
            stored = read_mat(path, ["features"], ["labels", "image_files"])
            x, names = samples_of(
                stored, allow_nan=True, width=min(known.shape or (), default=None)
            )
            found = Samples(x, names or range(len(x)), stored.get("labels"))
        else:
            raise ValueError(
                "samples must be a .npy, .npz or .mat file, a table or a dataset's folder"
            )
    if file is None or (labels is None and found.labels is not None):
        return found
    with file_context(file):
        rows = listed.rows_for(found.names)
        if listed.split and found.test is None:
            test = _test_rows(*listed.split)[rows]
            found = found._replace(train=~test, test=test)
        found = found._replace(
            labels=convert.as_labels("labels", np.array(listed.labels)[rows], None)
        )
    if found.columns and options.columns is None:
        _check_labels_are_no_feature(path, found)
    return found
