"""PyTorch modules: the networks of the generative model, and the gate for inference."""

# What `__all__` lacks is for pyzsl's models, and may change in any release.
from pyzsl.nn._at_origin import nearest
from pyzsl.nn._duplicates import fingerprints
from pyzsl.nn._engine import autocast
from pyzsl.nn._gate import PRECISIONS, CounterfactualGate
from pyzsl.nn._index import k_means
from pyzsl.nn._networks import Critic, Encoder, Feedback, Generator, SemanticDecoder
from pyzsl.nn._outputs import concatenate, on_host, outcome_of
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
