"""The classifier whose answer an explainer explains when it is given no label."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyzsl._core import (
    Classes,
    FeatureSpace,
    Scatter,
    class_means,
    hold_out,
    on_host,
    sample_encoders,
    storage,
)
from pyzsl._io.columns import places_of
from pyzsl._io.reading import some
from pyzsl.zeroshot import ZeroShotModel

_SHRINKAGE, _LEAST_WIDTH, _ROWS = 0.4, 256, 1024
_FEATURES = "features, for the model that is their classifier,"

Columns = list[str] | None


def fit_space(x: Tensor, labels: Tensor, width: int = 0) -> tuple[FeatureSpace, Tensor]:
    """Also gives the samples in it. `labels` run from 0 with no gaps."""
    return Scatter(x, labels, sample_encoders.usual_scaling(x)).space(
        _SHRINKAGE, max(width, _LEAST_WIDTH)
    )


class LinearClassifier(NamedTuple):
    """A linear classifier of features, or of their points in the explainer's space."""

    weight: Tensor
    bias: Tensor
    rows: Tensor  # the class of each output
    reads_points: Tensor

    @classmethod
    def nearest_mean(cls, points: Tensor, labels: Tensor) -> "LinearClassifier":
        means = class_means(points, labels)
        return cls(means, -means.square().sum(1) / 2, torch.arange(len(means)), torch.tensor(True))

    def top(self, x: Tensor, space: FeatureSpace) -> Tensor:
        """[N, 2], the two likeliest classes."""
        inputs = space(x) if self.reads_points else x
        # Copies, because a product's rounding can depend on where the caller's memory starts.
        parts = (torch.addmm(self.bias, own.clone(), self.weight.T) for own in inputs.split(_ROWS))
        return self.rows[torch.cat([logits.topk(2).indices for logits in parts])]

    def to(self, device: torch.device) -> None:
        """It stays on the CPU."""

    def saved(self) -> storage.Saved:
        return self._asdict(), {}

    def extended(self, old: Classes, new: Classes) -> "LinearClassifier":
        return self


class ZeroShotClassifier(NamedTuple):
    """A zero-shot model, all of whose classes the explainer has."""

    model: ZeroShotModel  # a copy that no user holds
    rows: Tensor  # the explainer's class for each of the model's

    @property
    def classes(self) -> Classes:
        return self.model.state_.fitted.classes

    def top(self, x: Tensor, space: FeatureSpace) -> Tensor:
        state = self.model.state_
        return self.rows[state.fitted.top(state.features(x), 2)[0]]

    def to(self, device: torch.device) -> None:
        self.model.state_.fitted.to(device)

    def saved(self) -> storage.Saved:
        """Copies, since a file's tensors may share no memory."""
        tensors, config = self.model.state_.saved()
        own = storage.prefixed("model", {name: t.clone() for name, t in tensors.items()})
        return own | {"rows": self.rows}, config

    def extended(self, old: Classes, new: Classes) -> "ZeroShotClassifier":
        """For an explainer whose classes grow from `old` to `new`."""
        if not torch.equal(self.classes.attributes, old.attributes[self.rows]):
            raise ValueError("the classifier has other attributes, so it cannot take these classes")
        added = torch.arange(len(old), len(new))
        names = new.names and new.names[len(old) :]
        model = copy(self.model).add_classes(new.attributes[added], names)
        return ZeroShotClassifier(model, torch.cat([self.rows, added]))


Classifier = LinearClassifier | ZeroShotClassifier


def held_out_accuracy(x: Tensor, labels: Tensor, seed: int) -> float | None:
    """Of the nearest class mean, in percent. None if no class can spare a sample."""
    train, held = hold_out(labels.numpy(), np.random.default_rng(seed))
    if not len(held):
        return None
    space, points = fit_space(x[train], labels[train])
    named = LinearClassifier.nearest_mean(points, labels[train]).top(x[held], space)[:, 0]
    return 100 * float((named == labels[held]).double().mean())


def _rows_of_model(model: ZeroShotModel, classes: Classes) -> Tensor:
    rows = model.state_.fitted.classes.places_in(classes)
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


def _adopt_model(
    given: ZeroShotModel, classes: Classes, x: Tensor, columns: Columns
) -> ZeroShotClassifier:
    state = given.state_
    if columns is not None and state.provenance.columns is None:
        state = state.with_provenance(columns=columns)
    elif columns is not None:
        order = places_of(_FEATURES, columns, state.provenance.columns, others=False)
        state = state.with_provenance(array_columns=None if order is None else columns)
    state.features(x[:1])
    model = given.with_state(state)
    return ZeroShotClassifier(model, _rows_of_model(model, classes))


def _adopt_linear(given: Any, classes: Classes, x: Tensor, columns: Columns) -> LinearClassifier:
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
    return LinearClassifier(weight, bias, rows, torch.tensor(False))


def adopt(given: Any, classes: Classes, x: Tensor, columns: Columns) -> Classifier:
    """A copy of the user's classifier, which reads the training samples `x` as they are."""
    if isinstance(given, ZeroShotModel):
        return _adopt_model(given, classes, x, columns)
    return _adopt_linear(given, classes, x, columns)


def restore(tensors: Mapping[str, Tensor], config: dict[str, Any] | None) -> Classifier:
    if not config:
        return LinearClassifier(**tensors)
    model = ZeroShotModel.from_saved((storage.take("model", dict(tensors)), config), "cpu")
    model.device = None
    return ZeroShotClassifier(model, tensors["rows"])
