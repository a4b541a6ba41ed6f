"""The estimator that users hold: it converts and checks, and hands the work on."""

import json
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import choice, integer, number
from pyzsl._core.checkpoint import Checkpoint
from pyzsl._core.estimator import Build, Learned, Saved, digest, on_host, plain_torch
from pyzsl._core.loop import Context
from pyzsl._core.settings import as_settings
from pyzsl._io import convert
from pyzsl._io.leaks import Overlap, known_from, rows_to_score
from pyzsl._io.reading import some
from pyzsl._runtime.device import Device, resolve
from pyzsl.explain import _labelling
from pyzsl.explain._labelling import ZeroShot
from pyzsl.explain._recipe import EPOCHS, PRESETS, VARIANTS, Recipe, recipe_of
from pyzsl.explain._scores import Judge
from pyzsl.explain._speaker import DECODINGS, Decoding, Speaker
from pyzsl.explain._study import Study
from pyzsl.explain._text import as_captions
from pyzsl.metrics.gzsl import Array
from pyzsl.metrics.meteor import check_meteor
from pyzsl.zeroshot._classes import Classes, Name, as_features, as_matrix, training_columns
from pyzsl.zeroshot._estimator import Estimator
from pyzsl.zeroshot._predictor import Predictor

METHOD = "explainer"


def _classes_of(labels: Any, count: int) -> tuple[Classes, Tensor]:
    """Those that occur in `labels`, with no attributes, and each sample's row."""
    names, rows = np.unique(
        convert.as_labels("labels", on_host(labels), count), return_inverse=True
    )
    attributes = torch.empty(len(names), 0, dtype=torch.float32)
    seen = torch.ones(len(names), dtype=torch.bool)
    return Classes(attributes, seen, tuple(names.tolist()), None, True), torch.from_numpy(rows)


def as_decoding(kind: str, beam_size: int = 3, temperature: float = 1.0, seed: int = 0) -> Decoding:
    choice("decoding", kind, DECODINGS)
    return Decoding(
        kind,
        integer("beam_size", beam_size, 1, 1000),
        number("temperature", temperature, 1e-3, 1e3, "from 0.001 to 1000"),
        integer("seed", seed, 0, 2**63 - 1),
    )


