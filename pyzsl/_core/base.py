"""The base of all models: a scikit-learn estimator whose state is one immutable value."""

import os
from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import RLock
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor

from pyzsl._core import networks, storage
from pyzsl._core.checkpoint import Checkpoint, Folder
from pyzsl._core.distributed import ALONE, ProcessGroup
from pyzsl._core.inputs import as_matrix, on_host, plain_torch
from pyzsl._core.photo_input import NO_BACKBONE, LazyReader, Photos
from pyzsl._core.protocol import Scored, protocol_of
from pyzsl._core.provenance import Provenance
from pyzsl._core.trainer import Context, Losses
from pyzsl._io import convert
from pyzsl._io.backbone import Backbone
from pyzsl._io.columns import only_numbered
from pyzsl._io.dataset import Dataset, made_with
from pyzsl._io.leaks import Fingerprints, Known, Overlap, known_from
from pyzsl._io.photo_reader import PhotoReader
from pyzsl._io.photos import as_photos, is_one_photo
from pyzsl._io.reading import file_context
from pyzsl._io.samples import Samples
from pyzsl._runtime.device import Device, resolve
from pyzsl.metrics.gzsl import Array


class Parts(Protocol):
    """The networks and tables that one kind of model has fitted."""

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    def labels(self) -> Array: ...

    @property
    def device(self) -> torch.device: ...

    def to(self, device: torch.device) -> Self:
        """May work in place, so it is only for parts that have just been restored."""

    def saved(self) -> storage.Saved: ...


Fitted = TypeVar("Fitted", bound=Parts)
# Training samples, their classes' rows, and the `Dataset` that they may come from.
Training = tuple[Tensor, Tensor, object]


