"""What every learned encoder of samples offers."""

from torch import Tensor, nn


class SampleNetwork(nn.Module):
    """A sample's features are `forward(prepared(frozen(x)))`: a flattened map of `grid` cells."""

    grid: tuple[int, int]
    depth: int = 32  # numbers in each cell

    def frozen(self, x: Tensor) -> Tensor:
        """The work that training does not change, and so does only once. It ends on the CPU."""
        return x

    def fit_scale(self, x: Tensor, labels: Tensor) -> None:
        """Before training, on what `frozen` gives."""

    def prepared(self, x: Tensor, augmentation: float = 0) -> Tensor:
        raise NotImplementedError
