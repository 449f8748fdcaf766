"""Statistics shared between ranks, as in SyncBatchNorm: one collective a norm each way."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from convweld.runtime.torch_compat import process_group

_PIXELS = (0, 2, 3)


def _group(name: str) -> Any:
    return process_group(name) if name else dist.group.WORLD


def count_ranks(group: str | None) -> int:
    if group is None or not (dist.is_available() and dist.is_initialized()):
        return 1
    return dist.get_world_size(_group(group))


def add_over_ranks(group: str, tensor: Tensor) -> None:
    dist.all_reduce(tensor, group=_group(group))


def gather_moments(group: str, moments: Tensor) -> Tensor:
    """Every rank's [1, 3, channels] (count, mean, M2), as [ranks, 3, channels].

    Each rank fills its own row of zeros and the rows are summed, which is exact, and which every back end of
    torch.distributed offers for GPU tensors.
    """
    gathered = moments.new_zeros((count_ranks(group), *moments.shape[1:]))
    gathered[_group(group).rank()] = moments[0]
    add_over_ranks(group, gathered)
    return gathered


def _spread(per_channel: Tensor) -> Tensor:
    return per_channel[:, None, None]


class SharedNorm(torch.autograd.Function):
    """The reference. Its collectives are the kernels' own, so a rank with an empty batch can take it alone."""

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_statistics: Any,
        momentum: float,
        eps: float,
        group: str,
    ) -> Tensor:
        wide = y.to(torch.promote_types(y.dtype, torch.float32))
        own_count = y.numel() // y.shape[1]
        own_mean = wide.sum(_PIXELS) / max(own_count, 1)
        own = (torch.full_like(own_mean, own_count), own_mean, (wide - _spread(own_mean)).square().sum(_PIXELS))
        counts, means, m2s = gather_moments(group, torch.stack(own)[None]).unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        m2 = (m2s + counts * (means - mean).square()).sum(0)
        for running, new in zip(running_statistics, (mean, m2 / (count - 1)), strict=True):
            if running is not None:
                running.copy_((1 - momentum) * running + momentum * new)
        inverse_deviation = (m2 / count + eps).rsqrt()
        scale = inverse_deviation if weight is None else weight * inverse_deviation
        ctx.save_for_backward(y, mean, inverse_deviation, scale, count)
        ctx.group = group
        out = (wide - _spread(mean)) * _spread(scale)
        return (out if bias is None else out + _spread(bias)).to(y.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        y, mean, inverse_deviation, scale, count = ctx.saved_tensors
        centred, gradient = y - _spread(mean), gradient.to(mean.dtype)
        at_weight, at_bias = (gradient * centred).sum(_PIXELS) * inverse_deviation, gradient.sum(_PIXELS)
        terms = -scale / count * torch.stack([inverse_deviation * at_weight, at_bias])
        add_over_ranks(ctx.group, terms)
        at_y = _spread(scale) * gradient + _spread(terms[0]) * centred + _spread(terms[1])
        found = zip((at_y, at_weight, at_bias, *[None] * 4), ctx.needs_input_grad, strict=True)
        return tuple(gradient if needed else None for gradient, needed in found)
