"""The score beyond which a sample is called unknown, at a stated rate of false rejections."""

from math import ceil, sqrt

from scipy.special import ndtri, stdtrit
from torch import Tensor

from pyzsl._checks import number
from pyzsl._runtime.warn import warn


def as_rate(false_rejection: float) -> float:
    return number("false_rejection", false_rejection, 1e-9, 1 - 1e-9, "between 0 and 1")


def warn_if_few(held_out: int, false_rejection: float) -> None:
    if (held_out + 1) * false_rejection < 1 - 1e-9:
        warn(
            f"only {held_out} samples were held out, too few to measure a rate of "
            f"{false_rejection:g}; the threshold is estimated, and more unknown samples will "
            "pass it"
        )


def threshold(held_out: Tensor, false_rejection: float) -> float:
    """A new known sample passes it with at most this probability.

    That holds for any distribution if there are enough scores. With fewer, the threshold lies
    beyond them all, at Student's prediction bound for one more standardised value.
    """
    count, level = len(held_out), 1 - false_rejection
    rank = ceil(round((count + 1) * level, 9))
    if rank <= count:
        return float(held_out.kthvalue(max(1, rank)).values)
    if count == 1:  # which has no spread, so the evidence is in its own units
        bound = float(ndtri(level)) * sqrt(2)
    else:
        bound = float(stdtrit(count - 1, level)) * sqrt((count + 1) / (count - 1))
    return max(float(held_out.max()), bound)