@dataclass(frozen=True, eq=False)
class ModelState(Generic[Fitted]):
    """All that a trained model knows. No part of it changes once a model holds it."""

    fitted: Fitted
    provenance: Provenance
    history: Losses
    # Of the samples that it has learnt from. Format 1 kept none.
    fingerprints: Known = field(default_factory=dict)
    _reader: LazyReader = field(default_factory=LazyReader)

    @classmethod
    def of_fit(
        cls, fitted: Fitted, provenance: Provenance, history: Losses, samples: Training
    ) -> Self:
        x, labels, source = samples
        known = known_from(x.numpy(), labels.numpy(), source)
        return cls(fitted, provenance.with_source(source, x), history, known)

    @property
    def titles(self) -> Any:
        """The classes' names or, for a kind of model that keeps none, their labels."""
        return getattr(self.fitted, "titles", None) or self.fitted.labels.tolist()

    @property
    def reader(self) -> PhotoReader:
        if self.provenance.backbone is None:
            raise ValueError(f"got paths or photos, but {NO_BACKBONE}")
        return self._reader(self.provenance.backbone, self.fitted.device)

    def check_backbone(self, data: Dataset | Samples) -> None:
        ours, theirs = self.provenance.backbone, made_with(data.provenance).get("backbone")
        if ours and theirs and not Backbone.alike(ours, theirs):
            raise ValueError(
                f"the dataset was extracted with {theirs['name']}, which gave other features than "
                f"{ours['name']} did for the model; give the folder of photos itself"
            )

    def photos(self, values: Any) -> Photos | None:
        """None if `values` are to be read as numbers."""
        if isinstance(values, Photos):
            return values
        if self.provenance.backbone is None:
            first = values[0] if isinstance(values, list | tuple) and values else values
            if isinstance(first, str | os.PathLike):
                raise ValueError(f"got paths, but {NO_BACKBONE}")
            return None
        found = [] if isinstance(values, list) and not values else as_photos(values)
        if found is None:
            return None
        return Photos(found, is_one_photo(values) and len(found) == 1)

    def read(self, photos: Photos, *, strict: bool, first_row: int = 0) -> tuple[Tensor, Array]:
        """Their features and pictures. Unless `strict`, a broken one among several gives NaN."""
        reader, strict = self.reader, strict or photos.is_single
        with plain_torch(self.fitted.device):
            x, pictures = reader.read(photos.items, strict=strict, first=first_row)
        return torch.from_numpy(x), pictures

    def features(self, values: Any, *, allow_nan: bool = True, first_row: int = 0) -> Tensor:
        """[N, D], checked and in the columns' order. `first_row` places a block, for errors."""
        if (photos := self.photos(values)) is not None:
            return self.read(photos, strict=not allow_nan, first_row=first_row)[0]
        values, (width,) = self.provenance.in_order("features", values), self.fitted.input_shape
        if (own := self.provenance.images) is not None:
            values, shape = convert.flattened("features", on_host(values))
            if shape is None and values.shape == own[1:] and own[0] == 1:
                raise ValueError("features is one image; give a batch of them, as image[None]")
            if shape not in (None, own):
                raise ValueError(
                    f"features holds images of {' x '.join(map(str, shape))}, but the model was "
                    f"trained on {' x '.join(map(str, own))}: channels, height and width"
                )
        elif (
            self.provenance.backbone
            and getattr(values, "dtype", None) == np.uint8
            and values.ndim > 2
        ):
            raise ValueError("features holds pixels; give photos as PIL.Image.fromarray(pixels)")
        if getattr(values, "shape", None) == (0, width):
            return torch.empty(0, width, dtype=torch.float32)
        x = as_matrix("features", values, allow_nan=allow_nan, first_row=first_row)
        if x.shape[1] != width:
            raise ValueError(
                f"features has {x.shape[1]} columns but the model was trained on {width}"
            )
        return x

    def some(self, values: Any) -> tuple[Tensor, Array | None]:
        """At least one sample, all of them finite, and their pictures if they are photos."""
        if (photos := self.photos(values)) is not None:
            x, pictures = self.read(photos, strict=True)
        else:
            x, pictures = self.features(values, allow_nan=False), None
        if not len(x):
            raise ValueError("features must hold at least one sample, got none")
        return x, pictures

    @property
    def has_fingerprints(self) -> bool:
        return "features" in self.fingerprints

    def with_fingerprints(self, more: Known) -> Self:
        return replace(self, fingerprints={**self.fingerprints, **more})

    def with_provenance(self, **changes: Any) -> Self:
        return replace(self, provenance=self.provenance.changed(**changes))

    def overlap(self, x: Tensor, pictures: Array | None) -> Overlap:
        """Which of these samples the model has learnt from."""
        return Overlap.of(self.fingerprints, x.numpy(), pictures)

    def saved(self) -> storage.Saved:
        tensors, config = self.fitted.saved()
        tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        for name, values in self.history.items():
            tensors[f"history.{name}"] = torch.tensor(values, dtype=torch.float64)
        for kind, (keys, chance) in self.fingerprints.items():
            tensors[f"fingerprints.{kind}"] = torch.from_numpy(keys)
            tensors[f"chance.{kind}"] = torch.tensor(chance, dtype=torch.float64)
        return tensors, self.provenance.as_json() | config


# Builds a model's next state from its present one.
Update = Callable[[ModelState[Fitted]], ModelState[Fitted]]
# The class that opens each saved method.
_KINDS: dict[str, type["BaseModel[Any]"]] = {}


