"""Which modules are layers that we run. Types match exactly; other libraries' classes are known by name."""

import sys
from typing import Any

from torch import nn

from convweld.runtime.torch_compat import ConvBase

_BY_TYPE: dict[type, str] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), "conv"),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm), "norm"),
    # Their own forwards are captured, and lowering finds the functions that those call.
    **dict.fromkeys((nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), "norm_by_sample"),
    nn.Softmax: "softmax",
    nn.LogSoftmax: "softmax",
    nn.Softmax2d: "softmax",
}
_BY_NAME = {
    ("torchvision", "FrozenBatchNorm2d"): "norm",
    ("timm", "BatchNormAct2d"): "norm_act",
    ("timm", "SyncBatchNormAct"): "norm_act",
    ("timm", "FrozenBatchNormAct2d"): "norm_act",
    ("timm", "Conv2dSame"): "conv_same",
}


def _has_original_forward(kind: Any) -> bool:
    """False once someone has replaced the class's forward."""
    definer = next(owner for owner in kind.__mro__ if "forward" in vars(owner))
    code = getattr(kind.forward, "__code__", None)
    return code is not None and code.co_filename == getattr(sys.modules.get(definer.__module__), "__file__", None)


def kind_of(module_type: type) -> str | None:
    library = module_type.__module__.partition(".")[0]
    kind = _BY_TYPE.get(module_type) or _BY_NAME.get((library, module_type.__name__))
    return kind if kind and _has_original_forward(module_type) else None


def is_norm(module: nn.Module) -> bool:
    """Any 2-D batch norm, whether or not it can be fused."""
    by_name = "BatchNorm" in type(module).__name__ and hasattr(module, "running_var")
    other_ranks = nn.BatchNorm1d | nn.BatchNorm3d
    return isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm) or (by_name and not isinstance(module, other_ranks))


def is_convolution(module: nn.Module) -> bool:
    """Of any rank and class, transposed or not."""
    return isinstance(module, ConvBase)


def is_depthwise(conv: Any) -> bool:
    return conv.groups == conv.in_channels and conv.groups > 1


def has_own_kernel(module: nn.Module) -> bool:
    """Whether convweld runs this module even with nothing around it."""
    kind = kind_of(type(module))
    return kind is not None and (not kind.startswith("conv") or is_depthwise(module))


def is_layer(module: nn.Module) -> bool:
    """Whether convweld may run this module, alone or with its neighbours."""
    return kind_of(type(module)) in ("conv", "conv_same") or has_own_kernel(module)


def is_torchs(owner: Any) -> bool:
    return owner.__module__.partition(".")[0] == "torch"
