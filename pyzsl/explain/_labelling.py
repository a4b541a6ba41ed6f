"""The classifier whose answer an explainer explains when it is given no label."""

from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyzsl._core import storage
from pyzsl._core.estimator import on_host
from pyzsl._core.random import seeded
from pyzsl._core.space import FeatureSpace, Scatter, class_means, usual_scaling
from pyzsl._io.columns import places_of
from pyzsl._io.reading import some
from pyzsl.zeroshot._classes import Classes
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._methods import estimator

_SHRINKAGE, _LEAST_WIDTH, _HELD_SHARE, _ROWS = 0.4, 256, 0.15, 1024
_FEATURES = "features, for the model that is their classifier,"

Columns = list[str] | None


def fit_space(x: Tensor, labels: Tensor, width: int = 0) -> tuple[FeatureSpace, Tensor]:
    """Also gives the samples in it. `labels` run from 0 with no gaps."""
    return Scatter(x, labels, usual_scaling(x)).space(_SHRINKAGE, max(width, _LEAST_WIDTH))


class Linear(NamedTuple):
    """A linear classifier of features, or of their points in the explainer's space."""

    weight: Tensor
    bias: Tensor
    rows: Tensor  # the class of each output
    reads_points: Tensor

    @classmethod
    def nearest_mean(cls, points: Tensor, labels: Tensor) -> "Linear":
        means = class_means(points, labels)
        return cls(means, -means.square().sum(1) / 2, torch.arange(len(means)), torch.tensor(True))

    def top(self, x: Tensor, space: FeatureSpace) -> Tensor:
        """[N, 2], the two likeliest classes."""
        inputs = space(x) if self.reads_points else x
        # Copies, because a product's rounding can depend on where the caller's memory starts.
        parts = (torch.addmm(self.bias, own.clone(), self.weight.T) for own in inputs.split(_ROWS))
        return self.rows[torch.cat([logits.topk(2).indices for logits in parts])]

    def move(self, device: torch.device) -> None:
        """It stays on the CPU."""

    def extended(self, old: Classes, new: Classes) -> "Linear":
        return self


class ZeroShot(NamedTuple):
    """A zero-shot model, all of whose classes the explainer has."""

    model: Estimator  # a copy that no user holds
    rows: Tensor  # the explainer's class for each of the model's

    @property
    def classes(self) -> Classes:
        return self.model._predictor.classes

    def top(self, x: Tensor, space: FeatureSpace) -> Tensor:
        return self.rows[self.model._predictor.top(self.model._samples(x), 2)[0]]

    def move(self, device: torch.device) -> None:
        self.model._move(device)

    def extended(self, old: Classes, new: Classes) -> "ZeroShot":
        """For an explainer whose classes grow from `old` to `new`."""
        if not torch.equal(self.classes.attributes, old.attributes[self.rows]):
            raise ValueError("the classifier has other attributes, so it cannot take these classes")
        added = torch.arange(len(old), len(new))
        names = new.names and new.names[len(old) :]
        model = copy(self.model).add_classes(new.attributes[added], names)
        return ZeroShot(model, torch.cat([self.rows, added]))


Labeller = Linear | ZeroShot


def held_out_accuracy(x: Tensor, labels: Tensor, seed: int) -> float | None:
    """Of the nearest class mean, in percent. None if no class can spare a sample."""
    with seeded(seed, "held out"):
        order = torch.randperm(len(x)).numpy()
    spare = np.delete(order, np.unique(labels.numpy()[order], return_index=True)[1])
    if not len(spare):
        return None
    held = torch.zeros(len(x), dtype=torch.bool)
    held[spare[: max(1, round(_HELD_SHARE * len(x)))]] = True
    space, points = fit_space(x[~held], labels[~held])
    named = Linear.nearest_mean(points, labels[~held]).top(x[held], space)[:, 0]
    return 100 * float((named == labels[held]).double().mean())


def _rows_of_model(model: Estimator, classes: Classes) -> Tensor:
    rows = model._predictor.classes.places_in(classes)
    if odd := model.classes_[(rows < 0).numpy()].tolist():
        raise ValueError(
            f"classifier has classes that the explainer lacks: {some(odd)}; the explainer has "
            "those of its labels or, if they are given, of its attributes, and a name does not "
            "match a number"
        )
    return rows


