"""The norms in plain PyTorch, differentiated by autograd: the specification."""

import torch.nn.functional as F
from torch import Tensor

from convweld.ops.common.tensors import widened
from convweld.ops.norm.problem import NormSettings
from convweld.ops.norm.ranks import SharedNorm, count_ranks


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (x.dim() - 2))


def _group_norm(settings: NormSettings, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """On a CPU, PyTorch 2.11's channels-last kernel crashes in backward if x needs no gradient."""
    x, dtype = x.contiguous() if x.device.type == "cpu" else x, x.dtype
    if settings.widens:
        x, weight, bias = widened(x, weight, bias)
    out = F.group_norm(x, settings.channel_groups, weight, bias, eps)
    return out.to(dtype) if settings.narrows_again else out


def norm(
    settings: NormSettings,
    x: Tensor,
    momentum: float,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    counter: Tensor | None = None,
) -> Tensor:
    if settings.spans == "group":
        return _group_norm(settings, x, weight, bias, eps)
    if settings.spans == "instance":
        return F.instance_norm(x, running_mean, running_var, weight, bias, settings.batch_statistics, momentum, eps)
    if settings.spans == "scale":
        assert weight is not None
        return x * _by_channel(weight, x)
    if counter is not None:
        counter.add_(1)
        momentum = 1.0 / float(counter) if settings.cumulative else momentum
    if count_ranks(settings.group) > 1:
        rows = x if x.dim() == 4 else x.flatten(2)[..., None]
        out = SharedNorm.apply(rows, weight, bias, (running_mean, running_var), momentum, eps, settings.group)
        return out if rows is x else out.reshape(x.shape)
    if settings.promotes:
        assert weight is not None and bias is not None and running_mean is not None and running_var is not None
        scale = weight * (running_var + eps).rsqrt()
        return x * _by_channel(scale, x) + _by_channel(bias - running_mean * scale, x)
    return F.batch_norm(x, running_mean, running_var, weight, bias, settings.batch_statistics, momentum, eps)
