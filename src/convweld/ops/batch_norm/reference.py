"""Batch norm and the activations in plain PyTorch, differentiated by autograd: the specification."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.ops.batch_norm.problem import Activation, Norm
from convweld.ops.batch_norm.ranks import SharedNorm

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
}


def activate(value: Tensor, act: Activation) -> Tensor:
    if act.name == "leaky_relu":
        return F.leaky_relu(value, act.slope)
    if act.name == "gelu_tanh":
        return F.gelu(value, approximate="tanh")
    return value if act.name == "none" else _FUNCTIONS[act.name](value)


def batch_norm(y: Tensor, norm: Norm) -> Tensor:
    momentum = norm.momentum or 0.0
    if norm.counter is not None:
        norm.counter.add_(1)
        if norm.momentum is None:
            momentum = 1.0 / float(norm.counter)
    if norm.group is not None:
        return SharedNorm.apply(y, norm.weight, norm.bias, norm, momentum)
    weight, bias, mean, variance = norm[:4]
    if norm.promotes:
        assert weight is not None and bias is not None and mean is not None and variance is not None
        scale = weight * (variance + norm.eps).rsqrt()
        return y * scale[:, None, None] + (bias - mean * scale)[:, None, None]
    return F.batch_norm(y, mean, variance, weight, bias, norm.batch_statistics, momentum, norm.eps)


def through_mask(gradient: Tensor, mask: Tensor, act: Activation) -> Tensor:
    """A gradient taken back through a piecewise-linear activation, by the bit mask that the kernels keep."""
    batch, channels, height, width = gradient.shape
    bits = mask[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    flat = bits.reshape(batch, height, width, -1)[..., :channels].permute(0, 3, 1, 2).bool()
    return torch.where(flat, gradient * act.slope if act.slope else 0.0, gradient)
