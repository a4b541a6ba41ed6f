"""A zero-shot model's decision, joined to its contrast and an explainer's sentence."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from pyzsl._core import ModelState, Name
from pyzsl._io.columns import places_of
from pyzsl.explain._claims import contrastive_sentence
from pyzsl.explain._explainer import Explainer
from pyzsl.explain._model import as_decoding
from pyzsl.zeroshot import Contrast, ZeroShotModel, contrasts, unknown_scores


@dataclass(frozen=True)
class Reason:
    """Without a zero-shot model there is no gate and no contrast."""

    label: Name
    is_seen: bool
    runner_up: Name
    probability: float | None = None
    log_odds: float | None = None  # less the margin, so that it is positive for a seen label
    contrast: Contrast | None = None
    sentence: str | None = None  # None too for a class that the explainer lacks
    contrast_sentence: str | None = None

    @property
    def is_rejected(self) -> bool:
        """Whether it is of none of the classes. Its `runner_up` is then the nearest one."""
        return self.label == -1 and self.probability is None


class Reasoner:
    """It needs at least one of the two models."""

    def __init__(
        self,
        model: ZeroShotModel | None,
        explainer: Explainer | None,
        n: int,
        decoding: str | None = None,
        threshold: float | None = None,
    ) -> None:
        """The model rejects a sample whose unknown score exceeds `threshold`."""
        self._threshold = threshold
        source = model or explainer
        assert source is not None
        self.source: ModelState[Any] = source.state_  # whose `features` convert the samples
        self._predictor = None if model is None else model.state_.fitted
        self._captioner, self._n, self._decoding = None, n, as_decoding(decoding)
        self._order: Any = None
        self.pace = 1024 if self._predictor is None else self._predictor.pace
        classes = self.source.fitted.classes
        self._classes = replace(classes, by_name=classes.names is not None)
        if explainer is None:
            return
        if (theirs := explainer.n_features_in_) != source.n_features_in_:
            raise ValueError(
                f"the explainer reads {theirs} features, the model {source.n_features_in_}"
            )
        columns = self.source.provenance.columns, explainer.state_.provenance.columns
        self._captioner = explainer.state_.fitted
        if decoding == "search":
            self._captioner.guide_for('decoding="search"')
        self._order = places_of("the model's input", *columns, others=False)
        self._rows = classes.places_in(self._captioner.classes)
        if (self._rows < 0).all():
            raise ValueError("the explainer has none of the model's classes")

    def _sentences(self, x: Tensor, rows: Tensor) -> list[str | None]:
        if self._captioner is None:
            return [None] * len(x)
        known = self._rows[rows] >= 0
        said = iter(self._captioner.caption(x[known], self._rows[rows][known], self._decoding))
        return [next(said) if own else None for own in known]

    def _predicates(self, x: Tensor, pairs: Tensor) -> list[list[str]]:
        if self._captioner is None or self._captioner.guide is None:
            return [[]] * len(x)
        known = (self._rows[pairs] >= 0).all(1)
        said = iter(self._captioner.reasons(x[known], *self._rows[pairs][known].T))
        return [next(said) if own else [] for own in known]

    def reasons(self, samples: Tensor) -> list[Reason | None]:
        """None for a sample with NaN. The samples are as `source` has converted them."""
        valid, classes = ~samples.isnan().any(1), self._classes
        x, rejected = samples[valid], None
        gated: Iterable[tuple[float | None, float | None, Contrast | None]]
        if (predictor := self._predictor) is None:
            rows, gated = self.source.fitted.top(x), [(None, None, None)] * len(x)
        else:
            out, rows, probability = predictor.ranked(x, 2)
            if self._threshold is not None:
                rejected = unknown_scores(predictor, x, out) > self._threshold
            gated = zip(
                probability[:, 0].tolist(),
                (out.log_odds - predictor.calibration.margin).tolist(),
                contrasts(predictor, classes, x, rows[:, 0], rows[:, 1], self._n),
                strict=True,
            )
        titles, x = classes.titles, x if self._order is None else x[:, self._order]
        found = (
            Reason(
                titles[own],
                bool(classes.seen[own]),
                titles[rival],
                *more,
                sentence,
                contrastive_sentence(titles[own], titles[rival], predicates),
            )
            for (own, rival), more, sentence, predicates in zip(
                rows.tolist(),
                gated,
                self._sentences(x, rows[:, 0]),
                self._predicates(x, rows),
                strict=True,
            )
        )
        if rejected is not None:
            pairs = zip(found, rejected, strict=True)
            found = (Reason(-1, False, own.label) if far else own for own, far in pairs)
        return [next(found) if own else None for own in valid]
