"""Convolution, batch norm, add and activation as one module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from convweld.graph.nodes import Add
from convweld.nn import _markers
from convweld.nn._direct import Sketch
from convweld.nn._layers import is_watched, marked_norm, per_axis, read_window, spans_ranks
from convweld.ops.common.sizes import output_sides
from convweld.ops.conv.problem import Window
from convweld.ops.elementwise.activations import Activation, activate
from convweld.runtime.context import state
from convweld.runtime.errors import InputError
from convweld.runtime.torch_compat import has_global_hooks, is_transformed_while_compiling

_ACTIVATIONS = ("relu", "relu6", "silu", "hardswish", "gelu", "gelu_tanh", "leaky_relu")


def _check_positive(name: str, value: Any, *, pairs: bool = False) -> None:
    values = value if pairs and isinstance(value, tuple | list) and len(value) == 2 else (value,)
    if not all(isinstance(each, int) and not isinstance(each, bool) and each > 0 for each in values):
        raise InputError(f"{name}: expected a positive int{' or two' if pairs else ''}, got {value!r}")


def _is_fusable(conv: Any, norm: Any) -> bool:
    plain = (
        type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm)
    )
    return plain and not (is_watched(conv) or is_watched(norm))


def _output_shape(conv: Any, shape: torch.Size) -> tuple[int, ...]:
    window, (filters, _, *taps) = Window(*read_window(conv)), conv.weight.shape
    return (
        shape[0],
        filters,
        *output_sides(shape[2:], taps, window.stride, window.sides(shape[2:], taps), window.dilation),
    )


def _called(conv: Any, norm: Any, x: Tensor) -> Tensor:
    return norm(conv(x))


def _marked(conv: Any, norm: Any, x: Tensor) -> Tensor:
    return marked_norm(norm, _markers.convolution(x, conv.weight, conv.bias, read_window(conv), True), True)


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
        if act is not None and act not in _ACTIVATIONS:
            raise InputError(f"act: expected one of {', '.join(_ACTIVATIONS)} or None, got {act!r}")
        if momentum is not None and not (isinstance(momentum, int | float) and 0 <= momentum <= 1):
            raise InputError(f"momentum: expected None or a number from 0 to 1, got {momentum!r}")
        if not (isinstance(eps, int | float) and eps > 0):
            raise InputError(f"eps: expected a positive number, got {eps!r}")
        self.act, self.fuse_add, self.has_shortcut = act, fuse_add, has_shortcut
        height, width = per_axis(kernel_size)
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

    def _check_inputs(self, x: Tensor, z: Tensor | None) -> None:
        for name, given in (("x", x), ("z", x if z is None else z)):
            if not isinstance(given, Tensor):
                raise InputError(f"{name}: expected a tensor, got {type(given).__name__}")
            if given.dim() != 4 or not given.is_floating_point():
                got = f"shape {tuple(given.shape)} in {given.dtype}"
                raise InputError(f"{name}: expected a 4D floating-point tensor (N, C, H, W), got {got}")
        if z is not None:
            expected = _output_shape(self.conv, x.shape)
            added = _output_shape(self.shortcut_conv, z.shape) if self.has_shortcut else tuple(z.shape)
            if added != expected:
                raise InputError(f"z: expected it to give the output's shape {expected}, got {added}")

    def _by_layers(self, layer: Callable[..., Tensor], x: Tensor, z: Tensor | None) -> Tensor:
        out = layer(self.conv, self.bn, x)
        if z is not None:
            out = out + (layer(self.shortcut_conv, self.shortcut_bn, z) if self.has_shortcut else z)
        return activate(out, self._activation())

    def _as_one_graph(self, x: Tensor, z: Any) -> Tensor:
        sketch, added = (Sketch(x=x), "x") if z is None or z is x else (Sketch(x=x, z=z), "z")
        out = sketch.norm(self.bn, sketch.conv(self.conv, "x"))
        if self.has_shortcut:
            added = sketch.norm(self.shortcut_bn, sketch.conv(self.shortcut_conv, added))
        if z is not None:
            out = sketch.node("add", Add(), x=out, z=added)
        if self.act:
            sketch.node("activation", self._activation(), x=out)
        return sketch.run()

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        self._check_presence(z)
        children = [(self.conv, self.bn), (self.shortcut_conv, self.shortcut_bn)][: 1 + self.has_shortcut]
        if has_global_hooks() or not all(_is_fusable(*pair) for pair in children) or isinstance(x, torch.fx.Proxy):
            return self._by_layers(_called, x, z)
        self._check_inputs(x, z)
        if not torch.compiler.is_dynamo_compiling():
            return self._as_one_graph(x, z)
        # In a fused model the children mark themselves, and `explain` can then name them.
        if (
            _markers.is_our_trace()
            or is_transformed_while_compiling()
            or any(spans_ranks(norm) for _, norm in children)
        ):
            return self._by_layers(_called, x, z)
        return self._by_layers(_called if state.context.backend == "reference" else _marked, x, z)
