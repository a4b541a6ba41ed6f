"""Reads a user's module into the fastest plan that gives the module's own outputs."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from threading import RLock

import torch
from torch import Tensor, nn

from pyzsl.nn._copied import copy_of
from pyzsl.nn._plan import Plan
from pyzsl.nn._trace import refusals
from pyzsl.nn._trace.export import UnexportableError, graph_of
from pyzsl.nn._trace.fusion import UnfusableError, fused, tiled
from pyzsl.nn._trace.graph import Graph
from pyzsl.nn._trace.probes import Check, OutputError, Probe, Subject, probes_of
from pyzsl.nn._trace.reader import UnreadableError

# torch.export keeps its state in globals.
_ONE_AT_A_TIME = RLock()


def trace(module: nn.Module, example_z: Tensor, attributes: Tensor) -> Plan:
    """The plan of `module(z, a)`, on the device of `attributes`. It shares nothing with either."""
    refusals.check_weights(module)
    _check_examples(example_z, attributes)
    device = attributes.device
    with (
        _ONE_AT_A_TIME,
        warnings.catch_warnings(action="ignore"),
        refusals.own_randomness(device),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        module = _unwrapped(module)
        subject = _subject_of(module, probes_of(example_z.detach(), attributes.detach()))
        try:
            return _from_graph(subject)
        except UnreadableError as error:
            reason = str(error)
        body = subject.as_body(_copy(module, device, subject.dtype))
        if body is None:
            raise ValueError("generator must take any number of rows, but fails on one and on two")
        if body.most_rows == 1:
            reason += "; it gets one pair at a time, since its rows can affect each other"
        return _shaped(Plan("module", body=body, reason=reason), subject.probes[0])


def _check_examples(example_z: Tensor, attributes: Tensor) -> None:
    for name, given in ("example_z", example_z), ("attributes", attributes):
        if not isinstance(given, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(given).__name__}")
        if given.layout != torch.strided or given.is_complex() or given.is_meta:
            raise TypeError(f"{name} must be a dense tensor that holds real numbers")
        if given.dim() == 0 or 0 in given.shape[1:]:
            raise ValueError(
                f"{name} must have rows of at least one number, not {list(given.shape)}"
            )
    if not example_z.is_floating_point():
        raise TypeError(f"example_z must be floating-point, not {example_z.dtype}")
    if len(example_z) == 0 or not example_z.float().isfinite().all():
        raise ValueError("example_z must hold at least one latent, and be finite in float32")


def _unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers that only change where or how fast a module runs."""
    while not (module._forward_hooks or module._forward_pre_hooks):  # noqa: SLF001
        if type(module) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
            module = module.get_submodule("module")
        elif (
            type(module).__name__ == "OptimizedModule"
        ):  # of torch.compile, which is slow to import
            module = module.get_submodule("_orig_mod")
        else:
            break
    return module


def _copy(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    try:
        copied = copy_of(module, device, dtype if dtype == torch.float32 else None)
    except Exception as error:
        raise TypeError(
            f"generator cannot be copied ({error}); "
            "CounterfactualGate.from_generator calls it without a copy"
        ) from error
    for layer in copied.modules():
        # Such a table shortens each row in place when that row is first read.
        if type(layer) is nn.Embedding and layer.max_norm is not None:
            rows = torch.arange(len(layer.weight), device=device)
            torch.embedding_renorm_(layer.weight, rows, layer.max_norm, layer.norm_type)
            layer.max_norm = None
    return copied


def _taking(module: nn.Module, probes: list[Probe], dtype: torch.dtype) -> Subject:
    """Integer attributes become floats if those serve as well, since later classes may be any."""
    if probes[0].attributes.is_floating_point():
        return Subject(module, probes, dtype)
    floats = [Probe(z, attributes.float()) for z, attributes in probes]
    try:
        given = Subject(module, probes, dtype)
    except Exception as error:
        try:
            return Subject(module, floats, dtype)
        except OutputError:
            raise
        except Exception:
            raise error from None
    found = given.tried(floats[0])
    if found is None or not given.close(found, given.outputs[0]):
        return given
    converted = Subject(module, floats, dtype)
    return converted if converted.repeats(given.outputs) else given


def _subject_of(module: nn.Module, probes: list[Probe]) -> Subject:
    """A copy in float32, or in the module's own dtype if its forward insists on that."""
    own = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
    errors = []
    for dtype in dict.fromkeys([torch.float32, *own[:1]]):
        copied = _copy(module, probes[0].z.device, dtype)
        refusals.check_finite(copied)
        weights = refusals.weights_of(copied)
        # Not through `eval`, in which some layers rewrite their weights.
        training = [layer for layer in copied.modules() if layer.training]
        for layer in training:
            layer.training = False
        try:
            subject = _taking(copied, probes, dtype)
        except OutputError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        refusals.check_steady(subject, weights, training)
        return subject
    z, attributes = probes[0]
    raise ValueError(
        f"generator(z, a) fails for z of shape {list(z.shape)} and a of shape "
        f"{list(attributes.shape)} in {attributes.dtype}: {errors[0]}"
    ) from errors[0]


def _shaped(plan: Plan, probe: Probe) -> Plan:
    return replace(
        plan,
        latent_shape=tuple(probe.z.shape[1:]),
        attribute_shape=tuple(probe.attributes.shape[1:]),
        attribute_dtype=probe.attributes.dtype,
    )


def _candidates(graph: Graph) -> Iterator[Plan]:
    """From the fastest to the most general."""
    reason = "folding its layers would cost float32 precision"
    try:
        yield fused(graph, fold_branches=True)
        # Such as (year - 2000) / 10, which is exact as written.
        yield fused(graph, fold_branches=False)
    except UnfusableError as error:
        reason = str(error)
    yield tiled(graph, reason)


def _from_graph(subject: Subject) -> Plan:
    if subject.dtype != torch.float32:
        raise UnreadableError(f"forward runs only in {subject.dtype}")
    try:
        graph = graph_of(subject.module, *subject.probes[0])
    except UnexportableError:
        raise
    except UnreadableError:
        refusals.check_rows(subject, any_size=False)
        raise
    refusals.check_rows(subject, any_size=True)
    check = Check(subject, graph)
    for candidate in _candidates(graph):
        if check.passes(plan := _shaped(candidate, subject.probes[0])):
            return plan
    raise UnreadableError("forward does not always compute what torch.export records of it")
