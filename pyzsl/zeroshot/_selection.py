"""Chooses a preset's config and a calibration on held-out classes, then trains on all of them."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyzsl._core import Classes, Context, Losses, Stage, StageResult, seeded
from pyzsl._runtime.lazy import lazy
from pyzsl._runtime.warn import warn
from pyzsl.metrics.gzsl import Outcome, ausuc
from pyzsl.nn import k_means, outcome_of
from pyzsl.ops import GateOutput
from pyzsl.zeroshot import _baselines, _calibration, _classifiers
from pyzsl.zeroshot._adaptation import fit_prior_samples, scatter_of
from pyzsl.zeroshot._calibration import Calibration, Validation
from pyzsl.zeroshot._classifiers import Real
from pyzsl.zeroshot._config import Config, Inference
from pyzsl.zeroshot._evidence import Evidence
from pyzsl.zeroshot._model import Architecture, GenerativeModel
from pyzsl.zeroshot._predictor import Predictor
from pyzsl.zeroshot._preprocessing import (
    Prepared,
    Preparer,
    Preprocessing,
    clearly_beats,
    deciding_folds,
    search,
)
from pyzsl.zeroshot._rejection import examined
from pyzsl.zeroshot._representation import Learned, learn_decoder
from pyzsl.zeroshot._shared import Result, SharedWork
from pyzsl.zeroshot._task import Fold, Task, make_folds
from pyzsl.zeroshot._training import GenerativeTrainer
from pyzsl.zeroshot._two_stage import LEAST_LISTED, TwoStagePredictor

# The typical latents that a model keeps for its shortlists, and the samples they are found among.
_LATENT_CENTRES, _LATENT_EXAMPLES = 16, 4096
# Of a fold, for a gate that trains a classifier on each.
_COSTLY_SAMPLES = 256
_LINEAR = 0.01  # a sharpness at which the kernel is nearly so

# Is given the model after each epoch of the last run, before any classifier is trained.
Monitor = Callable[[Predictor], dict[str, float]]


def prototype_list(inference: Inference) -> int:
    """The K of the prototypes' gate, where it stands in for this one."""
    return inference.k if inference.by_distance else max(inference.k, LEAST_LISTED)


class Trial(NamedTuple):
    """How a model of one fold did on that fold's samples."""

    out: GateOutput  # at the default scale
    evidence: Tensor  # the columns of `Evidence`
    scatter: Tensor  # of the hidden classes about their redrawings

    @classmethod
    def of(cls, predictor: Predictor, fold: Fold) -> "Trial":
        missed, evidence = examined(predictor, fold.x, fold.labels)
        hidden = ~fold.task.seen[fold.labels]
        scatter = scatter_of(missed[hidden], fold.labels[hidden])
        return cls(predictor.gate(fold.x), evidence, scatter)

    def saved(self) -> StageResult:
        tensors = vars(self.out) | {"evidence": self.evidence, "scatter": self.scatter}
        return StageResult({name: t.clone() for name, t in tensors.items() if t is not None}, {})

    @classmethod
    def restore(cls, saved: StageResult) -> "Trial":
        tensors = dict(saved.tensors)
        evidence, scatter = tensors.pop("evidence"), tensors.pop("scatter")
        return cls(GateOutput(**tensors), evidence, scatter)


class Selected(NamedTuple):
    predictor: Predictor
    details: dict[str, Any]  # what was chosen, and how it did on the held-out classes
    history: Losses


