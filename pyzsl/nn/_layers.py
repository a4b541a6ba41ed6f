"""Copies the layers of a user's generator, as calling them would compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from pyzsl import _checks
from pyzsl.nn._plan import Linear, Plan, Step
from pyzsl.nn._runner import only_activation

# Sizes of the inputs on which a layer must agree with its copy. All but the last suit float16.
_PROBE_SIZES = (2**-6, 1, 2**4, 2**8, 2**20)


class Layers(NamedTuple):
    """In float32. The first layer is split by what it reads."""

    latent_weight: Tensor
    attribute_weight: Tensor
    hidden_bias: Tensor
    weight: Tensor
    bias: Tensor

    @classmethod
    def of(
        cls, fc1: nn.Linear | None, fc2: nn.Linear | None, attributes: Tensor, first: bool
    ) -> "Layers":
        """Copies, on the attributes' device. `first` says whether `fc1` reads those first."""
        (joint, hidden_bias), (weight, bias) = _affine_map("fc1", fc1), _affine_map("fc2", fc2)
        (hidden, inputs), width = joint.shape, attributes.shape[1]
        meaning = "the generator's hidden width"
        _checks.sizes("fc2", weight.shape[1], "inputs", "fc1", hidden, meaning)
        if width > inputs:
            raise ValueError(f"attributes has {width} columns but fc1 has only {inputs} inputs")
        if first:
            attribute_weight, latent_weight = joint.split([width, inputs - width], dim=1)
        else:
            latent_weight, attribute_weight = joint.split([inputs - width, width], dim=1)
        values = latent_weight, attribute_weight, hidden_bias, weight, bias
        return cls(*(copy(value, attributes.device) for value in values))

    @classmethod
    def within(cls, plan: Plan) -> "Layers | None":
        """Those of a plan that has just this form, with a leaky ReLU or a ReLU between them."""
        sample, klass, step = plan.sample_branch, plan.class_branch, only_activation(plan)
        if not (isinstance(sample, Linear) and isinstance(klass, Linear) and plan.head and step):
            return None
        widths = len(sample.bias), len(klass.bias)
        if step.operation not in ("leaky_relu", "relu") or widths != (step.width, step.width):
            return None
        return cls(sample.weight, klass.weight, sample.bias + klass.bias, *plan.head)

    def plan(self, activation: str, negative_slope: float) -> Plan:
        hidden, latents = self.latent_weight.shape
        steps = (
            Step("load", hidden, "sample"),
            Step("add", hidden, "class"),
            Step("leaky_relu", hidden, parameter=negative_slope),
        )
        return Plan(
            "layers",
            Linear(self.latent_weight, self.hidden_bias),
            Linear(self.attribute_weight, torch.zeros_like(self.hidden_bias)),
            steps,
            head=Linear(self.weight, self.bias),
            activation=activation,
            latent_shape=(latents,),
        )

    def check_finite(self) -> None:
        for name, tensors in (("fc1", self[:3]), ("fc2", self[3:])):
            sizes = [t.abs().amax() for t in tensors if t.numel() and not t.is_meta]
            if not all(size.isfinite() for size in sizes):
                raise ValueError(f"{name} must be finite in float32, but holds NaN or infinity")

    def unread_attributes(self) -> tuple[int, ...]:
        """The columns whose weights are all zero, as pruning leaves them."""
        weight = self.attribute_weight
        return () if weight.is_meta else tuple((~weight.any(0)).nonzero()[:, 0].tolist())

    def largest_attributes(self) -> Tensor:
        """[A], the sizes up to which no sum in either layer can overflow."""
        gain = self.weight.abs().sum(1).amax().clamp(min=1) if len(self.weight) else 1
        columns = self.attribute_weight.abs()
        reach = columns.amax(0) if len(columns) else columns.sum(0)
        return torch.finfo(torch.float32).max / (len(reach) * gain * reach).clamp(min=1)


def copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(
        device, torch.float32, copy=True, memory_format=torch.contiguous_format
    )


def device_of(name: str, layer: nn.Linear | None) -> torch.device:
    return _any_weight(name, layer).device


