"""Checked conversions of a user's arrays. Each error starts with the array's `name`."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

_NONE = np.array(None)


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, pandas' NA or NumPy's masked."""
    differs = value != value
    if isinstance(differs, bool | np.bool_):
        return bool(differs) or value is None
    return differs is value  # NA and masked answer any comparison with themselves


def _unmasked(values: Any) -> Any:
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        return [*map(_unmasked, values)]
    if not (np.ma.isMaskedArray(values) and np.ma.is_masked(values)):
        return values
    return np.where(values.mask, np.nan if values.dtype.kind == "f" else _NONE, values.data)


def _typed(objects: NDArray[Any]) -> NDArray[Any]:
    """pandas keeps text, nullable columns and columns of mixed types as objects."""
    array = np.asarray(objects.tolist())
    if array.dtype.kind in "biufc" or array.shape != objects.shape:
        return array
    missing = np.fromiter(map(is_missing, objects.flat), bool).reshape(objects.shape)
    if not missing.any():
        return array
    numbers = np.asarray(np.where(missing, np.nan, objects).tolist())
    return numbers if numbers.dtype.kind == "f" else np.where(missing, _NONE, objects)


def as_array(name: str, values: Any) -> NDArray[Any]:
    """A missing value of any spelling is NaN among numbers, and None among anything else."""
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix, which is not supported; give its .toarray()")
    try:
        array = np.asarray(values := _unmasked(values))
        # NumPy spells out a NaN that it finds in a list of strings.
        is_spelt = array.dtype.kind in "SU" and not isinstance(values, np.ndarray)
        if array.size and (array.dtype.kind in "OT" or is_spelt):
            return _typed(np.asarray(values if is_spelt else array, object))
        return np.empty(array.shape) if array.dtype == object else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from error


def as_vector(name: str, values: Any) -> NDArray[Any]:
    """A 1-D array, from a row or a column too."""
    array = as_array(name, values)
    if sum(length > 1 for length in array.shape) > 1:
        raise ValueError(f"{name} must be a vector, got shape {array.shape}")
    return array.ravel()


def as_complete(name: str, values: Any) -> NDArray[Any]:
    """A vector of labels or names, of which none may be missing."""
    if values is None:
        raise ValueError(f"{name} is None" + "; y should be a 1d array" * (name == "labels"))
    array = as_vector(name, values)
    if array.dtype.kind in "fOMm":
        missing = [*map(is_missing, array)] if array.dtype == object else np.isnan(array)
        if len(rows := np.flatnonzero(missing)):
            raise ValueError(f"{name} has no value at row {rows[0]} (counting from 0)")
    return array


def _shape_of(array: NDArray[Any]) -> str:
    """With a hint, in the words that scikit-learn's users know."""
    if array.ndim == 2 and not array.shape[1]:
        return f"0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
    return f"shape {array.shape}" + ". Reshape your data to a row for each" * (array.ndim == 1)


def as_matrix(
    name: str,
    values: ArrayLike,
    *,
    allow_nan: bool = False,
    transpose: bool = False,
    first_row: int = 0,
) -> Floats:
    """C-contiguous float32. Errors give shapes and positions as they are before `transpose`."""
    array = without_unit_axes(as_array(name, values))
    if array.dtype.kind not in "biuf":
        hint = ". Complex data not supported" * (array.dtype.kind == "c")
        raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}{hint}")
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"{name} must be a non-empty matrix, got {_shape_of(array)}")
    with np.errstate(over="ignore", invalid="ignore"):
        matrix = array.astype(np.float32, order="F" if transpose else "C", copy=False)
    if np.isinf(matrix).any() if allow_nan else not np.isfinite(matrix).all():
        bad = np.isinf(matrix) if allow_nan else ~np.isfinite(matrix)
        row, column = np.unravel_index(bad.argmax(), bad.shape)
        hint = "; NaN marks a missing value" * bool(np.isnan(value := array[row, column]))
        raise ValueError(
            f"{name} must be finite in float32, got {value} "
            f"at row {first_row + row}, column {column} (counting from 0){hint}"
        )
    return matrix.T if transpose else matrix


def without_unit_axes(array: NDArray[Any]) -> NDArray[Any]:
    """Pooled features may come as [N, D, 1, 1] or [N, 1, D]."""
    is_pooled = array.ndim > 2 and array.size and sum(size > 1 for size in array.shape[1:]) <= 1
    return array.reshape(len(array), -1) if is_pooled else array


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """An image has at most 4 channels, and sides of at least 4."""
    return len(shape) == 4 and (shape[3] < 4 <= shape[1] or shape[3] == 4 < shape[1])


