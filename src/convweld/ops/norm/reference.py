"""Batch norm in plain PyTorch, differentiated by autograd: the specification."""

import torch.nn.functional as F
from torch import Tensor

from convweld.ops.norm.problem import NormSettings
from convweld.ops.norm.ranks import SharedNorm, count_ranks


def batch_norm(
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
    if counter is not None:
        counter.add_(1)
        momentum = 1.0 / float(counter) if settings.cumulative else momentum
    if count_ranks(settings.group) > 1:
        return SharedNorm.apply(x, weight, bias, (running_mean, running_var), momentum, eps, settings.group)
    if settings.promotes:
        assert weight is not None and bias is not None and running_mean is not None and running_var is not None
        scale = weight * (running_var + eps).rsqrt()
        return x * scale.view(1, -1, 1, 1) + (bias - running_mean * scale).view(1, -1, 1, 1)
    return F.batch_norm(x, running_mean, running_var, weight, bias, settings.batch_statistics, momentum, eps)
