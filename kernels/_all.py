"""The Triton kernels behind `backend="triton"`. Nothing here is public.

`pyzsl.ops._triton` cuts a problem into waves of (sample, slot) pairs, and these kernels each take
one wave. None uses atomics: programs write partial results, which are added in a fixed order.

The folder has no `__init__.py`. With one, Python started in the checkout would take it for the
package `kernels` that transformers imports.
"""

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
