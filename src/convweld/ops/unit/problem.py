"""A chain's hashable description, and the checks that turn it into one problem a convolution and a norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import NormProblem, Tail
from convweld.ops.common.sizes import gradient_strides
from convweld.ops.common.tensors import compute_dtype
from convweld.ops.conv.problem import ConvProblem
from convweld.ops.gate.problem import Gate, GateProblem
from convweld.ops.unit.chain import Layer, Pattern, Window
from convweld.runtime.device import Device
from convweld.runtime.errors import InputError

_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


class Facts(NamedTuple):
    """What planning may know of a tensor."""

    shape: Any
    dtype: torch.dtype
    device: torch.device
    strides: Any
    kind: type


class LayerFacts(NamedTuple):
    weight: Facts | None
    bias: Facts | None
    window: Window | None
    norm: tuple[Facts | None, ...]  # weight, bias, running mean and variance, counter
    batch_statistics: bool
    cumulative: bool
    promotes: bool
    shared: bool  # between ranks
    rates: tuple[float | None, float] | None  # momentum and eps, which a replayed pass keeps
    gate: Any  # a Gate with facts for tensors, or None


class ChainProblem(NamedTuple):
    pattern: Pattern
    layers: tuple[LayerFacts, ...]
    x: Facts
    z: Facts | None
    z_is_x: bool
    sample_scale: Facts | None
    autocast: torch.dtype | None
    tf32: bool
    differentiable: bool
    masks_input: bool = False  # the chain that made x would like x's gradient with its mask applied


def facts(tensor: Tensor | None) -> Any:
    return None if tensor is None else Facts(tensor.shape, tensor.dtype, tensor.device, tensor.stride(), type(tensor))


def layer_facts(layers: Sequence[Layer]) -> tuple[LayerFacts, ...]:
    found = []
    for weight, bias, window, norm, gate in layers:
        cumulative = norm.momentum is None and norm.counter is not None
        settings = (norm.batch_statistics, cumulative, norm.promotes, norm.group is not None, (norm.momentum, norm.eps))
        gate = gate and Gate._make((*map(facts, gate[:4]), *gate[4:]))
        found.append(LayerFacts(facts(weight), facts(bias), window, tuple(map(facts, norm[:5])), *settings, gate))
    return tuple(found)


class Step(NamedTuple):
    conv: ConvProblem | None
    norm: NormProblem
    folded: bool = False  # the convolution's output is never stored
    gate: GateProblem | None = None
    joined: bool = False  # one kernel makes both of the convolution's gradients
    masked_by_next: bool = False  # the next layer hands back a gradient that has gone through this one's activation
    remakes_input: bool = False  # backward makes the input again, from the y of the layer before


class _Map(NamedTuple):
    name: str
    shape: Any
    dtype: torch.dtype


def _check_conv(problem: ChainProblem, device: Device, layer: LayerFacts, source: _Map) -> ConvProblem:
    assert layer.weight and layer.window
    weight, window, shape = layer.weight, layer.window, tuple(source.shape)
    if len(weight.shape) != 4 or shape[1] != weight.shape[1] * window.groups:
        expected = f"{weight.shape[1] * window.groups} channels for a weight of shape {tuple(weight.shape)}"
        raise InputError(f"{source.name}: expected {expected}, got shape {shape}")
    dtype = compute_dtype(weight.dtype, problem.autocast)
    if compute_dtype(source.dtype, problem.autocast) != dtype:
        raise InputError(f"{source.name}: expected dtype {weight.dtype}, as the weight has, got {source.dtype}")
    if layer.bias and (
        layer.bias.shape != weight.shape[:1] or compute_dtype(layer.bias.dtype, problem.autocast) != dtype
    ):
        got = f"{tuple(layer.bias.shape)} in {layer.bias.dtype}"
        raise InputError(f"convolution bias: expected shape ({weight.shape[0]},) in {weight.dtype}, got {got}")
    padding = window.sides(shape[2:], weight.shape[2:])
    if min(*window.stride, *window.dilation) < 1 or min(*padding[0], *padding[1]) < 0:
        raise InputError(f"convolution: expected a positive stride and dilation and no negative padding, got {window}")
    strides = gradient_strides(weight.shape, weight.strides)
    conv = ConvProblem(
        device, dtype, shape, tuple(weight.shape), weight.dtype, strides, window.stride, padding, window.dilation,
        window.groups, tf32=problem.tf32 and dtype == torch.float32, moments=layer.batch_statistics,
    )  # fmt: skip
    if any(side < 1 for side in (*conv.output[2:], *shape[2:])):
        raise InputError(f"{source.name}: shape {shape} is too small for a {conv.weight[2]}×{conv.weight[3]} kernel")
    return conv


def _check_norm(layer: LayerFacts, y: _Map) -> None:
    for name, vector in zip(_NORM_TENSORS, layer.norm, strict=False):
        if vector and vector.shape != (y.shape[1],):
            raise InputError(
                f"{y.name}: the norm's {name} has shape {tuple(vector.shape)}, but it is given {y.shape[1]} channels"
            )
        if vector and not layer.promotes and vector.dtype not in (y.dtype, torch.promote_types(y.dtype, torch.float32)):
            raise InputError(f"{y.name}: expected dtype {vector.dtype}, as the norm's {name} has, got {y.dtype}")
    if layer.batch_statistics and not layer.shared and y.shape[0] * y.shape[2] * y.shape[3] == 1:
        raise InputError(
            f"{y.name}: Expected more than 1 value per channel when training, got input size {tuple(y.shape)}"
        )
    if not layer.batch_statistics and not all(layer.norm[2:4]):
        raise InputError("norm: expected both running_mean and running_var in evaluation mode")


def _check_layer(problem: ChainProblem, device: Device, layer: LayerFacts, source: _Map, tail: Tail) -> Step:
    if len(source.shape) != 4:
        raise InputError(f"{source.name}: expected 4D input (N, C, H, W), got {len(source.shape)}D input")
    if not source.dtype.is_floating_point:
        raise InputError(f"{source.name}: expected a floating-point dtype, got {source.dtype}")
    for tensor in (layer.weight, layer.bias, *layer.norm[:4]):
        if tensor and tensor.device != problem.x.device:
            raise InputError(f"x: expected a tensor on {tensor.device}, as the weights are, got {problem.x.device}")
    conv = _check_conv(problem, device, layer, source) if layer.weight else None
    y = _Map(source.name, conv.output, conv.dtype) if conv else source
    _check_norm(layer, y)
    out_dtype = torch.promote_types(y.dtype, layer.norm[0].dtype) if layer.promotes and layer.norm[0] else y.dtype
    norm = NormProblem(device, y.dtype, tuple(y.shape), out_dtype, tail, layer.cumulative, problem.differentiable)
    if tail.pool and any(side < 1 for side in norm.output[2:]):
        raise InputError(f"{source.name}: a map of shape {norm.shape} is too small for a pool of size {tail.pool.size}")
    return Step(conv, norm)


def check(problem: ChainProblem, device: Device) -> list[Step]:
    """Each layer's problems, as if nothing were added to the last. Raises InputError for what stock would refuse."""
    pattern, z = problem.pattern, problem.z
    steps: list[Step] = []
    source = _Map("x", problem.x.shape, problem.x.dtype)
    for index, act in enumerate(pattern.acts):
        tail = Tail(act, pool=pattern.pool if index == len(pattern.acts) - 1 else None)
        steps.append(_check_layer(problem, device, problem.layers[index], source, tail))
        source = _Map(f"x, after {index + 1} of its layers", steps[-1].norm.output, steps[-1].norm.out_dtype)
    if z is None:
        return steps
    if z.device != problem.x.device and z.shape != ():
        raise InputError(f"z: expected a tensor on {problem.x.device}, as x is, got {z.device}")
    added = z.shape
    if pattern.shortcut:
        steps.append(_check_layer(problem, device, problem.layers[-1], _Map("z", z.shape, z.dtype), Tail()))
        added = steps[-1].norm.shape
    pairs = list(zip(reversed(source.shape), reversed(added), strict=False))
    if any(ours != theirs and theirs != 1 and (ours != 1 or pattern.adds_in_place) for ours, theirs in pairs):
        raise InputError(f"z: expected it to give the output's shape {source.shape}, got {tuple(added)}")
    return steps
