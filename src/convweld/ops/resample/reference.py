"""Upsampling and average pools in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.ops.resample.problem import AdaptivePool, AveragePool, Resize


def interpolate(settings: Resize, x: Tensor, like: Tensor | None = None) -> Tensor:
    size = settings.size if like is None else like.shape[2:]
    corners = settings.align_corners if settings.is_linear else None
    return F.interpolate(x.float() if settings.widens else x, size, settings.factor, settings.mode, corners)


def _in_default_layout(x: Tensor) -> Tensor:
    """`contiguous` would leave the strides of a map with one channel, by which PyTorch picks its kernel."""
    return x.clone(memory_format=torch.contiguous_format) if x.shape[1] == 1 else x.contiguous()


def average_pool(settings: AveragePool | AdaptivePool, x: Tensor) -> Tensor:
    """PyTorch 2.11's channels-last kernels on a GPU give a wrong gradient with padding (pytorch/pytorch#188344), and
    overflow where an adaptive pool's two sides have a product of 2³¹."""
    axes = x.dim() - 2
    if isinstance(settings, AveragePool):
        return getattr(F, f"avg_pool{axes}d")(_in_default_layout(x) if any(settings.padding) else x, *settings)
    sides = settings.output(x.shape)[2:]
    overflows = any(old * new >= 2**31 for old, new in zip(x.shape[2:], sides, strict=True))
    return getattr(F, f"adaptive_avg_pool{axes}d")(_in_default_layout(x) if overflows else x, sides)
