"""The estimator that users hold: it converts and checks, and hands the work on."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np
import torch
from torch import Tensor

import pyzsl
from pyzsl._device import Device, resolve
from pyzsl.data._reading import blaming
from pyzsl.metrics._gzsl import Array
from pyzsl.nn._gate import PRECISIONS
from pyzsl.nn._outputs import concatenate
from pyzsl.ops import GateOutput
from pyzsl.ops._checks import MAX_K, choice, integer
from pyzsl.zeroshot import _storage
from pyzsl.zeroshot._classes import Classes, Name, as_matrix
from pyzsl.zeroshot._fit import Options, fit, plain_torch
from pyzsl.zeroshot._holdout import Task
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._peers import Peers
from pyzsl.zeroshot._predictor import Mode, Predictor

_METHOD = "gcm-cf"
_SAVED = ("seed", "epochs", "latent_size", "k")
# Numbers of the input that are read at a time.
_BLOCK = 1 << 22


class NotFittedError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr(model, "classes_")` tells a fitted model."""


def as_mode(precision: str, shortlist: int | None) -> Mode:
    choice("precision", precision, PRECISIONS)
    return Mode(precision, None if shortlist is None else integer("shortlist", shortlist, 2, MAX_K))


def _digest(task: Task) -> str:
    digest = hashlib.sha256()
    for tensor in (task.x, task.labels, task.attributes):
        digest.update(str(list(tensor.shape)).encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


class GCMCF:
    """Generative causal model with counterfactual faithfulness (Yue et al., CVPR 2021).

    It learns to redraw a sample as any class, and labels the sample by its nearest redrawings.
    Inputs are NumPy arrays, tensors or DataFrames, and results are NumPy arrays.

    Args:
        seed: fixes the result, for one machine and number of threads.
        epochs: of each training run. By default, each recipe has its own number.
        latent_size: of the class-free latent.
        k: the length of each of the gate's two lists.
        progress: whether `fit` draws progress bars on standard error.
        device: where the networks train and predict. By default, a GPU if there is one.
        distributed: whether the processes of `torch.distributed`'s default group share each
            training batch. All call `fit` with the same arguments, and all get the model.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        epochs: int | None = None,
        latent_size: int = 32,
        k: int = 10,
        progress: bool = False,
        device: Device = None,
        distributed: bool = False,
    ) -> None:
        self.seed = seed
        self.epochs = epochs
        self.latent_size = latent_size
        self.k = k
        self.progress = progress
        self.device = device
        self.distributed = distributed
        self._fitted: Predictor | None = None
        self._record: dict[str, Any] = {}

    def fit(self, features: Any, labels: Any, attributes: Any, *, class_names: Any = None) -> Self:
        """Trains on the seen classes. Those with no sample in `labels` are the unseen ones.

        Args:
            features: [N, D].
            labels: [N], row numbers of `attributes` or names. Predictions are of the same kind.
            attributes: [C, A], a row for every class. A DataFrame's index names the classes.
            class_names: another way to name them.
        """
        peers = Peers.of_default_group() if self.distributed else Peers()
        options = Options(
            integer("seed", self.seed, 0, 2**63 - 1),
            None if self.epochs is None else integer("epochs", self.epochs, 1, 10**6),
            integer("latent_size", self.latent_size, 1, 4096),
            integer("k", self.k, 1, 4096),
            bool(self.progress) and peers.rank == 0,
            resolve(self.device),
            peers,
        )
        parameters = {name: getattr(options, name) for name in _SAVED}
        with plain_torch(options.seed, options.device):
            x = as_matrix("features", features)
            classes, rows = Classes.read(attributes, labels, class_names, len(x))
            if classes.seen.sum() < 2:
                raise ValueError("labels must cover at least two classes, got one")
            task = Task(x, rows, classes.attributes)
            digest = _digest(task)
            peers.require_same("training data and settings", (digest, parameters))
            model, calibration, latents, record = fit(task, options)
        self._fitted = Predictor(model, classes, calibration, latents, options.k)
        self._record = {
            "method": _METHOD,
            "parameters": parameters,
            "versions": {
                "pyzsl": pyzsl.__version__,
                "torch": torch.__version__,
                "numpy": np.__version__,
            },
            "training_data_sha256": digest,
            **record,
        }
        return self

    @property
    def classes_(self) -> Array:
        """[C], each class's label."""
        classes = self._predictor.classes
        return classes.labels(torch.arange(len(classes)))

    @property
    def seen_(self) -> Array:
        """bool [C], whether each class had training samples."""
        return self._predictor.classes.seen.numpy().copy()

    @property
    def margin_(self) -> float:
        """A sample is seen when its log-odds exceed this."""
        return self._predictor.calibration.margin

    def predict(
        self, features: Any, *, precision: str = "float32", shortlist: int | None = None
    ) -> Array:
        """[N], the gate's labels. A sample with NaN gets -1, or None if labels are strings.

        Args:
            features: [N, D]. An array is read in blocks, so a memory-mapped one may be of any size.
            precision: "float32", "bfloat16" or "int8", as in `CounterfactualGate`.
            shortlist: the number of likely classes that each sample tries. By default, all.
        """
        predictor, mode = self._predictor, as_mode(precision, shortlist)
        rows = [predictor.gate(x, mode).label for x in self._blocks(features)]
        return predictor.classes.labels(torch.cat(rows))

    @overload
    def predict_top(
        self,
        features: Any,
        n: int,
        *,
        return_probability: Literal[False] = False,
        precision: str = "float32",
        shortlist: int | None = None,
    ) -> Array: ...

    @overload
    def predict_top(
        self,
        features: Any,
        n: int,
        *,
        return_probability: Literal[True],
        precision: str = "float32",
        shortlist: int | None = None,
    ) -> tuple[Array, Array]: ...

    def predict_top(
        self,
        features: Any,
        n: int,
        *,
        return_probability: bool = False,
        precision: str = "float32",
        shortlist: int | None = None,
    ) -> Array | tuple[Array, Array]:
        """[N, n]: the label of `predict`, then the most probable other classes.

        A probability is P(side) P(class | that side's top k). With n above k it is that of
        `predict_proba`, and every class is tried in float32.
        """
        predictor, mode = self._predictor, as_mode(precision, shortlist)
        n = integer("n", n, 1, len(predictor.classes))
        parts = [predictor.top(x, n, mode) for x in self._blocks(features)]
        rows, probability = map(torch.cat, zip(*parts, strict=True))
        labels = predictor.classes.labels(rows)
        return (labels, probability.numpy()) if return_probability else labels

    def predict_proba(self, features: Any) -> Array:
        """[N, C] in `classes_` order: P(side) P(class | side)."""
        return torch.cat([*map(self._predictor.probabilities, self._blocks(features))]).numpy()

    def gate(
        self, features: Any, *, precision: str = "float32", shortlist: int | None = None
    ) -> GateOutput:
        """The gate's full answer, with NumPy arrays as fields. Its classes index `classes_`."""
        mode = as_mode(precision, shortlist)
        out = concatenate([self._predictor.gate(x, mode) for x in self._blocks(features)])
        return replace(out, **{name: t.numpy() for name, t in vars(out).items() if t is not None})

    def agreement(
        self, features: Any, *, precision: str = "float32", shortlist: int | None = None
    ) -> float:
        """The share of these samples whose label in this mode is that of the exact search."""
        return self._predictor.agreement(self._samples(features), as_mode(precision, shortlist))

    def counterfactuals(self, features: Any, classes: Any) -> Array:
        """[N, len(classes), D]: each sample as it would be in each class, in the input's space."""
        rows = self._predictor.classes.rows("classes", classes)
        return self._predictor.counterfactuals(self._samples(features), rows).numpy()

    def add_classes(self, attributes: Any, names: Sequence[Name] | None = None) -> Self:
        """Appends unseen classes, without training. Earlier classes keep their labels."""
        classes = self._predictor.classes.extended(attributes, names)
        self._fitted = self._predictor.extended(classes)
        return self

    def calibrate(self, features: Any, labels: Any) -> Self:
        """Refits the margin and the probabilities on samples that training has not met.

        They must include seen and unseen classes, if the model has both. Their shares of the two
        sides become the prior of the probabilities.
        """
        x = self._samples(features, allow_nan=False)
        rows = self._predictor.classes.rows("labels", labels, len(x))
        self._fitted = self._predictor.calibrated(x, rows)
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the folder that `pyzsl.load` reads. A failure leaves an earlier model whole."""
        tensors, config = self._predictor.state()
        _storage.write(Path(folder), tensors, self._record | config)

    @property
    def _predictor(self) -> Predictor:
        if self._fitted is None:
            raise NotFittedError("this model is not trained yet; call fit, or use pyzsl.load")
        return self._fitted

    def _blocks(self, features: Any) -> Iterator[Tensor]:
        is_matrix = isinstance(features, np.ndarray) and features.ndim == 2 and features.size > 0
        if not is_matrix:
            yield self._samples(features)
            return
        step = max(1, _BLOCK // features.shape[1] // BATCH) * BATCH
        for start in range(0, len(features), step):
            yield self._samples(features[start : start + step], first_row=start)

    def _samples(self, features: Any, *, allow_nan: bool = True, first_row: int = 0) -> Tensor:
        width = self._predictor.model.architecture.feature_size
        if allow_nan and getattr(features, "shape", None) == (0, width):
            return torch.empty(0, width, dtype=torch.float32)
        x = as_matrix("features", features, allow_nan=allow_nan, first_row=first_row)
        if x.shape[1] != width:
            raise ValueError(
                f"features has {x.shape[1]} columns but the model was trained on {width}"
            )
        return x

    def __repr__(self) -> str:
        return f"GCMCF({', '.join(f'{name}={getattr(self, name)}' for name in _SAVED)})"


def load(folder: str | os.PathLike[str], *, device: Device = None) -> GCMCF:
    """Opens a model that `save` wrote. Nothing is unpickled. `device` is as in `GCMCF`."""
    file, place = _storage.locate(Path(folder)), resolve(device)
    with blaming(file):
        tensors, config = _storage.read(file)
        try:
            if config["method"] != _METHOD:
                raise ValueError(f"holds a {config['method']!r} model; upgrade pyzsl to open it")
            model = GCMCF(**config["parameters"], device=device)
            model._fitted = Predictor.from_state(tensors, config, model.k)
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"damaged: its configuration and tensors do not fit ({error})"
            ) from error
    model._predictor.model.to(place)
    model._record = config
    return model
