"""The estimators that users hold: they convert and check, and hand the work on."""

import os
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any, Self

from pyzsl._checks import choice
from pyzsl._core import (
    Context,
    ProcessGroup,
    Provenance,
    Scored,
    as_seed,
    as_settings,
    plain_torch,
)
from pyzsl._io.dataset import Dataset
from pyzsl._io.samples import Samples
from pyzsl._runtime.device import Device, resolve
from pyzsl.metrics.gzsl import Array
from pyzsl.zeroshot import _evaluate
from pyzsl.zeroshot._answers import Answers
from pyzsl.zeroshot._changes import Changes
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._evaluate import Split, State
from pyzsl.zeroshot._fit import Configs, Problem, pinned_arguments, train, training_side
from pyzsl.zeroshot._predictor import as_mode
from pyzsl.zeroshot._presets import RELATIVES, changed_configs, configs_of
from pyzsl.zeroshot._shared import Result, SharedWork
from pyzsl.zeroshot._two_stage import restore

# Settings that are arguments too.
_SHORTCUTS = ("epochs", "latent_size", "k")


@dataclass(kw_only=True, eq=False, repr=False)
class ZeroShotModel(Answers, Changes):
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
        elif attributes is None:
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

    def protocol(self, state: State, scored: Scored | None) -> dict[str, Any]:
        found, predictor = super().protocol(state, scored), state.fitted
        configs = configs_of(state.provenance.method, found.get("preset", "fast"))
        recipe = (found.get("settings") or {}).get("recipe")
        usual = configs.get(str(recipe), next(iter(configs.values()))).flat()
        found["given"] = {n: own for n, own in found["given"].items() if own != usual.get(n)}
        if scored is None:  # the held-out scores are those of training
            return found
        return found | {"gate": predictor.inference.gate, "margin": predictor.calibration.margin}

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

    def evaluate_on(self, data: Dataset | Samples, rows: Array, **options: Any) -> dict[str, Any]:
        mode, model = as_mode(agreement=options.pop("agreement")), copy(self)
        if (margin := options.pop("margin")) is not None:
            model.set_margin(margin)
        state, absent = model.state_, "removed" if options["false_rejection"] is None else "any"
        train, test = None, Split.of(state, data, rows, absent)
        assert test is not None
        if isinstance(data, Dataset):
            train = Split.of(state, data, data.train, absent)
            if not state.has_fingerprints:
                state = _evaluate.recognise(state, train, test, len(data.attributes))
        splits = _evaluate.without_leaks(state, train, test, options.pop("include_training"))
        return _evaluate.evaluate(model.with_state(state), *splits, mode=mode, **options).scores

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


def model_of(method: str, **arguments: Any) -> ZeroShotModel:
    """An untrained model of any zero-shot method."""
    return GCMCF(**arguments) if method in GCMCF.methods else TFVAEGAN(method=method, **arguments)
