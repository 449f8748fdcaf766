"""One cross-entropy, as its kernels see it.

A row is the logits of one sample or pixel. Labels, probabilities, class weights and smoothing all come down to a
*mass* for each class. A row's loss is Σ mass·(logsumexp − logit), and its gradient is softmax·Σ mass − mass.

Forward leaves backward a vector of `saved_length` numbers: each row's peak, which is its largest logit; each row's
share, which is Σ mass / Σ exp(logit − peak); and what the rows' losses were divided by. A logsumexp in one number would
lose the small differences between large logits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from convweld.ops.softmax.problem import Ints, Operand
from convweld.runtime.device import Device

OP = "cross_entropy"
REDUCTIONS = ("mean", "sum", "none")


class Settings(NamedTuple):
    ignore_index: int
    reduction: str
    smoothing: float
    dtype: torch.dtype  # of the loss


@dataclass(frozen=True)
class LossProblem:
    device: Device
    shape: Ints  # of the logits, whose second axis runs over the classes
    logits: Operand
    target: Operand
    weight_dtype: torch.dtype | None
    reduction: str
    smooths: bool
    loss_dtype: torch.dtype
    saves: bool  # whether a backward follows

    layout = "strided"

    @property
    def dtype(self) -> torch.dtype:
        return self.logits.dtype

    @property
    def has_labels(self) -> bool:
        return not self.target.dtype.is_floating_point

    @property
    def loss_shape(self) -> Ints:
        return loss_shape(self.shape, self.reduction)

    @property
    def gradient_strides(self) -> Ints:
        """Dense, in the order of the probabilities if there are any, so that one address serves both."""
        like = self.logits if self.has_labels else self.target
        return torch.empty_like(torch.empty_strided(self.shape, like.strides, device="meta")).stride()


def loss_shape(shape: Sequence[Any], reduction: str) -> tuple[Any, ...]:
    return (shape[0], *shape[2:]) if reduction == "none" else ()


def saved_length(shape: Sequence[Any]) -> Any:
    return 2 * math.prod(loss_shape(shape, "none")) + 1
