"""Predicts what people would say of a sample or of a class.

That a sentence is chosen by how well its claims are grounded in the sample follows Hendricks et
al., "Grounding Visual Explanations", ECCV 2018: https://arxiv.org/abs/1807.09685
"""

from collections.abc import Iterable

import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad, poisson_nll_loss

from pyzsl._core import Terms
from pyzsl.explain._networks import dropped
from pyzsl.metrics.cider import ORDERS, SCALE

_PHRASE_RANK, _DROPOUT, _LEAST_CIDER = 64, 0.2, 0.1


class Grounder(nn.Module):
    """From a sample, its class or both: the claims and the phrases of its captions.

    The last claim stands for any that is not listed.
    """

    level: Tensor  # the chance from which a claim is worth making
    usual_cider: Tensor  # that it expects of people's captions

    def __init__(self, inputs: int, hidden_size: int, phrases: int, claims: int) -> None:
        super().__init__()
        self.hidden, self.claims = (
            nn.Linear(inputs + 2, hidden_size),
            nn.Linear(hidden_size, claims),
        )
        self.narrow = nn.Linear(hidden_size, _PHRASE_RANK)
        self.phrases = nn.Linear(_PHRASE_RANK, phrases)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("usual_cider", torch.ones(()))
        self.float()

    def start_at_means(self, phrases: csr_array, claims: csr_array) -> None:
        means = (torch.from_numpy(own.mean(0)) for own in (phrases, claims > 0))
        for layer, mean, link in zip(
            (self.phrases, self.claims), means, (torch.log, torch.logit), strict=True
        ):
            layer.weight.data.mul_(0.1)
            layer.bias.data.copy_(link(mean.clamp(1e-7, 1 - 1e-3)))

    def _hidden(self, points: Tensor, classes: Tensor, reads: Tensor) -> Tensor:
        """`reads` is [B, 2] or [1, 2]: whether it is shown the sample, and the class."""
        reads = reads.to(points.device)
        inputs = (
            pad(points, (0, 1), value=1) * reads[:, :1],
            pad(classes, (0, 1), value=1) * reads[:, 1:],
        )
        return nn.functional.gelu(self.hidden(torch.cat(inputs, dim=1)))

    def chances(self, points: Tensor, classes: Tensor, *, of_sample: bool) -> Tensor:
        """That some caption makes each claim, from the sample alone or from the class alone."""
        hidden = self._hidden(points, classes, torch.tensor([[of_sample, not of_sample]]))
        return self.claims(hidden).sigmoid()  # type: ignore[no-any-return]

    def mean_captions(self, points: Tensor, classes: Tensor) -> Tensor:
        """What `Phrases.of` gives for a training sample."""
        hidden = self._hidden(points, classes, torch.tensor([[True, True]]))
        return self.phrases(self.narrow(hidden)).exp()  # type: ignore[no-any-return]

    def fit_scales(
        self, inputs: Iterable[tuple[Tensor, Tensor]], phrases: csr_array, claims: csr_array
    ) -> None:
        """So that the search's weights mean the same for any captions. `inputs` come in blocks."""
        start, chances, cider = 0, 0.0, 0.0
        for block in inputs:
            rows = slice(start, start := start + len(block[0]))
            chances += (
                claims[rows].multiply(self.chances(*block, of_sample=True).cpu().numpy()).sum()
            )
            cider += phrases[rows].multiply(self.mean_captions(*block).cpu().numpy()).sum()
        usual = chances / max(claims.sum(), 1)
        self.level.fill_(2 * usual / (1 + usual))  # twice the odds of the claims that people make
        self.usual_cider.fill_(max(cider / start / (SCALE / ORDERS), _LEAST_CIDER))

    def terms(self, points: Tensor, classes: Tensor, phrases: Tensor, claims: Tensor) -> Terms:
        """A third of the rows hide the sample, and a third the class."""
        hides = torch.randint(3, (len(points), 1))
        hidden = self._hidden(points, classes, hides != torch.arange(2))
        hidden = dropped(hidden[:, None], _DROPOUT)[:, 0]
        logs, logits = self.phrases(self.narrow(hidden)).float(), self.claims(hidden).float()
        made = binary_cross_entropy_with_logits(logits, claims.clamp(max=1), reduction="sum")
        return {
            "phrases": (1, poisson_nll_loss(logs, phrases, reduction="sum") / len(points)),
            "claims": (1, made / len(points)),
        }