def as_images(array: NDArray[Any]) -> NDArray[Any]:
    """[N, channels, height, width], from channels last or from grey images without channels."""
    if has_channels_last(array.shape):
        return array.transpose(0, 3, 1, 2)
    return array[:, None] if array.ndim == 3 else array


def flattened(name: str, values: Any) -> tuple[NDArray[Any], tuple[int, ...] | None]:
    """Images become rows, and their shape comes too. Anything else stays as it is."""
    array = without_unit_axes(as_array(name, values))
    if array.ndim not in (3, 4):
        return array, None
    shape = (images := as_images(array)).shape[1:]
    return images.reshape(len(images), math.prod(shape)), shape


def as_samples(name: str, values: ArrayLike, *, first_row: int = 0) -> Floats:
    """Finite vectors [N, D] or images [N, channels, height, width]."""
    array = as_images(without_unit_axes(as_array(name, values)))
    if not 2 <= array.ndim <= 4 or array.size == 0:
        raise ValueError(
            f"{name} must be vectors [N, D] or images [N, channels, height, width], and not "
            f"empty, got {_shape_of(array)}"
        )
    return as_matrix(name, array.reshape(len(array), -1), first_row=first_row).reshape(array.shape)


def as_labels(name: str, values: Any, samples: int | None, *, least: int = 0) -> NDArray[Any]:
    """Names, or int64 from `least`."""
    array = as_complete(name, values)
    if samples is not None:
        check_length(name, len(array), samples, "samples")
    if array.dtype.kind in "SU":
        return (
            array
            if array.dtype.kind == "U"
            else np.array(as_text(name, array, len(array), "samples"))
        )
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise ValueError(f"{name} must hold integers or names, got {array.size} of {array.dtype}")
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.int64)
    if (bad := (numbers != array) | (numbers < least)).any():
        raise ValueError(
            f"{name} must be names or whole numbers from {least}, got {array[bad][0]}"
            + "; continuous values are no classes" * (array.dtype.kind == "f")
        )
    return numbers


def as_indices(name: str, values: ArrayLike, count: int, of: str, *, first: int = 0) -> Indices:
    """0-based positions among `count` things, from numbers that start at `first`."""
    array = as_vector(name, values)
    if array.size == 0:
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold whole numbers, got dtype {array.dtype}")
    # float64 cannot wrap round as uint8 does, and is exact for every valid index.
    numbers = array.astype(np.float64) - first
    bad = (numbers != np.floor(numbers)) | (numbers < 0) | (numbers >= count)
    if bad.any():
        raise ValueError(
            f"{name} must hold whole numbers from {first} to {count - 1 + first} "
            f"(there are {count} {of}), got {array[bad][0]}"
        )
    return numbers.astype(np.int64)


def as_rows(name: str, values: ArrayLike, samples: int, *, first: int = 0) -> Indices:
    """Distinct 0-based sample numbers, from numbers or a boolean mask."""
    array = as_vector(name, values)
    if array.dtype == bool:
        check_length(name, len(array), samples, "samples")
        return np.flatnonzero(array).astype(np.int64)
    rows = as_indices(name, array, samples, "samples", first=first)
    repeated = np.flatnonzero(np.bincount(rows) > 1)
    if repeated.size:
        raise ValueError(
            f"{name} must list each sample once, got {repeated[0] + first} more than once"
        )
    return rows


def as_text(name: str, values: Any, count: int, of: str) -> tuple[str, ...]:
    """One string for each of `count` things."""
    array = as_complete(name, values)
    check_length(name, len(array), count, of)
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "backslashreplace")
    if array.dtype.kind != "U" and count:
        raise ValueError(f"{name} must hold strings, got dtype {array.dtype}")
    return tuple(array.tolist())


def named(labels: NDArray[Any], names: Any) -> NDArray[Any]:
    """Numbers become the class names that they index, if there are any."""
    if names is None or labels.dtype.kind != "i":
        return labels
    names = as_text("class_names", names, np.size(names), "classes")
    check_distinct("class_names", names)
    return np.array(names)[as_indices("labels", labels, len(names), "class_names")]


def check_length(name: str, length: int, count: int, of: str) -> None:
    if length != count:
        raise ValueError(f"{name} must have one entry for each of the {count} {of}, got {length}")


def check_distinct(name: str, values: Iterable[str]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise ValueError(f"{name} must be distinct, got {value!r} {times} times")


def check_no_leak(name: str, train: Indices, test: Indices, *, first: int = 0) -> None:
    shared = np.sort(train[np.isin(train, test)])
    if shared.size:
        raise ValueError(
            f"{name} must share no sample with the test set, got {shared.size} in both "
            f"(the first is {shared[0] + first}): test data would leak into training"
        )
