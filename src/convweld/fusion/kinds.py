"""What a module or a call is to the matcher. Types match exactly; other libraries' classes are known by name."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from convweld.fusion.classes import stock_type
from convweld.nn._layers import pair
from convweld.ops.batch_norm.problem import Activation, MaxPool

_BY_TYPE: dict[type, str] = {
    nn.Conv2d: "conv",
    nn.Conv1d: "conv1d",
    nn.BatchNorm2d: "norm",
    nn.SyncBatchNorm: "norm",
    nn.Identity: "identity",
    nn.Dropout: "dropout",
    nn.Dropout2d: "dropout",
    nn.MaxPool2d: "max_pool",
    nn.AvgPool2d: "pure",
    nn.AdaptiveAvgPool2d: "pure",
    nn.Sigmoid: "sigmoid",
    nn.Hardsigmoid: "hardsigmoid",
    nn.Softmax: "softmax",
    nn.LogSoftmax: "softmax",
    nn.Softmax2d: "softmax",
}
_BY_NAME = {
    ("convweld", "ResNetUnit"): "unit",
    ("torchvision", "FrozenBatchNorm2d"): "norm",
    ("torchvision", "StochasticDepth"): "drop_path",
    ("timm", "BatchNormAct2d"): "norm_act",
    ("timm", "SyncBatchNormAct"): "norm_act",
    ("timm", "FrozenBatchNormAct2d"): "norm_act",
    ("timm", "Conv2dSame"): "conv_same",
    ("timm", "DropPath"): "drop_path",
}
_ACTIVATION_TYPES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
    nn.LeakyReLU: "leaky_relu",
}
# Each function's name, and its parameters after the input with their defaults.
_IN_PLACE_OPTION = {"inplace": False}
_ACTIVATION_CALLS: dict[Callable[..., Any] | str, tuple[str, dict[str, Any]]] = {
    F.relu: ("relu", _IN_PLACE_OPTION),
    F.relu6: ("relu6", _IN_PLACE_OPTION),
    F.silu: ("silu", _IN_PLACE_OPTION),
    F.hardswish: ("hardswish", _IN_PLACE_OPTION),
    F.gelu: ("gelu", {"approximate": "none"}),
    F.leaky_relu: ("leaky_relu", {"negative_slope": 0.01, "inplace": False}),
    torch.relu: ("relu", {}),
    torch.relu_: ("relu", {"inplace": True}),
    "relu": ("relu", {}),
    "relu_": ("relu", {"inplace": True}),
}
# Whether each way to add does it in place.
ADDS = {operator.add: False, operator.iadd: True, torch.add: False, "add": False, "add_": True}


def kind_of(module: nn.Module) -> str | None:
    kind = stock_type(module)
    if kind in _ACTIVATION_TYPES:
        return "act"
    return _BY_TYPE.get(kind) or _BY_NAME.get((kind.__module__.partition(".")[0], kind.__name__))


def is_norm(module: nn.Module) -> bool:
    """Any 2-D batch norm, whether or not it can be fused."""
    by_name = "BatchNorm" in type(module).__name__ and hasattr(module, "running_var")
    other_ranks = nn.BatchNorm1d | nn.BatchNorm3d
    return isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) or (by_name and not isinstance(module, other_ranks))


def is_depthwise(conv: Any) -> bool:
    return conv.groups == conv.in_channels and conv.groups > 1


def has_own_kernel(module: nn.Module) -> bool:
    """Whether convweld runs this module even with nothing around it."""
    kind = kind_of(module)
    return kind in ("norm", "norm_act", "softmax") or (kind in ("conv", "conv_same", "conv1d") and is_depthwise(module))


def holds_work(module: nn.Module) -> bool:
    """Whether anything in this module is worth tracing for."""
    return any(kind_of(each) in ("conv", "conv_same") or has_own_kernel(each) for each in module.modules())


def _activation(name: str, settings: dict[str, Any]) -> tuple[Activation, bool] | None:
    if not all(isinstance(setting, bool | int | float | str) for setting in settings.values()):
        return None
    if name == "gelu" and settings["approximate"] != "none":
        if settings["approximate"] != "tanh":
            return None
        name = "gelu_tanh"
    return Activation(name, float(settings.get("negative_slope", 0.0))), bool(settings.get("inplace"))


def module_activation(module: nn.Module, read: Any) -> tuple[Activation, bool] | None:
    """An activation module's function, and whether it works in place. Its settings are taken from `read`."""
    name = _ACTIVATION_TYPES[stock_type(module)]
    if name == "relu6" and (read.min_val, read.max_val) != (0, 6):
        return None
    wanted = {"gelu": ("approximate",), "leaky_relu": ("negative_slope", "inplace")}.get(name, ("inplace",))
    return _activation(name, {setting: getattr(read, setting) for setting in wanted})


def call_activation(callee: Any, rest: tuple[Any, ...], keywords: Any) -> tuple[Activation, bool] | None:
    """The same for a function, or a tensor method's name, given its arguments after the input."""
    if callee not in _ACTIVATION_CALLS:
        return None
    name, defaults = _ACTIVATION_CALLS[callee]
    if len(rest) > len(defaults) or keywords.keys() - defaults.keys():
        return None
    return _activation(name, defaults | dict(zip(defaults, rest, strict=False)) | dict(keywords))


def max_pool(read: Any) -> MaxPool | None:
    """A MaxPool2d's window, if our kernels serve it. They unroll the taps, so it has to be small."""
    pool = MaxPool(pair(read.kernel_size), pair(read.stride), pair(read.padding))
    plain = pair(read.dilation) == (1, 1) and not (read.ceil_mode or read.return_indices)
    fits = all(0 <= 2 * padding <= size <= 3 and 1 < stride <= 3 for size, stride, padding in zip(*pool, strict=True))
    return pool if plain and fits else None
