"""The estimator that users hold: it converts and checks, and hands the work on."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import choice, integer
from pyzsl._core import (
    BaseModel,
    Classes,
    Context,
    ModelState,
    Name,
    Provenance,
    Update,
    as_matrix,
    as_seed,
    as_settings,
    plain_torch,
    training_columns,
)
from pyzsl._io.leaks import Overlap, rows_to_score
from pyzsl._io.reading import some
from pyzsl._runtime.device import Device, resolve
from pyzsl.explain._builder import ExplainerBuilder
from pyzsl.explain._claims import contrastive_sentence
from pyzsl.explain._classifier import ZeroShotClassifier, adopt
from pyzsl.explain._config import EPOCHS, PRESETS, VARIANTS, Config, config_of
from pyzsl.explain._evaluate import Judge, human_scores
from pyzsl.explain._model import Captioner, as_decoding
from pyzsl.explain._text import as_captions
from pyzsl.metrics.gzsl import Array
from pyzsl.metrics.meteor import check_meteor
from pyzsl.zeroshot import Predictor, ZeroShotModel

State = ModelState[Captioner]


def _overlap(state: State, x: Tensor, pictures: Array | None) -> Overlap:
    """The samples that the explainer or its zero-shot classifier has learnt from."""
    own, classifier = state.overlap(x, pictures), state.fitted.classifier
    if not isinstance(classifier, ZeroShotClassifier):
        return own
    other = classifier.model.state_.overlap(classifier.model.state_.features(x), pictures)
    return Overlap(own.trained | other.trained, other.calibrated, own.complete and other.complete)


@dataclass(kw_only=True, eq=False, repr=False)
class Explainer(BaseModel[Captioner]):
    """Sentences that fit a sample and tell its class from others (Hendricks et al., 2016).

    Args:
        seed: fixes the result, for one machine and number of threads.
        variant: "grounded" searches for a sentence that tells its class and is true of its sample.
            The others are the paper's. "explanation" reads the sample and its class, and is
            rewarded by a sentence classifier. "explanation-label" lacks the reward,
            "explanation-dis" the class and "description" both. "definition" reads the class alone.
        epochs: the length of each training run. By default, the preset's.
        preset: "fast", or "cub" for the published size and losses.
        settings: changes to the preset, by name. docs/explanations.md lists them.
        progress: whether `fit` draws progress bars on standard error.
        device: where the networks train and decode. By default, a GPU if there is one.
    """

    methods = ("explainer",)

    seed: int = 0
    variant: str = "grounded"
    epochs: int | None = None
    preset: str = "fast"
    settings: Mapping[str, Any] | None = None
    progress: bool = False
    device: Device = None

    def configs(self) -> tuple[Config, dict[str, Any]]:
        # The settings that `fit` trains with, and the checked arguments that a saved model records.
        choice("variant", self.variant, VARIANTS)
        choice("preset", self.preset, PRESETS)
        config, given = config_of(self.preset, self.variant), as_settings(self.settings)
        epochs = None if self.epochs is None else integer("epochs", self.epochs, 1, 10**6)
        if epochs is not None:
            exact = {"least_steps": 0, "most_steps": None}
            config = config.changed(dict.fromkeys(EPOCHS, epochs) | exact)
        config = config.changed(given)
        return config, {
            "seed": as_seed(self.seed),
            "variant": self.variant,
            "epochs": epochs,
            "preset": self.preset,
            "settings": {name: config.flat()[name] for name in given} or None,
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
            class_names: a name for each row of `attributes`.
            attribute_names: a name for each of its columns.
            classifier: labels the samples that `explain` gets without labels, and is saved with
                the model: a trained zero-shot model, a linear model of scikit-learn, or a
                `torch.nn.Linear` in `classes_` order. The classes and columns of the first two
                match by name. By default one is trained: a `GCMCF` if there are attributes, and
                otherwise a linear discriminant.
        """
        config, parameters = self.configs()
        variant = VARIANTS[parameters["variant"]]
        with plain_torch(resolve(self.device)):
            x = as_matrix("features", features)
            if attributes is not None:
                classes, rows = Classes.read(
                    attributes, labels, class_names, len(x), attribute_names
                )
                if classes.parts is not None:
                    raise ValueError("an explainer takes attributes as numbers, and not as parts")
            elif class_names is None and attribute_names is None:
                classes, rows = Classes.of_labels(labels, len(x))
            else:
                raise ValueError("class_names and attribute_names need attributes")
            sentences = as_captions(captions, len(x))
            described = rows[torch.tensor([*map(bool, sentences)])].unique()
            embeds = attributes is None or config.networks.embed_classes
            if embeds and variant.label and len(described) < len(classes):
                bare = np.delete(classes.labels(), described.numpy()).tolist()
                raise ValueError(f"captions has no sentence for the class {some(bare)}")
            if len(described) < 2:
                raise ValueError(
                    "the captioned samples must cover at least two classes, got one class"
                )
            columns, given = training_columns(features, x, attributes), None
            if classifier is not None:
                theirs = [*map(str, getattr(classifier, "feature_names_in_", ()))]
                columns = columns or theirs or None
                given = adopt(classifier, classes, x, columns)

            text = torch.frombuffer(bytearray(json.dumps(sentences), "ascii"), dtype=torch.uint8)
            data = x, rows, classes.attributes, text
            provenance = Provenance.of_fit("explainer", parameters, columns, *data)
            context = self._context(provenance, checkpoint, resume)
            builder = ExplainerBuilder(x, rows, sentences, classes, config, context)
            labelling, accuracy = builder.classifier(given)
            captioner, history = builder.captioner(variant, labelling)
        if given is None and isinstance(labelling, ZeroShotClassifier):  # it learnt the same set
            own = labelling.model.state_.with_provenance(columns=columns)
            own = ModelState.of_fit(own.fitted, own.provenance, own.history, (x, rows, attributes))
            captioner = captioner.with_classifier(own)
        provenance = provenance.changed(
            recipe=config.flat(),
            reads_attributes=not embeds,
            classifier_accuracy=accuracy._asdict(),
        )
        return self._swap(ModelState.of_fit(captioner, provenance, history, (x, rows, attributes)))

    @property
    def classifier_(self) -> ZeroShotModel | None:
        """The zero-shot model that labels the samples. None if a linear classifier does.

        Its `calibrate` and `set_gate` change the explainer too. New classes come through the
        explainer's `add_classes`.
        """
        captioner = self.state_.fitted
        if not isinstance(captioner.classifier, ZeroShotClassifier):
            return None
        model = captioner.classifier.model
        return model.with_state(model.state_, partial(self._change_classifier, captioner))

    def _change_classifier(
        self, origin: Captioner, own: ModelState[Predictor], update: Update[Predictor]
    ) -> ModelState[Predictor]:
        """Makes a change of the `classifier_` that was taken from `origin`."""

        def changed(state: State) -> State:
            nonlocal own
            captioner, classifier = state.fitted, state.fitted.classifier
            if captioner.generator is not origin.generator:
                own = update(own)  # the explainer was trained anew, and has another classifier
                return state
            assert isinstance(classifier, ZeroShotClassifier)
            own = update(classifier.model.state_)
            if own.fitted.classes is not classifier.classes:
                raise ValueError(
                    "an explainer's classifier_ keeps the explainer's classes; use the explainer's "
                    "add_classes or fit, or change a copy.copy of the classifier"
                )
            return replace(state, fitted=captioner.with_classifier(own))

        self._swap(changed)
        return own

    @property
    def classifier_accuracy_(self) -> float | None:
        """In percent, on held-out training samples, or on all of them for a given classifier."""
        accuracy: float | None = self.state_.provenance.details["classifier_accuracy"]["percent"]
        return accuracy

    def predict(self, features: Any) -> Array:
        """[N], the classifier's labels."""
        state = self.state_
        rows = state.fitted.top(state.features(features, allow_nan=False))[:, 0]
        return state.fitted.classes.labels(rows)

    def explain(
        self,
        features: Any,
        labels: Any = None,
        *,
        decoding: str | None = None,
        beam_size: int = 3,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> list[str]:
        """A sentence for each sample, in lower case and without punctuation.

        Args:
            features: [N, D], finite.
            labels: [N], the classes to explain. By default, those of `predict`.
            decoding: "search", the default of the variant "grounded"; "greedy", that of the others;
                "beam", which keeps `beam_size` beginnings; or "sample", which draws at
                `temperature` from `seed`.
        """
        state = self.state_
        captioner, x = state.fitted, state.features(features, allow_nan=False)
        how = as_decoding(decoding, beam_size, temperature, seed)
        rows = (
            captioner.top(x)[:, 0]
            if labels is None
            else captioner.classes.rows("labels", labels, len(x))
        )
        return captioner.caption(x, rows, how)

    def contrast(self, features: Any, labels: Any = None, rivals: Any = None) -> list[str | None]:
        """For each sample, a sentence such as "a zebra, not a horse, because it has black stripes".

        It is None where nothing that the captions say of the sample tells the two classes apart.

        Args:
            features: [N, D], finite.
            labels: [N]. By default, those of `predict`.
            rivals: [N]. By default, the likeliest other class.
        """
        state = self.state_
        captioner, x = state.fitted, state.features(features, allow_nan=False)
        classes, (first, second) = captioner.classes, captioner.top(x).T
        own = first if labels is None else classes.rows("labels", labels, len(x))
        others = second.where(own == first, first)
        others = others if rivals is None else classes.rows("rivals", rivals, len(x))
        names = ([classes.titles[row] for row in rows.tolist()] for rows in (own, others))
        return [*map(contrastive_sentence, *names, captioner.reasons(x, own, others))]

    def add_classes(self, attributes: Any, names: Sequence[Name] | None = None) -> Self:
        """Appends classes, as `GCMCF.add_classes` does. A zero-shot classifier gets them too."""

        def extended(state: State) -> State:
            captioner = state.fitted
            if not state.provenance.details["reads_attributes"]:
                raise ValueError("only an explainer that reads attributes takes new classes")
            classes = captioner.classes.extended(attributes, names)
            classifier = captioner.classifier.extended(captioner.classes, classes)
            return replace(state, fitted=replace(captioner, classes=classes, classifier=classifier))

        return self._swap(extended)

    def evaluate(
        self,
        features: Any,
        labels: Any,
        captions: Any,
        *,
        meteor: bool = False,
        decoding: str | None = None,
        baselines: bool = True,
        include_training: bool = False,
        progress: bool = False,
        pictures: Array | None = None,
    ) -> dict[str, Any]:
        """Explains the predicted class of each sample that has captions, and scores the sentences.

        Samples that the explainer or its zero-shot classifier was trained on are left out, as in
        `pyzsl.evaluate`. A `Dataset`'s `pictures` of them tell a photo that was extracted again.

        Returns:
            The scores that docs/explanations.md defines. `meteor` is None unless it is asked for,
            and so is any score that these samples give no meaning, as one sample does CIDEr.
            With `baselines`, `["baselines"]["human"]` has those of the captions themselves, if
            some sample has several.
        """
        if meteor:
            check_meteor()
        state, how = self.state_, as_decoding(decoding)
        captioner, x = state.fitted, state.features(features, allow_nan=False)
        sentences = as_captions(captions, len(x))
        truth = captioner.classes.rows("labels", labels, len(x))
        described = np.flatnonzero([*map(bool, sentences)])
        overlap = _overlap(state, x[described], None if pictures is None else pictures[described])
        kept, remarks = rows_to_score(overlap, include_training, described)
        x, truth = x[described[kept]], truth[described[kept]]
        rows, context = captioner.top(x)[:, 0], Context(0, captioner.device, progress=progress)
        captions, said = (
            [sentences[row] for row in described[kept]],
            captioner.caption(x, rows, how, progress),
        )
        found: dict[str, Any] = Judge(captions, truth, context).scores(said, with_meteor=meteor)
        found["label_accuracy"] = 100 * float((rows == truth).double().mean())
        if baselines and (human := human_scores(captions, truth, context, with_meteor=meteor)):
            found["baselines"] = {"human": human}
        shown = None if pictures is None else pictures[described[kept]]
        protocol = self.protocol(state, (x.numpy(), truth.numpy(), shown))
        return {**found, **remarks, "protocol": protocol}

    def evaluate_on(self, data: Any, rows: Array, **options: Any) -> dict[str, Any]:
        raise TypeError("an Explainer is scored on captions, by its own `evaluate`")

    _restore = staticmethod(Captioner.restore)
