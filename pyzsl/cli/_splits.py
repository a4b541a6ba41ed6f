"""Finds the samples that a zero-shot model was trained on, and those that it is to be scored on."""

from pathlib import Path

import numpy as np

from pyzsl._io.convert import as_rows
from pyzsl._io.dataset import Dataset, split_rows
from pyzsl._io.load import load_dataset
from pyzsl._io.reading import file_context
from pyzsl._io.samples import Samples, is_dataset
from pyzsl._io.tables import TableOptions
from pyzsl._runtime.warn import warn
from pyzsl.cli import _inputs
from pyzsl.cli._inputs import State
from pyzsl.cli._options import refuse
from pyzsl.zeroshot import Split, check_unseen, recognise, without_leaks


def _sides(
    state: State, source: Dataset | Samples, absent: str = "removed"
) -> tuple[Split | None, Split | None]:
    """Samples with no training side are all for testing."""
    count, train, test = len(source.features), source.train, source.test
    if train is None:
        has_train = test is not None and len(as_rows("test", test, count)) < count
    else:
        has_train = len(train) > 0
    rows = split_rows(train, test, count) if has_train else (np.arange(0), np.arange(count))
    return Split.of(state, source, rows[0], absent), Split.of(state, source, rows[1], absent)


def _training_split(state: State, given: Path | None) -> Split | None:
    if given is None or is_dataset(given):
        data = _inputs.load_training_set(state, given)
        return None if data is None else Split.of(state, data, data.train)
    noted = state.provenance.trained_on
    with file_context(given):
        train, test = _sides(
            state,
            _inputs.read_samples(
                state,
                given,
                TableOptions(**noted.options),
                labelled=True,
                labels=noted.files.get("labels"),
            ),
        )
        if (split := train or test) and not noted.may_be(split.x):
            raise ValueError("is not the set that the model was trained on")
    return split


def _is_training_set(state: State, split: Split) -> bool | None:
    """In any order, if the model has fingerprints. None if it cannot tell."""
    known, noted = state.fingerprints, state.provenance.trained_on
    if not state.has_fingerprints:
        return None if noted.sha256 is None else noted.may_be(split.x)
    kinds = {"pictures": split.pictures, "features": split.x.numpy()}
    return any(known[n].are_of(own) for n, own in kinds.items() if n in known and own is not None)


def read_splits(
    state: State,
    path: Path,
    table: TableOptions,
    splits: Path | None,
    labels: Path | None,
    train: Path | None,
    include_training: bool,
    absent: str = "removed",
) -> tuple[State, Split | None, Split | None]:
    """The training samples, if they can be found, and those to score. The rest are options.

    A state without fingerprints comes back with those of its training samples.
    """
    source: Dataset | Samples
    if _inputs.has_photos(path):
        refuse("photos", splits=splits, labels=labels)
        source = _inputs.read_test_photos(state, path)
    elif splits or (labels is None and is_dataset(path)):
        source = _inputs.as_in_training(
            state, load_dataset(path, splits=splits, labels=labels, **table._asdict())
        )
    else:
        source = _inputs.read_samples(state, path, table, labelled=True, labels=labels)
    with file_context(path):
        if isinstance(source, Dataset):
            state.check_backbone(source)
        own, test = _sides(state, source, absent)
        check_unseen(state.fitted, own, test)

    # A file with one side may hold either, and one with two may not be what the model learnt.
    if test is None and own is not None and _is_training_set(state, own) is False:
        own, test = None, own
    if test is not None and _is_training_set(state, test):
        own, test = test, None
    elif own is None or train or (test and not state.provenance.trained_on.may_be(own.x)):
        own = _training_split(state, train)
    if not state.has_fingerprints and own is not None and train is not None:
        state = state.with_fingerprints(own.known())
    elif not state.has_fingerprints:
        state = recognise(state, own, test, len(state.fitted.classes))
    if test is not None and _is_training_set(state, test):
        own, test = own or test, None

    if (test := test or (own if include_training else None)) is None:
        return state, own and own.listed(), None
    with file_context(path):
        own, test = without_leaks(state, own, test, include_training)
    if state.fitted.classes.seen[test.labels].all():
        warn(f"{path}: every test class has training samples, so there is no zero-shot score")
    return state, own, test
