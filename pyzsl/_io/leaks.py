"""Test samples that training has met."""

from collections.abc import Mapping
from hashlib import blake2b
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyzsl._io.dataset import Dataset
from pyzsl._io.reading import some
from pyzsl._io.samples import Samples
from pyzsl._runtime.warn import warn

Mask = NDArray[np.bool_]

# Matches within this many standard deviations of what chance gives are no sign of a leak.
_DEVIATIONS = 4
# Repeated samples that are examined, and the expected copies of one below which it was copied.
_EXAMINED, _LEAST_EXPECTED = 64, 1e-3


def fingerprints(samples: NDArray[Any]) -> NDArray[np.int64]:
    """A hash of each sample. Adding 0 makes -0.0 into 0.0."""
    hashes = (blake2b((row + 0).tobytes(), digest_size=8).digest() for row in samples)
    return np.frombuffer(b"".join(hashes), "<i8").astype(np.int64)


def _may_recur(sample: NDArray[Any], distinct: NDArray[Any]) -> bool:
    """Whether features drawn independently from a class's distinct samples might give this one."""
    sharing = (distinct == sample).sum(0)
    is_continuous = len(distinct) > 1 and (sharing == 1).all() and (sample % 1).any()
    return not is_continuous and len(distinct) * np.prod(sharing / len(distinct)) >= _LEAST_EXPECTED


def _chance(samples: NDArray[Any], labels: NDArray[Any], keys: NDArray[np.int64]) -> float:
    """How often a new sample equals one of these: as often as one of these equals another.

    That is Good and Turing's estimate. Repeats that chance cannot explain, as after oversampling,
    do not count.
    """
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[inverse] > 1)
    if not len(repeated):
        return 0.0
    natural = []
    examined = np.random.RandomState(0).permutation(repeated)[:_EXAMINED]
    for label in np.unique(labels[examined]):
        own = np.flatnonzero(labels == label)
        distinct = samples[own[np.unique(keys[own], return_index=True)[1]]]
        natural += [_may_recur(samples[row], distinct) for row in np.intersect1d(examined, own)]
    return float(np.mean(natural)) * len(repeated) / len(keys)


class Fingerprints(NamedTuple):
    """Eight bytes for each sample of a set, by which it is known again."""

    keys: NDArray[np.int64]  # sorted
    chance: float  # that a new sample equals one of them, which discrete features allow

    @classmethod
    def of(cls, samples: NDArray[Any], labels: NDArray[Any] | None = None) -> "Fingerprints":
        keys, labels = fingerprints(samples), np.zeros(len(samples)) if labels is None else labels
        return cls(np.sort(keys), _chance(samples, labels, keys))

    def met(self, samples: NDArray[Any]) -> Mask:
        """The samples that are in the set. None is, if no more match than chance explains."""
        found, count = np.isin(fingerprints(samples), self.keys), len(samples)
        # The second term is the error of `chance` itself, whose repeats come in pairs.
        variance = self.chance * (1 - self.chance) * (count + 2 * count**2 / len(self.keys))
        by_chance = count * self.chance + _DEVIATIONS * sqrt(variance)
        is_leak = found.sum() > by_chance or (found.all() and self.are_of(samples))
        return found if is_leak else np.zeros(count, bool)

    def joined(self, other: "Fingerprints | None") -> "Fingerprints":
        if other is None:
            return self
        return Fingerprints(np.union1d(self.keys, other.keys), max(self.chance, other.chance))

    def are_of(self, samples: NDArray[Any]) -> bool:
        """Whether these are the whole set, in any order."""
        keys = self.keys
        return len(samples) == len(keys) and np.array_equal(np.sort(fingerprints(samples)), keys)


# By kind: "features" of the training set; its "pictures", since a photo's features differ by
# rounding from one extraction to the next; the same two for the samples that `calibrate` was last
# given, and for all that `add_samples` was; and the "unlabeled" ones of transductive training.
TRAINED, CALIBRATED = ("features", "pictures"), ("calibration", "calibration_pictures")
ADDED = ("added", "added_pictures")
Known = Mapping[str, Fingerprints]


