"""From the arguments of `fit` to a trained model's state."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyzsl._checks import sizes
from pyzsl._core import Classes, Context, ModelState, Provenance, as_samples, training_columns
from pyzsl._io.columns import in_order
from pyzsl._io.dataset import Dataset
from pyzsl._io.leaks import Fingerprints
from pyzsl._io.parts import Parts
from pyzsl._io.photos import as_photos
from pyzsl.metrics.gzsl import Array
from pyzsl.zeroshot._config import Config
from pyzsl.zeroshot._evaluate import State, best_scores
from pyzsl.zeroshot._presets import RECIPES
from pyzsl.zeroshot._representation import learn
from pyzsl.zeroshot._selection import ModelSelection, Monitor, prototype_list
from pyzsl.zeroshot._shared import SharedWork
from pyzsl.zeroshot._task import Task

Configs = Mapping[str, Config]


def _more(name: str, values: Any, x: Tensor, columns: list[str] | None) -> Tensor | None:
    """Samples that come beside the training features `x`."""
    if values is None:
        return None
    samples = as_samples(name, in_order(name, values, columns))[0]
    sizes(name, samples.shape[1], "columns", "features", x.shape[1], "a sample's width")
    return samples


def _bytes_of(parts: Parts | None) -> Tensor | None:
    return (
        None
        if parts is None
        else torch.frombuffer(bytearray(ascii(parts), "ascii"), dtype=torch.uint8)
    )


def unseen_test_features(data: Dataset) -> Array:
    """What transductive training learns from, unless it is given other samples."""
    rows = data.test[~data.seen[data.test_labels]]
    if not len(rows):
        raise ValueError("has no test sample of an unseen class; give --unlabeled, or unlabeled=")
    return data.features[rows]


def training_side(data: Dataset) -> tuple[Any, Any, Dataset]:
    """The first three arguments of `fit`. The labels are names, if the classes have any."""
    rows, names = data.train_labels, data.class_names
    return data.train_features, rows if names is None else [names[row] for row in rows], data


class Problem(NamedTuple):
    """The checked arguments of `fit`."""

    task: Task
    classes: Classes
    columns: list[str] | None
    image_shape: list[int] | None
    source: object  # the `Dataset` that they may come from
    monitor: Monitor | None

    @classmethod
    def read(
        cls,
        features: Any,
        labels: Any,
        attributes: Any,
        *,
        class_names: Any = None,
        attribute_names: Any = None,
        unlabeled: Any = None,
        monitor: tuple[Any, Any] | None = None,
    ) -> "Problem":
        if as_photos(features) is not None:
            raise ValueError(
                "features holds photos; make a dataset of them with pyzsl.extract, and give "
                "fit that dataset"
            )
        x, shape = as_samples("features", features)
        classes, rows = Classes.read(attributes, labels, class_names, len(x), attribute_names)
        if classes.seen.sum() < 2:
            raise ValueError("labels must cover at least two classes, got one class")
        columns = training_columns(features, x, attributes)
        more = partial(_more, x=x, columns=columns)
        task = Task(x, rows, classes.attributes, more("unlabeled", unlabeled))
        each_epoch = None
        if monitor is not None:
            test = more("monitor", monitor[0])
            assert test is not None
            truth = classes.rows("monitor's labels", monitor[1], len(test))
            if len(classes.seen[truth].unique()) < 2:
                raise ValueError("the published protocol needs seen and unseen test samples")
            each_epoch = partial(best_scores, test, truth)
        image_shape = None if shape is None else [*shape[shape[0] == 1 :]]
        return cls(task, classes, columns, image_shape, attributes, each_epoch)

    def check(self, configs: Configs) -> None:
        if self.task.unlabeled is None:
            return
        if self.task.seen.all():
            raise ValueError("unlabeled holds samples of unseen classes, but every class is seen")
        if not all(config.weights.of_unlabeled for config in configs.values()):
            raise ValueError("unlabeled needs the setting unlabeled_weight above 0")

    def provenance(self, method: str, parameters: Mapping[str, Any]) -> Provenance:
        task, parts = self.task, _bytes_of(self.classes.parts)
        data = task.x, task.labels, task.attributes, task.unlabeled, parts
        provenance = Provenance.of_fit(method, parameters, self.columns, *data).changed(
            transductive=task.unlabeled is not None,
            protocol="validated" if self.monitor is None else "published",
            image_shape=self.image_shape,
        )
        return provenance.with_source(self.source, task.x)

    def encoder_for(self, provenance: Provenance, config: Config) -> str | None:
        return config.representation.encoder_for(bool(provenance.images), bool(self.classes.parts))


def choose_recipe(
    problem: Problem, configs: Configs, provenance: Provenance, context: Context, shared: SharedWork
) -> str:
    """As `train` would, which it leaves undone."""
    name, config = next(iter(configs.items()))
    if problem.encoder_for(provenance, config):
        return name
    return ModelSelection(problem.task, problem.classes, context, None, shared).choose(configs)


def train(
    problem: Problem, configs: Configs, provenance: Provenance, context: Context, shared: SharedWork
) -> State:
    (task, classes, *_), learned = problem, None
    name, config = next(iter(configs.items()))
    if kind := problem.encoder_for(provenance, config):
        shape, settings = provenance.images or task.x.shape[1:], config.representation
        learned = shared.once(
            "features",
            (task, context.seed, settings, config.calibrated),
            partial(
                learn, task, classes, kind, shape, settings, context, validated=config.calibrated
            ),
        )
        # The other recipes model the style of a sample, which learned features leave out.
        task, classes, configs = learned.task, classes.embedded(learned.encoders), {name: config}
    selection = ModelSelection(task, classes, context, learned, shared)
    fitted, chosen, history = selection.fit(configs, problem.monitor)
    given = problem.task
    samples = given.x, given.labels, problem.source
    state = ModelState.of_fit(fitted, provenance.changed(**chosen), history, samples)
    if given.unlabeled is None:
        return state
    return state.with_fingerprints({"unlabeled": Fingerprints.of(given.unlabeled.numpy())})


def pinned_arguments(provenance: Provenance) -> dict[str, Any]:
    """The arguments that differ from those of the fit, once all that it chose is a setting."""
    details = provenance.details
    # Release 0.1 had no such setting, and some of its others had other units.
    if "fallback" not in (settings := dict(details.get("recipe") or {})):
        return {}
    name, known = settings.pop("name"), Config().flat()
    settings = {key: value for key, value in settings.items() if key in known}
    settings |= {"recipe": name} if name in RECIPES else {}
    settings |= (details.get("preprocessing") or {}) | {"fallback": False}
    if details.get("choice", {}).get("name") == "prototypes":
        settings |= {
            "gate": "prototypes",
            "k": prototype_list(Config().changed(settings).inference),
        }
    return {"epochs": None, "latent_size": None, "k": None, "settings": settings}
