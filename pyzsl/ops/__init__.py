"""Fused counterfactual operations on plain tensors."""

from pyzsl.ops._functional import (
    counterfactual_distance,
    counterfactual_gate,
    counterfactual_loss,
    topk_gate,
)
from pyzsl.ops._gate import GateOutput

__all__ = [
    "GateOutput",
    "counterfactual_distance",
    "counterfactual_gate",
    "counterfactual_loss",
    "topk_gate",
]
