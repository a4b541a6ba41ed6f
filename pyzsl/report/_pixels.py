"""A small decoder from features to pixels, as TF-VAEGAN's authors use to look at features."""

from math import ceil

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss

from pyzsl._core.estimator import plain_torch
from pyzsl._core.loop import Context, Learner, Losses, Terms, one_cycle, run, step_count
from pyzsl._core.random import seeded
from pyzsl.metrics.gzsl import Array

_SIDE, _MOST_SAMPLES = 32, 20_000
_LEAST_STEPS, _MOST_STEPS, _EPOCHS, _BATCH, _RATE = 100, 1000, 60, 32, 5e-3
# On the inputs, which have unit variance. Generated features are never quite real ones.
_NOISE = 0.5
_CPU = torch.device("cpu")


def _network(inputs: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(inputs, 64 * 4 * 4), nn.Unflatten(1, (64, 4, 4))]
    for channels in [(64, 32), (32, 16), (16, 3)]:
        layers += [nn.LeakyReLU(0.2), nn.ConvTranspose2d(*channels, 4, stride=2, padding=1)]
    return nn.Sequential(*layers, nn.Sigmoid()).float()


class PixelDecoder(Learner):
    """Learns `pictures` [N, height, width, 3] from their `points`."""

    def __init__(self, points: Tensor, pictures: Array, *, progress: bool) -> None:
        steps = step_count(_EPOCHS, ceil(len(points) / _BATCH), _LEAST_STEPS, _MOST_STEPS, 0)
        self.steps = self.epoch = steps
        stride = 1 + len(points) // _MOST_SAMPLES
        self._mean, self._spread = points.mean(0), points.var(0, correction=0).mean().sqrt() + 1e-12
        self._inputs = (points[::stride] - self._mean) / self._spread
        images = torch.tensor(pictures[::stride]).permute(0, 3, 1, 2).split(1024)
        self._targets = torch.cat([interpolate(i / 255, _SIDE, mode="area") for i in images])
        with seeded("pixels"):
            self._network = _network(points.shape[1])
        context = Context(0, _CPU, progress=progress)
        super().__init__({"decoder": self._network}, context, weight_decay=0.01, mixed=False)
        run("Training the pixel decoder", self)

    def _step(self, losses: Losses) -> None:
        def terms() -> Terms:
            rows = torch.randint(len(self._inputs), (_BATCH,))
            noisy = self._inputs[rows] + _NOISE * torch.randn_like(self._inputs[rows])
            return {"pixels": (1, l1_loss(self._network(noisy), self._targets[rows]))}

        self._set_rates(lambda _: _RATE * one_cycle((self.done + 0.5) / self.steps))
        with seeded("pixels", self.done):
            self._turn(["decoder"], terms, losses)

    def draw(self, points: Tensor) -> Array:
        """uint8 [M, 32, 32, 3]."""
        with plain_torch(_CPU):
            images: Tensor = self._network((points - self._mean) / self._spread)
        return (255 * images).round().byte().permute(0, 2, 3, 1).numpy()
