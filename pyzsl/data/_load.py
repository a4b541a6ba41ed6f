"""Opening a dataset in either format."""

import os
from pathlib import Path

from pyzsl.data._dataset import Dataset
from pyzsl.data._numpy import read_npz
from pyzsl.data._reading import FileError, blaming, files_in
from pyzsl.data._xian import find_features, read_xian


def load_dataset(
    path: str | os.PathLike[str], *, splits: str | os.PathLike[str] | None = None
) -> Dataset:
    """Read a dataset in the `.mat` layout of Xian et al., or from an `.npz` file.

    Args:
        path: the `.mat` file that holds `features`, an `.npz` whose keys are `Dataset`'s fields,
            or a folder with one such file.
        splits: for the `.mat` layout, the file of attributes and splits: a name in the same
            folder, or a path. By default `att_splits.mat`.

    Raises:
        OSError: a file is missing or cannot be opened.
        ValueError: a file's content is wrong. The message names the file and the cause.
    """
    path = find_file(path)
    if path.suffix.lower() == ".mat":
        return read_xian(path, splits)
    if path.suffix.lower() != ".npz":
        raise FileError(path, "a dataset must be a .mat or .npz file, or a folder with one")
    if splits is not None:
        raise FileError(path, "an .npz holds its own train and test rows, so takes no splits file")
    arrays = read_npz(
        path,
        ["features", "labels", "attributes"],
        ["train", "test", "class_names", "sample_names"],
        allow_others=False,
    )
    with blaming(path):
        return Dataset(**arrays)


def find_file(path: str | os.PathLike[str]) -> Path:
    """`path` itself or, for a dataset's folder, the file in it that holds the features."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if not path.is_dir():
        return path
    if files_in(path, ".mat"):
        return find_features(path)
    archives = files_in(path, ".npz")
    if not archives:
        raise FileError(path, "the folder holds no .mat or .npz file")
    if len(archives) > 1:
        names = ", ".join(archive.name for archive in archives)
        raise FileError(path, f"the folder holds several .npz files ({names}); pass the one to use")
    return archives[0]
