"""What a command reads for a trained model: features or photos, and the set it was trained on."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pyzsl._core import NO_BACKBONE, ModelState
from pyzsl._io import extract
from pyzsl._io.captions import with_caption_split
from pyzsl._io.dataset import Dataset
from pyzsl._io.feature_table import Known
from pyzsl._io.load import load_dataset
from pyzsl._io.photo_reader import PhotoReader
from pyzsl._io.photos import is_photo, photos_in
from pyzsl._io.reading import FileError, file_context
from pyzsl._io.samples import Samples, holds_features, load_samples
from pyzsl._io.tables import TableOptions
from pyzsl._runtime.warn import warn

State = ModelState[Any]


def has_photos(path: Path) -> bool:
    if not path.is_dir():
        return path.exists() and is_photo(path)
    if not holds_features(path):
        return any(photos_in(path))
    # A subfolder that cannot be listed is no reason to refuse the features.
    with suppress(OSError):
        if any(photos_in(path)):
            warn(
                f"{path}: its photos are passed over, because it also holds a .mat, .npz or "
                "features file; to read the photos, move that file out"
            )
    return False


def reader_for(state: State, path: Path) -> PhotoReader:
    if state.provenance.backbone is None:
        raise FileError(path, f"holds photos, but {NO_BACKBONE}")
    return state.reader


def read_samples(state: State, path: Path, table: TableOptions, **options: Any) -> Samples:
    """With all that the model knows of them. `options` are those of `load_samples`."""
    shape, provenance = state.fitted.input_shape, state.provenance
    classes = [*map(str, state.titles)]
    options.setdefault("images", len(shape) > 1)
    found = load_samples(
        path,
        Known(shape, provenance.columns, classes, images=bool(provenance.images)),
        table,
        **options,
    )
    with file_context(path):
        provenance.in_order("the table", found.rows(slice(1)))  # before any progress is shown
    return found.tell(path)


def read_input(state: State, path: Path, table: TableOptions) -> Samples:
    """Photos are searched recursively, and go by their paths."""
    if len(state.fitted.input_shape) > 1 or not has_photos(path):
        return read_samples(state, path, table)
    network = reader_for(state, path)
    with file_context(path):
        paths, features, pictures = network.extract(list(photos_in(path)))
    return Samples(features, [*map(extract.path_name, paths)], pictures=pictures)


def read_test_photos(state: State, path: Path) -> Samples:
    return extract.read_test_photos(reader_for(state, path), path, progress=True)


def own_files(state: State, folder: Path) -> list[Path]:
    """Those of a model and its training set, which no output may replace."""
    return [folder / "config.json", *state.provenance.trained_on.files.values()]


def may_be_training_set(state: State, data: Dataset) -> bool:
    return state.provenance.trained_on.may_be(state.features(data.rows(data.train)))


def as_in_training(state: State, data: Dataset) -> Dataset:
    """With the split that came with the model's captions, if that makes it the training set."""
    if captions := state.provenance.trained_on.files.get("captions"):
        with suppress(ValueError):
            if may_be_training_set(state, other := with_caption_split(captions, data)):
                return other
    return data


def load_training_set(state: State, given: Path | None = None) -> Dataset | None:
    """Warns and gives None if it cannot be found, unless its place is `given`."""
    paths: dict[str, Any] = {"path": given} if given else dict(state.provenance.trained_on.files)
    paths.pop("captions", None)
    try:
        if "path" not in paths:
            raise ValueError("the model does not say where it lies")
        data = as_in_training(state, load_dataset(**paths, **state.provenance.trained_on.options))
        if not may_be_training_set(state, data):
            raise FileError(paths["path"], "is not the set that the model was trained on")
    except (OSError, ValueError) as error:
        if given:
            raise
        users = "baselines" if state.has_fingerprints else "baselines and leak checks"
        warn(f"{users} need the training set ({error}); --train names it")
        return None
    return data
