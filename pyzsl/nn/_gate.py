"""The fused gate as a module, for anyone's two-layer generator."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear

from pyzsl.metrics._gzsl import best_margin
from pyzsl.nn._outputs import outcome_of
from pyzsl.nn._prototypes import Prototypes
from pyzsl.ops import GateOutput, _checks
from pyzsl.ops._cpu import pack_weight
from pyzsl.ops._functional import run_gate
from pyzsl.ops._problem import Problem
from pyzsl.ops._torch import ACTIVATIONS

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class _Prepared(NamedTuple):
    """What is derived from the buffers. It suits one machine, so it is never saved."""

    class_hidden: Tensor
    weight: Tensor
    packed: Tensor | None


def _full_precision(tensor: Tensor) -> torch.autocast:
    """The module's `precision` decides how it multiplies, not the caller's autocast."""
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def _layer(name: str, layer: nn.Linear) -> tuple[Tensor, Tensor]:
    if not isinstance(layer, nn.Linear):
        raise TypeError(f"{name} must be a torch.nn.Linear, not {type(layer).__name__}")
    weight = layer.weight
    return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    # A copy made in inference mode could not be loaded into later.
    with torch.inference_mode(False):
        return tensor.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


class CounterfactualGate(nn.Module):
    """Labels samples among seen and unseen classes by their nearest counterfactuals.

    It is for inference: it copies the layers' values, and prepares the class terms and the packed
    weights once. Inside a training loop, call `pyzsl.ops`.

    Args:
        fc1: the first layer of a generator `activation(fc2(leaky_relu(fc1(cat(z, a)))))`.
        fc2: its second layer.
        attributes: [C, A], a row for each class.
        seen: bool [C].
        attributes_first: whether `fc1` reads `cat(a, z)` instead.
        activation: "sigmoid", "identity" or "relu".
        negative_slope: of the leaky ReLU.
        k: the length of each side's list.
        scale: logits are `-scale * distance`.
        margin: a sample is seen when its log-odds exceed this.
        precision: of the product with `fc2`: "float32" or "bfloat16".

    `k`, `scale` and `margin` may be assigned later, and travel in the `state_dict`.
    """

    latent_weight: Tensor
    attribute_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor
    attributes: Tensor
    seen: Tensor

    def __init__(
        self,
        fc1: nn.Linear,
        fc2: nn.Linear,
        attributes: Tensor,
        seen: Tensor,
        *,
        attributes_first: bool = False,
        activation: str = "sigmoid",
        negative_slope: float = 0.2,
        k: int = 10,
        scale: float = 1.0,
        margin: float = 0.0,
        precision: str = "float32",
    ) -> None:
        super().__init__()
        _checks.choice("precision", precision, _PRECISIONS)
        device = _layer("fc2", fc2)[0].device
        attributes, seen = torch.as_tensor(attributes), torch.as_tensor(seen)
        if not attributes.is_complex():
            attributes = attributes.float()
        _checks.tensor("attributes", attributes, "C, A")
        _checks.seen(seen.to(attributes.device), "attributes", attributes, len(attributes))
        self.activation, self.negative_slope = _checks.activation(activation, negative_slope)
        self.k, self.scale, self.margin = _checks.k(k), _checks.scale(scale), _checks.margin(margin)
        self._attributes_first, self._precision = bool(attributes_first), precision
        self.register_buffer("attributes", _copy(attributes, device))
        self.register_buffer("seen", _copy(seen, device))
        self.refresh(fc1, fc2)

    @property
    def precision(self) -> str:
        return self._precision

    def refresh(self, fc1: nn.Linear, fc2: nn.Linear) -> None:
        """Copies the layers again, after more training."""
        (first, hidden_bias), (weight, bias) = _layer("fc1", fc1), _layer("fc2", fc2)
        _checks.sizes(
            "fc2", weight.shape[1], "inputs", "fc1", len(first), "the generator's hidden width"
        )
        inputs, width = first.shape[1], self.attributes.shape[1]
        if width > inputs:
            raise ValueError(f"attributes has {width} columns but fc1 has only {inputs} inputs")
        if self._attributes_first:
            attribute_weight, latent_weight = first.split([width, inputs - width], dim=1)
        else:
            latent_weight, attribute_weight = first.split([inputs - width, width], dim=1)
        for name, value in {
            "latent_weight": latent_weight,
            "attribute_weight": attribute_weight,
            "hidden_bias": hidden_bias,
            "weight": weight,
            "bias": bias,
        }.items():
            self.register_buffer(name, _copy(value, self.attributes.device))
        self._prepare()

    def forward(self, x: Tensor, z: Tensor | None = None, *, normalize: bool = False) -> GateOutput:
        """Gates the samples `x` [B, D], whose latents are `z` [B, Z].

        Without `z`, each class has one prototype, generated at z = 0.
        """
        self._check(x, z)
        x = x.detach().float()
        with _full_precision(x):
            if z is None:
                scale = _checks.scale(self.scale)
                return self._at_zero().gate(x, self.seen, self.k, scale, self.margin, normalize)
            sample_hidden = linear(
                z.detach().float(), self.latent_weight.float(), self.hidden_bias.float()
            )
        class_hidden, weight, packed = self._prepared
        problem = Problem(
            x, sample_hidden, class_hidden, weight, self.bias.float(), None, packed,
            self.activation, self.negative_slope,
        )  # fmt: skip
        return run_gate(problem, self.seen, self.k, self.scale, self.margin, normalize, "auto")

    def fit_margin(self, x: Tensor, z: Tensor | None, labels: Tensor) -> float:
        """Sets and returns the margin that suits these labelled samples of both sides best.

        Best is the harmonic mean of the seen and the unseen accuracy, each a mean over classes.
        """
        self._check(x, z)
        labels = torch.as_tensor(labels, device=x.device)
        _checks.per_sample("labels", labels, "B", x)
        _checks.index_range("labels", labels, 0, len(self.seen))
        self.margin = best_margin(outcome_of(self(x, z), labels, self.seen))
        return self.margin

    def _check(self, x: Tensor, z: Tensor | None) -> None:
        _checks.tensor("x", x, "B, D")
        _checks.device("x", x, "the gate", self.weight)
        _checks.sizes(
            "x", x.shape[1], "features", "fc2", len(self.weight), "the generator's output width"
        )
        if z is not None:
            _checks.tensor("z", z, "B, Z")
            _checks.device("z", z, "the gate", self.weight)
            _checks.sizes("z", z.shape[0], "rows", "x", x.shape[0], "the batch size")
            latents = self.latent_weight.shape[1]
            _checks.sizes("z", z.shape[1], "columns", "fc1", latents, "the size of the latent")

    def _prepare(self) -> None:
        with _full_precision(self.weight):
            class_hidden = linear(self.attributes.float(), self.attribute_weight.float())
        weight = self.weight.to(_PRECISIONS[self._precision])
        self._prepared = _Prepared(
            class_hidden, weight, pack_weight(weight) if weight.is_cpu else None
        )
        self._prototypes: Prototypes | None = None

    def _at_zero(self) -> Prototypes:
        """Made on first use: most gates never need this [C, D] table."""
        if self._prototypes is None:
            weight, bias, activate = (
                self.weight.float(),
                self.bias.float(),
                ACTIVATIONS[self.activation],
            )
            hidden = (
                leaky_relu(terms + self.hidden_bias.float(), self.negative_slope)
                for terms in self._prepared.class_hidden.split(4096)
            )
            self._prototypes = Prototypes.of(
                torch.cat([activate(linear(rows, weight, bias)) for rows in hidden])
            )
        return self._prototypes

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.k, self.scale, self.margin], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        k, self.scale, self.margin = state.tolist()
        self.k = int(k)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._prepare()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._prepare()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_prepared": None, "_prototypes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._prepare()

    def extra_repr(self) -> str:
        return (
            f"classes={len(self.seen)}, k={self.k}, scale={self.scale:g}, margin={self.margin:g}, "
            f"activation={self.activation!r}, precision={self.precision!r}"
        )
