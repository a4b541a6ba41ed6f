"""From a network's output to a score, which is larger for a sample that is more unknown."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from pyzsl._core import class_means
from pyzsl.openset._network import ModelOutput, Network

RULES = ("combined", "counterfactual", "softmax", "max-logit", "nearest-neighbour", "cgdl")

# Samples that are read together, and at most so many of their numbers.
_BATCH, _BATCH_NUMBERS = 256, 1 << 19
# Training samples that are remembered, and the most numbers of their embeddings.
_MOST_SAMPLES, _MOST_NUMBERS = 10_000, 1 << 24
# A class's statistics count as this many samples of the pooled ones, besides its own.
_PRIOR_SAMPLES = 10
_TINY = 1e-12
# A smaller squared distance, such as a training sample's from itself, is mostly rounding.
_NEAREST = 1e-6
# One kind of evidence decides alone once it is this many deviations beyond a rule's score. Its
# deviation counts as at least the second number, since some lengths are the same for all samples.
_OUTLIER, _LEAST_DEVIATION = 3.0, 0.05
_LENGTHS, _LOGITS = ("length", "projected_length"), ("softmax", "logit")
_FAR = ("gaussian", "residual", "peak", *_LENGTHS)
# The usual deviation of a logarithm is 1, and less for a sum over many features.
_USUAL = dict.fromkeys(("residual", *_LENGTHS), 0.3)

# Each kind of evidence against a sample being known, [N] on the CPU.
Evidence = dict[str, Tensor]


def in_batches(samples: Tensor) -> tuple[Tensor, ...]:
    size = _BATCH_NUMBERS // samples.shape[1:].numel()
    return torch.split(samples, max(1, min(_BATCH, size)))


def _log(distance: Tensor) -> Tensor:
    return distance.clamp(min=_NEAREST).log()


def _relative(output: ModelOutput) -> Tensor:
    return _log(output.counterfactual / output.detail)


class FeatureBank(NamedTuple):
    """What the rules keep of the training set."""

    neighbours: Tensor  # embeddings, at unit length for images
    means: Tensor  # [C, Y], of the class part
    variances: Tensor
    typical: Tensor  # [C], the mean of `_relative` among a class's own samples

    @classmethod
    def of(
        cls, network: Network, samples: Tensor, labels: Tensor, device: torch.device
    ) -> "FeatureBank":
        """`labels` run from 0 with no gaps."""
        order = torch.randperm(len(samples))
        # Every class's first samples come first, so that a cut leaves none out.
        by_class = labels[order].argsort(stable=True)
        counts = torch.bincount(labels)
        place = torch.arange(len(order)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
        order = order[by_class[place.argsort(stable=True)]][: max(_MOST_SAMPLES, 20 * len(counts))]
        embeddings, parts, errors, room = [], [], [], _MOST_NUMBERS
        for rows in order.split(len(in_batches(samples)[0])):
            output = network.infer(samples[rows].to(device), labels[rows].to(device))
            parts.append(output.class_part.cpu())
            errors.append(_relative(output).cpu())
            if room > 0:
                embeddings.append(output.embedding.cpu())
                room -= output.embedding.numel()
        y, labels = torch.cat(parts), labels[order]
        means, trust = class_means(y, labels), 1 / (1 + _PRIOR_SAMPLES / labels.bincount().float())

        def by_class_or_pooled(values: Tensor) -> Tensor:
            return values.mean(0).lerp(class_means(values, labels), trust[:, None])

        floor = 1e-3 * y.var(0, correction=0).mean() + _TINY
        variances = by_class_or_pooled((y - means[labels]).square()) + floor
        typical = by_class_or_pooled(torch.cat(errors)[:, None])[:, 0]
        return cls(torch.cat(embeddings), means, variances, typical)

    def to(self, device: torch.device) -> "FeatureBank":
        return FeatureBank(*(tensor.to(device) for tensor in self))

    def evidence(self, output: ModelOutput) -> Evidence:
        """Distances become logarithms, and softmax its log-odds, so that none is crowded near 0."""
        y, precisions = output.class_part.double(), 1 / self.variances.double()
        scaled = self.means * precisions
        mahalanobis = y.square() @ precisions.T - 2 * y @ scaled.T + (self.means * scaled).sum(1)
        best, where = output.logits.max(1)
        # cdist expands the square, which finds the neighbour but cannot measure a close one.
        neighbour = self.neighbours[torch.cdist(output.embedding, self.neighbours).argmin(1)]
        distances = {
            "counterfactual": output.counterfactual,
            "reconstruction": output.reconstruction,
            "gaussian": mahalanobis.amin(1).float(),
            "neighbour": (output.embedding - neighbour).square().sum(1),
            **output.discarded,
        }
        found = {name: _log(distance) for name, distance in distances.items()}
        found["softmax"] = output.logits.scatter(1, where[:, None], -inf).logsumexp(1) - best
        found["logit"] = -best
        found["relative"] = _relative(output) - self.typical[output.nearest]
        return {name: values.cpu() for name, values in found.items()}


def score(rule: str, evidence: Evidence, held_out: Evidence, weights: dict[str, float]) -> Tensor:
    """Scores are in standard deviations of each kind of evidence among held-out known samples."""

    def standard(name: str, least: float = 0) -> Tensor:
        spread, mean = torch.std_mean(held_out[name], correction=0)
        # A few samples may agree by chance. Logits vary in step with their size.
        usual = max(1, abs(float(mean)) / 2) if name in _LOGITS else _USUAL.get(name, 1)
        return (evidence[name] - mean) / spread.clamp(min=max(least, usual / len(held_out[name])))

    def outlying(name: str) -> Tensor:
        """Deviations or, since few samples make those loose, a multiple of the most extreme one."""
        deviations, excess = standard(name, _LEAST_DEVIATION), evidence[name] - held_out[name].max()
        if name in _LENGTHS:
            deviations = deviations.abs()
            excess = excess.maximum(held_out[name].min() - evidence[name])
        return deviations.maximum((excess / 2).exp())

    match rule:
        case "combined":
            terms = {name: standard(name) for name in weights}
            if "softmax" in terms:
                # It grows surer in step with a vector's length, and would outweigh any distance.
                terms["softmax"].clamp_(min=-3)
            scores = torch.stack([weights[name] * terms[name] for name in weights]).sum(0)
            scores /= sum(weights.values())
        case "counterfactual":
            scores = standard("counterfactual").maximum(standard("gaussian"))
        case "cgdl":
            scores = standard("reconstruction").maximum(standard("gaussian"))
        case _:
            names = {"softmax": "softmax", "max-logit": "logit", "nearest-neighbour": "neighbour"}
            scores = standard(names[rule])
    if "residual" in held_out and rule not in ("softmax", "max-logit"):
        far = [outlying(name) for name in _FAR if name in held_out]
        scores = scores.maximum(torch.stack(far).amax(0) - _OUTLIER)
    # Only a sample so large that the arithmetic overflowed has no number.
    return scores.nan_to_num(torch.finfo(scores.dtype).max)
