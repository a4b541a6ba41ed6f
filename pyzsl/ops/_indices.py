"""Keeps bad class indices from the kernels.

This reads values, so it runs inside the operators, where `torch.compile` does not trace.
"""

from math import nan

from torch import Tensor

from pyzsl._checks import index_range
from pyzsl._problem import Problem
from pyzsl.ops._backends import GPU_NAMES


def guarded(backend: str, problem: Problem, target: Tensor | None) -> tuple[Problem, Tensor | None]:
    """Raises on the CPU. A GPU would have to be waited for, so there the sample becomes NaN."""
    x, candidates, classes = problem.x, problem.candidates, len(problem.class_hidden)
    if candidates is None and target is None:
        return problem, None
    # With no class to stand in, or no feature to hold the NaN, only raising is left.
    if (x.is_cpu and backend not in GPU_NAMES) or 0 in (classes, x.shape[1]):
        if target is not None:
            index_range("target", target, 0, classes)
        if candidates is not None:
            index_range("candidates", candidates, -1, classes)
        return problem, target

    bad = None if target is None else (target.clamp(0, classes - 1) != target)[:, None]
    if candidates is not None:
        outside = (candidates.clamp(-1, classes - 1) != candidates).any(1, keepdim=True)
        bad = outside if bad is None else bad | outside
        candidates = candidates.masked_fill(bad, 0)
    assert bad is not None
    problem = problem._replace(x=x.masked_fill(bad, nan), candidates=candidates)
    return problem, None if target is None else target.masked_fill(bad[:, 0], 0)
