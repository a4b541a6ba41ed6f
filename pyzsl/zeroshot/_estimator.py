"""The estimator that users hold: it converts and checks, and hands the work on."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, overload

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import MAX_K, choice, integer, number, sizes
from pyzsl._core.checkpoint import Checkpoint
from pyzsl._core.estimator import Learned, Saved, digest, plain_torch
from pyzsl._core.loop import Context
from pyzsl._core.peers import Peers
from pyzsl._core.settings import as_settings
from pyzsl._io.columns import columns_of, in_order, with_columns
from pyzsl._io.leaks import Fingerprints, known_from
from pyzsl._runtime.device import Device, resolve
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import PRECISIONS, Tuning, concatenate
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._classes import Classes, Name, as_features, as_matrix, training_columns
from pyzsl.zeroshot._contrast import Contrast, contrasts
from pyzsl.zeroshot._fit import Study, Watch
from pyzsl.zeroshot._holdout import Task
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._objective import unlabeled_weight
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor
from pyzsl.zeroshot._presets import recipes_of
from pyzsl.zeroshot._recipe import Recipe
from pyzsl.zeroshot._staged import from_state

# Settings that are arguments too.
_SHORTCUTS = ("epochs", "latent_size", "k")
# Numbers of the input that are read at a time.
_BLOCK = 1 << 22


def as_mode(
    precision: str = "float32", shortlist: int | None = None, agreement: float | None = None
) -> Mode:
    choice("precision", precision, PRECISIONS)
    mode = Mode(precision, None if shortlist is None else integer("shortlist", shortlist, 2, MAX_K))
    if agreement is None:
        return mode
    if mode != EXACT:
        raise ValueError(
            "agreement chooses the precision and the shortlist, so give it without them; got "
            + (f"precision {precision}" if shortlist is None else f"shortlist {shortlist}")
        )
    return Mode(agreement=number("agreement", agreement, 0.5, 1, "from 0.5 to 1"))


def _as_unlabeled(
    unlabeled: Any, x: Tensor, columns: list[str] | None, classes: Classes
) -> Tensor | None:
    if unlabeled is None:
        return None
    samples = as_matrix("unlabeled", in_order("unlabeled", unlabeled, columns))
    sizes("unlabeled", samples.shape[1], "columns", "features", x.shape[1], "a sample's width")
    if classes.seen.all():
        raise ValueError("unlabeled holds samples of unseen classes, but every class is seen")
    return samples


def _for_classifier(classifier: Any, x: Array, columns: list[str] | None) -> Any:
    """Samples for `zsl_classifier`. A pyzsl model reads the names that they carry."""
    named = with_columns(x, columns)
    theirs = getattr(getattr(classifier, "__self__", None), "feature_names_in_", None)
    if theirs is None:
        return named
    return in_order("what zsl_classifier gets", named, [*map(str, theirs)])


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(Saved[Predictor]):
    """What `GCMCF` and `TFVAEGAN` share. Their docstrings describe the arguments."""

    seed: int = 0
    epochs: int | None = None
    latent_size: int | None = None
    k: int | None = None
    preset: str = "fast"
    settings: Mapping[str, Any] | None = None
    progress: bool = False
    device: Device = None
    distributed: bool = False

    @property
    def _method(self) -> str:
        raise NotImplementedError

    def _recipes(self) -> tuple[dict[str, Recipe], dict[str, Any]]:
        """Also gives the arguments that decide the model, checked and as they are saved."""
        given = as_settings(self.settings)
        own = {name: value for name in _SHORTCUTS if (value := getattr(self, name)) is not None}
        if twice := own.keys() & given.keys():
            raise ValueError(f"{min(twice)} is given twice: as an argument, and in settings")
        changes = own | given
        if "epochs" in changes:
            changes = {"least_steps": 0, "most_steps": None} | changes
        if changes.get("space") == "min-max":
            changes = {"noise": 0.0} | changes
        recipes: dict[str, Recipe] = {}
        for name, recipe in recipes_of(self._method, self.preset).items():
            if (changed := recipe.changed(changes).check()) not in recipes.values():
                recipes[name] = changed
        return recipes, {
            "seed": integer("seed", self.seed, 0, 2**63 - 1),
            **{name: getattr(changed, name) if name in own else None for name in _SHORTCUTS},
            "preset": self.preset,
            "settings": {name: getattr(changed, name) for name in given} or None,
        }

    def fit(
        self,
        features: Any,
        labels: Any,
        attributes: Any,
        *,
        class_names: Any = None,
        attribute_names: Any = None,
        unlabeled: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Trains on the seen classes. Those with no sample in `labels` are the unseen ones.

        Args:
            features: [N, D]. A DataFrame's column names are kept, and later frames match by them.
            labels: [N], row numbers of `attributes` or names. Predictions are of the same kind.
            attributes: [C, A], a row for every class. A DataFrame's index names the classes.
                If it holds text, it is encoded as an attribute table is. A `Dataset` stands for
                its attributes, with their names and encoding.
            class_names: another way to name them.
            attribute_names: for `contrast`. By default, a DataFrame's columns.
            unlabeled: [M, D], samples of the unseen classes, for transductive training.
            checkpoint: a folder in which `checkpoint.safetensors` records the progress.
            resume: whether to go on from that file, if it exists.
        """
        given = features, labels, attributes, class_names, attribute_names, unlabeled
        return self._fit(*given, checkpoint, resume)

    def _fit(
        self,
        features: Any,
        labels: Any,
        attributes: Any,
        class_names: Any,
        attribute_names: Any,
        unlabeled: Any,
        folder: str | os.PathLike[str] | None,
        resume: bool,
        watch: Watch | None = None,
    ) -> Self:
        model = copy(self)
        peers = Peers.of_default_group() if model.distributed else Peers()
        (recipes, parameters), device = model._recipes(), resolve(model.device)
        with plain_torch(device):
            x = as_matrix("features", features)
            classes, rows = Classes.read(attributes, labels, class_names, len(x), attribute_names)
            if classes.seen.sum() < 2:
                raise ValueError("labels must cover at least two classes, got one")
            columns = training_columns(features, x, attributes)
            task = Task(x, rows, classes.attributes, _as_unlabeled(unlabeled, x, columns, classes))
            if unlabeled is not None and not all(map(unlabeled_weight, recipes.values())):
                raise ValueError("unlabeled needs the setting unlabeled_weight above 0")
            data = digest(task.x, task.labels, task.attributes, task.unlabeled)
            record = self._new_record(model._method, parameters, data, columns) | {
                "transductive": unlabeled is not None,
                "protocol": "validated" if watch is None else "published",
            }
            checkpoint = Checkpoint.of(folder, record, peers, resume=resume)
            progress = bool(model.progress) and peers.rank == 0
            context = Context(parameters["seed"], device, peers, checkpoint, progress)
            predictor, chosen, history = Study(task, classes, context).fit(recipes, watch)
        known = known_from(x.numpy(), rows.numpy(), attributes)
        return self._change(lambda _: Learned(predictor, record | chosen, history, known))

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
        self,
        features: Any,
        *,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
        zsl_classifier: Callable[[Array], Any] | None = None,
    ) -> Array:
        """[N], the gate's labels. A sample with NaN gets -1, or None if labels are strings.

        Args:
            features: [N, D]. An array is read in blocks, so a memory-mapped one may be of any size.
            precision: "float32", "bfloat16" or "int8", as in `CounterfactualGate`.
            shortlist: the number of likely classes that each sample tries. By default, all.
            agreement: in place of those two, the share of the exact labels to keep, as 0.99. The
                search is exact until the model has been given enough samples for tuning to pay,
                about 5,000 for 0.99. That call takes some seconds to `tune` on them.
            zsl_classifier: gets the features of the samples that the gate calls unseen, and
                returns their labels: another model's `predict_unseen`, for one.
        """
        model, mode = copy(self), as_mode(precision, shortlist, agreement)
        predictor, columns = model._predictor, model._columns or columns_of(features)

        def rows_of(x: Tensor) -> Tensor:
            out = predictor.gate(x, mode)
            if zsl_classifier is None or not (unseen := ~out.is_seen & (out.label >= 0)).any():
                return out.label
            answer = zsl_classifier(_for_classifier(zsl_classifier, x[unseen].numpy(), columns))
            rows = predictor.classes.rows("zsl_classifier's answer", answer, int(unseen.sum()))
            return out.label.masked_scatter(unseen, rows)

        return predictor.classes.labels(torch.cat([*map(rows_of, model._blocks(features, mode))]))

    def predict_unseen(self, features: Any) -> Array:
        """[N], labels chosen among the unseen classes alone, as `zsl_top1` scores them."""
        model = copy(self)
        predictor = model._predictor
        if predictor.classes.seen.all():
            raise ValueError("the model has no unseen class; add_classes gives it some")
        rows = [predictor.best_unseen(x) for x in model._blocks(features)]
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
        agreement: float | None = None,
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
        agreement: float | None = None,
    ) -> tuple[Array, Array]: ...

    def predict_top(
        self,
        features: Any,
        n: int,
        *,
        return_probability: bool = False,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
    ) -> Array | tuple[Array, Array]:
        """[N, n]: the label of `predict`, then the most probable other classes.

        A probability is P(side) P(class | that side's list). With n above its length it is that of
        `predict_proba`, and every class is tried in float32.
        """
        model, mode = copy(self), as_mode(precision, shortlist, agreement)
        predictor = model._predictor
        predictor.check(mode)
        n = integer("n", n, 1, len(predictor.classes))
        blocks = model._blocks(features, mode if n <= predictor.listed else EXACT)
        parts = [predictor.top(x, n, mode) for x in blocks]
        rows, probability = map(torch.cat, zip(*parts, strict=True))
        labels = predictor.classes.labels(rows)
        return (labels, probability.numpy()) if return_probability else labels

    def predict_proba(self, features: Any) -> Array:
        """[N, C] in `classes_` order: P(side) P(class | side)."""
        model = copy(self)
        return torch.cat([*map(model._predictor.probabilities, model._blocks(features))]).numpy()

    def gate(
        self,
        features: Any,
        *,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
    ) -> GateOutput:
        """The gate's full answer, with NumPy arrays as fields. Its classes index `classes_`."""
        model, mode = copy(self), as_mode(precision, shortlist, agreement)
        out = concatenate([model._predictor.gate(x, mode) for x in model._blocks(features, mode)])
        return replace(out, **{name: t.numpy() for name, t in vars(out).items() if t is not None})

    def agreement(
        self,
        features: Any,
        *,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
    ) -> float | None:
        """The share of these samples whose label in this mode is that of the exact search.

        Samples with NaN have no label, and do not count. None if no other is left.
        """
        model, mode = copy(self), as_mode(precision, shortlist, agreement)
        x = model._samples(features)
        x = x[~x.isnan().any(1)]
        model._predictor.check(mode)
        model._predictor.meet(mode, len(x), lambda rows: x[rows])
        return model._predictor.agreement(x, mode) if len(x) else None

    def tune(self, features: Any, agreement: float = 0.99) -> Self:
        """Chooses the search for calls with this `agreement` now, so that none of them has to.

        The samples need no labels, and should be like those to come, of seen and unseen classes.
        0.99 uses 2,500. Too few to show the agreement leave the search exact. The choice is for
        this machine: it is not saved, and it ends with any other change of the model.
        """
        mode = as_mode(agreement=agreement)

        def tuned(model: Estimator) -> Learned[Predictor]:
            x = model._samples(features, allow_nan=False)
            if not len(x):
                raise ValueError("features must hold at least one sample, got none")
            return model._with(fitted=model._predictor.tuned(mode, x, len(x))[0])

        return self._change(tuned)

    @property
    def tuning_(self) -> dict[float, Tuning]:
        """What was chosen and measured, for each `agreement` that has been tuned."""
        return self._predictor.tunings

    def counterfactuals(self, features: Any, classes: Any) -> Array:
        """[N, len(classes), D]: each sample as it would be in each class, in the input's space.

        The last axis has the order that the columns had in training.
        """
        model = copy(self)
        rows = model._predictor.classes.rows("classes", classes)
        return model._predictor.counterfactuals(model._samples(features), rows).numpy()

    def contrast(
        self, features: Any, labels: Any = None, rivals: Any = None, *, n: int = 5
    ) -> list[Contrast]:
        """Why each sample is one class and not another, in terms of at most `n` attributes.

        Args:
            features: [N, D], finite.
            labels: [N]. By default, the predicted ones.
            rivals: [N]. By default, each sample's likeliest other class.
        """
        model = copy(self)
        predictor, x = model._predictor, model._samples(features, allow_nan=False)
        classes, n = predictor.classes, integer("n", n, 1, 10**9)
        own, rival = (
            None if given is None else classes.rows(name, given, len(x))
            for name, given in [("labels", labels), ("rivals", rivals)]
        )
        if own is None or rival is None:
            first, second = predictor.top(x, 2)[0].T
            own = first if own is None else own
            rival = second.where(first == own, first) if rival is None else rival
        return contrasts(predictor.model, classes, x, own, rival, n)

    def add_classes(self, attributes: Any, names: Sequence[Name] | None = None) -> Self:
        """Appends unseen classes. Earlier classes keep their labels.

        A model that was trained with an attribute table takes another: its path, or a DataFrame.
        The generator does not train again, though a model's classifiers do.
        """

        def extended(model: Estimator) -> Learned[Predictor]:
            classes = model._predictor.classes.extended(attributes, names)
            return model._with(fitted=model._predictor.extended(classes))

        return self._change(extended)

    def calibrate(self, features: Any, labels: Any) -> Self:
        """Refits the margin and the probabilities on samples that training has not met.

        They must include seen and unseen classes, if the model has both. Their shares of the two
        sides become the prior of the probabilities. `pyzsl.evaluate` then leaves them out,
        unless it has no others.
        """

        def calibrated(model: Estimator) -> Learned[Predictor]:
            x = model._samples(features, allow_nan=False)
            if not len(x):
                raise ValueError("features must hold at least one sample, got none")
            rows = model._predictor.classes.rows("labels", labels, len(x))
            known = {
                **model._current.known,
                "calibration": Fingerprints.of(x.numpy(), rows.numpy()),
            }
            return model._with(fitted=model._predictor.calibrated(x, rows), known=known)

        return self._change(calibrated)

    def set_gate(self, gate: str, *, k: int | None = None) -> Self:
        """Switches a model that has classifiers to another gate, without training its generator.

        `gate` is "distance", "joint", "classifier" or "discriminant". The margin goes back to 0.
        """
        changes = {"gate": gate} | ({} if k is None else {"k": k})

        def switched(model: Estimator) -> Learned[Predictor]:
            predictor = model._predictor
            return model._with(fitted=predictor.with_gate(predictor.how.changed(changes)))

        return self._change(switched)

    @property
    def _predictor(self) -> Predictor:
        return self._trained

    def _blocks(self, features: Any, mode: Mode = EXACT) -> Iterator[Tensor]:
        """An array may lie on disk, so it is converted a block at a time."""
        step = max(1, _BLOCK // self._width // BATCH) * BATCH
        is_matrix = isinstance(features, np.ndarray) and features.ndim == 2 and features.size > 0
        if not is_matrix:
            x = self._samples(features)
            self._predictor.meet(mode, len(x), lambda rows: x[rows])
            yield from x.split(step)
            return

        def part(rows: slice | Array) -> Array:
            return with_columns(features[rows], columns_of(features))

        self._meet(mode, len(features), part)
        for start in range(0, len(features), step):
            yield self._samples(part(slice(start, start + step)), first_row=start)

    def _meet(self, mode: Mode, count: int, part: Callable[[slice | Array], Any]) -> None:
        """Lets the mode's tuner draw from features that have not been converted yet."""

        def read(rows: Array) -> Tensor:
            with suppress(ValueError):
                return self._samples(part(rows))
            # One by one, so that the error names the right row.
            singly = (self._samples(part(slice(row, row + 1)), first_row=row) for row in rows)
            return torch.cat([*singly])

        self._predictor.meet(mode, count, read)

    @property
    def _width(self) -> int:
        return self._predictor.model.architecture.feature_size

    def _samples(self, features: Any, *, allow_nan: bool = True, first_row: int = 0) -> Tensor:
        features = self._in_order("features", features)
        return as_features(features, self._width, allow_nan=allow_nan, first_row=first_row)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self._predictor.state()

    def _restore(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> Predictor:
        return from_state(tensors, config)

    def _move(self, device: torch.device) -> None:
        self._predictor.model.to(device)
