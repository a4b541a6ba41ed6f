"""What `pyzsl.ops._triton` uses. Importing this loads Triton, which the package alone does not."""

from ._distance import distance_parts
from ._hidden_gradient import hidden_gradient
from ._interpreter import INTERPRETED
from ._logits import Logits
from ._loss_gradient import loss_gradient
from ._output_gradient import output_gradient
from ._reduction import Reduction, holds_lists
from ._tiling import groups_samples
from ._weight_gradient import weight_gradient

__all__ = [
    "INTERPRETED",
    "Logits",
    "Reduction",
    "distance_parts",
    "groups_samples",
    "hidden_gradient",
    "holds_lists",
    "loss_gradient",
    "output_gradient",
    "weight_gradient",
]
