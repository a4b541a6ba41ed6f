"""What changes a trained zero-shot model. Each change is all or nothing."""

import os
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from pyzsl._core import BaseModel, Name, as_several
from pyzsl._io.convert import as_rows
from pyzsl._io.dataset import Dataset, split_rows
from pyzsl._io.extract import read_photos, sides_of
from pyzsl._io.leaks import (
    ADDED,
    CALIBRATED,
    TRAINED,
    Fingerprints,
    Overlap,
    fingerprints,
    known_by,
)
from pyzsl._io.photos import photos_by_class
from pyzsl._io.reading import file_context
from pyzsl._io.samples import Samples
from pyzsl._runtime.warn import warn
from pyzsl.metrics.gzsl import Array
from pyzsl.zeroshot import _catalogue
from pyzsl.zeroshot._catalogue import training_samples
from pyzsl.zeroshot._evaluate import Split, State
from pyzsl.zeroshot._predictor import Predictor, as_margin

# The kind of fingerprints that `_pairs` gives, of all the samples that were added.
_PAIRS = "added_to"


def _labelled(state: State, features: Any, labels: Any, *, is_test: bool) -> Split:
    """Without `labels`, `features` bring their own. If they have a split, one side is taken."""
    if labels is not None:
        x, pictures = state.some(features)
        if (several := as_several(labels)) is not labels and len(several) == 1:
            several = several * len(x)
        rows = state.fitted.classes.rows("labels", several, len(x))
        return Split(x, rows, range(len(x)), pictures)
    if isinstance(features, str | os.PathLike):
        reader, (train, test) = state.reader, sides_of(Path(features))
        folders = photos_by_class(folder := test if is_test and test else train)
        with file_context(folder):  # a wrong name is found before the backbone runs
            state.fitted.classes.rows_by_title(np.array([n for n, own in folders.items() if own]))
            features = read_photos(reader, folders, progress=False)
    if not isinstance(features, Dataset | Samples):
        raise TypeError(
            "labels must be given, unless features is a folder of photos for each class"
        )
    state.check_backbone(features)
    count = len(features.features)
    tested = as_rows("test", [] if features.test is None else features.test, count)
    if len(tested) in (0, count):
        places = np.arange(count)
    else:
        places = split_rows(features.train, tested, count)[is_test]
    found = Split.of(state, features, places, absent="refused")
    assert found is not None
    state.some(found.x)
    return found


def _pairs(state: State, samples: Split) -> list[Array]:
    """A key for each sample together with its class: by its features, and by its picture."""
    x, labels, pictures = samples.scored
    numbers = state.fitted.classes.numbers[labels]
    return [fingerprints(own) + numbers for own in (x, pictures) if own is not None]


def _learnt_so(state: State, samples: Split) -> Array:
    """Those that the model has learnt as their class, and repeats. They would count twice."""
    known, (x, _, pictures) = state.fingerprints, samples.scored
    trained = Overlap.of({kind: known[kind] for kind in TRAINED if kind in known}, x, pictures)
    found: Array = trained.met & (training_samples(state.fitted)[samples.labels] > 0).numpy()
    for keys in _pairs(state, samples):
        found |= ~np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
        found |= _PAIRS in known and np.isin(keys, known[_PAIRS].keys)
    return found


def _with_samples(state: State, samples: Split) -> State:
    if (again := _learnt_so(state, samples)).any():
        warn(f"skipped {again.sum()} of {len(again)} samples: repeats, or ones that were learnt")
    if again.all():
        return state
    samples, known = samples.only(~again), state.fingerprints
    if others := state.overlap(samples.x, samples.pictures).trained.sum():
        warn(f"{others} of the samples were learnt as another class, which does not forget them")
    keys = np.unique(np.concatenate(_pairs(state, samples)))
    new = {**known_by(*samples.scored, ADDED), _PAIRS: Fingerprints(keys, 0.0)}
    return replace(
        state.with_fingerprints({kind: own.joined(known.get(kind)) for kind, own in new.items()}),
        fitted=_catalogue.with_samples(state.fitted, samples.x, samples.labels),
    )