def _layer_of(given: Any, classes: Classes) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(given, nn.Linear):
        values, rows = (given.weight, given.bias), torch.arange(len(classes))
    elif all(hasattr(given, name) for name in ("coef_", "intercept_", "classes_")):
        sparse = hasattr(given.coef_, "toarray")
        values = given.coef_.toarray() if sparse else given.coef_, given.intercept_
        rows = classes.rows("classifier.classes_", given.classes_)
    else:
        raise TypeError(
            "classifier is saved with the model, and nothing is pickled, so it must be a trained "
            "zero-shot model, a torch.nn.Linear or a trained linear model of scikit-learn, not "
            f"{type(given).__name__}. Any other's predictions can be given to `explain` as labels."
        )
    weight = torch.tensor(np.array(on_host(values[0]), np.float32, order="C", ndmin=2))
    bias = torch.tensor(np.array(0 if values[1] is None else on_host(values[1]), np.float32))
    bias = bias.expand(len(weight)).clone()
    if len(weight) == 1 and len(rows) == 2:
        return torch.cat([-weight, weight]), torch.cat([-bias, bias]), rows
    return weight, bias, rows


def _adopt_model(given: Estimator, classes: Classes, x: Tensor, columns: Columns) -> ZeroShot:
    model = copy(given)
    if columns is not None and model._columns is None:
        model._note(columns=columns)
    elif columns is not None:
        order = places_of(_FEATURES, columns, model._columns, others=False)
        model._note(array_columns=None if order is None else columns)
    model._samples(x[:1])
    return ZeroShot(model, _rows_of_model(model, classes))


def _adopt_linear(given: Any, classes: Classes, x: Tensor, columns: Columns) -> Linear:
    weight, bias, rows = _layer_of(given, classes)
    if weight.shape != (len(rows), x.shape[1]):
        raise ValueError(
            f"classifier needs a weight for each of {len(rows)} classes and {x.shape[1]} features, "
            f"and has {list(weight.shape)}"
        )
    some_x, order = x[:_ROWS], None
    if hasattr(given, "feature_names_in_"):
        order = places_of(_FEATURES, columns, [*given.feature_names_in_], others=False)
        given = copy(given)
        vars(given).pop("feature_names_in_", None)  # or it would warn of the array below
    if order is not None:
        some_x = some_x[:, order]
    if hasattr(given, "predict"):
        theirs = classes.rows("classifier's answer", given.predict(some_x.numpy()))
        if (rows[(some_x @ weight.T + bias).argmax(1)] != theirs).double().mean() > 0.01:
            raise ValueError("classifier does not predict the class with the largest linear score")
    weight = weight if order is None else weight[:, order.argsort()]
    return Linear(weight, bias, rows, torch.tensor(False))


def columns_read_by(given: Any) -> Columns:
    """The names that a classifier takes an array's columns to have, if it knows any."""
    if isinstance(given, Estimator):
        return given._record.get("array_columns") or given._columns
    return [*map(str, getattr(given, "feature_names_in_", ()))] or None


def adopt(given: Any, classes: Classes, x: Tensor, columns: Columns) -> Labeller:
    """A copy of the user's classifier, which reads the training samples `x` as they are."""
    if isinstance(given, Estimator):
        return _adopt_model(given, classes, x, columns)
    return _adopt_linear(given, classes, x, columns)


def state_of(labeller: Labeller) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Copies, since a file's tensors may share no memory."""
    if isinstance(labeller, Linear):
        return labeller._asdict(), None
    tensors, config = labeller.model._whole()
    own = storage.prefixed("model", {name: t.clone() for name, t in tensors.items()})
    return own | {"rows": labeller.rows}, config


def from_state(tensors: dict[str, Tensor], config: dict[str, Any] | None) -> Labeller:
    if config is None:
        return Linear(**tensors)
    tensors, model = dict(tensors), estimator(config["method"], **config["parameters"])
    return ZeroShot(model._open(storage.take("model", tensors), config), tensors["rows"])
