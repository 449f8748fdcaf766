"""The public depthwise convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import autocast_dtype, compute_dtype, dense, is_plain, is_traced
from convweld.ops.depthwise import checks, library, reference
from convweld.ops.depthwise.autograd import Depthwise, run_forward
from convweld.ops.depthwise.checks import Geometry, described
from convweld.ops.depthwise.passes import OP
from convweld.runtime import plans
from convweld.runtime.context import Call, state
from convweld.runtime.errors import InputError
from convweld.runtime.torch_compat import is_transformed, is_transformed_while_compiling

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def depthwise_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> Tensor:
    """`F.conv2d` with as many groups as `x` has channels.

    `x` is (batch, channels, height, width), with or without the batch, and `weight` is (channels × multiplier, 1,
    height, width). `padding` is an integer, one integer an axis, ((top, bottom), (left, right)), "valid", or "same",
    which gives ceil(size / stride) outputs an axis.
    """
    return _convolve(2, x, weight, bias, stride, padding, dilation)


def depthwise_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> Tensor:
    """`F.conv1d` with as many groups as `x` has channels.

    `x` is (batch, channels, length), with or without the batch, and `weight` is (channels × multiplier, 1, length).
    `padding` is an integer, ((before, after),), "valid", or "same", which gives ceil(length / stride) outputs.
    """
    return _convolve(1, x, weight, bias, stride, padding, dilation)


def depthwise_conv3d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> Tensor:
    """`F.conv3d` with as many groups as `x` has channels.

    `x` is (batch, channels, depth, height, width), with or without the batch, and `weight` is (channels × multiplier,
    1, depth, height, width). `padding` is an integer, one integer or (before, after) pair an axis, "valid", or "same",
    which gives ceil(size / stride) outputs an axis.
    """
    return _convolve(3, x, weight, bias, stride, padding, dilation)


def _convolve(axes: int, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    plain = is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))
    if not plain:
        for name, value in (("x", x), ("weight", weight), ("bias", x if bias is None else bias)):
            if not isinstance(value, Tensor):
                raise InputError(f"{name}: expected a tensor, got {type(value).__name__}")
    try:
        found = checks.geometry(axes, *arguments)
    except InputError as error:
        raise InputError(f"{error} {checks.shapes(x.shape, weight.shape)}") from None
    autocast = autocast_dtype(x.device.type)
    tensors = (described(x), described(weight), None if bias is None else described(bias))
    runnable = plain and x.is_floating_point() and x.numel() != 0

    if torch.compiler.is_compiling():
        checks.check(*tensors, found, autocast)
        if runnable and not is_transformed_while_compiling():
            return _traced(x.to(compute_dtype(x.dtype, autocast)), weight, bias, found)
        return _standard(x, weight, bias, found)
    context = state.context
    if not runnable or is_transformed():
        if not torch.jit.is_tracing():  # where sizes are tensors
            checks.check(*tensors, found, autocast)
        context.note(Call(OP, "forward", "reference", "native", "the call needs standard operators"))
        return _standard(x, weight, bias, found)

    passes = plans.cache.get(checks.plan_call, *tensors, found, autocast, None, context.backend)
    maps, filters = _as_planned(axes, x, weight)
    maps = dense(maps, passes.problem.dtype, passes.problem.memory_format)
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        y = Depthwise.apply(maps, filters, bias, passes)
    else:
        y = run_forward(passes, maps, passes.pack(filters), bias, context)
    return _like_input(axes, y, x)


def _as_planned(axes: int, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """With a batch, and with signals as images of one row."""
    x = x if x.dim() == axes + 2 else x.unsqueeze(0)
    return (x, weight) if axes > 1 else (x.unsqueeze(2), weight.unsqueeze(2))


def _like_input(axes: int, y: Tensor, x: Tensor) -> Tensor:
    y = y if axes > 1 else y.squeeze(2)
    return y if x.dim() == axes + 2 else y.squeeze(0)


def in_compiled_graph(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    """For a graph that Dynamo has captured, and that a compiler may trace again on tensors that hold no data."""
    axes = weight.dim() - 2
    if not (is_traced(x) and x.numel()):
        return _convolve(axes, x, weight, bias, *arguments)
    narrowed = x.to(compute_dtype(x.dtype, autocast_dtype(x.device.type)))
    return _traced(narrowed, weight, bias, checks.geometry(axes, *arguments))


def _standard(x: Tensor, weight: Tensor, bias: Tensor | None, found: Geometry) -> Tensor:
    padding = found.pairs(x.shape[-len(found.stride) :], weight.shape[2:])
    return reference.convolve(x, weight, bias, found.stride, padding, found.dilation)


def _traced(x: Tensor, weight: Tensor, bias: Tensor | None, found: Geometry) -> Tensor:
    axes = len(found.stride)
    maps, filters = _as_planned(axes, x, weight)
    channels_last = axes > 1 and (
        checks.suggests_channels_last(maps.shape, maps.stride())
        or checks.suggests_channels_last(filters.shape, filters.stride())
    )
    stride, pairs, dilation = found if axes > 1 else found.as_2d()
    padding = None if pairs is None else [amount for pair in pairs for amount in pair]
    y = library.depthwise(maps, filters, bias, [*stride], padding, [*dilation], channels_last, state.context.backend)
    return _like_input(axes, y, x)
