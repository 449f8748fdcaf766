"""Convolution, batch norm, add and activation as one module."""

from typing import Any

import torch
from torch import Tensor, nn

from convweld.nn._layers import has_global_hooks, is_watched, pair, read_layer
from convweld.ops.batch_norm.problem import ACTIVATIONS, Activation
from convweld.ops.batch_norm.reference import activate
from convweld.ops.common.sizes import output_sides
from convweld.ops.unit.api import run_chain
from convweld.ops.unit.chain import Layer, Pattern
from convweld.runtime.errors import InputError


def _check_positive(name: str, value: Any, *, pairs: bool = False) -> None:
    values = value if pairs and isinstance(value, tuple | list) and len(value) == 2 else (value,)
    if not all(isinstance(each, int) and not isinstance(each, bool) and each > 0 for each in values):
        raise InputError(f"{name}: expected a positive int{' or two' if pairs else ''}, got {value!r}")


def _is_fusable(conv: Any, norm: Any) -> bool:
    plain = (
        type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm)
    )
    return plain and not (is_watched(conv) or is_watched(norm))


def _output_shape(layer: Layer, shape: torch.Size) -> tuple[int, ...]:
    assert layer.weight is not None and layer.window is not None
    window, taps = layer.window, layer.weight.shape[2:]
    sides = output_sides(shape[2:], taps, window.stride, window.sides(shape[2:], taps), window.dilation)
    return shape[0], layer.weight.shape[0], *sides


class ResNetUnit(nn.Module):
    """`act(bn(conv(x)))`; with `fuse_add`, `act(… + z)`; with `has_shortcut`, `act(… + shortcut_bn(shortcut_conv(z)))`.

    The children are plain torch modules. Padding is (kernel_size − 1) // 2 and there is no bias. `act` is "relu",
    "relu6", "silu", "hardswish", "gelu", "gelu_tanh", "leaky_relu" (slope 0.01) or None. The shortcut is a 1×1
    convolution from `shortcut_channels` (by default `in_channels`). The output has x's layout; channels-last is the
    fast one.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        *,
        act: str | None = "relu",
        fuse_add: bool = False,
        has_shortcut: bool = False,
        shortcut_channels: int | None = None,
        shortcut_stride: int | tuple[int, int] = 1,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        if not has_shortcut and (shortcut_channels is not None or shortcut_stride != 1):
            raise InputError("shortcut_channels, shortcut_stride: expected has_shortcut=True with these")
        shortcut_channels = in_channels if shortcut_channels is None else shortcut_channels
        _check_positive("in_channels", in_channels)
        _check_positive("out_channels", out_channels)
        _check_positive("shortcut_channels", shortcut_channels)
        _check_positive("kernel_size", kernel_size, pairs=True)
        _check_positive("stride", stride, pairs=True)
        _check_positive("shortcut_stride", shortcut_stride, pairs=True)
        if act is not None and act not in ACTIVATIONS:
            raise InputError(f"act: expected one of {', '.join(ACTIVATIONS)} or None, got {act!r}")
        if momentum is not None and not (isinstance(momentum, int | float) and 0 <= momentum <= 1):
            raise InputError(f"momentum: expected None or a number from 0 to 1, got {momentum!r}")
        if not (isinstance(eps, int | float) and eps > 0):
            raise InputError(f"eps: expected a positive number, got {eps!r}")
        self.act, self.fuse_add, self.has_shortcut = act, fuse_add, has_shortcut
        height, width = pair(kernel_size)
        padding = ((height - 1) // 2, (width - 1) // 2)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self.bn = nn.BatchNorm2d(out_channels, eps, momentum)
        self.shortcut_conv: Any = None
        self.shortcut_bn: Any = None
        if has_shortcut:
            self.shortcut_conv = nn.Conv2d(shortcut_channels, out_channels, 1, shortcut_stride, bias=False)
            self.shortcut_bn = nn.BatchNorm2d(out_channels, eps, momentum)

    def extra_repr(self) -> str:
        return f"act={self.act!r}, fuse_add={self.fuse_add}, has_shortcut={self.has_shortcut}"

    def _activation(self) -> Activation:
        return Activation(self.act or "none", 0.01 if self.act == "leaky_relu" else 0.0)

    def _check_presence(self, z: Tensor | None) -> None:
        if z is None and (self.fuse_add or self.has_shortcut):
            raise InputError("z: expected a tensor, since this unit has fuse_add or has_shortcut")
        if z is not None and not (self.fuse_add or self.has_shortcut):
            raise InputError("z: expected None, since this unit has neither fuse_add nor has_shortcut")

    def _by_children(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """The same result by calling each child: for hooked or swapped children, and for torch.fx."""
        self._check_presence(z)
        out = self.bn(self.conv(x))
        if z is not None:
            out = out + (self.shortcut_bn(self.shortcut_conv(z)) if self.has_shortcut else z)
        return activate(out, self._activation())

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        children = [(self.conv, self.bn), (self.shortcut_conv, self.shortcut_bn)][: 1 + self.has_shortcut]
        if has_global_hooks() or not all(_is_fusable(*pair) for pair in children) or isinstance(x, torch.fx.Proxy):
            return self._by_children(x, z)
        self._check_presence(z)
        for name, given in (("x", x), ("z", x if z is None else z)):
            if not isinstance(given, Tensor):
                raise InputError(f"{name}: expected a tensor, got {type(given).__name__}")
            if given.dim() != 4 or not given.is_floating_point():
                got = f"shape {tuple(given.shape)} in {given.dtype}"
                raise InputError(f"{name}: expected a 4D floating-point tensor (N, C, H, W), got {got}")
        layers = [read_layer(*pair) for pair in children]
        if z is None:
            return run_chain(Pattern((self._activation(),)), layers, x)
        expected, got_shape = _output_shape(layers[0], x.shape), tuple(z.shape)
        if self.has_shortcut:
            got_shape = _output_shape(layers[1], z.shape)
        if got_shape != expected:
            raise InputError(f"z: expected it to give the output's shape {expected}, got {got_shape}")
        return run_chain(Pattern((Activation(),), self.has_shortcut, self._activation()), layers, x, z)