class ModelSelection:
    """A training set with its folds and preprocessing, on which any config can be fitted."""

    def __init__(
        self,
        task: Task,
        classes: Classes,
        context: Context,
        learned: Learned | None,
        shared: SharedWork,
    ) -> None:
        """With `learned` features, `task` is its own."""
        self._task, self._classes, self._context, self._learned = task, classes, context, learned
        self._shared, self._tried = shared, dict[str, list[Trial]]()
        self._preparer = self._once("preparers", None, lambda: cache(Preparer))

    def _once(self, step: str, inputs: object, compute: Callable[[], Result]) -> Result:
        return self._shared.once(step, (self._task, self._context.seed, inputs), compute)

    @property
    def _folds(self) -> list[Fold]:
        if self._learned:
            return self._learned.folds
        return self._once("folds", None, lambda: make_folds(self._task, self._context.seed))

    @lazy
    def _preprocessing(self) -> Preprocessing:
        kind = self._learned.encoders.sizes.kind if self._learned else "none"
        key = kind if self._folds else f"{kind}, without folds"  # which choose next to nothing
        fixed: dict[str, Any] = {"feature_scaling": "unit"} if self._learned else {}
        if self._classes.parts:
            fixed["attribute_scaling"] = "plain"
        elif kind == "convolutional":
            # Its features were trained to be linear in the attributes. A sharper kernel loses the
            # rare ones, which held-out seen classes hardly have.
            fixed["sharpness"] = _LINEAR
        context, known = self._context, self._shared.preprocessing
        given = self._task, self._folds, self._preparer, {**fixed, **self._shared.pins}

        def choose() -> StageResult:
            found = context.group.broadcast(lambda: search(*given, progress=context.progress))
            return StageResult({}, asdict(found))

        if key not in known:
            known[key] = context.checkpoint.stage("preprocessing", choose).notes
        return Preprocessing(**known[key])

    def _preprocessing_of(self, config: Config) -> Preprocessing | None:
        if config.networks.space == "min-max":
            return None
        settings = self._preprocessing
        if config.networks.space == "components":
            settings = replace(settings, shrinkage=1.0, width=Preprocessing.width)
        if config.networks.compositional:
            settings = replace(
                settings, sharpness=_LINEAR, ridge=Preprocessing.ridge, residuals=False
            )
        return replace(settings, **config.pins.preprocessing)

    def _train(
        self, stage: Stage, prepared: Prepared, config: Config, monitor: Callable[..., Any] | None
    ) -> tuple[GenerativeModel, Losses]:
        def train() -> tuple[GenerativeModel, Losses]:
            trainer = GenerativeTrainer(stage, prepared, config, self._context)
            history = trainer.run(monitor and (lambda: monitor(trainer.model)))
            return trainer.model.requires_grad_(False), history

        return self._once(f"train {stage.key}", (config.of_training, monitor), train)

    def _run(
        self, stage: Stage, task: Task, classes: Classes, config: Config, monitor: Monitor | None
    ) -> tuple[Predictor, Losses]:
        group, settings = self._context.group, self._preprocessing_of(config)
        prepared = Prepared(task, *group.broadcast(lambda: self._preparer(task)(settings)[1:]))
        # The last run's classes too, so that a task that is too large is refused at the first.
        for seen in (task.seen, self._task.seen):
            _classifiers.check_size(seen, Architecture.of(prepared, config), config.inference)

        def around(model: GenerativeModel) -> Predictor:
            with seeded("latents"):
                examples = task.x[torch.randperm(len(task.x))[:_LATENT_EXAMPLES]]
                points = model.space(examples.to(model.device))
                latents = k_means(model.latent(points).cpu(), _LATENT_CENTRES)
            if self._learned is not None and task is self._task:
                model.learned = self._learned.encoders
            parts = model, classes, Calibration(), latents, config.inference
            if not config.inference.by_distance:
                return TwoStagePredictor(*parts, Real(prepared.points, task.labels), {})
            return Predictor(*parts)

        each_epoch = None if monitor is None else lambda model: monitor(around(model))
        model, history = self._train(stage, prepared, config, each_epoch)
        predictor = around(model)
        if isinstance(predictor, TwoStagePredictor):
            refit = predictor.refitted
            predictor = replace(predictor, layers=group.broadcast(lambda: refit().layers))
        return predictor, history

    def _trial(self, stage: Stage, fold: Fold, config: Config) -> Trial:
        if config.inference.gate == "prototypes":
            return self._context.group.broadcast(lambda: self._by_prototypes(fold, config))
        config = replace(config, pins=config.of_training.pins)
        # Only a large training set meets this limit, and there a trial need not run as long.
        if (most := config.schedule.most_steps) is not None:
            config = replace(config, schedule=replace(config.schedule, most_steps=most // 2))

        def run() -> StageResult:
            classes = Classes.numbered(fold.task.attributes, fold.task.seen)
            predictor = self._run(stage, fold.task, classes, config, None)[0]
            return self._context.group.broadcast(lambda: Trial.of(predictor, fold).saved())

        step = f"trial {stage.key}"
        return Trial.restore(
            self._context.checkpoint.stage(step, lambda: self._once(step, config, run))
        )

    def _prepared_folds(self, config: Config) -> list[Prepared]:
        return [self._preparer(fold.task)(self._preprocessing_of(config)) for fold in self._folds]

    def _by_prototypes(self, fold: Fold, config: Config) -> Trial:
        """They have a closed form, so the generator stays untrained."""
        prepared = self._preparer(fold.task)(self._preprocessing_of(config))
        with seeded("untrained"):
            model = GenerativeModel.initial(prepared, config).requires_grad_(False)
        classes = Classes.numbered(fold.task.attributes, fold.task.seen)
        return Trial.of(
            Predictor(model, classes, Calibration(), torch.empty(0), config.inference), fold
        )

    def _trial_folds(self, config: Config) -> list[Fold]:
        if config.inference.gate != "classifier":
            return self._folds
        strides = (max(1, len(fold.x) // _COSTLY_SAMPLES) for fold in self._folds)
        return [
            Fold(fold.task, fold.x[::stride], fold.labels[::stride])
            for fold, stride in zip(self._folds, strides, strict=True)
        ]

    def _trials(self, name: str, config: Config, count: int | None = None) -> list[Trial]:
        """On the first `count` folds."""
        folds, tried = self._trial_folds(config), self._tried.setdefault(name, [])
        for number in range(len(tried), count or len(folds)):
            title = f"Trying the {name} recipe"
            title += f", fold {number + 1} of {len(folds)}" if number else ""
            tried.append(self._trial(Stage(f"{name}-{number}", title), folds[number], config))
        return tried[:count]

    def choose(self, configs: Mapping[str, Config]) -> str:
        """On the first fold. A win on few classes must repeat on more."""
        default = next(iter(configs))
        if len(configs) == 1 or not (configs[default].calibrated and self._folds):
            return default
        folds = self._trial_folds(configs[default])

        def outcome(name: str, count: int) -> Outcome:
            pairs = zip(self._trials(name, configs[name], count), folds, strict=False)
            return Outcome.pooled([outcome_of(t.out, f.labels, f.task.seen) for t, f in pairs])

        best = max(configs, key=lambda name: ausuc(outcome(name, 1)))
        counts = 1, len(deciding_folds(folds))
        wins = all(clearly_beats(outcome(best, n), outcome(default, n)) for n in counts)
        return best if wins else default

    def _validated(self, name: str, config: Config) -> tuple[Validation, Evidence]:
        folds, trials = self._trial_folds(config), self._trials(name, config)
        by_distance, outs = config.inference.by_distance, [trial.out for trial in trials]
        start = replace(Calibration.usual(by_distance), scale=Calibration.scale)
        scatter = torch.stack([trial.scatter for trial in trials]).sum(0)
        start = replace(start, prior_samples=fit_prior_samples(scatter, start.prior_samples))
        is_seen = torch.cat([fold.task.seen[fold.labels] for fold in folds])
        evidence = Evidence.of(
            torch.cat([trial.evidence for trial in trials]),
            is_seen,
            config.inference.gate == "prototypes",
        )
        return Validation.of(folds, outs, start, rescale=by_distance, pins=config.pins), evidence

    def _below_ceiling(self, predictor: Predictor) -> Predictor:
        """With a margin that leaves the training samples on their own side."""
        x = _calibration.ceiling_rows(self._task.x, 4 * predictor.probes)
        points = predictor.model.space.for_inference(x.to(predictor.model.device))
        out = self._context.group.broadcast(lambda: predictor.gate_points(points))
        most = _calibration.ceiling(out.log_odds.numpy(), int(self._task.seen.sum()))
        fitted = predictor.calibration
        return replace(predictor, calibration=fitted.with_margin(min(fitted.margin, most)))

    def fit(self, configs: Mapping[str, Config], monitor: Monitor | None = None) -> Selected:
        name, calibration, validation = next(iter(configs)), Calibration(), None
        broadcast, default, merits = self._context.group.broadcast, name, dict[str, float]()
        evidence = None
        if configs[name].calibrated and self._folds:
            name = self.choose(configs)
            validation, evidence = self._validated(name, configs[name])
            if configs[name].fallback and configs[default].networks.space != "min-max":
                own = configs[default].inference
                own = replace(own, gate="prototypes", k=prototype_list(own))
                closed = self._validated("prototypes", replace(configs[default], inference=own))
                merits = {
                    "generator": ausuc(validation.outcome),
                    "prototypes": ausuc(closed[0].outcome),
                }
                if merits["prototypes"] > merits["generator"]:
                    name, (validation, evidence) = default, closed
            calibration = validation.calibration_for(self._task)
        elif configs[name].calibrated:
            calibration = Calibration.usual(configs[name].inference.by_distance)
            warn(
                "too few classes or samples to hold some out: the model has default settings, and "
                "its margin and probabilities are not fitted. `calibrate` can fit those two."
            )
        config, last = configs[name], Stage("final", "Training")
        predictor, history = self._run(last, self._task, self._classes, config, monitor)
        settings = self._preprocessing_of(config)
        details: dict[str, Any] = {
            "preprocessing": settings and asdict(settings),
            "recipe": {"name": name, **config.flat()},
            "held_out": validation and validation.scores,
        }
        if merits:
            best = max(merits, key=merits.__getitem__)
            details["choice"] = {"name": best, "ausuc": {n: 100 * own for n, own in merits.items()}}
            if best == "prototypes":
                predictor = predictor.with_gate(replace(config.inference, gate="prototypes"))
        if (learned := self._learned) is not None:
            history = learned.history | history
            if self._shared.draws:
                history |= learn_decoder(learned, predictor.model, self._context)
            details["baselines"] = broadcast(
                lambda: _baselines.learned_margins(predictor, learned, self._prepared_folds(config))
            )
        if validation is not None:
            kept = validation.outcome._asdict() | {"margin": np.array(validation.margin)}
            predictor = replace(predictor, held_out={n: torch.tensor(a) for n, a in kept.items()})
        calibration = replace(calibration, scale=config.pins.gate_scale or calibration.scale)
        trained = torch.bincount(self._task.labels, minlength=len(self._classes))
        predictor = replace(predictor, calibration=calibration, evidence=evidence, trained=trained)
        predictor = self._below_ceiling(predictor) if config.calibrated else predictor
        if (margin := config.pins.margin) is not None:
            predictor = predictor.with_margin(margin)
        return Selected(predictor, details, history)
