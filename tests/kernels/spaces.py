"""The kernels that are tuned."""

from pyzsl.kernels import _distance, _hidden_gradient, _weight_gradient
from pyzsl.kernels._tuning import Space

PRODUCTS = (_distance, _hidden_gradient, _weight_gradient)
ARITHMETICS = Space._fields[1:]
