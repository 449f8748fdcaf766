"""What stands in for the forward of a layer that we know: a marker while Dynamo traces, and else our kernel alone."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from convweld.fusion.observer import observed
from convweld.fusion.recognize import is_depthwise
from convweld.nn import _markers
from convweld.nn._direct import Sketch
from convweld.nn._layers import marked_norm, read_window, spans_ranks
from convweld.ops.conv.problem import Window
from convweld.ops.depthwise.api import depthwise_conv1d, depthwise_conv2d, depthwise_conv3d
from convweld.ops.softmax.api import log_softmax, softmax
from convweld.runtime.context import state
from convweld.runtime.torch_compat import padding_amounts

Layer = Callable[[Any, Tensor, bool], Tensor]  # (module, x, channels_last)
DEPTHWISE: dict[int, Callable[..., Tensor]] = {1: depthwise_conv1d, 2: depthwise_conv2d, 3: depthwise_conv3d}
_RANKS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm3d: (5,)}


def _stock(module: Any, x: Tensor) -> Tensor:
    return type(module).forward(module, x)


def _convolve(conv: Any, x: Tensor, channels_last: bool, axes: int, padding: Any) -> Tensor:
    if conv.padding_mode != "zeros" and padding is None:
        if not is_depthwise(conv):
            return _stock(conv, x)
        x, padding = F.pad(x, padding_amounts(conv), mode=conv.padding_mode), 0
    window = read_window(conv, axes, padding)
    if is_dynamo_compiling():
        return _markers.convolution(x, conv.weight, conv.bias, window, channels_last)
    if is_depthwise(conv):
        return observed(conv, DEPTHWISE[axes], x, conv.weight, conv.bias, *window[:3])
    try:
        return _stock(conv, x)
    except RuntimeError:
        _markers.check_convolution(Window(*window), x, conv.weight, conv.bias)  # for a better message
        raise


def _conv(conv: Any, x: Tensor, channels_last: bool) -> Tensor:
    return _convolve(conv, x, channels_last, conv.weight.dim() - 2, None)


def _conv_same(conv: Any, x: Tensor, channels_last: bool) -> Tensor:
    return _convolve(conv, x, channels_last, 2, "same")


def _normalize_alone(norm: Any, x: Tensor) -> Tensor:
    sketch = Sketch(x=x)
    sketch.norm(norm, "x")
    return sketch.run()


def _is_left_to_compiler(norm: Any) -> bool:
    """Reading the back end here makes the user's own torch.compile trace again when it changes."""
    if _markers.is_our_trace():
        return False
    return state.context.backend == "reference" or spans_ranks(norm) or isinstance(getattr(norm, "momentum", 0), Tensor)


def _normalize(norm: Any, x: Tensor, channels_last: bool) -> Tensor:
    if not 3 <= x.dim() <= 5:
        as_map = x.flatten(2)[..., None] if x.dim() > 2 else x[..., None, None]
        return _normalize(norm, as_map, channels_last).reshape(x.shape)
    return marked_norm(norm, x, channels_last) if is_dynamo_compiling() else observed(norm, _normalize_alone, norm, x)


def _takes(norm: Any, x: Tensor) -> bool:
    has_rank = x.dim() > 1 if isinstance(norm, nn.SyncBatchNorm) else x.dim() in _RANKS.get(type(norm), (4,))
    return has_rank and not (is_dynamo_compiling() and _is_left_to_compiler(norm))


def _norm(norm: Any, x: Tensor, channels_last: bool) -> Tensor:
    return _normalize(norm, x, channels_last) if _takes(norm, x) else _stock(norm, x)


def _norm_act(norm: Any, x: Tensor, channels_last: bool) -> Tensor:
    if not _takes(norm, x):
        return _stock(norm, x)
    x = _normalize(norm, x, channels_last)
    x = norm.drop(x) if hasattr(norm, "drop") else x
    return norm.act(x) if hasattr(norm, "act") else x


def _softmax(module: Any, x: Tensor, channels_last: bool) -> Tensor:
    over_channels = isinstance(module, nn.Softmax2d)
    dim, log = -3 if over_channels else module.dim, isinstance(module, nn.LogSoftmax)
    if dim is None or (over_channels and x.dim() not in (3, 4)):  # without an axis PyTorch guesses one, and warns
        return _stock(module, x)
    function = log_softmax if log else softmax
    if not is_dynamo_compiling():
        return observed(module, function, x, dim)
    return _markers.softmax(x, dim, log) if _markers.is_our_trace() else function(x, dim)


LAYERS: dict[str | None, Layer] = {
    "conv": _conv,
    "conv_same": _conv_same,
    "norm": _norm,
    "norm_act": _norm_act,
    "softmax": _softmax,
}
