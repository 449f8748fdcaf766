"""Reading live torch modules. Nothing is cached, so every change takes effect. Dynamo traces these functions."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from convweld.nn import _markers
from convweld.runtime.torch_compat import BatchNormBase, has_hooks, is_compiled_in_place


class StandIn:
    """A forward that `fuse` has put on a module. It does what the class's forward does."""


def is_watched(module: nn.Module) -> bool:
    """Whether calling this module does more than its class's forward, so that the call cannot be skipped."""
    replaced = "forward" in module.__dict__ and not isinstance(module.forward, StandIn)
    return replaced or has_hooks(module) or is_compiled_in_place(module)


def per_axis(setting: Any, axes: int = 2) -> Any:
    """A setting as a tuple. Users assign plain numbers and lists to a module's stride and padding."""
    if isinstance(setting, str) or (type(setting) is tuple and len(setting) == axes):
        return setting
    return (setting,) * axes if isinstance(setting, int) else tuple(setting) * (axes // len(setting))


def read_window(conv: Any, axes: int = 2, padding: Any = None) -> tuple[Any, ...]:
    """The fields of a `Window`."""
    padding = conv.padding if padding is None else padding
    return per_axis(conv.stride, axes), per_axis(padding, axes), per_axis(conv.dilation, axes), conv.groups


class Norm(NamedTuple):
    tensors: tuple[Any, ...]  # one for each of `_markers.NORM_ROLES`
    momentum: Any
    eps: float
    settings: tuple[Any, ...]  # the fields of a `NormSettings`


def spans_ranks(norm: Any) -> bool:
    if not (isinstance(norm, nn.SyncBatchNorm) and norm.training and dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(norm.process_group) > 1


def _read_norm(norm: Any) -> tuple[Any, ...]:
    """BatchNorm2d's and SyncBatchNorm's rules for which statistics are used and advanced; any other norm is frozen."""
    mean, variance, training = norm.running_mean, norm.running_var, norm.training
    if not isinstance(norm, BatchNormBase):
        return (norm.weight, norm.bias, mean, variance, None), 0.0, norm.eps, (False, False, True, None)
    batch_statistics, counter = training or (mean is None and variance is None), None
    momentum: float | None = 0.0
    if training and not norm.track_running_stats:
        mean = variance = None
    elif training:
        counter, momentum = norm.num_batches_tracked, norm.momentum
    group = None
    if isinstance(norm, nn.SyncBatchNorm) and spans_ranks(norm):
        group = "" if norm.process_group is None else norm.process_group.group_name
    settings = (batch_statistics, momentum is None and counter is not None, False, group)
    return (norm.weight, norm.bias, mean, variance, counter), 0.0 if momentum is None else momentum, norm.eps, settings


def read_norm(norm: Any) -> Norm:
    return Norm._make(_read_norm(norm))


def marked_norm(norm: Any, x: Tensor, channels_last: bool) -> Tensor:
    tensors, momentum, eps, settings = _read_norm(norm)
    return _markers.norm(x, tensors, momentum, eps, settings, channels_last)
