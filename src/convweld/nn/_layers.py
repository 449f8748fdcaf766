"""Reading live torch modules into the layers that a chain runs. Nothing is cached, so every change takes effect."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm

from convweld.ops.batch_norm.problem import Norm
from convweld.ops.unit.chain import Layer, Window

_GLOBAL_HOOKS = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def is_watched(module: nn.Module) -> bool:
    """Whether calling this module does more than its class's forward, so that the call cannot be skipped."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def _shared_group(norm: nn.SyncBatchNorm) -> Any:
    if not (norm.training and dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _affine(module: Any) -> tuple[Any, Any]:
    """Weight and bias. An attribute of a module takes ten times as long to read as its entry does."""
    own = module._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (module.weight, module.bias)


def _running(norm: Any) -> tuple[Any, Any, Any]:
    own = norm._buffers
    if "running_mean" in own and "running_var" in own and "num_batches_tracked" in own:
        return own["running_mean"], own["running_var"], own["num_batches_tracked"]
    return norm.running_mean, norm.running_var, getattr(norm, "num_batches_tracked", None)


def read_norm(norm: Any) -> Norm:
    """BatchNorm2d's and SyncBatchNorm's rules for which statistics are used and advanced; any other norm is frozen."""
    if not isinstance(norm, _BatchNorm):
        return Norm(norm.weight, norm.bias, norm.running_mean, norm.running_var, None, False, 0.0, norm.eps, True)
    (weight, bias), (mean, variance, counter) = _affine(norm), _running(norm)
    batch_statistics = norm.training or (mean is None and variance is None)
    if not norm.training:
        counter = None
    elif not norm.track_running_stats:
        mean = variance = counter = None
    group = _shared_group(norm) if isinstance(norm, nn.SyncBatchNorm) else None
    return Norm(weight, bias, mean, variance, counter, batch_statistics, norm.momentum, norm.eps, False, group)


def pair(setting: Any) -> Any:
    """A setting as a tuple of two. Users assign plain numbers and lists to a module's stride and padding."""
    if (type(setting) is tuple and len(setting) == 2) or isinstance(setting, str):
        return setting
    return (setting, setting) if isinstance(setting, int) else (setting[0], setting[-1])


def read_layer(conv: Any, norm: Any, pads_same: bool = False) -> Layer:
    if conv is None:
        return Layer(None, None, None, read_norm(norm))
    window = Window(pair(conv.stride), "same" if pads_same else pair(conv.padding), pair(conv.dilation), conv.groups)
    weight, bias = _affine(conv)
    return Layer(weight, bias, window, read_norm(norm))