class BaseModel(ClassifierMixin, BaseEstimator, Generic[Fitted]):
    """The base class of all models: a scikit-learn classifier with `save` and `load`."""

    # A kind is a dataclass whose fields are its arguments. It names its `methods`, and defines
    # `fit`, `predict` and `_restore`. A call reads `state_` once, so that no other thread can
    # change the model under it, and every change goes through `_swap`.
    methods: ClassVar[tuple[str, ...]] = ()
    device: Device
    progress: bool
    _state: ModelState[Fitted] | None = None
    # Set if the model is part of another one, which then makes its changes.
    _owner: Callable[[ModelState[Fitted], Update[Fitted]], ModelState[Fitted]] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)  # type: ignore[no-untyped-call]
        _KINDS.update(dict.fromkeys(vars(cls).get("methods", ()), cls))

    @property
    def state_(self) -> ModelState[Fitted]:
        # The error is an AttributeError too, so `hasattr(model, "classes_")` tells a fitted model.
        if (state := self._state) is None:
            raise NotFittedError("this model is not trained yet; call fit, or use pyzsl.load")
        return state

    def with_state(self, state: ModelState[Fitted] | None, owner: Any = None) -> Self:
        # A new model with the same arguments.
        model = object.__new__(type(self))
        vars(model).update(vars(self), _state=state, _owner=owner, _locks={})
        return model

    def _context(
        self,
        provenance: Provenance,
        folder: Folder | None,
        resume: bool,
        group: ProcessGroup = ALONE,
    ) -> Context:
        """For the runs of one `fit`, whose checkpoint lies in `folder`."""
        checkpoint = Checkpoint.of(folder, provenance, group, resume=resume)
        seed, progress = provenance.parameters["seed"], bool(self.progress) and group.rank == 0
        return Context(seed, resolve(self.device), group, checkpoint, progress)

    def _swap(self, new: ModelState[Fitted] | Update[Fitted]) -> Self:
        """Builds the next state aside, then swaps it in. Writers take turns; readers never wait."""
        # By process, since a forked child lacks the thread that may hold its parent's lock.
        with vars(self).setdefault("_locks", {}).setdefault(os.getpid(), RLock()):
            state, update = (self.state_, new) if callable(new) else (new, lambda _: new)
            self._state = update(state) if self._owner is None else self._owner(state, update)
        return self

    @property
    def classes_(self) -> Array:
        """[C], each class's label."""
        return self.state_.fitted.labels

    @property
    def class_names_(self) -> Array:
        """[C], the name of each of `classes_`. They are those labels if the classes have none."""
        return np.array(self.state_.titles, object)

    def names_of(self, labels: Any) -> Array:
        """The class names for an array of this model's labels, with None for -1 and None."""
        state, labels = self.state_, np.asarray(on_host(labels), object)
        pairs = zip(state.fitted.labels.tolist(), state.titles, strict=True)
        names = {-1: None, None: None} | dict(pairs)
        if odd := [label for label in labels.flat if label not in names]:
            raise ValueError(f"labels holds {odd[0]!r}, which is not in classes_")
        return np.array([names[label] for label in labels.flat], object).reshape(labels.shape)

    @property
    def backbone_(self) -> dict[str, Any] | None:
        """The `name` and `revision` of the pretrained network that reads photos, if any."""
        found = networks.backbones(self.state_.saved()[1])
        return {key: found[0].get(key) for key in ("name", "revision")} if found else None

    @property
    def n_features_in_(self) -> int:
        """The number of features in a sample, or of values in an image."""
        return int(np.prod(self.state_.fitted.input_shape))

    @property
    def feature_names_in_(self) -> Array:
        """[D], in the order in which an array's columns are taken. Absent if training had none."""
        provenance = self.state_.provenance
        if not (names := provenance.array_columns or provenance.columns) or only_numbered(names):
            raise AttributeError("the model was trained on features without names")
        return np.array(names, object)

    @property
    def history_(self) -> dict[str, Array]:
        """Each unweighted loss of the last training run, as its mean in each epoch."""
        return {name: np.array(values) for name, values in self.state_.history.items()}

    def _config(self, state: ModelState[Fitted]) -> dict[str, Any]:
        method = {"method": state.provenance.method} if len(self.methods) > 1 else {}
        return method | deepcopy(self._saved_parameters(state))

    @property
    def config_(self) -> dict[str, Any]:
        """The arguments with which its class trains this model again, given the same data.

        Those of a zero-shot model hold every setting, and all that `fit` chose.
        """
        return self._config(self.state_)

    def protocol(self, state: ModelState[Fitted], scored: Scored | None) -> dict[str, Any]:
        # For a result's entry of that name. Without samples, the scores are the held-out ones.
        return protocol_of(state.provenance, state.fingerprints, self._config(state), scored)

    def predict(self, features: Any, /) -> Array:
        """[N], a label for each sample."""
        raise NotImplementedError

    def _right_answers(self, labels: Any) -> Array:
        """What `predict` should give for samples with these labels."""
        return convert.as_complete("labels", on_host(labels))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the samples that `predict` gets right, from 0 to 1."""
        answers, right = self.predict(X), self._right_answers(y)
        convert.check_length("labels", len(right), len(answers), "samples")
        return float(np.average(answers.astype(object) == right, weights=sample_weight))

    def evaluate_on(self, data: Dataset | Samples, rows: Array, **options: Any) -> dict[str, Any]:
        # What `pyzsl.evaluate` calls, with the rows to score and its own options.
        raise NotImplementedError

    def _saved_parameters(self, state: ModelState[Fitted]) -> dict[str, Any]:
        return dict(state.provenance.parameters)

    def _saved(self) -> storage.Saved:
        tensors, config = (state := self.state_).saved()
        return tensors, config | {"parameters": self._saved_parameters(state)}

    def save(self, folder: Folder) -> None:
        """Writes the folder that `pyzsl.load` reads. A failure leaves an earlier model whole."""
        storage.write(Path(folder), *self._saved())

    def export(self, folder: Folder) -> None:
        """Saves the model with copies of its pretrained networks, so that it needs no download."""
        networks.export(Path(folder), *self._saved())

    @classmethod
    def load(cls, folder: Folder, *, device: Device = None, backbone: Folder | None = None) -> Self:
        """Opens a saved model, as `pyzsl.load` does, but refuses one of another class."""
        file, _ = storage.locate(Path(folder)), resolve(device)  # whose errors name no file
        with file_context(file):
            saved = storage.read_model(file)
            if backbone is not None:
                networks.move_backbone(saved[1], str(backbone))
            try:
                return cls.from_saved(saved, device)
            except (LookupError, TypeError, RuntimeError) as error:
                raise ValueError(
                    f"damaged: its configuration and tensors do not fit ({error})"
                ) from error

    @classmethod
    def from_saved(cls, saved: storage.Saved, device: Device) -> Self:
        method, arguments = saved[1]["method"], deepcopy(saved[1]["parameters"])
        if (kind := _KINDS.get(method)) is None:
            raise ValueError(f"holds a {method!r} model; upgrade pyzsl to open it")
        if kind is not cls and issubclass(kind, cls):
            return kind.from_saved(saved, device)
        if not issubclass(cls, kind):
            raise ValueError(f"holds a model of the class {kind.__name__}, not {cls.__name__}")
        arguments |= {"device": device} | ({"method": method} if len(kind.methods) > 1 else {})
        return cls(**arguments).with_state(cls._opened(saved, device))

    @staticmethod
    def _restore(tensors: dict[str, Tensor], config: dict[str, Any]) -> Fitted:
        """The reverse of `Parts.saved`, on the CPU."""
        raise NotImplementedError

    @classmethod
    def _opened(cls, saved: storage.Saved, device: Device) -> ModelState[Fitted]:
        tensors, config, place = dict(saved[0]), saved[1], resolve(device)
        history = {name: t.tolist() for name, t in storage.take("history", tensors).items()}
        keys, chances = storage.take("fingerprints", tensors), storage.take("chance", tensors)
        known = {name: Fingerprints(keys[name].numpy(), float(chances[name])) for name in keys}
        with plain_torch(place):
            # One that was read in inference mode could not be a parameter.
            tensors = {n: t.clone() if t.is_inference() else t for n, t in tensors.items()}
            fitted = cls._restore(tensors, config).to(place)
        return ModelState(fitted, Provenance.from_json(config), history, known)

    def __copy__(self) -> Self:
        return self.with_state(self._state)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the saved format, so that it depends on no private class."""
        found = vars(copy(self))
        return found | {"_state": (state := found["_state"]) and state.saved()}

    def __setstate__(self, found: dict[str, Any]) -> None:
        if "_fitted" in found:  # format 1 pickled the objects themselves
            fitted, record, history = map(found.pop, ("_fitted", "_record", "_history"))
            state = fitted and ModelState(fitted, Provenance.from_json(record), history)
            found["_state"] = state and state.saved()
        saved = found.pop("_state")
        vars(self).update(found)
        self._state = saved and self._opened(saved, self.device)

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None
