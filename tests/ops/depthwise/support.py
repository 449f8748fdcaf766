"""One comparison with stock PyTorch, shared by the depthwise tests."""

import math

import torch
from torch.nn import functional

from convweld.ops.conv.problem import ConvProblem
from convweld.ops.depthwise.api import depthwise_conv1d, depthwise_conv2d, depthwise_conv3d
from convweld.runtime import context
from convweld.runtime.device import describe
from tests.support.checks import DEVICE, assert_conforms, ran
from tests.support.passes import plan_passes

LAYOUTS = {"channels_last": torch.channels_last, "nchw": torch.contiguous_format}
LAYOUTS_3D = {"channels_last": torch.channels_last_3d, "nchw": torch.contiguous_format}


def each_axis(value, axes):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes


def stock(x, weight, bias=None, stride=1, padding=0, dilation=1):
    """F.conv1d, F.conv2d or F.conv3d, with the padding worked out here and applied beforehand."""
    axes = weight.dim() - 2
    amounts = []
    for side, taps, step, amount, gap in zip(
        x.shape[-axes:],
        weight.shape[2:],
        *(each_axis(value, axes) for value in (stride, padding, dilation)),
        strict=True,
    ):
        if amount == "same":
            total = max((math.ceil(side / step) - 1) * step + (taps - 1) * gap + 1 - side, 0)
            amount = (total // 2, total - total // 2)
        amounts[:0] = each_axis(0 if amount == "valid" else amount, 2)
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[axes - 1]
    return convolve(functional.pad(x, amounts), weight, bias, stride, 0, dilation, x.shape[-1 - axes])


def ours(x, weight, *arguments, **keywords):
    return (depthwise_conv1d, depthwise_conv2d, depthwise_conv3d)[weight.dim() - 3](x, weight, *arguments, **keywords)


def operands(shape, taps, dtype=torch.float32, layout="nchw", multiplier=1, bias=True):
    """Input, weight and bias, off centre and not of unit scale."""
    filters = shape[-1 - len(taps)] * multiplier
    x = (torch.randn(shape, device=DEVICE) * 2 + 0.5).to(dtype)
    weight = (torch.randn(filters, 1, *taps, device=DEVICE) * 0.5 + 0.1).to(dtype)
    if len(shape) == 4:
        x = x.contiguous(memory_format=LAYOUTS[layout])
    if len(shape) == 5:
        x = x.contiguous(memory_format=LAYOUTS_3D[layout])
    return x, weight, torch.randn(filters, device=DEVICE).to(dtype) if bias else None


def evaluate(function, tensors, dy, **geometry):
    """The output, and the gradient of each tensor."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves, **geometry)
    return [y, *torch.autograd.grad(y, [leaf for leaf in leaves if leaf is not None], dy.to(y.dtype))]


def compare(tensors, backend="triton", kernel=None, function=ours, **geometry):
    """Check the output and every gradient, and that the back end and its kernel computed them."""
    with torch.no_grad():
        dy = torch.randn_like(stock(*tensors, **geometry)) + 0.25
    with context.backend(backend), context.record() as calls:
        found = evaluate(function, tensors, dy, **geometry)
    usual = evaluate(stock, tensors, dy, **geometry)
    exact = evaluate(stock, [None if tensor is None else tensor.double() for tensor in tensors], dy, **geometry)
    for name, *results in zip(("y", "dx", "dw", "db"), found, usual, exact, strict=False):
        assert_conforms(*results, name, dtype=dy.dtype)
    assert {call.backend for call in calls} == {backend}
    assert [call.direction for call in calls[:3]] == ["forward", "backward", "backward"]
    if kernel is not None:
        assert ran(calls[:3], "depthwise") == {(backend, kernel)}
    return found


def unit_passes(x, weight, backend=None, **fields):
    """The passes that a unit would get for these tensors."""
    described = (tuple(x.shape), tuple(weight.shape), weight.dtype, weight.stride())
    return plan_passes(ConvProblem(describe(x.device), x.dtype, *described, groups=x.shape[1], **fields), backend)


def merged(moments):
    """Each channel's count, mean and biased variance, from [parts, 3, channels] moments."""
    counts, means, m2 = moments.double().unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    return count, mean, (m2 + counts * (means - mean) ** 2).sum(0) / count
