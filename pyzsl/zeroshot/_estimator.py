"""The estimators that users hold: they convert and check, and hand the work on."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import choice, integer
from pyzsl._core import (
    BaseModel,
    Context,
    Name,
    ProcessGroup,
    Provenance,
    as_seed,
    as_settings,
    plain_torch,
)
from pyzsl._io.columns import columns_of, in_order, with_columns
from pyzsl._io.convert import has_channels_last
from pyzsl._io.dataset import Dataset
from pyzsl._io.leaks import Fingerprints
from pyzsl._runtime.device import Device, resolve
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import Tuning, concatenate
from pyzsl.ops import GateOutput
from pyzsl.zeroshot import _evaluate
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._contrast import Contrast, contrasts
from pyzsl.zeroshot._evaluate import Split, State
from pyzsl.zeroshot._fit import Configs, Problem, pinned_arguments, train, training_side
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor, as_mode
from pyzsl.zeroshot._presets import RELATIVES, changed_configs
from pyzsl.zeroshot._shared import Result, SharedWork
from pyzsl.zeroshot._two_stage import restore

# Settings that are arguments too.
_SHORTCUTS = ("epochs", "latent_size", "k")
# Numbers of the input that are read at a time.
_BLOCK = 1 << 22


class _ModeOptions(TypedDict, total=False):
    precision: str
    shortlist: int | None
    agreement: float | None


def _some(state: State, features: Any) -> Tensor:
    if not len(x := state.features(features, allow_nan=False)):
        raise ValueError("features must hold at least one sample, got none")
    return x


def _for_classifier(classifier: Any, x: Array, columns: list[str] | None) -> Any:
    """Samples for `zsl_classifier`. A model that knows its columns gets them in its order."""
    named = with_columns(x, columns)
    theirs = getattr(getattr(classifier, "__self__", None), "feature_names_in_", None)
    if theirs is None:
        return named
    return in_order("what zsl_classifier gets", named, [*map(str, theirs)])


def drawn_rows(state: State, read: Callable[[slice | Array], Any], rows: Array) -> Tensor:
    """The samples that a tuner draws, from features that have not been converted yet."""
    with suppress(ValueError):
        return state.features(read(rows))
    # One by one, so that the error names the right row.
    return torch.cat([state.features(read(slice(row, row + 1)), first_row=row) for row in rows])


def _blocks(state: State, features: Any, mode: Mode = EXACT) -> Iterator[Tensor]:
    """An array may lie on disk, so it is converted a block at a time."""
    step = max(1, _BLOCK // state.fitted.input_shape[0] // BATCH) * BATCH
    ndim = (2, 3, 4) if state.provenance.images else (2,)
    if not (isinstance(features, np.ndarray) and features.ndim in ndim and features.size > 0):
        x = state.features(features)
        state.fitted.meet(mode, len(x), lambda rows: x[rows])
        yield from x.split(step)
        return

    def read(rows: slice | Array) -> Array:
        return with_columns(features[rows], columns_of(features))

    state.fitted.meet(mode, len(features), partial(drawn_rows, state, read))
    for start in range(0, len(features), step):
        yield state.features(read(slice(start, start + step)), first_row=start)


@dataclass(kw_only=True, eq=False, repr=False)
class ZeroShotModel(BaseModel[Predictor]):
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
        """An argument, in a class that has several."""
        method: str = getattr(self, "method", self.methods[0])
        choice("method", method, self.methods)
        return method

    def configs(self) -> tuple[dict[str, Config], dict[str, Any]]:
        # Those that `fit` chooses among, and the checked arguments that a saved model records.
        given = as_settings(self.settings)
        own = {name: value for name in _SHORTCUTS if (value := getattr(self, name)) is not None}
        if twice := own.keys() & given.keys():
            raise ValueError(f"{min(twice)} is given twice: as an argument, and in settings")
        configs = changed_configs(self._method, self.preset, own | given)
        values = next(iter(configs.values())).flat()
        return configs, {
            "seed": as_seed(self.seed),
            **{name: values[name] if name in own else None for name in _SHORTCUTS},
            "preset": self.preset,
            "settings": {name: values[name] for name in given} or None,
        }

    def fit(
        self,
        features: Any,
        labels: Any = None,
        attributes: Any = None,
        *,
        class_names: Any = None,
        attribute_names: Any = None,
        unlabeled: Any = None,
        monitor: tuple[Any, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Trains on the seen classes. Those with no sample in `labels` are the unseen ones.

        `fit(dataset)` trains on a `Dataset`'s training samples. The model then answers with the
        names of its classes, if they have any.

        Args:
            features: [N, D]. A DataFrame's column names are kept, and later frames match by them.
                Or images [N, channels, height, width], for which an encoder is learned.
            labels: [N], row numbers of `attributes` or names. Predictions are of the same kind.
            attributes: [C, A], a row for every class. A DataFrame's index names the classes.
                If it holds text, it is encoded as an attribute table is. Or a list with a
                sequence of strings for each class: its parts, in order. A `Dataset` stands for
                its attributes, with their names and encoding. If the features are its own, the
                model also notes its backbone, the shape of its images and where it lies.
            class_names: a name for each row of `attributes`.
            attribute_names: a name for each column, for `contrast`. By default, a DataFrame's.
            unlabeled: [M, D], samples of the unseen classes, for transductive training.
            monitor: test features and their labels, whose scores after each epoch join `history_`.
                The papers report the best of those. They do not change the model.
            checkpoint: a folder in which `checkpoint.safetensors` records the progress.
            resume: whether to go on from that file, if it exists.
        """
        self.configs()  # a wrong setting is found before the data are read
        if isinstance(features, Dataset) and labels is None and attributes is None:
            features, labels, attributes = training_side(features)
        elif labels is None or attributes is None:
            raise TypeError("fit takes features, labels and attributes, or a Dataset alone")
        with plain_torch(resolve(self.device)):
            problem = Problem.read(
                features,
                labels,
                attributes,
                class_names=class_names,
                attribute_names=attribute_names,
                unlabeled=unlabeled,
                monitor=monitor,
            )
        return self._swap(self.run(train, problem, None, checkpoint, resume))

    def run(
        self,
        step: Callable[[Problem, Configs, Provenance, Context, SharedWork], Result],
        problem: Problem,
        shared: SharedWork | None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Result:
        # `train`, or a part of it, with this model's arguments. The model stays as it is.
        configs, parameters = self.configs()
        problem.check(configs)
        shared = shared or SharedWork(next(iter(configs.values())).pins.preprocessing)
        group = ProcessGroup.of_default_group() if self.distributed else ProcessGroup()
        with plain_torch(resolve(self.device)):
            provenance = problem.provenance(self._method, parameters)
            context = self._context(provenance, checkpoint, resume, group)
            return step(problem, configs, provenance, context, shared)

    def _config(self, state: State) -> dict[str, Any]:
        return super()._config(state) | pinned_arguments(state.provenance)

    @property
    def seen_(self) -> Array:
        """bool [C], whether each class had training samples."""
        return self.state_.fitted.classes.seen.numpy().copy()

    @property
    def margin_(self) -> float:
        """The gate calls a sample seen when its log-odds for the seen classes exceed this."""
        return self.state_.fitted.calibration.margin

    @property
    def choice_(self) -> dict[str, Any] | None:
        """Whether held-out classes chose the "generator" or the "prototypes", and each one's AUSUC.

        None if `fit` did not compare them.
        """
        return deepcopy(self.state_.provenance.details.get("choice"))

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
        state, mode = self.state_, as_mode(precision, shortlist, agreement)
        predictor, columns = state.fitted, state.provenance.columns or columns_of(features)

        def rows_of(x: Tensor) -> Tensor:
            out = predictor.gate(x, mode)
            if zsl_classifier is None or not (unseen := ~out.is_seen & (out.label >= 0)).any():
                return out.label
            answer = zsl_classifier(_for_classifier(zsl_classifier, x[unseen].numpy(), columns))
            rows = predictor.classes.rows("zsl_classifier's answer", answer, int(unseen.sum()))
            return out.label.masked_scatter(unseen, rows)

        return predictor.classes.labels(torch.cat([*map(rows_of, _blocks(state, features, mode))]))

    def predict_unseen(self, features: Any) -> Array:
        """[N], labels chosen among the unseen classes alone, as `zsl_top1` scores them."""
        state = self.state_
        predictor = state.fitted
        if predictor.classes.seen.all():
            raise ValueError("the model has no unseen class; add_classes gives it some")
        rows = [predictor.best_unseen(x) for x in _blocks(state, features)]
        return predictor.classes.labels(torch.cat(rows))

    @overload
    def predict_top(
        self,
        features: Any,
        n: int,
        *,
        return_probability: Literal[True],
        **mode: Unpack[_ModeOptions],
    ) -> tuple[Array, Array]: ...

    @overload
    def predict_top(
        self,
        features: Any,
        n: int,
        *,
        return_probability: Literal[False] = False,
        **mode: Unpack[_ModeOptions],
    ) -> Array: ...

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

        `return_probability` adds their probabilities, which are shared among the classes that the
        gate lists. If `n` exceeds a list, all classes are tried in float32, as in `predict_proba`.
        """
        state, mode = self.state_, as_mode(precision, shortlist, agreement)
        predictor = state.fitted
        predictor.check(mode)
        n = integer("n", n, 1, len(predictor.classes))
        blocks = _blocks(state, features, mode if n <= predictor.listed else EXACT)
        parts = [predictor.top(x, n, mode) for x in blocks]
        rows, probability = map(torch.cat, zip(*parts, strict=True))
        labels = predictor.classes.labels(rows)
        return (labels, probability.numpy()) if return_probability else labels

    def predict_proba(self, features: Any) -> Array:
        """[N, C], each class's calibrated probability, in the order of `classes_`."""
        state = self.state_
        return torch.cat([*map(state.fitted.probabilities, _blocks(state, features))]).numpy()

    def gate(
        self,
        features: Any,
        *,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
    ) -> GateOutput:
        """The gate's full answer, with NumPy arrays as fields. Its classes index `classes_`."""
        state, mode = self.state_, as_mode(precision, shortlist, agreement)
        out = concatenate([state.fitted.gate(x, mode) for x in _blocks(state, features, mode)])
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
        state, mode = self.state_, as_mode(precision, shortlist, agreement)
        x = state.features(features)
        x = x[~x.isnan().any(1)]
        state.fitted.check(mode)
        state.fitted.meet(mode, len(x), lambda rows: x[rows])
        return state.fitted.agreement(x, mode) if len(x) else None

    def tune(self, features: Any, agreement: float = 0.99) -> Self:
        """Chooses the search for calls with this `agreement` now, so that none of them has to.

        The samples need no labels, and should be like those to come, of seen and unseen classes.
        0.99 uses 2,500. Too few to show the agreement leave the search exact. The choice is for
        this machine: it is not saved, and it ends with any other change of the model.
        """
        mode = as_mode(agreement=agreement)

        def tuned(state: State) -> State:
            x = _some(state, features)
            return replace(state, fitted=state.fitted.tuned(mode, x, len(x))[0])

        return self._swap(tuned)

    @property
    def tuning_(self) -> dict[float, Tuning]:
        """What was chosen and measured, for each `agreement` that has been tuned."""
        return self.state_.fitted.tunings

    def counterfactuals(self, features: Any, classes: Any) -> Array:
        """[N, len(classes), D]: each sample as it would be in each class, in the input's space.

        The last axis has the order that the columns had in training. Images keep their shape.
        """
        state = self.state_
        rows = state.fitted.classes.rows("classes", classes)
        drawn = state.fitted.counterfactuals(state.features(features), rows).numpy()
        if (images := state.provenance.images) is None or len(shape := np.shape(features)) == 2:
            return drawn
        drawn = drawn.reshape(*drawn.shape[:2], *images)
        return (
            np.moveaxis(drawn, 2, -1)
            if has_channels_last(shape)
            else drawn.reshape(*drawn.shape[:2], *shape[1:])
        )

    def contrast(
        self, features: Any, labels: Any = None, rivals: Any = None, *, n: int = 5
    ) -> list[Contrast]:
        """Why each sample is one class and not another, in terms of at most `n` attributes.

        Args:
            features: [N, D], finite.
            labels: [N]. By default, the predicted ones.
            rivals: [N]. By default, each sample's likeliest other class.
        """
        state = self.state_
        predictor, x = state.fitted, state.features(features, allow_nan=False)
        classes, n = predictor.classes, integer("n", n, 1, 10**9)
        own, rival = (
            None if given is None else classes.rows(name, given, len(x))
            for name, given in [("labels", labels), ("rivals", rivals)]
        )
        if own is None or rival is None:
            first, second = predictor.top(x, 2)[0].T
            own = first if own is None else own
            rival = second.where(first == own, first) if rival is None else rival
        return contrasts(predictor.labeller, classes, x, own, rival, n)

    def add_classes(self, attributes: Any, names: Sequence[Name] | None = None) -> Self:
        """Appends unseen classes. Earlier classes keep their labels.

        A model that was trained with an attribute table takes another: its path, or a DataFrame.
        One that was trained with parts takes a list of them for each class.
        The generator does not train again, though a model's classifiers do.
        """

        def extended(state: State) -> State:
            classes = state.fitted.classes.extended(attributes, names, state.fitted.model.learned)
            return replace(state, fitted=state.fitted.extended(classes))

        return self._swap(extended)

    def calibrate(self, features: Any, labels: Any) -> Self:
        """Refits the margin and the probabilities on samples that training has not met.

        They must include seen and unseen classes, if the model has both. Their shares of the two
        sides become the prior of the probabilities. `pyzsl.evaluate` then leaves them out,
        unless it has no others.
        """

        def calibrated(state: State) -> State:
            x = _some(state, features)
            rows = state.fitted.classes.rows("labels", labels, len(x))
            known = {"calibration": Fingerprints.of(x.numpy(), rows.numpy())}
            return replace(state.with_fingerprints(known), fitted=state.fitted.calibrated(x, rows))

        return self._swap(calibrated)

    def set_gate(self, gate: str, *, k: int | None = None) -> Self:
        """Switches a model to another gate, without training its generator.

        `gate` is "distance", "prototypes", "joint", "classifier" or "discriminant". The first two
        need no classifier. The margin goes back to 0.
        """
        changes = {"gate": gate} | ({} if k is None else {"k": k})

        def switched(state: State) -> State:
            predictor = state.fitted
            return replace(state, fitted=predictor.with_gate(predictor.inference.changed(changes)))

        return self._swap(switched)

    def evaluate_on(self, data: Dataset, rows: Array, **options: Any) -> dict[str, Any]:
        state, mode = self.state_, as_mode(agreement=options.pop("agreement"))
        train, test = (Split.of(state, data, own) for own in (data.train, rows))
        assert test is not None
        if not state.has_fingerprints:
            state = _evaluate.recognise(state, train, test, len(data.attributes))
        splits = _evaluate.without_leaks(state, train, test, options.pop("include_training"))
        return _evaluate.evaluate(state, *splits, mode=mode, **options).scores

    def _right_answers(self, labels: Any) -> Array:
        classes = self.state_.fitted.classes
        return classes.labels(classes.rows("labels", labels))

    _restore = staticmethod(restore)


class GCMCF(ZeroShotModel):
    """Generative causal model with counterfactual faithfulness (Yue et al., CVPR 2021).

    It learns to redraw a sample as any class, and labels the sample by its nearest redrawings.
    Inputs are NumPy arrays, tensors or DataFrames, and results are NumPy arrays.

    Args:
        seed: fixes the result, for one machine and number of threads.
        epochs: the length of each training run. By default, the preset's.
        latent_size: the length of the class-free latent. By default, the preset's.
        k: how many seen and how many unseen classes the gate averages. By default, the preset's.
        preset: "fast", or the published settings for "cub", "awa2", "sun", "flo" or "apy".
        settings: changes to the preset, by name. docs/settings.md lists them.
        progress: whether `fit` draws progress bars on standard error.
        device: where the networks train and predict. By default, a GPU if there is one.
        distributed: whether the processes of `torch.distributed`'s default group share each
            training batch. All call `fit` with the same arguments, and all get the model.
    """

    methods = ("gcm-cf",)


@dataclass(kw_only=True, eq=False, repr=False)
class TFVAEGAN(ZeroShotModel):
    """A VAE-GAN with latent embedding feedback (Narayan et al., ECCV 2020).

    It synthesises features of the unseen classes, and trains softmax classifiers on them.

    Args:
        method: "tf-vaegan", or a relative: "f-vaegan-d2", "f-clswgan", "f-clswgan-decoder",
            "feedback-only", "transform-only", "critic-feedback" or "two-stage-feedback".

    Its other arguments, and all of its methods, are those of `GCMCF`.
    """

    methods = tuple(RELATIVES)
    method: str = "tf-vaegan"
