"""Holds pyzsl's answers against the reference."""

from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from pyzsl import ops
from tests.ops import reference
from tests.ops.support import integers, make_seen, with_gradients

# Our error may be this many times plain PyTorch's, plus a few float32 roundings of the answer.
FACTOR = 4
ROUNDINGS = 8 * torch.finfo(torch.float32).eps


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def _largest(values):
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def error_bound(plain, exact, slack):
    """`slack` is for shapes so small that plain PyTorch can be almost exact by luck."""
    size = _largest(exact)
    return FACTOR * _largest(plain - exact) + ROUNDINGS * size + slack * max(size, 1)


def _assert_within(found, exact, bound, name):
    assert_close(
        found.double(), exact, rtol=0, atol=bound, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )


def _check(function, definition, inputs, names, slack):
    found = with_gradients(function, inputs, names)
    plain = with_gradients(definition, inputs, names)
    exact = with_gradients(definition, inputs.map(Tensor.double), names)
    for name, value in found.items():
        if exact[name] is None:
            assert value is None, name
        else:
            assert value.dtype == plain[name].dtype, name
            _assert_within(value, exact[name], error_bound(plain[name], exact[name], slack), name)


def check_distance(backend, inputs, *, names=None, slack=0.0, **options):
    """The distances, and the gradients of the named inputs (or of all)."""
    function = partial(ops.counterfactual_distance, backend=backend, **options)
    _check(function, partial(reference.distance, **options), inputs, names, slack)


def check_loss(backend, inputs, target, *, names=None, slack=0.0, reduction="none", **options):
    """The loss, and the gradients of the named inputs (or of all)."""
    options["reduction"] = reduction
    function = partial(ops.counterfactual_loss, target=target, backend=backend, **options)
    _check(function, lambda *a: reference.loss(*a, target, **options), inputs, names, slack)


def _expected_gate(logits, seen, k, margin):
    rows = [reference.gate(row, seen.tolist(), k, margin) for row in logits.tolist()]
    dtypes = {"label": torch.int64, "is_seen": torch.bool}
    for side in ("seen", "unseen"):
        dtypes |= {f"{side}_classes": torch.int64, f"{side}_logits": torch.float64}
    dtypes |= {"log_odds": torch.float64, "log_normalizer": torch.float64}
    return {
        name: torch.tensor([row[name] for row in rows], dtype=dtype).reshape(
            (len(rows), k) if name.endswith(("_classes", "_logits")) else len(rows)
        )
        for name, dtype in dtypes.items()
    }


def check_topk_gate(backend, logits, seen, *, k=10, margin=0.0):
    found = vars(ops.topk_gate(logits, seen, k=k, margin=margin, normalize=True, backend=backend))
    for name, expected in _expected_gate(logits, seen, k, margin).items():
        if expected.is_floating_point():
            assert found[name].dtype == torch.promote_types(logits.dtype, torch.float32), name
            # Float32 rounds both the peak logit and the log of the sum, which can reach 10.
            bound = 0 if name.endswith("_logits") else ROUNDINGS * (_largest(logits) + 10)
            _assert_within(found[name], expected, bound, name)
        else:
            assert_identical({name: found[name]}, {name: expected})


def check_gate(backend, inputs, seen, *, k=10, margin=0.0, slack=0.0, **options):
    """Rounding may swap two classes that nearly tie, so each is judged by its true logit."""
    found = ops.counterfactual_gate(
        *inputs, seen, k=k, margin=margin, normalize=True, backend=backend, **options
    )
    exact = reference.logits(*inputs.map(Tensor.double), **options)
    plain = reference.logits(*inputs, **options)
    bound = error_bound(plain, exact, slack) + ROUNDINGS
    expected = _expected_gate(exact, seen, k, margin)
    for name in ("seen_logits", "unseen_logits", "log_odds", "log_normalizer"):
        assert getattr(found, name).dtype == plain.dtype, name
        _assert_within(
            getattr(found, name), expected[name], bound * (1 + (name == "log_odds")), name
        )

    for side, classes, logits in (
        (True, found.seen_classes, found.seen_logits),
        (False, found.unseen_classes, found.unseen_logits),
    ):
        assert_identical(classes == -1, logits.isinf())
        rows, places = (classes >= 0).nonzero().unbind(1)
        chosen = classes[rows, places]
        assert (seen[chosen] == side).all()
        assert len(set(zip(rows.tolist(), chosen.tolist(), strict=True))) == len(chosen)
        _assert_within(logits[rows, places], exact[rows, chosen], bound, "listed classes")
    assert_identical(found.is_seen, found.log_odds > margin)
    best = found.seen_classes.where(found.is_seen[:, None], found.unseen_classes)
    assert_identical(found.label, best[:, 0])


def check_all(backend, inputs, slots=None, k=10, **options):
    (samples, outputs), classes = inputs.x.shape, len(inputs.class_hidden)
    if slots is not None:
        options["candidates"] = integers(-1, classes, samples, slots)
    check_distance(backend, inputs, **options)
    # Logits then spread over a few units, so that many classes have gradients.
    options["scale"] = max(outputs, 1) ** -0.5
    check_gate(backend, inputs, make_seen(classes), k=k, **options)
    if classes:
        check_loss(backend, inputs, integers(0, classes, samples, seed=3), **options)
