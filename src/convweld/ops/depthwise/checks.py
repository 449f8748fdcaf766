"""Argument checks, and the step from a call's tensors to its planned passes."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.ops.common.sizes import gradient_strides, output_sides, same_padding
from convweld.ops.common.tensors import compute_dtype
from convweld.ops.depthwise import passes
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime.device import describe
from convweld.runtime.errors import InputError


class Geometry(NamedTuple):
    """One entry an axis. The padding is a (before, after) pair an axis, or None for "same"."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...] | None
    dilation: tuple[int, ...]

    def pairs(self, sides: Any, taps: Any) -> tuple[tuple[int, int], ...]:
        if self.padding is not None:
            return self.padding
        axes = range(len(self.stride))
        return tuple([same_padding(sides[axis], taps[axis], self.stride[axis], self.dilation[axis]) for axis in axes])

    def as_2d(self) -> "Geometry":
        padding = None if self.padding is None else ((0, 0), *self.padding)
        return Geometry((1, *self.stride), padding, (1, *self.dilation))


def _integer(name: str, value: Any, least: int, given: Any) -> int:
    if not isinstance(value, (int, torch.SymInt)) and hasattr(value, "__index__"):
        value = operator.index(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least:
        raise InputError(f"{name}: expected integers of at least {least}, got {given!r}")
    return value  # type: ignore[return-value]


def _each_axis(name: str, given: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if len(values) not in (1, axes):
        raise InputError(f"{name}: expected one value, or one for each of {axes} axes, got {given!r}")
    return values * (axes // len(values))


def _pair(amount: Any, given: Any) -> tuple[int, int]:
    pair = amount if isinstance(amount, (tuple, list)) else (amount, amount)
    if len(pair) != 2:
        raise InputError(f"padding: expected an integer or a (before, after) pair for each axis, got {given!r}")
    return _integer("padding", pair[0], 0, given), _integer("padding", pair[1], 0, given)


def geometry(axes: int, stride: Any, padding: Any, dilation: Any) -> Geometry:
    strides = tuple([_integer("stride", value, 1, stride) for value in _each_axis("stride", stride, axes)])
    dilations = tuple([_integer("dilation", value, 1, dilation) for value in _each_axis("dilation", dilation, axes)])
    if not isinstance(padding, str):
        pairs = tuple([_pair(amount, padding) for amount in _each_axis("padding", padding, axes)])
        return Geometry(strides, pairs, dilations)
    if padding not in ("same", "valid"):
        raise InputError(f'padding: expected "same", "valid" or integers, got {padding!r}')
    return Geometry(strides, None if padding == "same" else ((0, 0),) * axes, dilations)


Described = tuple[Any, Any, torch.dtype, torch.device]  # a tensor's shape, strides, dtype and device


def described(tensor: Tensor) -> Described:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def shapes(x: Any, weight: Any) -> str:
    return f"(input {tuple(x)}, weight {tuple(weight)})"


def check(
    x: Described, weight: Described, bias: Described | None, found: Geometry, autocast: torch.dtype | None
) -> None:
    """Raise unless the call is a depthwise convolution with something to compute. Sizes may be symbolic."""
    if fault := _shape_fault(x[0], weight[0], None if bias is None else bias[0], found):
        raise InputError(f"{fault} {shapes(x[0], weight[0])}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor[3] != x[3]:
            raise InputError(f"{name}: expected it on the input's device, {x[3]}, got {tensor[3]}")
        if tensor is not None and compute_dtype(tensor[2], autocast) != compute_dtype(x[2], autocast):
            raise InputError(f"{name}: expected the input's dtype, {x[2]}, got {tensor[2]}")


def _shape_fault(x: Any, weight: Any, bias: Any, found: Geometry) -> str:
    axes = len(found.stride)
    names = ("length", "height, width", "depth, height, width")[axes - 1]
    if len(x) not in (axes + 1, axes + 2):
        return f"x: expected the shape (batch, channels, {names}), with or without the batch"
    channels, sides = x[-1 - axes], x[-axes:]
    if channels == 0 or (_is_empty(sides) and (len(x) == axes + 1 or x[0] != 0)):
        return "x: expected only the batch to be empty"
    if len(weight) != axes + 2 or weight[1] != 1 or _is_empty(weight) or weight[0] % channels != 0:
        return f"weight: expected the shape (a multiple of {channels}, 1, {names})"
    if bias is not None and (len(bias) != 1 or bias[0] != weight[0]):
        return f"bias: expected the shape ({weight[0]},), got {tuple(bias)}"
    padding = found.pairs(sides, weight[2:])
    if _is_empty(output_sides(sides, weight[2:], found.stride, padding, found.dilation)):
        return f"weight: at dilation {found.dilation} it outgrows the input padded by {padding}, so the output is empty"
    return ""


def _is_empty(shape: Any) -> bool:
    return any([size < 1 for size in shape])


def suggests_channels_last(shape: Any, strides: Any) -> bool:
    """PyTorch's reading of 4-D or 5-D strides. A convolution is channels-last if its input or its weight is."""
    extent = strides[1] * shape[1]
    for axis in (*range(len(shape) - 1, 1, -1), 0):
        if strides[1] == 0 or strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True


def plan_call(
    x: Described,
    weight: Described,
    bias: Described | None,
    found: Geometry,
    autocast: torch.dtype | None,
    channels_last: bool | None,
    requested_backend: str | None,
) -> passes.Passes:
    """Check a call with a batch that is not empty, and plan it. `channels_last` None asks for PyTorch's rule."""
    check(x, weight, bias, found, autocast)
    (shape, strides, dtype, device), (weight_shape, weight_strides, weight_dtype, _) = x, weight
    if len(shape) == len(weight_shape) - 1:
        shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
    if len(shape) == 3:  # PyTorch makes signals contiguous
        shape, weight_shape = (*shape[:2], 1, shape[2]), (*weight_shape[:2], 1, weight_shape[2])
        weight_strides = (*weight_strides[:2], weight_strides[2] * weight_shape[3], weight_strides[2])
        found, channels_last = found.as_2d(), False
    elif channels_last is None:
        channels_last = suggests_channels_last(shape, strides) or suggests_channels_last(weight_shape, weight_strides)
    problem = DepthwiseProblem(
        device=describe(device),
        dtype=compute_dtype(dtype, autocast),
        layout="channels_last" if channels_last else "nchw",
        input=tuple(shape),
        weight=tuple(weight_shape),
        stride=found.stride,
        padding=found.pairs(shape[2:], weight_shape[2:]),
        dilation=found.dilation,
        weight_dtype=weight_dtype,
        weight_strides=gradient_strides(weight_shape, weight_strides),
        bias_dtype=None if bias is None else bias[2],
    )
    return passes.plan(problem, requested_backend, strict=True)
