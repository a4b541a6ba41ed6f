"""Fused counterfactual operations on plain tensors."""

# What `__all__` lacks is for pyzsl's other packages, and may change in any release.
from pyzsl.ops._activations import ACTIVATIONS, activate
from pyzsl.ops._backends import BACKENDS, obstacle
from pyzsl.ops._functional import (
    counterfactual_distance,
    counterfactual_gate,
    counterfactual_loss,
    topk_gate,
)
from pyzsl.ops._gate import GateOutput, decide, pick_side
from pyzsl.ops._native import native

__all__ = [
    "GateOutput",
    "counterfactual_distance",
    "counterfactual_gate",
    "counterfactual_loss",
    "topk_gate",
]