def _any_weight(name: str, layer: nn.Linear | None) -> Tensor:
    """Unlike `layer.weight`, this is never stale, and reading it runs no parametrisation."""
    if not isinstance(layer, nn.Linear):
        raise TypeError(f"{name} must be a torch.nn.Linear, not {type(layer).__name__}")
    tensors = [*layer.parameters(), *layer.buffers()] or [layer.weight]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError(f"{name} is a lazy layer that has no weights yet; call or load it first")
    if not (real := [tensor for tensor in tensors if tensor.is_floating_point()]):
        raise TypeError(f"{name} must have real floating-point weights, not {tensors[0].dtype}")
    return real[0]


def _is_plain(layer: nn.Linear) -> bool:
    everywhere = nn.modules.module
    return (
        type(layer) is nn.Linear
        and type(layer.weight) in (nn.Parameter, Tensor)
        and "forward" not in vars(layer)
        and not (layer._forward_pre_hooks or layer._forward_hooks)  # noqa: SLF001
        and not (everywhere._global_forward_pre_hooks or everywhere._global_forward_hooks)  # noqa: SLF001
    )


def _stated(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    weight, bias = layer.weight, layer.bias
    return weight, weight.new_zeros(len(weight)) if bias is None else bias


@contextmanager
def _evaluating(layer: nn.Module, device: torch.device) -> Iterator[None]:
    # Not through `eval`, in which some layers rewrite their weights.
    training = [module for module in layer.modules() if module.training]
    try:
        for module in training:
            module.training = False
        devices = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(devices), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def _affine_map(name: str, layer: nn.Linear | None) -> tuple[Tensor, Tensor]:
    """The weight and the bias that calling `layer` applies, in `eval` mode."""
    like = _any_weight(name, layer)
    assert layer is not None
    if _is_plain(layer) or like.is_meta:
        return _stated(layer)

    def call(inputs: Tensor) -> Tensor:
        # With buffers of its own, or a quantiser's observers would learn from these inputs.
        buffers = {key: buffer.clone() for key, buffer in layer.named_buffers()}
        try:
            outputs = torch.func.functional_call(layer, buffers, (inputs.clone(),))
        except RuntimeError as error:
            raise ValueError(f"{name} cannot be called on {width} inputs: {error}") from error
        if not isinstance(outputs, Tensor) or outputs.dim() != 2 or len(outputs) != len(inputs):
            raise TypeError(f"{name} must return a tensor with a row for each row of its input")
        return outputs

    with _evaluating(layer, like.device):
        width = layer.in_features or layer.weight.shape[1]  # a lazy layer may not have counted
        noise = torch.randn(
            16, width, generator=torch.Generator("cpu").manual_seed(0), device="cpu"
        )
        sizes = _PROBE_SIZES[:-1] if like.dtype == torch.float16 else _PROBE_SIZES
        probes = torch.cat([size * noise for size in sizes]).to(like)
        outputs = call(probes)
        # The call has brought `weight` up to date, under weight normalisation or pruning.
        stated = _stated(layer)
        if _explains(*stated, probes, outputs, roundings=0):
            return stated
        # Large steps, beside which the rounding of the bias is small.
        step = sizes[-1]
        bias = call(like.new_zeros(1, width))[0]
        weight = (call(torch.diag(like.new_full((width,), step))) - bias).T / step
        affine = _explains(weight, bias, probes, outputs, roundings=4)
    if not outputs.isfinite().all():
        raise ValueError(f"{name} must be finite, but gives NaN or infinity")
    if not affine:
        raise ValueError(
            f"{name} must compute x @ weight.T + bias, but calling this {type(layer).__name__} "
            "does not, owing to its hooks or its forward; use CounterfactualGate.from_module"
        )
    return weight, bias


def _explains(
    weight: Tensor, bias: Tensor, inputs: Tensor, outputs: Tensor, roundings: int
) -> bool:
    """Whether the map gives the outputs, to so many roundings of the sum of its terms' sizes."""
    if weight.shape != (outputs.shape[1], inputs.shape[1]) or weight.dtype != inputs.dtype:
        return False
    sizes = linear(inputs.abs().float(), weight.abs().float(), bias.abs().float())
    # A sum in float32 rounds at each term, and a narrower type only once.
    eps = max(torch.finfo(outputs.dtype).eps, 4 * torch.finfo(torch.float32).eps)
    allowed = roundings * eps * (sizes + sizes.mean(1, keepdim=True))
    return bool(((linear(inputs, weight, bias) - outputs).abs() <= allowed).all())
