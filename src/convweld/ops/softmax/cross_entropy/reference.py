"""The specification, in plain PyTorch: arithmetic in float32 or wider, and one rounding at the end."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from convweld.ops.softmax.cross_entropy.problem import LossProblem, Settings
from convweld.ops.softmax.problem import exact_dtype


class _Targets(NamedTuple):
    masses: Tensor  # one for each logit
    counted: Tensor  # the rows that are not ignored, with a class axis of one
    divisor: Tensor


def _targets(logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings) -> _Targets:
    classes, smoothing = logits.shape[1], settings.smoothing
    by_class = (classes, *(1,) * (logits.dim() - 2))
    weight = logits.new_ones(by_class) if weight is None else weight.to(logits.dtype).view(by_class)
    if target.is_floating_point():
        chances, counted = target.to(logits.dtype), torch.ones_like(target[:, :1], dtype=torch.bool)
        divisor = counted.sum().to(logits.dtype)
    else:
        labels = target.long().unsqueeze(1)
        counted = labels != settings.ignore_index
        chances = (labels == torch.arange(classes, device=labels.device).view(by_class)).to(logits.dtype)
        chances = chances.masked_fill((labels < 0) | (labels >= classes), torch.nan).where(counted, 0)
        divisor = (chances * weight).sum()
    masses = (weight * ((1 - smoothing) * chances + smoothing / classes)).where(counted, 0)
    return _Targets(masses, counted, divisor if settings.reduction == "mean" else logits.new_ones(()))


def gradient(logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings, grad: Tensor) -> Tensor:
    """It can be differentiated again."""
    wide = logits.to(exact_dtype(logits.dtype))
    masses, counted, divisor = _targets(wide, target, weight, settings)
    scale = ((grad.unsqueeze(1) if grad.dim() else grad).to(wide.dtype) / divisor).where(counted, 0)
    return ((wide.softmax(1) * masses.sum(1, keepdim=True) - masses) * scale).to(logits.dtype)


def forward(problem: LossProblem) -> Callable[..., tuple[Tensor, Tensor | None]]:
    def run(logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings) -> tuple[Tensor, Tensor | None]:
        wide = logits.to(exact_dtype(logits.dtype))
        masses, counted, divisor = _targets(wide, target, weight, settings)
        # A class that a label does not name may have a logit of −inf.
        matters = masses != 0 if problem.has_labels and not problem.smooths else counted
        losses = (masses * -wide.log_softmax(1)).where(matters, 0).sum(1)
        loss = (losses.contiguous() if problem.reduction == "none" else losses.sum() / divisor).to(settings.dtype)
        if not problem.saves:
            return loss, None
        peaks = wide.amax(1, keepdim=True)
        shares = masses.sum(1) / (wide - peaks).exp().sum(1)
        return loss, torch.cat([peaks.flatten(), shares.flatten(), divisor.flatten()])

    return run


def backward(problem: LossProblem) -> Callable[..., Tensor]:
    strides = problem.gradient_strides

    def run(
        logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings, grad: Tensor, _: Tensor
    ) -> Tensor:
        return logits.new_empty_strided(logits.shape, strides).copy_(gradient(logits, target, weight, settings, grad))

    return run