@dataclass(kw_only=True, eq=False, repr=False)
class Explainer(Saved[Speaker]):
    """Sentences that fit a sample and tell its class from others (Hendricks et al., 2016).

    Args:
        seed: fixes the result, for one machine and number of threads.
        variant: "explanation" reads the sample and its class, and is rewarded by a sentence
            classifier. "explanation-label" lacks the reward, "explanation-dis" the class and
            "description" both. "definition" reads the class alone.
        epochs: of each training run. By default, the preset's own.
        preset: "fast", or "cub" for the published size and losses.
        settings: changes to the preset, by name. docs/explanations.md lists them.
        progress: whether `fit` draws progress bars on standard error.
        device: where the networks train and decode. By default, a GPU if there is one.
    """

    seed: int = 0
    variant: str = "explanation"
    epochs: int | None = None
    preset: str = "fast"
    settings: Mapping[str, Any] | None = None
    progress: bool = False
    device: Device = None

    def _recipe(self) -> tuple[Recipe, dict[str, Any]]:
        """Also gives the arguments that decide the model, checked and as they are saved."""
        choice("variant", self.variant, VARIANTS)
        choice("preset", self.preset, PRESETS)
        recipe, given = recipe_of(self.preset, self.variant), as_settings(self.settings)
        epochs = None if self.epochs is None else integer("epochs", self.epochs, 1, 10**6)
        if epochs is not None:
            exact = {"least_steps": 0, "most_steps": None}
            recipe = recipe.changed(dict.fromkeys(EPOCHS, epochs) | exact)
        recipe = recipe.changed(given)
        return recipe, {
            "seed": integer("seed", self.seed, 0, 2**63 - 1),
            "variant": self.variant,
            "epochs": epochs,
            "preset": self.preset,
            "settings": {name: getattr(recipe, name) for name in given} or None,
        }

    def fit(
        self,
        features: Any,
        labels: Any,
        captions: Any,
        *,
        attributes: Any = None,
        class_names: Any = None,
        attribute_names: Any = None,
        classifier: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> Self:
        """Learns from captioned samples. The last two arguments are as in `GCMCF.fit`.

        Args:
            features: [N, D]. A DataFrame's column names are kept, and later frames match by them.
            labels: [N], non-negative integers or names. With `attributes`, as in `GCMCF.fit`.
            captions: a list of sentences for each sample, which may be empty.
            attributes: [C, A]. The generator reads them in place of learned class embeddings, and
                so can explain a class that has no samples.
            class_names: of the rows of `attributes`.
            attribute_names: of its columns.
            classifier: labels the samples that `explain` gets without labels, and is saved with
                the model: a trained zero-shot model, a linear model of scikit-learn, or a
                `torch.nn.Linear` in `classes_` order. The classes and columns of the first two
                match by name. By default one is trained: a `GCMCF` if there are attributes, and
                otherwise a linear discriminant.
        """
        model = copy(self)
        (recipe, parameters), device = model._recipe(), resolve(model.device)
        with plain_torch(device):
            x = as_matrix("features", features)
            if attributes is not None:
                classes, rows = Classes.read(
                    attributes, labels, class_names, len(x), attribute_names
                )
            elif class_names is None and attribute_names is None:
                classes, rows = _classes_of(labels, len(x))
            else:
                raise ValueError("class_names and attribute_names need attributes")
            sentences = as_captions(captions, len(x))
            described = rows[torch.tensor([*map(bool, sentences)])].unique()
            embeds = attributes is None or recipe.embed_classes
            if embeds and VARIANTS[model.variant].label and len(described) < len(classes):
                bare = np.delete(
                    classes.labels(torch.arange(len(classes))), described.numpy()
                ).tolist()
                raise ValueError(f"captions has no sentence for the class {some(bare)}")
            if len(described) < 2:
                raise ValueError("the captioned samples must cover at least two classes, got one")
            columns, labeller = training_columns(features, x, attributes), None
            if classifier is not None:
                columns = columns or _labelling.columns_read_by(classifier)
                labeller = _labelling.adopt(classifier, classes, x, columns)

            text = torch.frombuffer(bytearray(json.dumps(sentences), "ascii"), dtype=torch.uint8)
            data = digest(x, rows, classes.attributes, text)
            record = self._new_record(METHOD, parameters, data, columns)
            kept = Checkpoint.of(checkpoint, record, resume=resume)
            context = Context(
                parameters["seed"], device, checkpoint=kept, progress=bool(model.progress)
            )
            study = Study(x, rows, sentences, classes, recipe, context)
            labeller, accuracy = study.labeller(labeller)
            known = known_from(x.numpy(), rows.numpy(), attributes)
            if classifier is None and isinstance(labeller, ZeroShot):
                labeller.model._note(columns=columns)
                labeller.model._know(known)
            speaker, history = study.fit(VARIANTS[model.variant], labeller)
        record |= {
            "recipe": asdict(recipe),
            "reads_attributes": not embeds,
            "classifier_accuracy": accuracy._asdict(),
        }
        return self._change(lambda _: Learned(speaker, record, history, known))

    @property
    def classes_(self) -> Array:
        """[C], each class's label."""
        classes = self._trained.classes
        return classes.labels(torch.arange(len(classes)))

    @property
    def classifier_(self) -> Estimator | None:
        """The zero-shot model that labels the samples. None if a linear classifier does.

        Its `calibrate` and `set_gate` change the explainer too. New classes come through the
        explainer's `add_classes`.
        """
        speaker = self._trained
        if not isinstance(speaker.labeller, ZeroShot):
            return None
        model = copy(speaker.labeller.model)
        model._owner = partial(self._change_classifier, speaker)
        return model

    def _change_classifier(
        self, origin: Speaker, classifier: Estimator, build: Build[Predictor]
    ) -> Learned[Predictor]:
        """Makes a change of the `classifier_` that was taken from `origin`."""

        def changed(explainer: Explainer) -> Learned[Speaker]:
            speaker, labeller = explainer._trained, explainer._trained.labeller
            if speaker.generator is not origin.generator or not isinstance(labeller, ZeroShot):
                classifier._change(build)  # the explainer was trained anew, and has another
                return explainer._current
            classifier._learned = labeller.model._current
            if classifier._change(build)._predictor.classes is not labeller.classes:
                raise ValueError(
                    "an explainer's classifier_ keeps the explainer's classes; use the explainer's "
                    "add_classes or fit, or change a copy.copy of the classifier"
                )
            labeller = labeller._replace(model=classifier)
            return explainer._with(fitted=replace(speaker, labeller=labeller))

        self._change(changed)
        return classifier._current

    @property
    def classifier_accuracy_(self) -> float | None:
        """In percent, on held-out training samples, or on all of them for a given classifier."""
        accuracy: float | None = self._record["classifier_accuracy"]["percent"]
        return accuracy

    def predict(self, features: Any) -> Array:
        """[N], the classifier's labels."""
        model = copy(self)
        speaker = model._trained
        return speaker.classes.labels(speaker.top(model._samples(features))[:, 0])

    def explain(
        self,
        features: Any,
        labels: Any = None,
        *,
        decoding: str = "greedy",
        beam_size: int = 3,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> list[str]:
        """A sentence for each sample, in lower case and without punctuation.

        Args:
            features: [N, D], finite.
            labels: [N], the classes to explain. By default, those of `predict`.
            decoding: "greedy"; "beam", which keeps `beam_size` beginnings; or "sample", which
                draws at `temperature` from `seed`.
        """
        model = copy(self)
        speaker, x = model._trained, model._samples(features)
        how = as_decoding(decoding, beam_size, temperature, seed)
        rows = (
            speaker.top(x)[:, 0]
            if labels is None
            else speaker.classes.rows("labels", labels, len(x))
        )
        return speaker.say(x, rows, how)

    def add_classes(self, attributes: Any, names: Sequence[Name] | None = None) -> Self:
        """Appends classes, as `GCMCF.add_classes` does. A zero-shot classifier gets them too."""

        def extended(model: Explainer) -> Learned[Speaker]:
            speaker = model._trained
            if not model._record["reads_attributes"]:
                raise ValueError("only an explainer that reads attributes takes new classes")
            classes = speaker.classes.extended(attributes, names)
            labeller = speaker.labeller.extended(speaker.classes, classes)
            return model._with(fitted=replace(speaker, classes=classes, labeller=labeller))

        return self._change(extended)

    def evaluate(
        self,
        features: Any,
        labels: Any,
        captions: Any,
        *,
        meteor: bool = False,
        decoding: str = "greedy",
        include_training: bool = False,
        progress: bool = False,
    ) -> dict[str, float | None]:
        """Explains the predicted class of each sample that has captions, and scores the sentences.

        Samples that the explainer or its zero-shot classifier was trained on are left out, as in
        `pyzsl.evaluate`.

        Returns:
            `cider`, `meteor` (None unless asked for), `class_similarity`, `class_rank`,
            `class_accuracy`, `distinct` and `label_accuracy`. All but the rank are times 100.
            A score is None where these samples give it no meaning, as one sample does CIDEr.
        """
        options = meteor, decoding, include_training, progress
        return copy(self)._evaluate(features, labels, captions, None, *options)

    def _evaluate(
        self,
        features: Any,
        labels: Any,
        captions: Any,
        pictures: Array | None,
        meteor: bool,
        decoding: str,
        include_training: bool,
        progress: bool,
    ) -> dict[str, float | None]:
        if meteor:
            check_meteor()
        speaker, x, how = self._trained, self._samples(features), as_decoding(decoding)
        sentences, truth = (
            as_captions(captions, len(x)),
            speaker.classes.rows("labels", labels, len(x)),
        )
        described = np.flatnonzero([*map(bool, sentences)])
        overlap = self._overlap(x[described], None if pictures is None else pictures[described])
        kept, remarks = rows_to_score(overlap, include_training, described)
        x, truth = x[described[kept]], truth[described[kept]]
        rows, context = speaker.top(x)[:, 0], Context(0, speaker.device, progress=progress)
        judge = Judge([sentences[row] for row in described[kept]], truth, context)
        found = judge.scores(speaker.say(x, rows, how, progress), with_meteor=meteor)
        return {**found, "label_accuracy": 100 * float((rows == truth).double().mean()), **remarks}

    def _overlap(self, x: Tensor, pictures: Array | None) -> Overlap:
        own, labeller = super()._overlap(x, pictures), self._trained.labeller
        if not isinstance(labeller, ZeroShot):
            return own
        other = labeller.model._overlap(labeller.model._samples(x), pictures)
        return Overlap(
            own.trained | other.trained, other.calibrated, own.complete and other.complete
        )

    @property
    def _width(self) -> int:
        return len(self._trained.space.mean)

    def _samples(self, features: Any, *, allow_nan: bool = False, first_row: int = 0) -> Tensor:
        features = self._in_order("features", features)
        return as_features(features, self._width, allow_nan=allow_nan, first_row=first_row)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self._trained.state()

    def _restore(self, tensors: dict[str, Tensor], config: dict[str, Any]) -> Speaker:
        return Speaker.from_state(tensors, config)

    def _move(self, device: torch.device) -> None:
        self._trained.generator.to(device)
        self._trained.labeller.move(device)
