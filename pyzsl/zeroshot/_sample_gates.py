"""GCM-CF's classifier gate: each sample gets a classifier of its own, and is judged by it.

That classifier learns the seen classes from real features, and the unseen ones from the sample's
counterfactuals. Both forms give [N, C] logits on the CPU.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyzsl._core.random import seeded
from pyzsl._core.space import class_means
from pyzsl.zeroshot import _softmax
from pyzsl.zeroshot._classifiers import Real, synthesise
from pyzsl.zeroshot._model import GenerativeModel
from pyzsl.zeroshot._recipe import Inference

# Of the covariance, toward a multiple of the identity.
_SHRINKAGE = 0.5
# Samples whose counterfactuals show how far those scatter, and the most that are drawn for each.
_PROBES, _PROBE_DRAWS = 16, 512
# Counterfactuals that exist at once.
_PAIRS = 4096


class SoftmaxGate:
    """As published: a softmax classifier is trained from scratch for every sample."""

    def __init__(
        self, model: GenerativeModel, real: Real, attributes: Tensor, seen: Tensor, how: Inference
    ) -> None:
        unseen = (~seen).nonzero()[:, 0]
        self._model, self._how = model, replace(how, classifier_epochs=how.gate_epochs)
        self._classes, self._count = model.describe(attributes[unseen]), len(seen)
        self._points = real.points.to(model.device)
        labels = torch.cat([real.labels, unseen.repeat_interleave(how.synthetic)])
        self._labels = labels.to(model.device)

    def __call__(self, points: Tensor) -> Tensor:
        logits = torch.empty(len(points), self._count, dtype=torch.float32)
        for row, point in enumerate(points):
            # The same draws for every sample, so that its answer does not depend on the others.
            with seeded("gate"):
                fake = synthesise(self._model, self._classes, self._how.synthetic, point)
                inputs = torch.cat([self._points, fake])
                layer = _softmax.fit(inputs, self._labels, self._count, self._how)
            logits[row] = layer(point).cpu()
        return logits


class DiscriminantGate:
    """Linear discriminant analysis of the same training set, which needs no iteration.

    An unseen class's mean is the sample's likeliest counterfactual. The scatter about it is taken
    to be the same for all samples, so the pooled covariance is factorised once.
    """

    def __init__(
        self, model: GenerativeModel, real: Real, attributes: Tensor, seen: Tensor, how: Inference
    ) -> None:
        self._model, self._seen, self._classes = model, seen, model.describe(attributes[~seen])
        labels = (seen.cumsum(0) - 1)[real.labels]
        means = class_means(real.points, labels)
        residual, fakes = real.points - means[labels], how.synthetic * len(self._classes)
        scatter = (residual.T @ residual).double() + fakes * self._scatter(real.points)
        covariance = scatter / (len(labels) + fakes)
        identity = torch.eye(len(covariance), dtype=torch.float64)
        covariance = covariance.lerp(identity * (covariance.diagonal().mean() + 1e-12), _SHRINKAGE)
        root = torch.linalg.cholesky(covariance)
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).T.float()
        self._whitening = whitening.to(model.device)
        self._means = (means @ whitening).to(model.device)
        counts = torch.bincount(real.labels, minlength=len(seen)).where(seen, how.synthetic)
        self._log_prior = counts.float().log()

    def _scatter(self, points: Tensor) -> Tensor:
        """The covariance of one sample's counterfactuals in one class."""
        model, residuals = self._model, []
        with seeded("scatter"):
            for point in points[torch.randperm(len(points))[:_PROBES]].to(model.device):
                chosen = torch.randperm(len(self._classes))[: _PROBE_DRAWS // 2]
                classes = self._classes[chosen.to(model.device)]
                count = _PROBE_DRAWS // len(classes)
                drawn = synthesise(model, classes, count, point).unflatten(0, (-1, count))
                centred = (drawn - drawn.mean(1, keepdim=True)) * (count / (count - 1)) ** 0.5
                residuals.append(centred.flatten(0, 1).cpu())
        residual = torch.cat(residuals).double()
        return residual.T @ residual / len(residual)

    def _logits(self, points: Tensor) -> Tensor:
        model, classes, each = self._model, self._classes, points[:, None]
        generated = model.generate(model.posterior(each, classes)[0], classes)
        distances = torch.empty(len(points), len(self._seen), dtype=torch.float32)
        distances[:, ~self._seen] = ((generated - each) @ self._whitening).square().sum(2).cpu()
        distances[:, self._seen] = torch.cdist(points @ self._whitening, self._means).square().cpu()
        return self._log_prior - distances / 2

    def __call__(self, points: Tensor) -> Tensor:
        step = max(1, _PAIRS // len(self._classes))
        return torch.cat([self._logits(rows) for rows in points.split(step)])
