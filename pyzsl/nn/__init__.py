"""PyTorch modules: the networks of the generative model, and the gate for inference."""

from pyzsl.nn._gate import CounterfactualGate
from pyzsl.nn._networks import Critic, Encoder, Feedback, Generator, SemanticDecoder
from pyzsl.nn._plan import Plan
from pyzsl.nn._sharded import ShardedGate
from pyzsl.nn._tune import Tuning

__all__ = [
    "CounterfactualGate",
    "Critic",
    "Encoder",
    "Feedback",
    "Generator",
    "Plan",
    "SemanticDecoder",
    "ShardedGate",
    "Tuning",
]
