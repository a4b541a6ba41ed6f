"""A zero-shot model's decision, joined to its contrast and an explainer's sentence."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from pyzsl._io.columns import places_of
from pyzsl.explain._explainer import Explainer, as_decoding
from pyzsl.zeroshot._classes import Name
from pyzsl.zeroshot._contrast import Contrast, contrasts
from pyzsl.zeroshot._estimator import Estimator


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


class Reasoner:
    """It needs at least one of the two models."""

    def __init__(
        self, model: Estimator | None, explainer: Explainer | None, n: int, decoding: str = "greedy"
    ) -> None:
        self._model, self._explainer, self._n = model, explainer, n
        self._decoding = as_decoding(decoding)
        source = model or explainer
        assert source is not None
        classes = source._trained.classes
        self._classes = replace(classes, by_name=classes.names is not None)
        self.pace = 1024 if model is None else model._predictor.pace
        self.source = source
        if explainer is not None:
            if explainer._width != source._width:
                raise ValueError(
                    f"the explainer reads {explainer._width} features, the model {source._width}"
                )
            self._order = places_of(
                "the model's input", source._columns, explainer._columns, others=False
            )
            self._spoken = classes.places_in(explainer._trained.classes)
            if (self._spoken < 0).all():
                raise ValueError("the explainer has none of the model's classes")

    def _sentences(self, x: Tensor, rows: Tensor) -> list[str | None]:
        if self._explainer is None:
            return [None] * len(x)
        known, x = self._spoken[rows] >= 0, x if self._order is None else x[:, self._order]
        said = iter(
            self._explainer._trained.say(x[known], self._spoken[rows][known], self._decoding)
        )
        return [next(said) if own else None for own in known]

    def reasons(self, samples: Tensor) -> list[Reason | None]:
        """None for a sample with NaN. The samples are as `source` has converted them."""
        valid, classes = ~samples.isnan().any(1), self._classes
        x = samples[valid]
        gated: Iterable[tuple[float | None, float | None, Contrast | None]]
        if self._model is None:
            assert self._explainer is not None
            rows, gated = self._explainer._trained.top(x), [(None, None, None)] * len(x)
        else:
            predictor = self._model._predictor
            out, rows, probability = predictor.ranked(x, 2)
            gated = zip(
                probability[:, 0].tolist(),
                (out.log_odds - predictor.calibration.margin).tolist(),
                contrasts(predictor.model, classes, x, rows[:, 0], rows[:, 1], self._n),
                strict=True,
            )
        titles = classes.names or range(len(classes))
        found = (
            Reason(titles[own], bool(classes.seen[own]), titles[rival], *more, sentence)
            for (own, rival), more, sentence in zip(
                rows.tolist(), gated, self._sentences(x, rows[:, 0]), strict=True
            )
        )
        return [next(found) if own else None for own in valid]
