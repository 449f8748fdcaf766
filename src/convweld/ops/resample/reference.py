"""Upsampling and average pools in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from convweld.ops.resample.problem import AdaptivePool, AveragePool, Resize


def interpolate(settings: Resize, x: Tensor, like: Tensor | None = None) -> Tensor:
    size = settings.size if like is None else like.shape[2:]
    corners = settings.align_corners if settings.is_linear else None
    return F.interpolate(x.float() if settings.widens else x, size, settings.factor, settings.mode, corners)


def average_pool(settings: AveragePool | AdaptivePool, x: Tensor) -> Tensor:
    """With padding, PyTorch 2.11's channels-last kernel on a GPU gives a wrong gradient (pytorch/pytorch#188344)."""
    axes = x.dim() - 2
    if isinstance(settings, AdaptivePool):
        return getattr(F, f"adaptive_avg_pool{axes}d")(x, settings.output(x.shape)[2:])
    return getattr(F, f"avg_pool{axes}d")(x.contiguous() if any(settings.padding) else x, *settings)
