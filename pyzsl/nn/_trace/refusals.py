"""Refuses the modules that are no fixed function of one latent and one class."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import dumps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyzsl.nn._copied import tensors_of
from pyzsl.nn._trace.probes import Subject


def check_weights(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"generator must be a torch.nn.Module, not {type(module).__name__}; "
            "give any other callable to CounterfactualGate.from_generator"
        )
    for name, tensor in tensors_of(module).items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy and has no values yet; call or load generator first")
        if tensor.is_meta:
            raise ValueError(
                f"{name} is on the meta device and has no values; load generator first"
            )


def check_finite(module: nn.Module) -> None:
    for name, tensor in tensors_of(module).items():
        if tensor.layout != torch.strided or not tensor.is_floating_point():
            continue
        # A buffer may be a mask of -inf.
        faults = ~tensor.isfinite() if isinstance(tensor, nn.Parameter) else tensor.isnan()
        if faults.any():
            raise ValueError(f"{name} must be finite in float32, but holds NaN or infinity")


def _random_states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [[state.tolist() for state in states], random.getstate(), dumps(np.random.get_state())]


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Whatever a module draws, the user's random numbers go on as they would have."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    except Exception:
        # Only then, since other threads may be drawing. A module that draws is refused.
        random.setstate(python)
        np.random.set_state(numpy)
        raise


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors_of(module).items()}


def _attributes_of(module: nn.Module) -> dict[str, Tensor]:
    """The numbers and the tensors that it holds without having registered them."""
    return {
        f"{path}.{name}".lstrip("."): torch.tensor(float(value), dtype=torch.float64, device="cpu")
        if isinstance(value, (int, float))
        else value.clone()
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, (int, float, Tensor))
    }


def _changed(before: dict[str, Tensor], after: dict[str, Tensor], tolerance: float) -> list[str]:
    def same(old: Tensor, new: Tensor) -> bool:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        if old.layout != torch.strided or old.equal(new):
            return True
        return old.is_floating_point() and old.allclose(new, tolerance, 0, equal_nan=True)

    return [name for name, new in after.items() if name in before and not same(before[name], new)]


def _fault(subject: Subject, weights: dict[str, Tensor]) -> str | None:
    """What makes one call differ from the next. `weights` are from before the first."""
    module, device = subject.module, subject.outputs[0].device
    # A module may keep its last hidden layer, so both of its states follow the same inputs.
    subject.tried(subject.probes[-1])
    attributes, states = _attributes_of(module), _random_states(device)
    repeats = subject.repeats(subject.outputs)
    if _random_states(device) != states:
        return "generator draws random numbers in forward; pass all noise in through z"
    changed = _changed(weights, tensors_of(module), 0)
    # A GPU need not round that layer alike twice.
    changed += _changed(attributes, _attributes_of(module), 0 if device.type == "cpu" else 2**-8)
    if changed:
        return (
            f"generator changes its own state ({changed[0]}) when it is called; if it only sets "
            "itself up in its first call, call it once first, and otherwise remove the update"
        )
    if not repeats:
        return (
            "generator gives different outputs for the same inputs, owing to state or randomness "
            "of its own; forward must depend on z and a alone"
        )
    return None


def _training_error(module: nn.Module, layers: list[nn.Module]) -> ValueError:
    kinds = nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase, nn.RReLU  # noqa: SLF001
    culprits = [
        f", as in layer '{path}' ({type(layer).__name__})"
        for path, layer in module.named_modules()
        if layer in layers and isinstance(layer, kinds)
    ]
    return ValueError(
        f"generator is in training mode, which changes its outputs{''.join(culprits[:1])}; "
        "call generator.eval() first"
    )


def check_steady(subject: Subject, weights: dict[str, Tensor], training: list[nn.Module]) -> None:
    """The layers in `training` have been evaluating so far, and are put back in training mode."""
    if not any(output.isfinite().all(1).any() for output in subject.outputs[:2]):
        raise ValueError("generator gives NaN or infinity for example_z and these attributes")
    if fault := _fault(subject, weights):
        raise ValueError(fault)
    for layer in training:
        layer.training = True
    if training and _fault(subject, weights):
        raise _training_error(subject.module, training)


def check_rows(subject: Subject, any_size: bool) -> None:
    """`any_size` says that one graph serves every batch size, which then must not matter."""
    if subject.mixes_rows() or (any_size and subject.counts_rows()):
        raise ValueError(
            "generator mixes or counts the rows of its batch, as batch statistics or a softmax "
            "over dimension 0 do; each output must depend on its own z and a alone"
        )
