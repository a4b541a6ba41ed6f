"""Ridge regression on few points with many features, for a batch of problems.

It is solved in its dual form, with a free intercept. The residuals of leaving one point out come in
closed form: each is the point's own residual over 1 - h, where h is its leverage.
"""

import torch
from torch import Tensor

# As a share of the points' mean squared distance from their mean.
_PENALTY = 0.2


def ridge(points: Tensor, targets: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes [B, R], and each point's residual [B, M] under the fit to the others.

    Of `points` [B, M, R] and `targets` [B, M], only the places that are `given` count.
    """
    counts = given.sum(1, keepdim=True).double()

    def centred(values: Tensor) -> Tensor:
        values = values.double().where(given[..., None], 0)
        return (values - values.sum(1, keepdim=True) / counts[..., None]).where(given[..., None], 0)

    points = centred(points)
    gram = points @ points.mT
    trace = gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
    penalty = torch.where(trace > 0, _PENALTY * trace / counts, 1)
    gram.diagonal(dim1=1, dim2=2).add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(gram)[0])
    duals = inverse @ centred(targets[..., None])
    left_out = duals[..., 0] / (inverse.diagonal(dim1=1, dim2=2) - 1 / (penalty * counts))
    return (points * duals).sum(1).float(), left_out.where(given & (counts > 1), 0).float()