def known_by(
    features: NDArray[Any],
    labels: NDArray[Any],
    pictures: NDArray[Any] | None,
    kinds: tuple[str, str] = TRAINED,
) -> Known:
    pairs = zip(kinds, (features, pictures), strict=True)
    return {kind: Fingerprints.of(own, labels) for kind, own in pairs if own is not None}


def known_from(features: NDArray[Any], labels: NDArray[Any], source: object) -> Known:
    """With their pictures, if `source` is a dataset that has some for these features."""
    known = {"features": Fingerprints.of(features, labels)}
    if isinstance(source, Dataset | Samples) and source.pictures is not None:
        rows = np.isin(fingerprints(source.features), known["features"].keys)
        if rows.any():
            known["pictures"] = Fingerprints.of(
                source.pictures[rows], np.asarray(source.labels)[rows]
            )
    return known


class Overlap(NamedTuple):
    """The test samples that are among some known ones."""

    trained: Mask
    calibrated: Mask
    complete: bool  # False for a model that was saved without fingerprints

    @classmethod
    def of(cls, known: Known, features: NDArray[Any], pictures: NDArray[Any] | None) -> "Overlap":
        def among(kinds: tuple[str, str]) -> Mask:
            found = np.zeros(len(features), bool)
            for kind, samples in zip(kinds, (features, pictures), strict=True):
                if kind in known and samples is not None:
                    found |= known[kind].met(samples)
            return found

        return cls(among(TRAINED) | among(ADDED), among(CALIBRATED), "features" in known)

    @property
    def met(self) -> Mask:
        return self.trained | self.calibrated

    def describe(self, names: Any = None) -> str:
        shown = np.flatnonzero(self.met) if names is None else np.asarray(names)[self.met]
        source = "the training set" + " or the calibration set" * bool(self.calibrated.any())
        return (
            f"{self.met.sum()} of {len(self.met)} test samples are also in {source} "
            f"({some(shown.tolist())})"
        )


def rows_to_score(
    overlap: Overlap, include_training: bool, names: Any = None
) -> tuple[Mask, dict[str, int | None]]:
    """Also gives what the result says of the others, which is nothing if there are none."""
    remarks = dict[str, int | None]()
    if include_training:
        count = int(overlap.met.sum())
        return np.ones_like(overlap.met), {"included_training": count} if count else {}
    if overlap.trained.all():
        raise ValueError(
            f"the model was trained on all {len(overlap.met)} test samples, so none is left to "
            "score; include_training=True, or --include-training, scores them all the same"
        )
    # To calibrate on the very samples that are scored is how the best margin is measured.
    if overlap.met.all():
        remarks["included_training"] = count = int((~overlap.trained).sum())
        warn(
            f"the model was calibrated on all {count} samples that are scored, so the scores are "
            "optimistic"
        )
        overlap = overlap._replace(calibrated=np.zeros_like(overlap.met))
    if not overlap.complete:
        remarks["left_out"] = None
        warn(
            "the model was saved without fingerprints of its training samples, and its training "
            "set is not at hand, so test samples that it was trained on cannot be left out"
        )
    if overlap.met.any():
        remarks["left_out"] = int(overlap.met.sum())
        warn(f"{overlap.describe(names)}, and are left out")
    return ~overlap.met, remarks


def overlap_of(data: Dataset) -> Overlap:
    """Of a dataset's test samples with its own training samples."""
    train, test = (
        None if data.pictures is None else data.pictures[rows] for rows in (data.train, data.test)
    )
    known = known_by(data.train_features, data.train_labels, train) if len(data.test) else {}
    return Overlap.of(known, data.test_features, test)


def unmet_test_rows(data: Dataset) -> NDArray[np.int64]:
    """Of the test samples that are no copies of the dataset's training samples."""
    return data.test[~overlap_of(data).met]


def warn_of_leaks(path: Path, data: Dataset) -> None:
    if (overlap := overlap_of(data)).met.any():
        names = np.asarray(data.sample_names or range(len(data.labels)))[data.test]
        warn(f"{path}: {overlap.describe(names)}; scores leave them out")