def _calibrated(state: State, samples: Split) -> State:
    """Samples that the model has learnt lie too near to their classes, and would mislead it."""
    if (learnt := state.overlap(samples.x, samples.pictures).trained).any():
        sides = state.fitted.classes.seen[samples.labels].numpy()
        if {*sides[~learnt]} != {*sides}:
            raise ValueError(
                "the model has learnt every one of these samples of seen classes, and calibration "
                "needs new ones"
            )
        warn(f"the model has learnt {learnt.sum()} of the samples, so calibration leaves them out")
        samples = samples.only(~learnt)
    known = {kind: own for kind, own in state.fingerprints.items() if kind not in CALIBRATED}
    return replace(
        state,
        fitted=_catalogue.calibrated(state.fitted, samples.x, samples.labels),
        fingerprints={**known, **known_by(*samples.scored, CALIBRATED)},
    )


class Changes(BaseModel[Predictor]):
    """The calls of `ZeroShotModel` that change its answers, without training it again."""

    def _change(self, name: str, update: Callable[[State], State | Predictor]) -> Self:
        """Notes the call's name, for the protocol of later scores."""

        def noted(state: State) -> State:
            if (new := update(state)) is state:
                return state
            new = replace(state, fitted=new) if isinstance(new, Predictor) else new
            earlier = state.provenance.details.get("changed_by", ())
            return new.with_provenance(changed_by=[*dict.fromkeys([*earlier, name])])

        return self._swap(noted)

    def add_classes(self, attributes: Any, names: Sequence[Name] | None = None) -> Self:
        """Appends unseen classes. Earlier classes keep their labels.

        `attributes` are numbers, a DataFrame or the path of a table. A model that was trained with
        parts takes a list of them for each class. The generator does not train again, though a
        model's classifiers do.
        """

        def extended(state: State) -> Predictor:
            own = state.fitted
            return _catalogue.extended(
                own, own.classes.extended(attributes, names, own.model.learned)
            )

        return self._change("add_classes", extended)

    def update_classes(self, attributes: Any, names: Any = None) -> Self:
        """Gives some classes other attributes, which come as in `add_classes`.

        `names` are their labels: by default a table's names, or all of `classes_`. An unseen class
        follows its attributes. A seen one moves only a little, since its samples outweigh them.
        """

        def updated(state: State) -> Predictor:
            own = state.fitted
            return _catalogue.updated(
                own, own.classes.updated(attributes, names, own.model.learned)
            )

        return self._change("update_classes", updated)

    def remove_classes(self, labels: Any) -> Self:
        """Takes one class or several out of `classes_`. The others keep their labels."""

        def without(state: State) -> State | Predictor:
            if isinstance(several := as_several(labels), Sized) and not len(several):
                return state
            return _catalogue.without(state.fitted, state.fitted.classes.rows("labels", several))

        return self._change("remove_classes", without)

    def add_samples(self, features: Any, labels: Any = None) -> Self:
        """Learns from new samples of any classes, however few. An unseen class becomes seen.

        It takes seconds, and needs no training set. `pyzsl.evaluate` then leaves the samples out.

        Args:
            features: [N, D], or photos. Without `labels`, a folder with a folder of photos for
                each class, or a `Dataset`. Of a split, the training side is taken.
            labels: [N], or one label for them all.
        """
        return self._change(
            "add_samples",
            lambda state: _with_samples(state, _labelled(state, features, labels, is_test=False)),
        )

    def calibrate(self, features: Any, labels: Any = None) -> Self:
        """Refits the margin, the probabilities and the threshold for rejection, on new samples.

        They come as in `add_samples`, but of a split the test side is taken. They must include seen
        and unseen classes if the model has both, whose shares become the probabilities' prior.
        Any that it has learnt are left out. `pyzsl.evaluate` then skips the rest, if it has others.
        """
        return self._change(
            "calibrate",
            lambda state: _calibrated(state, _labelled(state, features, labels, is_test=True)),
        )

    def set_margin(self, margin: float) -> Self:
        """Moves to another point on the curve of seen against unseen accuracy, for good.

        The probabilities stay as they are. Later changes of the classes move the margin from here.
        """
        return self._change("set_margin", lambda state: state.fitted.with_margin(as_margin(margin)))

    def set_gate(self, gate: str, *, k: int | None = None) -> Self:
        """Switches a model to another gate, without training its generator.

        `gate` is "distance", "prototypes", "joint", "classifier" or "discriminant". The first two
        need no classifier. The margin goes back to 0.
        """
        changes = {"gate": gate} | ({} if k is None else {"k": k})
        return self._change(
            "set_gate",
            lambda state: state.fitted.with_gate(state.fitted.inference.changed(changes)),
        )
