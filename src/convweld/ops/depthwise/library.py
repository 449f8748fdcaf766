"""The operators that stand for a depthwise convolution under torch.compile. They run the same plans as eager calls.

`x` arrives in the dtype of the computation. It has a batch, and two or three sides. `padding` is the amounts before and
after each axis in turn, or None for "same". `backend` is the override that was in force when the graph was traced,
since backward runs on another thread.
"""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.sizes import gradient_strides, output_sides
from convweld.ops.common.tensors import dense
from convweld.ops.depthwise.autograd import run_backward, run_forward
from convweld.ops.depthwise.checks import Geometry, described, plan_call
from convweld.ops.depthwise.passes import Passes
from convweld.ops.depthwise.problem import memory_format
from convweld.runtime import plans
from convweld.runtime.context import state


def _geometry(stride: list[int], padding: list[int] | None, dilation: list[int]) -> Geometry:
    pairs = tuple(zip(padding[::2], padding[1::2], strict=True)) if padding else None
    return Geometry(tuple(stride), pairs, tuple(dilation))


def _empty(like: Tensor, shape: Any, channels_last: bool) -> Tensor:
    layout = memory_format(len(shape) - 2, channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _passes(
    x: Tensor, weight: Tensor, bias: Tensor | None, found: Geometry, channels_last: bool, backend: str | None
) -> Passes:
    tensors = (described(x), described(weight), None if bias is None else described(bias))
    return plans.cache.get(plan_call, *tensors, found, x.dtype, channels_last, backend)


@torch.library.custom_op("convweld::depthwise", mutates_args=())
def depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int] | None,
    dilation: list[int],
    channels_last: bool,
    backend: str | None,
) -> Tensor:
    passes = _passes(x, weight, bias, _geometry(stride, padding, dilation), channels_last, backend)
    with torch.autocast(x.device.type, enabled=False):
        x = dense(x, x.dtype, passes.problem.memory_format)
        return run_forward(passes, x, passes.pack(weight), bias, state.context)


@depthwise.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    found, taps = _geometry(*arguments[:3]), weight.shape[2:]
    sides = output_sides(x.shape[2:], taps, found.stride, found.pairs(x.shape[2:], taps), found.dilation)
    return _empty(x, (x.shape[0], weight.shape[0], *sides), arguments[3])


@torch.library.custom_op("convweld::depthwise_backward", mutates_args=())
def depthwise_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int] | None,
    dilation: list[int],
    channels_last: bool,
    backend: str | None,
    needed: list[bool],
) -> list[Tensor]:
    """The needed ones among the gradients of input, weight and bias."""
    passes = _passes(x, weight, bias, _geometry(stride, padding, dilation), channels_last, backend)
    saved = dense(x, x.dtype, passes.problem.memory_format) if needed[1] else None
    found = run_backward(passes, saved, passes.pack(weight) if needed[0] else None, dy, needed, state.context)
    return [gradient for gradient in found if gradient is not None]


@depthwise_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> list[Tensor]:
    dx = _empty(x, x.shape, arguments[3])
    dw = weight.new_empty_strided(weight.shape, gradient_strides(weight.shape, weight.stride()))
    db = None if bias is None else bias.new_empty(bias.shape)
    return [
        gradient for gradient, needed in zip((dx, dw, db), arguments[5], strict=True) if needed and gradient is not None
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.arguments = inputs[3:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needed = list(ctx.needs_input_grad[:3])
    found = iter(depthwise_backward(dy, *ctx.saved_tensors, *ctx.arguments, needed))
    return *(next(found) if wanted else None for wanted in needed), *(None for _ in ctx.arguments)


depthwise.register_autograd(_backward, setup_context=_keep)
