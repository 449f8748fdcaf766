"""Modules that run on our kernels with no norm after them."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from convweld.fusion.classes import stock_type
from convweld.fusion.kinds import is_depthwise, kind_of
from convweld.fusion.scope import scope
from convweld.ops.depthwise.api import depthwise_conv1d, depthwise_conv2d
from convweld.ops.softmax.api import log_softmax, softmax

Runner = Callable[[Any, Tensor], Tensor]


def _observed(module: nn.Module, function: Callable[..., Tensor], *args: Any) -> Tensor:
    if scope.observer:
        with scope.observer.running((module,)):
            return function(*args)
    return function(*args)


def run_depthwise(conv: Any, x: Tensor) -> Tensor:
    padding = conv.padding
    if conv.padding_mode != "zeros":
        x, padding = F.pad(x, conv._reversed_padding_repeated_twice, mode=conv.padding_mode), 0
    function = depthwise_conv2d if isinstance(conv, nn.Conv2d) else depthwise_conv1d
    return _observed(conv, function, x, conv.weight, conv.bias, conv.stride, padding, conv.dilation)


def run_depthwise_same(conv: Any, x: Tensor) -> Tensor:
    return _observed(conv, depthwise_conv2d, x, conv.weight, conv.bias, conv.stride, "same", conv.dilation)


def run_softmax(module: Any, x: Tensor) -> Tensor:
    return _observed(module, log_softmax if isinstance(module, nn.LogSoftmax) else softmax, x, module.dim)


def run_softmax2d(module: nn.Module, x: Tensor) -> Tensor:
    return _observed(module, softmax, x, -3) if x.dim() in (3, 4) else run_stock(module, x)


def run_stock(module: Any, x: Tensor) -> Tensor:
    return stock_type(module).forward(module, x)  # type: ignore[attr-defined]


def runner(module: nn.Module, read: Any) -> Runner:
    """What stands in for a known module's forward, given `read` for its settings."""
    kind = kind_of(module)
    if kind in ("conv", "conv1d", "conv_same") and is_depthwise(read):
        return run_depthwise_same if kind == "conv_same" else run_depthwise
    if isinstance(module, nn.Softmax2d):
        return run_softmax2d
    # Without an axis PyTorch guesses one, and warns.
    return run_softmax if kind == "softmax" and read.dim is not None else run_stock
