"""What a trained zero-shot model says of samples."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np
import torch
from torch import Tensor

from pyzsl._checks import integer
from pyzsl._core import (
    UNKNOWN,
    BaseModel,
    Photos,
)
from pyzsl._io.columns import columns_of, in_order, with_columns
from pyzsl._io.convert import has_channels_last
from pyzsl.metrics.gzsl import Array
from pyzsl.nn import Tuning, concatenate
from pyzsl.ops import GateOutput
from pyzsl.zeroshot._contrast import Contrast, contrasts
from pyzsl.zeroshot._evaluate import State
from pyzsl.zeroshot._model import BATCH
from pyzsl.zeroshot._predictor import EXACT, Mode, Predictor, as_mode
from pyzsl.zeroshot._rejection import unknown_scores, unknown_threshold

# Numbers of the input that are read at a time.
_BLOCK = 1 << 22


class _ModeOptions(TypedDict, total=False):
    precision: str
    shortlist: int | None
    agreement: float | None
    margin: float | None
    false_rejection: float | None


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


def _photo_blocks(state: State, photos: Photos, mode: Mode) -> Iterator[Tensor]:
    """The backbone takes far longer than any search, so a tuner just meets them as they come."""
    step = max(16, _BLOCK // state.fitted.input_shape[0])
    for start in range(0, max(len(photos.items), 1), step):
        block = photos._replace(items=photos.items[start : start + step])
        x = state.features(block, first_row=start)
        state.fitted.meet(mode, len(x), x.__getitem__)
        yield x


def _at_margin(state: State, margin: float | None) -> State:
    return state if margin is None else replace(state, fitted=state.fitted.at_margin(margin))


def _blocks(state: State, features: Any, mode: Mode = EXACT) -> Iterator[Tensor]:
    """An array may lie on disk, so it is converted a block at a time."""
    if (photos := state.photos(features)) is not None:
        yield from _photo_blocks(state, photos, mode)
        return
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


class Answers(BaseModel[Predictor]):
    """The calls of `ZeroShotModel` that leave its answers as they are."""

    def predict(
        self,
        features: Any,
        *,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
        margin: float | None = None,
        false_rejection: float | None = None,
        zsl_classifier: Callable[[Array], Any] | None = None,
    ) -> Array:
        """[N], the gate's labels. A sample with NaN gets -1, or None if labels are strings.

        Args:
            features: [N, D]. An array is read in blocks, so a memory-mapped one may be of any size.
                A model that was trained on photos also takes paths, PIL images or a folder.
            precision: "float32", "bfloat16" or "int8", as in `CounterfactualGate`.
            shortlist: the number of likely classes that each sample tries. By default, all.
            agreement: in place of those two, the share of the exact labels to keep, as 0.99. The
                search is exact until the model has been given enough samples for tuning to pay,
                about 5,000 for 0.99. That call takes some seconds to `tune` on them.
            margin: in place of `margin_`, for this call. A larger one calls more samples unseen.
            false_rejection: answers -1, among names too, for a sample that no class redraws well.
                At most this share of the listed classes' samples get that answer, as 0.05.
            zsl_classifier: gets the features of the samples that the gate calls unseen, and
                returns their labels: another model's `predict_unseen`, for one.
        """
        state, mode = _at_margin(self.state_, margin), as_mode(precision, shortlist, agreement)
        predictor, columns = state.fitted, state.provenance.columns or columns_of(features)
        limit = None if false_rejection is None else unknown_threshold(predictor, false_rejection)

        def rows_of(x: Tensor) -> Tensor:
            label = (out := predictor.gate(x, mode)).label
            if limit is not None:
                label = label.masked_fill(unknown_scores(predictor, x, out) > limit, UNKNOWN)
            if zsl_classifier is None or not (unseen := ~out.is_seen & (label >= 0)).any():
                return label
            answer = zsl_classifier(_for_classifier(zsl_classifier, x[unseen].numpy(), columns))
            rows = predictor.classes.rows("zsl_classifier's answer", answer, int(unseen.sum()))
            return label.masked_scatter(unseen, rows)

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
        margin: float | None = None,
        false_rejection: float | None = None,
    ) -> Array | tuple[Array, Array]:
        """[N, n]: the label of `predict`, then the most probable other classes.

        `return_probability` adds their probabilities, which are shared among the classes that the
        gate lists. If `n` exceeds a list, all classes are tried in float32, as in `predict_proba`.
        A sample that `false_rejection` rejects has -1 in every place, and NaN as probabilities.
        """
        state, mode = _at_margin(self.state_, margin), as_mode(precision, shortlist, agreement)
        predictor = state.fitted
        predictor.check(mode)
        n = integer("n", n, 1, len(predictor.classes))
        limit = None if false_rejection is None else unknown_threshold(predictor, false_rejection)

        def top(x: Tensor) -> tuple[Tensor, Tensor]:
            out, rows, probability = predictor.ranked(x, n, mode)
            if limit is None:
                return rows, probability
            rejected = unknown_scores(predictor, x, out)[:, None] > limit
            return rows.masked_fill(rejected, UNKNOWN), probability.masked_fill(rejected, torch.nan)

        blocks = _blocks(state, features, mode if n <= predictor.listed else EXACT)
        rows, probability = map(torch.cat, zip(*map(top, blocks), strict=True))
        labels = predictor.classes.labels(rows)
        return (labels, probability.numpy()) if return_probability else labels

    def unknown_score(
        self,
        features: Any,
        *,
        precision: str = "float32",
        shortlist: int | None = None,
        agreement: float | None = None,
    ) -> Array:
        """[N], larger for a sample that its best classes redraw worse. NaN for one with NaN."""
        state, mode = self.state_, as_mode(precision, shortlist, agreement)
        predictor, blocks = state.fitted, _blocks(state, features, mode)
        return torch.cat(
            [unknown_scores(predictor, x, predictor.gate(x, mode)) for x in blocks]
        ).numpy()

    def unknown_threshold(self, false_rejection: float) -> float:
        """At this `false_rejection`, a sample is rejected when its `unknown_score` exceeds this."""
        return unknown_threshold(self.state_.fitted, false_rejection)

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
        margin: float | None = None,
    ) -> GateOutput:
        """The gate's full answer, with NumPy arrays as fields. Its classes index `classes_`."""
        state, mode = _at_margin(self.state_, margin), as_mode(precision, shortlist, agreement)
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
            x = state.some(features)[0]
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
        photos, images = state.photos(features), state.provenance.images
        x = state.features(features if photos is None else photos)
        drawn = state.fitted.counterfactuals(x, rows).numpy()
        if (
            images is None
            or len(shape := np.shape(features) if photos is None else (1, *images)) == 2
        ):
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
        return contrasts(predictor, classes, x, own, rival, n)
