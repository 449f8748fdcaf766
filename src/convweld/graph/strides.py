"""Giving a map, or its gradient, the strides that stock would give it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import has_no_memory
from convweld.ops.layout.api import with_strides
from convweld.runtime.torch_compat import hint

Order = tuple[int, ...]  # a dense tensor's axes, from the outermost in


def channels_last_order(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def strides_in(order: Order, shape: Any) -> tuple[Any, ...]:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1) if type(shape[axis]) is int else shape[axis]
    return tuple(strides)


def order_of(tensor: Tensor) -> Order:
    """An axis of one element fits in several places, so the usual orders are tried first."""
    shape, strides, rank = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride())), tensor.dim()
    usual = (tuple(range(rank)), channels_last_order(rank))[: 1 + (rank > 2)]
    by_stride = tuple(sorted(range(rank), key=lambda axis: (-strides[axis], shape[axis] == 1)))
    return next((order for order in usual if strides_in(order, shape) == strides), by_stride)


def restride(tensor: Tensor, order: Order) -> Tensor:
    return with_strides(tensor, strides_in(order, tensor.shape))


def _restride_gradient(order: Order, gradient: Tensor | None) -> Tensor | None:
    return gradient if gradient is None or has_no_memory(gradient) else restride(gradient, order)


def with_gradient_order(tensor: Tensor, order: Order) -> Tensor:
    """An alias, through which the tensor's gradient arrives in this order."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(partial(_restride_gradient, order))
    return alias
